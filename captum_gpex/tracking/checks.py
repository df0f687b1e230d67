"""Refuses a tracker that does not belong to the model and the training set."""

from typing import Any

import torch

from ..errors import InputError
from ..problem import Problem, TrainSet
from ..tensors import require_finite, rows
from .tracker import Tracker


def require_tracker(tracker: Tracker, train_dataset: Any) -> Tracker:
    """Returns a `tracker` argument that has the right type and length."""
    if not isinstance(tracker, Tracker):
        raise InputError(
            f"tracker is a {type(tracker).__name__}; expected a Tracker. For saved checkpoints use "
            "`TrackingRepresenter.from_checkpoints`, or `checkpoints=` of `recommended`."
        )
    tracker._ledger.require_size(len(TrainSet(train_dataset, whole=True).dataset))
    return tracker


def check_tracker(tracker: Tracker, problem: Problem) -> None:
    """Refuses a record that is of other outputs or another training set, or mostly missing."""
    tracker._require_most_of_training()
    importance, width = tracker.importance, problem.width
    what = "the tracked gradients of training example {} (is `scaler=` missing?)"
    require_finite(importance, torch.arange(len(importance)), what)
    if importance.shape[1] != width:
        raise InputError(
            f"The tracker saw {importance.shape[1]} outputs; this model has {width}. Pass the "
            "model that was trained."
        )
    tracker._ledger.require_match(problem.train)
    # Cross-entropy always pushes an example's own class up. This holds even if no labels were
    # recorded, and fails if the indices were not those of the batch.
    labels = problem.probe.batch.labels
    if labels is None or labels.is_floating_point() or labels[0].numel() > 1 or width < 2:
        return
    batches = problem.train.batches(problem.train.spread(512), "Checking labels")
    own = torch.cat(
        [
            importance[b.indices].gather(
                1, rows(b.require_labels()).cpu().long().clamp(0, width - 1)
            )
            for b in batches
        ]
    )
    if (own < 0).sum() > 2 + (own != 0).sum() / 4 and problem.objective.link == "softmax":
        raise InputError(
            "The tracked gradients do not point at this training set's labels; expected the same "
            "examples in the same order. If the loop reads batches ahead, use `tracker.record`."
        )

"""Refuses a tracker that does not belong to the model and the training set."""

import math
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..problem import Problem, TrainSet, Weights, state_of, unwrap
from ..tensors import require_finite, rows
from .ledger import has_vocabulary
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
    _require_same_run(tracker, problem.network.given)
    sizes, outputs = tracker._ledger.sizes(), problem.network.prediction(problem.probe.outputs)
    what = "the tracked gradients of training example {} (is `scaler=` missing?)"
    require_finite(sizes, torch.arange(len(sizes)), what)
    tracker._ledger.require_match(problem.train)
    if has_vocabulary(outputs) and "size" in tracker._ledger.totals():
        return
    importance, width = tracker._ledger.read("importance"), outputs[0].numel()
    if importance.ndim == outputs.ndim > 2 or problem.probe.outputs is not outputs:
        return  # their lengths may vary
    if importance[0].numel() != width:
        raise InputError(
            f"The tracker saw {importance[0].numel()} outputs; this model has {width}. Pass the "
            "model that was trained."
        )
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


def _require_same_run(tracker: Tracker, model: nn.Module) -> None:
    """The model's weights must lie near the way that the tracker saw, measured by its length."""
    own, last = state_of(model), state_of(tracker.model)
    points = [weights for _, weights in sorted(tracker.snapshots.items())]
    same = unwrap(model) is unwrap(tracker.model)
    points += [] if same else [last]
    trained = [name for name, p in last.items() if isinstance(p, nn.Parameter)]
    names = [name for name in trained if all(name in each for each in (own, *points))]
    if len(points) < 2 or not names:
        return

    def distance(a: Weights, b: Weights) -> float:
        if any(a[name].shape != b[name].shape for name in names):
            return math.inf
        return math.hypot(
            *(torch.dist(a[n].float().cpu(), b[n].float().cpu()).item() for n in names)
        )

    # The very model may have gone on since the last snapshot.
    reach = distance(points[0], points[-1]) * (4 if same else 0.5)
    if reach and all(distance(own, point) > reach for point in reversed(points)):
        raise InputError(
            "The model's weights are far from all that the tracker saw; expected a model from its "
            "run. Pass the tracker that followed this model's training."
        )

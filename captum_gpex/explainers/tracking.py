"""The tracking representer: each example's loss gradients, summed over training."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from ..gradients.store import Weak
from ..kernels import Kernel
from ..kernels.base import State
from ..problem.batch import Batch
from ..problem.checkpoints import Checkpoints, LoadFunction, list_checkpoints, read_checkpoint
from ..problem.problem import Problem, positive
from ..tensors import require_finite, rows, wide
from ..tracking.tracker import Tracker
from .base import Explainer
from .kernel_matrix import KernelMatrix
from .surrogate_solver import descend


class TrackingRepresenter(Explainer):
    """`α_i = −Σ_t η_t ∂(batch loss)/∂f(x_i)`, over the steps `t` whose batch held example `i`.

    Args:
        tracker: The `Tracker` that followed training. It may have seen an augmented twin of
            `train_dataset`.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    tracker: Tracker | None = None
    _source: Callable[[], Tensor] | None = None

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        tracker: Tracker,
        *,
        kernel: Kernel | str = "ntk",
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, kernel, **options)
        self.tracker = require_tracker(tracker, len(self._train))
        self._source = partial(getattr, tracker, "importance")

    @classmethod
    def from_checkpoints(
        cls,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        checkpoints: Checkpoints,
        checkpoints_load_func: LoadFunction | None = None,
        *,
        kernel: Kernel | str = "ntk",
        **options: Any,
    ) -> Self:
        """Approximates the sum from checkpoints `c`: `α_i = −Σ_c η_c L′(f_c(x_i), y_i) / n`.

        `checkpoints` and `checkpoints_load_func`, which returns `η_c`, are as in `TracInCP`.
        """
        self = cls._rebuild(model, train_dataset, {}, kernel=kernel, **options)
        self._source = partial(
            Weak(self._over), list_checkpoints(checkpoints), checkpoints_load_func
        )
        return self

    @classmethod
    def from_surrogate(
        cls,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        *,
        kernel: Kernel | str = "ntk",
        steps: int = 100,
        learning_rate: float | None = None,
        **options: Any,
    ) -> Self:
        """Tracks gradient descent of a kernel machine towards the model, for want of a record.

        Args:
            steps: Full-batch steps, starting from the zero function.
            learning_rate: By default the inverse of the problem's largest curvature.
        """
        steps = int(positive("steps", steps))
        rate = None if learning_rate is None else positive("learning_rate", learning_rate)
        self = cls._rebuild(model, train_dataset, {}, kernel=kernel, **options)
        self._source = partial(Weak(self._descended), steps, rate)
        return self

    def _check(self) -> None:
        if self.tracker is not None:
            check_tracker(self.tracker, self._context)

    def _fit(self) -> State:
        if self._source is None:
            raise InputError("A loaded explainer has no record to refit from; build a new one.")
        return {"importance": self._source().to(wide(self._context.outputs))}

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        return self._state["importance"][batch.indices]

    def _self_influence(self, batch: Batch) -> Tensor:
        if batch.role == "query":
            return super()._self_influence(batch)
        return self._scorer.bilinear(batch, self._test_descent, self._importance)

    def _descended(self, steps: int, rate: float | None) -> Tensor:
        matrix = KernelMatrix(self._scorer)
        return descend(matrix, matrix.loss, matrix.targets, steps, rate)

    def _over(self, checkpoints: list[Any], load: LoadFunction | None) -> Tensor:
        total: Any = 0
        for checkpoint in checkpoints:
            weights, rate = read_checkpoint(self.model, checkpoint, load)
            network, descent = self._network.at(weights), self._context.descent
            parts = [rows(descent(batch, network(batch))) for batch in self._train.batches()]
            total = total + rate * torch.cat(parts)
        return self._train.gather(total) / len(self._train)


def require_tracker(tracker: Tracker, examples: int) -> Tracker:
    """Returns a `tracker` argument that has the right type and length."""
    if not isinstance(tracker, Tracker):
        raise InputError(
            f"tracker is a {type(tracker).__name__}; expected a Tracker. For saved checkpoints use "
            "`TrackingRepresenter.from_checkpoints`, or `checkpoints=` of `recommended`."
        )
    tracker._ledger.require_size(examples)
    return tracker


def check_tracker(tracker: Tracker, context: Problem) -> None:
    """Refuses a record that is of other outputs or another training set, or mostly missing."""
    tracker._require_most_of_training()
    importance, width = tracker.importance, context.outputs[0].numel()
    what = "the tracked gradients of training example {} (is `scaler=` missing?)"
    require_finite(importance, torch.arange(len(importance)), what)
    if importance.shape[1] != width:
        raise InputError(
            f"The tracker saw {importance.shape[1]} outputs; this model has {width}. Pass the "
            "model that was trained."
        )
    tracker._ledger.require_match(context.train)
    # Cross-entropy always pushes an example's own class up. This holds even if no labels were
    # recorded, and fails if the indices were not those of the batch.
    labels = context.probe.labels
    if labels is None or labels.is_floating_point() or labels[0].numel() > 1 or width < 2:
        return
    batches = context.train.batches(context.train.spread(512), "Checking labels")
    own = torch.cat(
        [
            importance[b.indices].gather(
                1, rows(b.require_labels()).cpu().long().clamp(0, width - 1)
            )
            for b in batches
        ]
    )
    if (own < 0).sum() > 2 + (own != 0).sum() / 4 and context.loss.link == "softmax":
        raise InputError(
            "The tracked gradients do not point at this training set's labels; expected the same "
            "examples in the same order. If the loop reads batches ahead, use `tracker.record`."
        )

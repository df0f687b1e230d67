"""The tracking representer: each example's loss gradients, summed over training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Site, fitted
from ..errors import InputError
from ..kernels import Kernel
from ..problem import (
    Checkpoints,
    LoadFunction,
    Problem,
    list_checkpoints,
    positive,
    read_checkpoint,
)
from ..tensors import rows, wide
from ..tracking.checks import check_tracker, require_tracker
from ..tracking.tracker import Tracker
from .base import Explainer
from .kernel_matrix import KernelMatrix
from .surrogate_solver import descend
from .target import Descent


@dataclass(frozen=True, eq=False)
class Tracked(Importance):
    """`α` by position, as it was recorded."""

    values: Tensor

    def alpha(self, at: Site) -> Tensor:
        return self.values[at.positions]

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return super().own(at) if at.batch.role == "query" else (self.slope(at), self.alpha(at))


class TrackingRepresenter(Explainer):
    """`α_i = −Σ_t η_t ∂(batch loss)/∂f(x_i)`, over the steps `t` whose batch held example `i`.

    Args:
        tracker: The `Tracker` that followed training. It may have seen an augmented twin of
            `train_dataset`.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    tracker: Tracker | None = None
    _source: Callable[[Engine], Tensor] | None = None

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
        self.tracker = require_tracker(tracker, train_dataset)
        self._source = partial(_recorded, tracker)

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
        self = cls._blank(model, train_dataset, kernel, {}, **options)
        self._source = partial(_over, list_checkpoints(checkpoints), checkpoints_load_func)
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
        self = cls._blank(model, train_dataset, kernel, {}, **options)
        self._source = partial(_descended, steps, rate)
        return self

    def _build(self, problem: Problem) -> Engine:
        if self._source is None:
            raise InputError("A loaded explainer has no record to refit from; build a new one.")
        if self.tracker is not None:
            check_tracker(self.tracker, problem)
        engine = Engine(problem, fitted(problem, self.kernel, Descent()))
        importance = Tracked(self._source(engine).to(wide(problem.probe.outputs)))
        return Engine(problem, [replace(term, importance=importance) for term in engine.terms])


def _recorded(tracker: Tracker, engine: Engine) -> Tensor:
    return tracker.importance[engine.train.rows]


def _descended(steps: int, rate: float | None, engine: Engine) -> Tensor:
    matrix = KernelMatrix(engine)
    return descend(matrix, matrix.loss, matrix.targets, steps, rate)


def _over(checkpoints: list[Any], load: LoadFunction | None, engine: Engine) -> Tensor:
    total: Any = 0
    for checkpoint in checkpoints:
        weights, rate = read_checkpoint(engine.problem.network.given, checkpoint, load)
        then = engine.problem.at(weights)
        parts = [rows(then.descent(batch, then.network(batch))) for batch in then.train.batches()]
        total = total + rate * torch.cat(parts)
    return engine.train.gather(total) / len(engine.train)

"""The tracking representer: each example's loss gradients, summed over training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Site, Term, fitted
from ..errors import InputError
from ..kernels import Kernel
from ..problem import (
    Checkpoints,
    LoadFunction,
    Problem,
    Weights,
    list_checkpoints,
    mask_of,
    positive,
    read_checkpoint,
)
from ..tensors import fitted_to, rows, wide
from ..tracking.checks import check_tracker, require_tracker
from ..tracking.ledger import rolled
from ..tracking.tracker import Tracker
from .base import Explainer
from .kernel_matrix import KernelMatrix, require_surrogate
from .surrogate_solver import descend
from .target import Descent


@dataclass(frozen=True, eq=False)
class _Recorded(Importance):
    is_mean = False

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return super().own(at) if at.batch.role == "query" else (self.slope(at), self.alpha(at))


@dataclass(frozen=True, eq=False)
class Tracked(_Recorded):
    """`α` by position, as it was recorded."""

    positional = "values"
    values: Tensor

    def alpha(self, at: Site) -> Tensor:
        values, outputs = self.values[at.positions], at.outputs
        prediction = at.problem.network.prediction(outputs)
        if values.ndim == prediction.ndim > 2:  # batches differ in their padding
            values, mask = fitted_to(values, prediction.shape[1:]), mask_of(at.batch)
            tokens = mask is not None and mask.shape == values.shape[:2]
            if mask is not None and tokens and not at.problem.network.decodes:
                values = rolled(values, mask, 1)
        return fitted_to(rows(values), [outputs[0].numel()])


@dataclass(frozen=True, eq=False)
class Replayed(_Recorded):
    """`α = −Σ_c rates_c L′(f_c(x), y)`, formed anew for each batch, for outputs too many to keep.

    With `sizes`, each example's is scaled so that its entries' magnitudes sum to its size.
    """

    positional = "sizes"
    weights: list[Weights]
    rates: list[float]
    sizes: Tensor | None = None

    def alpha(self, at: Site) -> Tensor:
        problems = (at.final.problem.at(weights) for weights in self.weights)
        parts = (then.descent(at.batch, then.network(at.batch)) for then in problems)
        total = rows(sum(rate * part for rate, part in zip(self.rates, parts)))  # type: ignore[arg-type]
        if self.sizes is None:
            return total
        lengths = total.abs().sum(1).clamp(min=torch.finfo(total.dtype).tiny)
        return total / lengths[:, None] * self.sizes[at.positions].to(total)[:, None]


class TrackingRepresenter(Explainer):
    """`α_i = −Σ_t η_t ∂(batch loss)/∂f(x_i)`, over the steps `t` whose batch held example `i`.

    Over a vocabulary, the tracker keeps only the size of each `α_i`. Its direction is then that of
    the loss gradients at the tracker's snapshots.

    Args:
        tracker: The `Tracker` that followed training. It may have seen an augmented twin of
            `train_dataset`.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    tracker: Tracker | None = None
    _fits_surrogate = False
    _source: Callable[[Engine], Importance] | None = None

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
        self._source, self._fits_surrogate = partial(_descended, steps, rate), True
        return self

    def _build(self, problem: Problem) -> Engine:
        if self._source is None:
            raise InputError("A loaded explainer has no record to refit from; build a new one.")
        if self.tracker is not None:
            check_tracker(self.tracker, problem)
            if (readout := problem.network.readout) is not None and readout.places:
                raise InputError(
                    "The loss reads several of the model's outputs, and a tracker records one. Use "
                    "`TrackingRepresenter.from_checkpoints` with `tracker.snapshots.values()`."
                )
        if self._fits_surrogate:
            require_surrogate(problem)
        return self._sourced(problem, fitted(problem, self.kernel, Descent()))

    def _updated(self, old: Engine, new: Engine, places: Tensor) -> Engine:
        if self._source is None or self.tracker is not None:
            return super()._updated(old, new, places)
        return self._sourced(new.problem, [replace(t, importance=Descent()) for t in new.terms])

    def _sourced(self, problem: Problem, terms: Sequence[Term]) -> Engine:
        importance = self._source(Engine(problem, terms))  # type: ignore[misc]
        return Engine(problem, [replace(term, importance=importance) for term in terms])


def _recorded(tracker: Tracker, engine: Engine) -> Importance:
    ledger, own = tracker._ledger, engine.train.rows
    if "size" not in ledger.totals():
        return Tracked(ledger.read("importance")[own].to(wide(engine.problem.probe.outputs[:0])))
    # Each snapshot stands for the steps that are nearer to it than to another, or to the end.
    points: dict[int, Weights] = {**tracker.snapshots, tracker.steps: {}}
    steps = [0, *sorted(points), tracker.steps]
    rates = [(after - before) / 2 for before, after in zip(steps, steps[2:])]
    return Replayed([points[step] for step in steps[1:-1]], rates, ledger.sizes()[own])


def _descended(steps: int, rate: float | None, engine: Engine) -> Importance:
    matrix = KernelMatrix(engine)
    return Tracked(descend(matrix, matrix.loss, matrix.targets, steps, rate))


def _over(checkpoints: list[Any], load: LoadFunction | None, engine: Engine) -> Importance:
    problem, train = engine.problem, engine.train
    read = (read_checkpoint(problem.network.given, each, load) for each in checkpoints)
    if problem.probe.outputs.ndim > 2 or problem.network.readout is not None:
        saved, rates = zip(*read)
        return Replayed(list(map(dict, saved)), [rate / len(train) for rate in rates])
    total: Any = 0
    for weights, rate in read:
        then = problem.at(weights)
        parts = [rows(then.descent(batch, then.network(batch))) for batch in train.batches()]
        total = total + rate * wide(torch.cat(parts))
    return Tracked(train.gather(total) / len(train))

"""The surrogate derivative: the dual weights of a kernel machine fitted to the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Site, fitted
from ..errors import NumericalError
from ..kernels import NTK, Features, Kernel
from ..problem import Batch, Problem, positive
from ..tensors import far_mean, rows, wide
from .kernel_matrix import KernelMatrix, as_row, evaluate, require_surrogate
from .machine import KernelMachine
from .surrogate_solver import solve
from .target import Descent

_DEFAULTS = 2e-2, 2e-3, 2e-4, 2e-5, 2e-6, 2e-7, 2e-8  # of `l2`, in the order that they are tried
_SAMPLE = 256  # training examples on which each is judged


@dataclass(frozen=True, eq=False)
class Dual(Importance):
    """A kernel machine's `α` by position, and its flat `weights` in the term's feature space.

    `offset` is that of a regression whose outputs lie far from zero.
    """

    is_mean, positional = False, "values"
    values: Tensor
    weights: Tensor
    offset: Tensor | None = None

    def alpha(self, at: Site) -> Tensor:
        return self.values[at.positions]


class SurrogateDerivative(KernelMachine):
    """`α_i = −L′(g(x_i), f(x_i)) / (n · l2)`. With the last-layer kernel: representer points.

    `g = K α + b` minimises `mean L(g(x_i), f(x_i)) + (l2 / 2) ‖g‖²`, with the model's outputs as
    soft targets and `L` the task's plain softmax, sigmoid or squared loss. A query's `attribute`
    scores sum to `g(x) − b(x)`. The offset `b` is `f(x) − J(x) θ` for a single tangent kernel, and
    zero for any other, plus the mean of a regression's output that lies far from zero.

    Args:
        l2: Lower values follow the model more closely, and take longer to fit. By default 0.02,
            lowered tenfold at a time while that helps, until on the training set a regression is
            within 3% of each output's deviation, or a classifier has 95% of the model's decisions.
            Once fitted, the attribute holds that choice.
        tolerance: How far that sum may be from `g` on the training set, relative to the outputs'
            root mean square. Fitting raises if it cannot get there.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    _settings = ("l2", "tolerance")
    _chosen: float | None = None

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        *,
        kernel: Kernel | str = "last_layer",
        l2: float | None = None,
        tolerance: float = 1e-4,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, kernel, **options)
        self.l2 = None if l2 is None else positive("l2", l2)
        self.tolerance = positive("tolerance", tolerance)

    def _build(self, problem: Problem) -> Engine:
        require_surrogate(problem)
        return self._solved(Engine(problem, fitted(problem, self.kernel, Descent())))

    def _updated(self, old: Engine, new: Engine, places: Tensor) -> Engine:
        require_surrogate(new.problem)
        return self._solved(
            Engine(new.problem, [replace(t, importance=Descent()) for t in new.terms])
        )

    def _solved(self, engine: Engine) -> Engine:
        link, centre = engine.problem.objective.link, None
        matrix, train = KernelMatrix(engine), engine.train
        offset = torch.zeros_like(matrix.targets)
        if _is_linearised(engine):
            offset = train.gather(torch.cat([_offset(engine, b) for b in train.batches()]))
        if link is None and (mean := far_mean(matrix.targets)).any():
            centre = mean
        fit = partial(_fit, matrix, offset, centre, self.tolerance)
        if self.l2 is not None and self.l2 != self._chosen:
            return fit(self.l2)
        self.l2, engine = self._closest(matrix, fit)
        self._chosen = self.l2
        return engine

    def _closest(
        self, matrix: KernelMatrix, fit: Callable[[float, bool], Engine]
    ) -> tuple[float, Engine]:
        """The greatest `l2` that is near enough, or nearly as near as any; and its machine."""
        sample, fits = matrix.train.spread(_SAMPLE), list[tuple[float, float, Engine]]()
        for l2 in _DEFAULTS:
            try:
                engine = fit(l2, bool(fits))
            except NumericalError:  # the kernel's precision allows no lower one
                if not fits:
                    raise
                break
            values = torch.cat([self._predict(engine, b) for b in matrix.train.batches(sample)])
            miss = matrix.train.first(matrix.loss.miss(values, matrix.targets[sample]))
            stalls = bool(fits) and miss > 0.9 * fits[-1][0]
            fits.append((miss, l2, engine))
            if miss <= 1 or (stalls and not matrix.is_held):
                break
        enough = max(1, 1.1 * min(miss for miss, _, _ in fits))
        return next((l2, engine) for miss, l2, engine in fits if miss <= enough)

    def _predict(self, engine: Engine, batch: Batch) -> Tensor:
        terms: Any = engine.terms
        values = evaluate(terms, [as_row(t.kernel, t.importance.weights) for t in terms], batch)
        values = values if (centre := terms[0].importance.offset) is None else values + centre
        return values + _offset(engine, batch) if _is_linearised(engine) else values


def _fit(
    matrix: KernelMatrix,
    offset: Tensor,
    centre: Tensor | None,
    tolerance: float,
    l2: float,
    trial: bool = False,
) -> Engine:
    # Away from the squared loss, a tenth of the bound is nearer the typical curvature.
    typical = matrix.loss.steepness() / (10 if matrix.loss.link else 1)
    solvers = matrix.resolvent(ridge := len(matrix.train) * l2 / typical), matrix.newton(l2)
    targets = matrix.targets if centre is None else matrix.targets - centre
    limits: Any = l2, tolerance, matrix.problem.budget.queries, trial
    values = solve(matrix, *solvers, matrix.loss, targets, offset, *limits)
    weights = matrix.weights(values)
    if trial and matrix.loss.link is None:
        weights = matrix.refined(weights, values, ridge)
    pairs = zip(matrix.engine.terms, weights)
    terms = [replace(t, importance=Dual(values, w, centre)) for t, w in pairs]
    return Engine(matrix.problem, terms)


def _is_linearised(engine: Engine) -> bool:
    return [type(term.kernel) for term in engine.terms] == [NTK]


def _offset(engine: Engine, batch: Batch) -> Tensor:
    kernel = engine.terms[0].kernel
    network = kernel.context.network
    theta = Features.of({name: network.named[name][None] for name in kernel.shapes})
    return rows(wide(network(batch))) - kernel.evaluate(batch, theta)

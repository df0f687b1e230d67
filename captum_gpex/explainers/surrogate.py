"""The surrogate derivative: the dual weights of a kernel machine fitted to the model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..kernels import NTK, Features, Kernel
from ..kernels.base import State
from ..problem.batch import Batch
from ..problem.problem import positive
from ..tensors import rows, wide
from .kernel_matrix import KernelMatrix, as_row, evaluate
from .machine import KernelMachine
from .surrogate_solver import solve


class SurrogateDerivative(KernelMachine):
    """`α_i = −L′(g(x_i), f(x_i)) / (n · l2)`. With the last-layer kernel: representer points.

    `g = K α + b` minimises `mean L(g(x_i), f(x_i)) + (l2 / 2) ‖g‖²`, with the model's outputs as
    soft targets and `L` the task's plain softmax, sigmoid or squared loss. A query's `attribute`
    scores sum to `g(x) − b(x)`. The offset `b` is `f(x) − J(x) θ` for a single tangent kernel, and
    zero for any other.

    Args:
        l2: Lower values follow the model more closely, and take longer to fit.
        tolerance: How far that sum may be from `g` on the training set, relative to the outputs'
            root mean square. Fitting raises if it cannot get there.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    _saved = ("l2", "tolerance")

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        *,
        kernel: Kernel | str = "last_layer",
        l2: float = 2e-2,
        tolerance: float = 1e-4,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, kernel, **options)
        self.l2, self.tolerance = positive("l2", l2), positive("tolerance", tolerance)

    def _check(self) -> None:
        self._context.loss  # noqa: B018

    def _fit(self) -> State:
        matrix = KernelMatrix(self._scorer)
        offset = torch.zeros_like(matrix.targets)
        if self._linearised():
            offset = self._train.gather(torch.cat([self._offset(b) for b in self._train.batches()]))
        # Away from the squared loss, a tenth of the bound is nearer the typical curvature.
        typical = matrix.loss.steepness() / (10 if matrix.loss.link else 1)
        resolvent = matrix.resolvent(len(self._train) * self.l2 / typical)
        problem = matrix.loss, matrix.targets, offset, self.l2, self.tolerance
        importance = solve(matrix, resolvent, matrix.newton(self.l2), *problem)
        weights = {f"weights {i}": each for i, each in enumerate(matrix.weights(importance))}
        return {"importance": importance, **weights}

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        return self._state["importance"][batch.indices]

    def _predict(self, batch: Batch) -> Tensor:
        weights = [as_row(t, self._state[f"weights {i}"]) for i, t in enumerate(self._terms)]
        values = evaluate(self._terms, weights, batch)
        return values + self._offset(batch) if self._linearised() else values

    def _linearised(self) -> bool:
        return [type(term) for term in self._terms] == [NTK]

    def _offset(self, batch: Batch) -> Tensor:
        term = self._terms[0]
        network = term.context.network
        with network.in_place():
            theta = Features.of({name: network.named[name][None] for name in term.shapes})
        return rows(wide(network(batch))) - term.evaluate(batch, theta)

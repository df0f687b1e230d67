"""The neural tangent kernel."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from ..gradients import Features, Jacobian, Shapes, Trace
from ..problem import Batch, Checkpoints, Layer, Problem, list_checkpoints
from .base import Kernel, Part, Traced


class JacobianKernel(Traced):
    """A kernel whose features are gradients by parameters: `ψ(x, v) = vᵀ J(x)`."""

    jacobian: Jacobian

    def trace(self, batch: Batch) -> AbstractContextManager[Trace]:  # type: ignore[override]
        return self.jacobian.trace(batch)

    @property
    def shapes(self) -> Shapes:
        return self.jacobian.shapes

    def combine(self, batch: Batch, v: Tensor) -> Features:
        return self.jacobian.pull(batch, v)

    def evaluate(self, batch: Batch, row: Features) -> Tensor:
        values = self.jacobian.push(batch, row) if self.context.width > 2 else None
        return super().evaluate(batch, row) if values is None else values


class NTK(JacobianKernel):
    """The tangent kernel `K(x, z) = J(x) J(z)ᵀ`, with `J` the Jacobian by the parameters.

    Args:
        layers: Submodules, or names of submodules or parameters. By default every trainable
            parameter counts, or every parameter if none is trainable.
        checkpoints: State dicts, files or a folder. The kernel is then the sum of the kernels at
            those weights, in place of the one at the model's own.
        frozen: Count frozen parameters too.
    """

    smooth = False

    def __init__(
        self,
        layers: Layer | Sequence[Layer] | None = None,
        checkpoints: Checkpoints | None = None,
        *,
        frozen: bool = False,
    ) -> None:
        single = isinstance(layers, str | nn.Module)
        self.layers: Any = [layers] if single else None if layers is None else list(layers)  # type: ignore[arg-type]
        self.frozen = frozen
        self.checkpoints = None if checkpoints is None else list_checkpoints(checkpoints)

    def parts(self, problem: Problem) -> Iterator[Part]:
        plain = copy.copy(self)
        plain.checkpoints = None
        return (
            super().parts(problem)
            if not self.checkpoints
            else plain.at(self.checkpoints).parts(problem)
        )

    def bind(self, problem: Problem) -> Kernel:
        bound: Any = super().bind(problem)
        names = problem.network.parameter_names(self.layers, self.frozen)
        bound.jacobian = Jacobian(problem.network, names, self.smooth)
        return bound

    def settings(self) -> dict[str, Any]:
        layers = self.layers and [
            x if isinstance(x, str) else self.context.network.name(x) for x in self.layers
        ]
        return {"layers": layers} | ({"frozen": True} if self.frozen else {})

    def _arguments(self) -> list[str]:
        layers = self.layers and [
            x if isinstance(x, str) else type(x).__name__ for x in self.layers
        ]
        checkpoints = [f"checkpoints=<{len(self.checkpoints)}>"] if self.checkpoints else []
        return [f"layers={layers or 'all'}", *checkpoints]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._arguments())})"

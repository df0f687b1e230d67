"""The neural tangent kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from ..gradients.features import Features, Shapes
from ..gradients.jacobian import Jacobian, Trace
from ..problem.batch import Batch
from ..problem.checkpoints import Checkpoints, list_checkpoints
from ..problem.network import Layer
from ..problem.problem import Problem
from .base import Kernel


class JacobianKernel(Kernel):
    """A kernel whose features are gradients by parameters: `ψ(x, v) = vᵀ J(x)`."""

    jacobian: Jacobian

    def features(self, batch: Batch, v: Tensor) -> Features:
        with self.trace(batch) as trace:
            return trace.features(v)

    def trace(self, batch: Batch) -> AbstractContextManager[Trace]:  # type: ignore[override]
        return self.jacobian.trace(batch)

    @property
    def shapes(self) -> Shapes:
        return self.jacobian.shapes

    def combine(self, batch: Batch, v: Tensor) -> Features:
        return self.jacobian.pull(batch, v)

    def evaluate(self, batch: Batch, row: Features) -> Tensor:
        values = self.jacobian.push(batch, row) if self.context.outputs[0].numel() > 2 else None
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

    def bind(self, context: Problem) -> list[Kernel]:
        bound: Any = super().bind(context)[0]
        if self.checkpoints is not None:
            bound.checkpoints = None
            return bound.at(self.checkpoints).bind(context)
        names = context.network.parameter_names(self.layers, self.frozen)
        bound.jacobian = Jacobian(context.network, names)
        return [bound]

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

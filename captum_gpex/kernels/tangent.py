"""The neural tangent kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from .._batch import Batch
from .._checkpoints import Checkpoints, list_checkpoints, read_checkpoint
from .._context import Context
from .._network import Layer
from ..gradients.features import Features
from ..gradients.jacobian import Jacobian, Trace
from .base import Kernel


class JacobianKernel(Kernel):
    """A kernel whose features are gradients by parameters: `ψ(x, v) = vᵀ J(x)`."""

    jacobian: Jacobian

    def features(self, batch: Batch, v: Tensor) -> Features:
        with self.trace(batch) as trace:
            return trace.features(v)

    def trace(self, batch: Batch) -> AbstractContextManager[Trace]:  # type: ignore[override]
        return self.jacobian.trace(batch)

    def combine(self, batch: Batch, v: Tensor) -> Features:
        return self.jacobian.pull(batch, v)

    def evaluate(self, batch: Batch, row: Features) -> Tensor:
        values = self.jacobian.push(batch, row) if self.context.outputs[0].numel() > 2 else None
        return super().evaluate(batch, row) if values is None else values


class NTK(JacobianKernel):
    """The tangent kernel `K(x, z) = J(x) J(z)ᵀ`, with `J` the Jacobian by the parameters.

    Args:
        layers: Names of submodules, or the modules. By default every trainable parameter counts,
            or every parameter if none is trainable.
        checkpoints: State dicts, files or a folder. The kernel is then the sum of the kernels at
            those weights, in place of the one at the model's own.
    """

    def __init__(
        self, layers: Layer | Sequence[Layer] | None = None, checkpoints: Checkpoints | None = None
    ) -> None:
        self.layers = layers if layers is None or isinstance(layers, list | tuple) else [layers]
        self.checkpoints = None if checkpoints is None else list_checkpoints(checkpoints)

    def bind(self, context: Context) -> list[Kernel]:
        names = context.network.parameter_names(self.layers)  # type: ignore[arg-type]
        contexts = [context]
        if self.checkpoints is not None:
            read = (read_checkpoint(context.network.model, each) for each in self.checkpoints)
            contexts = [context.at(weights) for weights, _ in read]
        terms: list[Any] = [term for each in contexts for term in Kernel.bind(self, each)]
        for term in terms:
            term.jacobian = Jacobian(term.context.network, names)
        return terms

    def settings(self) -> dict[str, Any]:
        network = self.context.network
        return {
            "layers": self.layers and [network.name(layer) for layer in self.layers],  # type: ignore[arg-type]
            "checkpoints": [dict(network.weights)] if network.weights else None,
        }

    def _arguments(self) -> list[str]:
        layers = self.layers and [
            x if isinstance(x, str) else type(x).__name__ for x in self.layers
        ]
        checkpoints = [f"checkpoints=<{len(self.checkpoints)}>"] if self.checkpoints else []
        return [f"layers={layers or 'all'}", *checkpoints]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._arguments())})"

"""Kernels on one layer's activations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..gradients import Features, Jacobian, Outer, Trace, normalised
from ..problem import Batch, Layer, Problem, capture, only_call
from ..tensors import at_least_single, close, rows
from .base import Kernel, Traced
from .tangent import JacobianKernel


class LastLayer(JacobianKernel):
    """`K(x, z) = (φ(x)·φ(z) + 1) I`, with the 1 only where the last layer has a bias.

    `φ` is what enters the layer that runs last. This is the tangent kernel of that layer alone,
    which is how it extends to pooled, tied or log-softmax outputs.

    Args:
        layer: Another layer, by name or as a module. `φ` is then that layer's flattened output,
            and `neighbors` ranks by its cosine, as Captum's `SimilarityInfluence` does.
    """

    def __init__(self, layer: Layer | None = None) -> None:
        self.layer = layer

    def bind(self, problem: Problem) -> Kernel:
        network = problem.network
        floating = [name for name, p in network.named.items() if p.is_floating_point()]
        with Jacobian(network, floating).graph(problem.probe.batch) as graph:
            names = graph.last_layer([name for name in floating if network.named[name].ndim > 1])
        if self.layer is not None:
            own = {id(parameter) for parameter in network.module(self.layer).parameters()}
            if not own or not own <= {id(network.named[name]) for name in names}:
                return Activations(self.layer).bind(problem)
            names = [name for name in names if id(network.named[name]) in own]
        bound: Any = super().bind(problem)
        bound.jacobian = Jacobian(network, names)
        return bound

    def head_features(self, batch: Batch) -> Tensor | None:
        with self.trace(batch) as trace:
            v = torch.linspace(2, 1, trace.outputs[0].numel()).div(2).to(trace.outputs)
            v = at_least_single(v.expand(len(trace.outputs), -1))
            factors = trace.features(v).factors
        columns = []
        for _, factor in sorted(factors.items()):
            if type(factor) is Outer and factor.positions == 1 and close(factor.left[:, 0], v):
                columns.append(factor.right)
            elif factor.shape[1] == 1 and close(factor.dense()[..., 0], v):
                columns.append(torch.ones_like(v[:, :1, None]))
            else:
                return None
        return torch.cat(columns, 2)

    def settings(self) -> dict[str, Any]:
        return {"layer": None if self.layer is None else self.context.network.name(self.layer)}

    def __repr__(self) -> str:
        return "LastLayer()" if self.layer is None else f"LastLayer({self.layer!r})"


class Activations(Traced):
    """`K(x, z) = (φ(x)·φ(z)) I`, with `φ` a layer's flattened output, or its input."""

    def __init__(self, layer: Layer, inputs: bool = False) -> None:
        self.layer, self.inputs = layer, inputs

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        outputs, values = self._run(batch)

        def features(v: Tensor) -> Features:
            v, scale = normalised(self.context.network.by_outputs(rows(v)))
            return Features({"activations": Outer(v.to(values)[:, None], values)}, scale)

        yield Trace(outputs, features)

    def head_features(self, batch: Batch) -> Tensor:
        return self._run(batch)[1]

    def settings(self) -> dict[str, Any]:
        return {"layer": self.context.network.name(self.layer), "inputs": self.inputs}

    def _run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        module = self.context.network.module(self.layer)
        with capture(module) as calls:
            outputs = self.context.network(batch)
        inputs, output = only_call(calls, module)
        values = at_least_single(inputs[0] if self.inputs else output)
        if len(outputs) > 1 and len(values) != len(outputs):
            raise InputError(
                f"The layer {self.layer!r} has activations of shape {tuple(values.shape)} for "
                f"{len(outputs)} examples; expected the batch axis first. Choose another layer."
            )
        return outputs, values.reshape(len(outputs), 1, -1)

"""Per-example gradients by parameters that no rule covers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from ..problem import Batch, Network
from ..tensors import close

type Gradients = dict[str, Tensor]


class GeneralRoute:
    """Takes the fastest of three ways that agrees with the slowest, which is always right."""

    def __init__(self, network: Network, forward: Callable[..., Tensor]) -> None:
        self.network, self.forward = network, forward
        self._chosen: dict[tuple[str, ...], str | None] = {}

    def __call__(self, names: Sequence[str], batch: Batch, outputs: Tensor, v: Tensor) -> Gradients:
        """The gradients of `v[i] · outputs[i]`, each (examples, *parameter shape)."""
        if len(outputs) > 1:
            if (key := tuple(names)) not in self._chosen:
                self._chosen[key] = self._choose(names, batch, outputs, v)
            if (way := self._chosen[key]) is not None:
                return getattr(self, way)(names, batch, v)
        return self._masked(names, outputs, v, range(len(outputs)))

    def _choose(self, names: Sequence[str], batch: Batch, outputs: Tensor, v: Tensor) -> str | None:
        v = torch.linspace(-1, 2, v.numel(), device=v.device).to(v).view_as(v).sin()
        expected = self._masked(names, outputs, v, [0, 1])
        reads_labels = self.network.readout is not None or self.network.decodes
        for way in ("_vectorised", "_looped")[reads_labels:]:
            with suppress(Exception):  # vmap has many limits, and not every batch can be cut
                found = getattr(self, way)(names, batch[:2], v[:2])
                if all(close(found[name], expected[name]) for name in names):
                    return way
        return None

    def _gradients(self, names: Sequence[str], pairs: Iterable[tuple[Tensor, Tensor]]) -> Gradients:
        parameters = [self.network.named[name] for name in names]
        each = [
            torch.autograd.grad(outputs, parameters, v, retain_graph=True, materialize_grads=True)
            for outputs, v in pairs
        ]
        return {
            n: torch.stack([g.to_dense() for g in found]) for n, found in zip(names, zip(*each))
        }

    def _masked(
        self, names: Sequence[str], outputs: Tensor, v: Tensor, examples: Sequence[int]
    ) -> Gradients:
        """One backward pass over the whole batch per example."""

        def pair(i: int) -> tuple[Tensor, Tensor]:
            masked = torch.zeros_like(v)
            masked[i] = v[i]
            return outputs, masked

        return self._gradients(names, map(pair, examples))

    def _looped(self, names: Sequence[str], batch: Batch, v: Tensor) -> Gradients:
        """A forward and a backward pass per example."""
        with torch.enable_grad():
            pairs = ((self.forward(one), w[None]) for one, w in zip(batch.split(1), v))
            return self._gradients(names, pairs)

    def _vectorised(self, names: Sequence[str], batch: Batch, v: Tensor) -> Gradients:
        """The loop of `_looped`, under `torch.vmap`."""
        batch, module = self.network.place(batch), nn.ModuleDict({"model": self.network.model})
        module.forward = partial(self.forward, place=False)
        tensors = batch.tensors()
        axes = [0 if tensor.shape[:1] == (len(batch),) else None for tensor in tensors]

        def output(parameters: Gradients, tensors: list[Tensor], w: Tensor) -> Tensor:
            own = (tensor if axis is None else tensor[None] for tensor, axis in zip(tensors, axes))
            one = batch[:1].map(lambda _: next(own))
            return (torch.func.functional_call(module, parameters, (one,)) * w).sum()

        parameters = {f"model.{name}": self.network.named[name].detach() for name in names}
        with torch.no_grad():
            found = torch.vmap(torch.func.grad(output), (None, axes, 0))(parameters, tensors, v)
        return dict(zip(names, found.values()))

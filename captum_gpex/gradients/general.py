"""Per-example gradients by parameters that no rule covers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..problem.batch import Batch
from ..problem.network import Network
from ..tensors import close

Gradients = dict[str, Tensor]


class GeneralRoute:
    """Takes the fastest of three ways that agrees with the slowest, which is always right."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[str, ...], Callable[..., Gradients] | None] = {}

    def __call__(
        self, network: Network, names: Sequence[str], batch: Batch, outputs: Tensor, v: Tensor
    ) -> Gradients:
        """The gradients of `v[i] · outputs[i]`, each (examples, *parameter shape)."""
        key, examples = tuple(names), range(len(outputs))
        if len(outputs) > 1:
            if key not in self._chosen:
                self._chosen[key] = _choose(network, names, batch, outputs, v)
            if (way := self._chosen[key]) is not None:
                return way(network, names, batch, v)
        return _masked(network, names, outputs, v, examples)


def _choose(
    network: Network, names: Sequence[str], batch: Batch, outputs: Tensor, v: Tensor
) -> Callable[..., Gradients] | None:
    v = torch.linspace(-1, 2, v.numel(), device=v.device).to(v).view_as(v).sin()
    expected = _masked(network, names, outputs, v, [0, 1])
    for way in (_vectorised, _looped):
        try:
            found = way(network, names, batch[:2], v[:2])
        except Exception:  # vmap has many limits, and not every batch can be cut into examples
            continue
        if all(close(found[name], expected[name]) for name in names):
            return way
    return None


def _gradients(network: Network, names: Sequence[str], pairs: list | map) -> Gradients:
    parameters = [network.named[name] for name in names]
    each = [
        torch.autograd.grad(outputs, parameters, v, retain_graph=True, materialize_grads=True)
        for outputs, v in pairs
    ]
    return {
        name: torch.stack([g.to_dense() for g in found]) for name, found in zip(names, zip(*each))
    }


def _masked(
    network: Network, names: Sequence[str], outputs: Tensor, v: Tensor, examples: Sequence[int]
) -> Gradients:
    """One backward pass over the whole batch per example."""

    def pair(i: int) -> tuple[Tensor, Tensor]:
        masked = torch.zeros_like(v)
        masked[i] = v[i]
        return outputs, masked

    return _gradients(network, names, map(pair, examples))


def _looped(network: Network, names: Sequence[str], batch: Batch, v: Tensor) -> Gradients:
    """A forward and a backward pass per example."""
    with torch.enable_grad():
        pairs = map(lambda one, w: (network.forward(one), w[None]), batch.split(1), v)
        return _gradients(network, names, pairs)


class _Forward(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.network = network.model, network

    def forward(self, batch: Batch) -> Tensor:
        return self.network.forward(batch, place=False)


def _vectorised(network: Network, names: Sequence[str], batch: Batch, v: Tensor) -> Gradients:
    """The loop of `_looped`, under `torch.vmap`."""
    batch, module = network.place(batch), _Forward(network)
    tensors = batch.tensors()
    axes = [0 if tensor.shape[:1] == (len(batch),) else None for tensor in tensors]

    def output(parameters: Gradients, tensors: list[Tensor], w: Tensor) -> Tensor:
        own = (tensor if axis is None else tensor[None] for tensor, axis in zip(tensors, axes))
        one = batch[:1].map(lambda _: next(own))
        return (torch.func.functional_call(module, parameters, (one,)) * w).sum()

    parameters = {f"model.{name}": network.named[name].detach() for name in names}
    with torch.no_grad():
        found = torch.vmap(torch.func.grad(output), (None, axes, 0))(parameters, tensors, v)
    return dict(zip(names, found.values()))

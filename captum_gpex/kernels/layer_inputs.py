"""What enters each of a network's matrices, as a few numbers for each example or token."""

from __future__ import annotations

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..problem import Batch, Network, Problem, mask_of
from ..tensors import at_least_single, close

_MAP_NUMBERS = 1024  # to which a feature map is pooled, unless it has more channels
_WIDEST = 2**15, 2**12  # numbers of an example and of a token, beyond which every few layers count
_ROUNDING = 0.05  # what half precision can gather over many layers
_POOLS = {nn.Conv2d: F.adaptive_avg_pool2d, nn.Conv3d: F.adaptive_avg_pool3d}

# The layers' names and widths, and the examples' axis if they may share a pass.
type Layout = tuple[list[str], list[int], int | None]


class LayerInputs:
    """The input of each layer that holds a matrix, averaged over tokens or pooled to a grid.

    Args:
        by_token: Keep the positions apart, in the layers that have one for each label.
        share: Of the layers, counted from the input.
        layout: That of an earlier one, in place of what a few examples show.

    Attributes:
        widths: Of the parts of a unit's features, each of which is brought to the same size.
        bags: Which of those say only which tokens occur.
        together: Whether examples may share a pass. They may not where a layer's rows cannot be
            told apart, as in a mixture of experts.
    """

    kind: type[nn.Module] = nn.Module  # of the layers that count
    buckets = 2039  # among which a vocabulary is shared out

    def __init__(
        self,
        problem: Problem,
        by_token: bool = False,
        share: float = 1,
        layout: Layout | None = None,
    ) -> None:
        self.network, self.by_token = problem.network, by_token
        layers = _with_matrices(self.network)
        self.layers = {name: m for name, m in layers.items() if isinstance(m, self.kind)}
        self.names, self.widths, self.axis = self.layout = layout or self._layout(problem, share)
        self.together = self.axis is not None
        self.bags = [isinstance(self.layers[name], nn.Embedding) for name in self.names]

    def __call__(self, batch: Batch) -> Tensor:
        """The layers' inputs end to end: (examples, [tokens,] width)."""
        found = self._pooled(batch, (self.axis or 0) if len(batch) > 1 else 0)
        shape = batch.require_labels().shape if self.by_token else (len(batch),)
        zero = torch.zeros((), device=self.network.device)  # for a layer that did not run
        parts = (found.get(n, zero).expand(*shape, w) for n, w in zip(*self.layout[:2]))
        return torch.cat(list(parts), -1)

    def _layout(self, problem: Problem, share: float) -> Layout:
        train, batch = problem.train, problem.probe.batch
        alone = [self._pooled(train.read(at[None]), 0) for at in train.positions(batch.indices)]
        names = [name for name in alone[0] if all(name in each for each in alone[:2])]
        names = names[: math.ceil(share * len(names))]
        width = sum(alone[0][name].shape[-1] for name in names)
        names = names[:: max(1, math.ceil(width / _WIDEST[self.by_token]))]
        if not names:
            raise InputError(
                "No submodule of the model with a weight matrix was called on a tensor; expected "
                "layers such as nn.Linear or nn.Conv2d. Build the model from such modules."
            )

        def holds(axis: int) -> bool:
            found = self._pooled(batch, axis)
            pairs = ((i, own.get(n), found.get(n)) for i, own in enumerate(alone) for n in names)
            return all(_is_row(*pair) for pair in pairs)

        axes = (0, 1) if len(batch) > 1 else ()
        return names, [alone[0][n].shape[-1] for n in names], next(filter(holds, axes), None)

    def _pooled(self, batch: Batch, axis: int) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        last: list[Any] = [None]

        def keep(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
            x = next(iter((*args, *kwargs.values())), None)
            # Attention's three projections, and an adapter, read the same tensor.
            if torch.is_tensor(x) and x is not last[0]:
                last[0] = x
                if (pooled := self._pool(layer, x, batch, axis)) is not None:
                    found.setdefault(name, pooled.to(self.network.device, torch.float32))

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hook = partial(keep, name)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            self.network(batch)
        return found

    def _pool(self, layer: nn.Module, x: Tensor, batch: Batch, axis: int) -> Tensor | None:
        pool = next((pool for kind, pool in _POOLS.items() if isinstance(layer, kind)), None)
        if isinstance(layer, nn.Embedding):
            x = x[..., None]
        elif x.is_floating_point():
            x = at_least_single(x)
        else:
            return None
        if pool is not None:
            side = max(1, int((_MAP_NUMBERS / x.shape[1]) ** (1 / (x.ndim - 2))))
            x = pool(x, side).flatten(1)
        elif isinstance(layer, nn.Conv1d):
            x = x.mT
        elif x.ndim > 2:
            x = x.movedim(axis, 0)
        if not x.numel() or x.shape[:-1].numel() % len(batch):
            return None
        x = x.reshape(len(batch), -1, x.shape[-1])
        apart = self.by_token and x.shape[:2] == batch.require_labels().shape
        mask = mask_of(batch)
        mask = torch.ones(x.shape[:2]) if mask is None or mask.shape != x.shape[:2] else mask
        if isinstance(layer, nn.Embedding):  # which tokens occur
            ids, size = x.long() % self.buckets, min(layer.num_embeddings, self.buckets)
            if apart:
                return F.one_hot(ids[..., 0], size)
            mean = x.new_zeros(len(x), size).scatter_reduce_(1, ids[..., 0], mask.to(x), "amax")
        elif apart:
            return x.clone()
        else:
            mean = (F.normalize(mask.to(x), 1)[:, None] @ x)[:, 0]
        return mean[:, None] if self.by_token else mean


def standardisation(sample: Tensor, widths: list[int], bags: list[bool]) -> tuple[Tensor, Tensor]:
    """The mean, and factors that give each layer one size. A rare token in a bag counts more."""
    scales = []
    for layer, bag in zip(sample.split(widths, 1), bags):
        weights = (len(layer) / (1 + layer.sum(0))).log() if bag else torch.ones_like(layer[0])
        spread = layer.var(0, correction=0) @ weights.square()
        varies = spread > 1e-10 * layer[0].square().sum()  # by more than rounding
        scales.append(torch.where(varies, spread.rsqrt(), 0) * weights)
    return sample.mean(0), torch.cat(scales)


def _with_matrices(network: Network) -> dict[str, nn.Module]:
    def has_matrix(layer: nn.Module) -> bool:
        own = any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
        return own or nn.utils.parametrize.is_parametrized(layer)

    modules = dict(network.model.named_modules())
    inner = ("lora_", "parametrizations")
    tables = [layer for layer in modules.values() if isinstance(layer, nn.Embedding)]
    others = sorted(tables, key=lambda table: table.num_embeddings)[:-1]  # of positions, say
    return {
        name: layer
        for name, layer in modules.items()
        if has_matrix(layer) and layer not in others and not any(part in name for part in inner)
    }


def _is_row(row: int, alone: Tensor | None, together: Tensor | None) -> bool:
    """Whether an example has the features in a batch that it has alone."""
    if alone is None or together is None or together.shape[-1] != alone.shape[-1]:
        return False
    return close(together[row : row + 1, : alone.shape[1]], alone, _ROUNDING)

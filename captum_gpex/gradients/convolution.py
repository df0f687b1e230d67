"""A convolution's per-example gradients, held as its inputs and its output gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .factors import Dense, Outer

_IN_CACHE = 4  # patches are cut in runs this much smaller than other temporaries


@dataclass(frozen=True)
class Geometry:
    """How a convolution slides its kernel."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int = 1

    def options(self) -> tuple[Any, ...]:
        """The trailing arguments of `torch.convolution`."""
        return self.stride, self.padding, self.dilation, False, [0] * len(self.kernel), self.groups

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        """The gradient by the weight, summed over the batch."""
        shape = (delta.shape[1], inputs.shape[1] // self.groups, *self.kernel)
        weight, wanted = delta.new_empty(1).expand(shape), (False, True, False)
        backward = torch.ops.aten.convolution_backward
        return backward(delta, inputs, weight, None, *self.options(), wanted)[1]

    def weight_gradients(self, delta: Tensor, inputs: Tensor) -> Dense:
        """Each example's, from one convolution that has groups for each."""
        each = replace(self, groups=len(delta) * self.groups)
        stacked = each.weight_gradient(delta.flatten(0, 1)[None], inputs.flatten(0, 1)[None])
        return Dense(stacked.unflatten(0, (len(delta), -1)))


class Convolution(Outer):
    """An `Outer` of output gradients and input patches, cut out only when needed. One group."""

    def __init__(self, delta: Tensor, inputs: Tensor, geometry: Geometry) -> None:
        self.delta, self.inputs, self.geometry = delta, inputs, geometry
        self.tensors, self.positions = (delta, inputs), math.prod(delta.shape[2:])
        self.shape = (delta.shape[1], inputs.shape[1] * math.prod(geometry.kernel))

    def __getitem__(self, index: Any) -> Convolution:
        return Convolution(self.delta[index], self.inputs[index], self.geometry)

    @property
    def left(self) -> Tensor:  # type: ignore[override]
        return self.delta.flatten(2).mT

    @property
    def right(self) -> Tensor:  # type: ignore[override]
        g, axes = self.geometry, len(self.geometry.kernel)
        patches = self.inputs.movedim(1, -1).contiguous()
        if any(g.padding):
            patches = F.pad(patches, [pad for pad in (0, *g.padding[::-1]) for _ in range(2)])
        for axis, (size, stride, gap) in enumerate(zip(g.kernel, g.stride, g.dilation)):
            patches = patches.unfold(1 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
        places, taps = range(1, 1 + axes), range(2 + axes, 2 + 2 * axes)
        if self.inputs.shape[1] < 3:  # the copy runs along whichever is long: rows or channels
            return (
                patches.permute(0, *taps, 1 + axes, *places)
                .reshape(len(self), -1, self.positions)
                .mT
            )
        return patches.movedim(1 + axes, -1).reshape(len(self), self.positions, -1)

    def dense(self) -> Tensor:
        return self.write(self.delta.new_empty(len(self), *self.shape))

    def write(self, target: Tensor) -> Tensor:
        start = 0
        for part in self.parts(_IN_CACHE * self.positions * self.shape[1]):
            Outer.write(part, target[start : (start := start + len(part))])
        return target

    def combine(self, weights: Tensor) -> Tensor:
        if len(weights) > 1:
            return super().combine(weights)
        delta = self.delta * weights.view(-1, *[1] * (self.delta.ndim - 1))
        return Dense(self.geometry.weight_gradient(delta, self.inputs)[None]).values

    def _by_tangent(self, values: Tensor) -> Tensor:
        if self.positions == 1:
            return super()._by_tangent(values)
        shape = (self.shape[0], self.inputs.shape[1], *self.geometry.kernel)
        weight = Dense(values).shaped(shape).flatten(0, 1)
        moved = torch.convolution(self.inputs, weight, None, *self.geometry.options())
        moved = moved.unflatten(1, (len(values), -1)).mul_(self.delta[:, None])
        return moved.sum(list(range(2, moved.ndim))).T

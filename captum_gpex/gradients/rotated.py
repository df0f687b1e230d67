"""Queries that a curvature has solved, kept in its eigenbasis where that is cheaper."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..tensors import turned, turned_both
from .factors import Dense, Factor, Outer


class Rotated(Factor):
    """`leftᵀ (weights ∘ G) right` for each matrix `G` of `core`. None changes nothing.

    Turning a query back takes two products of whole matrices. Turning an example's vectors instead
    is far less work, unless there are many more of those.

    Args:
        positions: About how many an example has.
    """

    def __init__(
        self,
        core: Factor,
        weights: Tensor | None,
        sides: tuple[Tensor | None, Tensor | None],
        positions: int,
    ) -> None:
        self.core, self.weights, self.sides, self.positions = core, weights, sides, positions
        height, width = (n if s is None else s.shape[1] for n, s in zip(core.shape, sides))
        self.shape, self.tensors = (height, width), core.tensors

    def __getitem__(self, index: Any) -> Rotated:
        return Rotated(self.core[index], self.weights, self.sides, self.positions)

    def between(self, left: Tensor | None, right: Tensor | None) -> Dense:
        """`left @ G @ rightᵀ` for each of the matrices, with sides as in `turned`."""
        sides = [
            given if own is None else own.T.contiguous() if given is None else given @ own.T
            for given, own in zip((left, right), self.sides)
        ]
        parts = self.parts(math.prod(self.core.shape))
        return Dense(torch.cat([turned_both(part.weighted(), *sides) for part in parts]))

    def weighted(self) -> Tensor:
        """The matrices in the eigenbasis."""
        return self.core.dense() if self.weights is None else self.core.dense().mul_(self.weights)

    def dense(self) -> Tensor:
        return self.between(None, None).values

    def squared_norms(self) -> Tensor:
        """With those of a bias that shares the basis."""
        parts = self.parts(math.prod(self.core.shape))
        return torch.cat([Dense(part.weighted()).squared_norms() for part in parts])

    def as_query(self) -> Factor:
        return self

    def written(self, examples: int, room: int) -> Factor:
        item = self.tensors[-1].element_size()
        turn = sum(side.numel() for side in self.sides if side is not None)
        back = sum(s.numel() * n for s, n in zip(self.sides, self.shape[::-1]) if s is not None)
        fits = 2 * len(self) * math.prod(self.shape) * item <= room
        if fits and len(self) * back < examples * self.positions * turn:
            return Dense(self.dense())
        if len(self) * math.prod(self.core.shape) * item <= room:
            return Rotated(Dense(self.weighted()), None, self.sides, self.positions)
        return self

    def against(self, examples: Factor) -> Tensor:
        left, right = self.sides
        if not isinstance(examples, Outer):
            parts = examples.parts(math.prod(self.shape))
            each = (Dense(turned_both(part.dense(), left, right)) for part in parts)
            core = Dense(self.weighted())
            return torch.cat([core.against(part) for part in each], 1)
        examples = Outer(turned(examples.left, left), turned(examples.right, right))
        if self.weights is None:
            return self.core.against(examples)
        return examples.by_strips(self.core, self.weights)

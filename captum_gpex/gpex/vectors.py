"""The vectors `u` of some examples, formed only for the heads that a call asks about."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..gradients import Dense, Factor

type Heads = Tensor | slice

ALL = slice(None)
_SPAN = 2**21  # numbers in the vectors of the heads that are worked on at once


def unit(vectors: Tensor, linear: bool = False) -> Tensor:
    """Vectors of length one. With `linear`, gradients treat the norm as fixed (equation S30)."""
    norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(1e-12)
    return vectors / (norm.detach() if linear else norm)


def spans(heads: int, each: int) -> list[slice]:
    """Runs of heads that are small to work on, at `each` numbers a head."""
    size = max(1, _SPAN // max(each, 1))
    return [slice(start, start + size) for start in range(0, heads, size)]


class Vectors:
    """`u_h = (own_h, shared)`, with the explained outputs. This class holds all of them as given.

    Attributes:
        tensors: All that it holds, each with one row per example.
        shape: (heads, dim).
    """

    def __init__(self, outputs: Tensor, u: Tensor) -> None:
        self.tensors: tuple[Tensor, ...] = outputs, u
        self.shape = u.shape[1], u.shape[2]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> Self:
        other = copy.copy(self)
        other.tensors = tuple(tensor[index] for tensor in self.tensors)
        return other

    def outputs(self, heads: Heads = ALL) -> Tensor:
        """(examples, heads)."""
        return self.tensors[0][:, heads]

    def own(self, heads: Heads = ALL) -> Tensor:
        """(examples, heads, any)."""
        return self.tensors[1][:, heads]

    @property
    def shared(self) -> Tensor:
        """(examples, the rest of `dim`)."""
        return self.tensors[1][:, 0, :0]

    def u(self, heads: Heads = ALL) -> Tensor:
        """(examples, heads, dim)."""
        own = self.own(heads)
        return torch.cat([own, self.shared[:, None].expand(-1, own.shape[1], -1)], 2)

    def directions(self, heads: Tensor, linear: bool = False) -> Tensor:
        """`u / ‖u‖` of each example under its own head, or of one example under each of these."""
        distinct, places = heads.unique(return_inverse=True)
        examples = torch.arange(len(self), device=heads.device).expand(len(heads))
        own = self.own(distinct)[examples, places]
        return unit(torch.cat([own, self.shared[examples]], 1), linear)

    def evidence(self, head: Tensor) -> Tensor:
        """`u` under one head, with no part scaled to a fixed length where that can be undone."""
        return self.u(head[None])[:, 0]

    def products(self, others: Tensor, heads: Tensor, cosine: bool = False) -> Tensor:
        """`others[j] · u_heads[j]` for every example: (others, examples). `heads` are sorted."""
        distinct, counts = heads.unique_consecutive(return_counts=True)
        own, shared, sizes = self.own(distinct).transpose(0, 1), self.shared, counts.tolist()
        first, rest = others.split([own.shape[2], shared.shape[1]], 1)
        products, squares = rest @ shared.T, shared.square().sum(1)
        for part, vectors, u in zip(products.split(sizes), first.split(sizes), own):
            part.addmm_(vectors, u.T)
            if cosine:
                part.mul_((squares + u.square().sum(1)).rsqrt_())
        return products


class Weighted(Factor):
    """`v_h u_h` for each head, with `u` kept apart: one store serves scores and neighbours.

    With `prior`, each head has one more column, through which the prior's mean enters the scores.
    """

    def __init__(self, vectors: Vectors, v: Tensor, prior: bool) -> None:
        self.vectors, self.v, self.prior = vectors, v, prior
        self.shape = vectors.shape[0], vectors.shape[1] + prior

    @property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.v, *self.vectors.tensors

    def __getitem__(self, index: Any) -> Self:
        other = copy.copy(self)
        other.vectors, other.v = self.vectors[index], self.v[index]
        return other

    def weights(self, heads: Heads = ALL) -> Tensor:
        """What multiplies `u`, (examples, heads)."""
        return self.v[:, heads]

    def last(self, heads: Heads = ALL) -> Tensor:
        """The prior's column."""
        return self.weights(heads)

    def dense(self) -> Tensor:
        values = self.vectors.u().mul_(self.weights()[..., None])
        return torch.cat([values, self.last()[..., None]], 2) if self.prior else values

    def compact(self) -> Self:
        return self

    def inner(self, query: Factor) -> Tensor:
        if not isinstance(query, Asked) or query.pairs is None:
            return super().inner(query)
        heads, queries = query.pairs
        values = query.values[queries, heads]
        scores = self.vectors.products(values[:, : self.vectors.shape[1]], heads)
        scores.mul_(self.weights(heads).T)
        if self.prior:
            scores.addcmul_(values[:, -1:], self.last(heads).T)
        return scores.new_zeros(len(query), len(self)).index_add_(0, queries, scores)


class Observations(Weighted):
    """The inducing points, weighted by their own outputs less the prior's mean.

    Args:
        marks: 1 for an inducing point and 0 for any other example, (examples, 1).
        limits: The prior's mean, and the least and the greatest weight; each (heads,).
    """

    def __init__(self, vectors: Vectors, marks: Tensor, prior: bool, limits: Sequence[Tensor]):
        super().__init__(vectors, marks, prior)
        self.limits = limits

    def weights(self, heads: Heads = ALL) -> Tensor:
        mean, *bounds = (limit[heads] for limit in self.limits)
        values = self.vectors.outputs(heads) - mean
        return (values.clamp(*bounds) if bounds else values).mul_(self.v)

    def last(self, heads: Heads = ALL) -> Tensor:
        return self.v * self.limits[0][heads]


class Asked(Dense):
    """Queries, which know whether they ask about a few heads only."""

    @cached_property
    def pairs(self) -> tuple[Tensor, Tensor] | None:
        """Each head and query that is not zero, by head; None if a query has more than two."""
        heads, queries = self.values.any(2).T.nonzero().T
        return (heads, queries) if 0 < len(heads) <= 2 * len(self) else None

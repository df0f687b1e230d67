"""One parameter's per-example gradients, in whichever form is cheapest to hold and multiply.

A parameter is seen as a matrix: its first axis by all the others, with the second of them last.
A convolution's input channels then lie side by side, which is how patches are cut fastest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import product

_SCRATCH = 2**22  # elements of one temporary on a CPU: small ones are reused, large ones fault in
LARGE = (
    2**17
)  # entries of a matrix that is formed only where that saves memory or a strip at a time
FEW = 4  # queries, up to which reading the examples takes longer than multiplying them
GROUP = 128  # queries whose embedding gradients share a table of the rows that they use


class Factor:
    """A matrix per example. `dense` defines it; subclasses give shortcuts that never form it."""

    shape: tuple[int, int]
    tensors: tuple[Tensor, ...]

    def __len__(self) -> int:
        return self.tensors[0].shape[0]

    def __getitem__(self, index: Any) -> Factor:
        raise NotImplementedError

    def dense(self) -> Tensor:
        """The matrices, (examples, *shape)."""
        raise NotImplementedError

    def shaped(self, shape: Sequence[int]) -> Tensor:
        """`dense` in a parameter's own shape, (examples, *shape)."""
        values = self.dense().reshape(len(self), *shape[:1], *shape[2:], *shape[1:2])
        return values.movedim(-1, 2) if len(shape) > 2 else values

    def write(self, target: Tensor) -> Tensor:
        """`dense`, into a given tensor."""
        return target.copy_(self.dense())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def compact(self) -> Factor:
        """The form to keep, or to score many queries against."""
        return Dense(self.dense()) if len(self) * math.prod(self.shape) <= self._numel() else self

    def as_query(self) -> Factor:
        """The form to score many examples against."""
        return Dense(self.dense())

    def written(self, examples: int, room: int) -> Factor:
        """A query in the form that is fastest for that many examples, within `room` more bytes."""
        return self

    def query_elements(self) -> int:
        """The numbers that one example takes in that form."""
        return math.prod(self.shape)

    def product_cost(self) -> int:
        """The multiplications in the product of two examples."""
        return math.prod(self.shape)

    def inner(self, query: Factor) -> Tensor:
        """Frobenius products with the rows of `query.as_query()`, (queries, examples)."""
        query = query if isinstance(query, Dense) else Dense(query.dense())
        flat, size = query.values.flatten(1), len(query.workspace)
        parts = (self[start : start + size] for start in range(0, len(self), size))
        matrices = (part.write(query.workspace[: len(part)]) for part in parts)
        return torch.cat([product(flat, each.flatten(1)) for each in matrices], 1)

    def against(self, examples: Factor) -> Tensor:
        """`examples.inner(self)`, for a form of query that has no shorter way of its own."""
        return examples.inner(self)

    def squared_norms(self) -> Tensor:
        """(examples,)."""
        parts = self.parts(math.prod(self.shape))
        return torch.cat([torch.linalg.vector_norm(p.dense(), dim=(1, 2)) for p in parts]) ** 2

    def combine(self, weights: Tensor) -> Tensor:
        """`weights @ matrices` for weights (sums, examples): (sums, *shape)."""
        total, start = weights.new_zeros(len(weights), math.prod(self.shape)), 0
        for part in self.parts(math.prod(self.shape)):
            total.addmm_(weights[:, start : start + len(part)], part.dense().flatten(1))
            start += len(part)
        return total.unflatten(1, self.shape)

    def parts(self, elements: int) -> Iterator[Any]:
        """Runs of examples small enough for a temporary of `elements` each."""
        size = max(1, _scratch(self.tensors[0]) // max(elements, 1))
        if size >= len(self):
            return iter([self])
        size = math.ceil(len(self) / math.ceil(len(self) / size))
        return (self[start : start + size] for start in range(0, len(self), size))

    def _numel(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)


class Dense(Factor):
    """The matrices themselves, given as such or in the parameter's shape."""

    def __init__(self, values: Tensor) -> None:
        values = values.movedim(2, -1) if values.ndim > 3 else values
        rows = values.shape[1] if values.ndim > 1 else 1
        self.values = values.reshape(values.shape[0], rows, -1)
        self.shape, self.tensors = (rows, self.values.shape[2]), (self.values,)

    def __getitem__(self, index: Any) -> Dense:
        return Dense(self.values[index])

    def dense(self) -> Tensor:
        return self.values

    def compact(self) -> Dense:
        return self

    as_query = compact

    def inner(self, query: Factor) -> Tensor:
        asked, own = query.dense().flatten(1), self.values.flatten(1)
        if own.dtype != torch.float16:
            return product(asked, own)
        if len(asked) > FEW:  # an index's rows; both sides have unit length
            return product(asked, own.to(asked.dtype))
        return torch.stack([own @ row for row in asked.half()]).to(asked.dtype)

    @cached_property
    def workspace(self) -> Tensor:
        """Room for the matrices of the examples that these queries meet, used again and again."""
        size = max(min(len(self), 64), min(256, _SCRATCH // math.prod(self.shape)))
        return self.values.new_empty(size, *self.shape)

    def parts(self, elements: int) -> Iterator[Any]:
        return iter([self]) if elements <= math.prod(self.shape) else super().parts(elements)

    @cached_property
    def by_entry(self) -> Tensor:
        """(entries, examples), the layout in which `Lookup` gathers from queries."""
        return self.values.flatten(1).T.contiguous()


class Outer(Factor):
    """`Σ_t left_t right_tᵀ` over positions, from factors (examples, positions, width)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right, self.tensors = left, right, (left, right)
        self.shape, self.positions = (left.shape[2], right.shape[2]), left.shape[1]

    def __getitem__(self, index: Any) -> Outer:
        return Outer(self.left[index], self.right[index])

    def dense(self) -> Tensor:
        if self.positions == 1:
            return self.left.mT * self.right
        return self.left.mT @ self.right

    def write(self, target: Tensor) -> Tensor:
        return torch.bmm(self.left.mT, self.right, out=target)

    def as_query(self) -> Factor:
        if self._stays_thin():
            return Outer(self.left.contiguous(), self.right.contiguous())
        return super().as_query()

    def written(self, examples: int, room: int) -> Factor:
        more = len(self) * math.prod(self.shape) * self.left.element_size() - self.nbytes
        return self if self._pairs_pay(self.positions) or more > room else Dense(self.dense())

    def query_elements(self) -> int:
        return self.positions * sum(self.shape) if self._stays_thin() else super().query_elements()

    def product_cost(self) -> int:
        return min(self.positions**2 * sum(self.shape), math.prod(self.shape))

    def inner(self, query: Factor) -> Tensor:
        if isinstance(query, Lookup):
            return query.inner(self).T
        if isinstance(query, Outer) and self._pairs_pay(query.positions, margin=4):
            pairs = len(query) * query.positions * self.positions
            parts = self.parts(max(pairs, self.positions * self.shape[1]))
            return torch.cat([part._by_pairs(query) for part in parts], 1)
        if type(self) is Outer and self.positions > 1 and math.prod(self.shape) > LARGE:
            return self.by_strips(query)
        if self.positions == 1 or len(query) <= 2:
            values = query.dense()
            parts = self.parts(len(query) * self.positions * self.shape[0])
            return torch.cat([part._by_tangent(values) for part in parts], 1)
        return super().inner(query)

    def squared_norms(self) -> Tensor:
        if self.positions * sum(self.shape) > math.prod(self.shape):
            return super().squared_norms()
        left, right = self.left, self.right
        return ((left @ left.mT) * (right @ right.mT)).sum((1, 2)).clamp(min=0)

    def combine(self, weights: Tensor) -> Tensor:
        if self.positions > 1 and len(weights) > 1:
            return super().combine(weights)
        left, right = self.left.permute(2, 0, 1), self.right.flatten(0, 1).T.contiguous()
        runs = weights.split(max(1, _scratch(left) // left.numel()))
        sums = [
            product((run[:, None, :, None] * left).flatten(2).flatten(0, 1), right) for run in runs
        ]
        return torch.cat(sums).view(len(weights), *self.shape)

    def _stays_thin(self) -> bool:
        """Whether a query keeps this form: for speed, or so that many can share a pass."""
        small = 2 * self.positions * sum(self.shape) < math.prod(self.shape)
        large = type(self) is Outer and math.prod(self.shape) > LARGE
        return self._pairs_pay(self.positions) or (large and small)

    def by_strips(self, query: Factor, weights: Tensor | None = None) -> Tensor:
        """The products of the matrices, formed a few rows at a time, with `weights` by entry."""
        height = max(16, _scratch(self.left) // ((len(self) + len(query)) * self.shape[1]))
        query = query if type(query) is Outer else Dense(query.dense())
        total: Any = 0
        for start in range(0, self.shape[0], height):
            strip = slice(start, start + height)
            own, other = (
                f.left[..., strip].mT @ f.right if isinstance(f, Outer) else f.dense()[:, strip]
                for f in (self, query)
            )
            own = own if weights is None else own.mul_(weights[strip])
            total = total + product(other.flatten(1), own.flatten(1))
        return total

    def _pairs_pay(self, positions: int, margin: float = 1) -> bool:
        cost = positions * self.positions * sum(self.shape)
        return positions * self.positions == 1 or cost < margin * math.prod(self.shape)

    def _by_pairs(self, query: Outer) -> Tensor:
        """`Σ_st (left_s·left_t)(right_s·right_t)`."""
        pairs = product(query.left.flatten(0, 1), self.left.flatten(0, 1))
        pairs *= product(query.right.flatten(0, 1), self.right.flatten(0, 1))
        if query.positions * self.positions == 1:
            return pairs
        return (
            pairs.view(len(query), query.positions, -1).sum(1).unflatten(1, (len(self), -1)).sum(2)
        )

    def _by_tangent(self, values: Tensor) -> Tensor:
        """`Σ_t left_tᵀ W right_t`: the layer run with each query's matrix as its weight."""
        moved = product(self.right.flatten(0, 1), values.flatten(0, 1))
        moved = moved.view(len(self), self.positions, len(values), -1)
        return (moved @ self.left[..., None]).sum((1, 3)).T


class Lookup(Factor):
    """A table that is zero but for `values` (examples, positions, width) added to rows `index`."""

    def __init__(self, index: Tensor, values: Tensor, height: int) -> None:
        self.index, self.values, self.tensors = index, values, (index, values)
        self.shape = (height, values.shape[2])

    def __getitem__(self, index: Any) -> Lookup:
        return Lookup(self.index[index], self.values[index], self.shape[0])

    def dense(self) -> Tensor:
        table = self.values.new_zeros(len(self), *self.shape)
        return table.scatter_add_(1, self.index[..., None].expand_as(self.values), self.values)

    def as_query(self) -> Factor:
        return self

    def query_elements(self) -> int:
        return min(self.shape[0], GROUP * self.index.shape[1]) * self.shape[1]  # see `used`

    def product_cost(self) -> int:
        return self.index.shape[1] * self.shape[1]

    @cached_property
    def used(self) -> list[tuple[Tensor, Tensor]]:
        """For each group of examples: every row's place among those that the group uses (0 if
        unused), and the tables of those rows, `by_entry`."""
        groups = []
        for index, values in zip(self.index.split(GROUP), self.values.split(GROUP)):
            rows, places = index.unique(return_inverse=True)
            place = index.new_zeros(self.shape[0])
            place[rows] = torch.arange(1, len(rows) + 1, device=rows.device)
            groups.append(
                (place, Dense(Lookup(places + 1, values, len(rows) + 1).dense()).by_entry)
            )
        return groups

    def inner(self, query: Factor) -> Tensor:
        if isinstance(query, Lookup):
            return torch.cat(
                [self._gather(place[self.index], table) for place, table in query.used]
            )
        if isinstance(query, Outer):
            return self.by_pairs(query)
        query = query if isinstance(query, Dense) else Dense(query.dense())
        return self._gather(self.index, query.by_entry)

    def by_pairs(self, query: Factor) -> Tensor:
        """`inner` with no table at all, which pays where the model is far larger than a row."""
        found = []
        for part in self.parts(len(query) * self.index.shape[1] * self.shape[1]):
            index, values = part.index.flatten(), part.values.flatten(0, 1)
            if isinstance(query, Lookup):
                left, right = query.index[..., None] == index, query.values
            elif isinstance(query, Outer):
                left, right = query.left[..., index], query.right
            else:
                left, right = (query.dense()[:, index] * values).sum(2)[:, None], None
            if right is not None:
                left = left * product(right.flatten(0, 1), values).view(left.shape)
            found.append(left.sum(1).unflatten(1, (len(part), -1)).sum(2))
        return torch.cat(found, 1)

    def _gather(self, index: Tensor, table: Tensor) -> Tensor:
        width = self.shape[1]
        if table.shape[1] <= FEW:
            table = table.view(-1, width, table.shape[1])
            # Row 0 of a query's `used` table is zero, and stands for most tokens.
            at = (index.flatten() + table[0].any()).nonzero()[:, 0]
            examples = at // index.shape[1]
            values = self.values.flatten(0, 1).index_select(0, at).to(table.dtype)
            parts = (table.index_select(0, index.flatten()[at]) * values[..., None]).sum(1)
            return table.new_zeros(len(self), table.shape[2]).index_add_(0, examples, parts).T
        entries = (index[..., None] * width + torch.arange(width, device=index.device)).flatten(1)
        weights = self.values.flatten(1).to(table.dtype)
        return F.embedding_bag(entries, table, mode="sum", per_sample_weights=weights).T

    def merged(self) -> Tensor:
        """`values` with each example's repeats of a row moved to one position, zero at the rest."""
        order = self.index.sort(1)
        first = order.indices.gather(1, torch.searchsorted(order.values, self.index.contiguous()))
        return Lookup(first, self.values, self.index.shape[1]).dense()

    def squared_norms(self) -> Tensor:
        return self.merged().square().sum((1, 2))

    def combine(self, weights: Tensor) -> Tensor:
        total = self.values.new_zeros(len(weights), *self.shape)
        for table, row in zip(total, weights):
            values = (self.values * row[:, None, None]).flatten(0, 1)
            table.index_add_(0, self.index.flatten(), values)
        return total


class Tied(Factor):
    """The sum for a table that is also a language model's last layer."""

    def __init__(self, head: Outer, table: Lookup) -> None:
        self.head, self.table, self.terms = head, table, (head, table)
        self.shape, self.tensors = head.shape, (*table.tensors, *head.tensors)

    def __getitem__(self, index: Any) -> Tied:
        return Tied(self.head[index], self.table[index])

    def dense(self) -> Tensor:
        index = self.table.index[..., None].expand_as(self.table.values)
        return self.head.dense().scatter_add_(1, index, self.table.values)

    def as_query(self) -> Factor:
        return Tied(Outer(*(t.contiguous() for t in self.head.tensors)), self.table)

    def query_elements(self) -> int:
        return self._numel() // len(self)

    def product_cost(self) -> int:
        return self.head.product_cost()

    def inner(self, query: Factor) -> Tensor:
        if isinstance(query, Tied):
            return query.against(self)
        if isinstance(query, Lookup):
            return query.by_pairs(self.head).T + self.table.by_pairs(query)
        return self.head.inner(query) + self.table.by_pairs(query)

    def against(self, examples: Factor) -> Tensor:
        if isinstance(examples, Dense):
            return self.inner(examples).T
        return examples.inner(self.head) + examples.inner(self.table)

    def squared_norms(self) -> Tensor:
        mixed = [self.table[i : i + 1].by_pairs(self.head[i : i + 1]) for i in range(len(self))]
        return self.head.squared_norms() + self.table.squared_norms() + 2 * torch.cat(mixed)[:, 0]

    def combine(self, weights: Tensor) -> Tensor:
        return self.head.combine(weights).add_(self.table.combine(weights))


def as_lookup(factor: Factor) -> Lookup:
    """The same matrices as a `Lookup`, of all their rows unless they are one already."""
    if isinstance(factor, Lookup):
        return factor
    values = factor.dense()
    index = torch.arange(values.shape[1], device=values.device).expand(values.shape[:2])
    return Lookup(index, values, values.shape[1])


def is_smaller(factor: Factor) -> bool:
    """Whether it is an `Outer` whose vectors hold fewer numbers than its matrices."""
    return isinstance(factor, Outer) and factor.positions * sum(factor.shape) < math.prod(
        factor.shape
    )


def _scratch(like: Tensor) -> int:
    return _SCRATCH if like.is_cpu else 16 * _SCRATCH


def add(factors: Sequence[Factor]) -> Factor:
    """The sum of the same examples' gradients from several uses of a parameter."""
    heads, tables = ([f for f in factors if type(f) is kind] for kind in (Outer, Lookup))
    if heads and tables and len(heads + tables) == len(factors):
        tied = Tied(add(heads), add(tables))  # type: ignore[arg-type]
        return tied.compact() if math.prod(tied.shape) > LARGE else Dense(tied.dense())
    return factors[0] if len(factors) == 1 else _join(factors, dim=1)


def weighted(factors: Sequence[Factor], weights: Sequence[Tensor]) -> Factor:
    """The sum of the same examples' matrices, each with a weight for every example."""
    first, pairs = factors[0], [*zip(factors, weights)]

    def times(values: Tensor, weight: Tensor) -> Tensor:
        return values * weight.to(values)[:, None, None]

    if all(type(factor) is Outer for factor in factors):
        return _join([Outer(times(f.left, w), f.right) for f, w in pairs], 1)  # type: ignore[attr-defined]
    if isinstance(first, Lookup) and all(isinstance(factor, Lookup) for factor in factors):
        parts = [Lookup(f.tensors[0], times(f.tensors[1], w), first.shape[0]) for f, w in pairs]
        if not all(part.index.equal(first.index) for part in parts):
            return _join(parts, 1)
        return Lookup(first.index, sum(part.values for part in parts), first.shape[0])  # type: ignore[arg-type]
    total = times(first.dense(), weights[0])
    for factor, weight in pairs[1:]:
        total.addcmul_(factor.dense(), weight.to(total)[:, None, None])
    return Dense(total)


def concatenate(factors: Sequence[Factor], thin: bool = False) -> Factor:
    """The examples of all `factors`, in order, in the form of `as_query` or if `thin` a smaller."""
    if thin and all(map(is_smaller, factors)):
        return _join(factors, dim=0)
    if len(factors) == 1:
        return factors[0].as_query()
    if all(isinstance(f, Lookup) or f.query_elements() != math.prod(f.shape) for f in factors):
        return _join(factors, dim=0)
    sizes = [len(factor) for factor in factors]
    values = factors[0].tensors[-1].new_empty(sum(sizes), *factors[0].shape)
    for factor, target in zip(factors, values.split(sizes)):
        factor.write(target)
    return Dense(values)


def _join(factors: Sequence[Any], dim: int) -> Factor:
    def joined(name: str) -> Tensor:
        parts = [getattr(factor, name) for factor in factors]
        if dim == 0:  # positions of zeros add nothing
            most = max(part.shape[1] for part in parts)
            parts = [F.pad(p, (0, 0) * (p.ndim - 2) + (0, most - p.shape[1])) for p in parts]
        return torch.cat(parts, dim)

    if all(isinstance(factor, Tied) for factor in factors):
        return Tied(*(_join(terms, dim) for terms in zip(*(f.terms for f in factors))))  # type: ignore[arg-type]
    if all(isinstance(factor, Outer) for factor in factors):
        return Outer(joined("left"), joined("right"))
    if all(isinstance(factor, Lookup) for factor in factors):
        return Lookup(joined("index"), joined("values"), factors[0].shape[0])
    values = [factor.dense() for factor in factors]
    return Dense(sum(values[1:], values[0]) if dim else torch.cat(values))

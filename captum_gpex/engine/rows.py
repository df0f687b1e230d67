"""The rows of an index: each term's features, projected, at unit length and in half precision."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..gradients import Dense, Factor, Features, Lookup, Shapes
from ..gradients.factors import as_lookup
from ..gradients.projection import Side, is_table, kept_shape, projected
from ..kernels import Kernel
from ..tensors import seeded, wide
from .engine import Engine
from .term import Block

_EXAMPLES, _QUERIES = 24, 8  # in the samples to which a projection is fitted
_TASK = "Fitting the projection"
_DENSE = ""  # the name of a row's part that holds all matrices but the tables

type Fitted = list[dict[str, Any]]  # for each term, the examples' and the queries' sides and gains


def fit_projection(engine: Engine, rank: int) -> Fitted:
    """Every rank must call it, and gets the first one's result."""
    generator, train = seeded(engine.problem.seed, 5), engine.train
    sides = [
        {
            (name, axis): (
                Side(term.kernel.shapes[name][axis], axis, _like(engine), generator),
                kept,
            )
            for name, shape in _kept_shapes(term.kernel, rank).items()
            for axis, kept in enumerate(shape)
            if kept < term.kernel.shapes[name][axis]
        }
        for term in engine.terms
    ]

    def each(block: Block) -> Iterator[tuple[Side, Factor]]:
        for own, features in zip(sides, block):
            found = features.factors
            yield from (
                (side, found[name]) for (name, _), (side, _) in own.items() if name in found
            )

    def blocks(positions: Tensor, size: int = 2**62) -> Iterator[Block]:
        batches = train.sized(size).batches(positions, _TASK)
        return map(engine.examples, batches if any(sides) else ())

    sample = train.spread(2 * _EXAMPLES)
    for block in blocks(sample[::2]):
        for side, factor in each(block):
            side.explore(factor)
    for side, _ in (pair for own in sides for pair in own.values()):
        side.settle()
    for block in blocks(sample[1::2]):
        for side, factor in each(block):
            side.measure(factor, query=False)
    if any(type(term.kernel).precondition is not Kernel.precondition for term in engine.terms):
        for block in blocks(train.spread(_QUERIES), engine.block_size(1)):
            for side, factor in each(engine.prepared(block, few=True)):
                side.measure(factor, query=True)
    return train.first([_settled(own) for own in sides])


def _settled(sides: Mapping[tuple[str, int], tuple[Side, int]]) -> dict[str, Any]:
    """A gain makes each factor as long in examples as in queries, relative to the whole."""
    totals = {name: side.totals for (name, _), (side, _) in sides.items()}
    whole = sum(totals.values())
    found: dict[str, Any] = {"examples": {}, "queries": {}, "trust": {}}
    for (name, axis), (side, kept) in sides.items():
        own, other = (totals[name] / whole).tolist()
        last = axis or (name, 1) not in sides
        gain = min(max(other / own, 1e-8), 1e8) ** 0.25 if last and own > 0 < other else 1
        key, (first, second, trust) = f"{name}:{('left', 'right')[axis]}", side.pair(kept)
        found["examples"][key], found["queries"][key] = first * gain, second / gain
        found["trust"][key] = trust
    return found


class Rows:
    """Makes rows of features, and features of stored rows."""

    def __init__(self, engine: Engine, rank: int, fitted: Fitted) -> None:
        self.kernels, self.like = [term.kernel for term in engine.terms], _like(engine)
        self.sides = {
            role: [{key: side.to(self.like) for key, side in term[role].items()} for term in fitted]
            for role in ("examples", "queries")
        }
        self.sides["candidates"] = [
            {key: side * term["trust"][key][:, None].to(side) for key, side in sides.items()}
            for term, sides in zip(fitted, self.sides["queries"])
        ]
        self.sizes = [
            {
                name: math.prod(shape)
                for name, shape in _kept_shapes(kernel, rank).items()
                if not is_table(kernel.sample.factors.get(name))
            }
            for kernel in self.kernels
        ]

    def of(self, block: Block, role: str) -> Block:
        """The rows of "examples" or "queries", whose scales are their lengths.

        Queries for "candidates" weigh their noisy parts less: that biases scores, but ranks better.
        """
        return [*map(self._term, block, self.sizes, self.sides[role])]

    def packed(self, block: Block) -> dict[str, Tensor]:
        """The tensors to store of some rows, without their scales."""
        tensors = {}
        for term, features in enumerate(block):
            for name, factor in features.factors.items():
                if name != _DENSE:
                    factor = as_lookup(factor)  # a batch of long examples may have made it dense
                    tensors[f"{term} index {name}"] = factor.index.int()
                tensors[f"{term} values {name}"] = factor.tensors[-1].half()
        return tensors

    def unpacked(self, tensors: Mapping[str, Tensor], scales: Tensor) -> Block:
        """The rows again, on the device and in half precision. `scales` is (terms, rows)."""
        factors: list[dict[str, Factor]] = [{} for _ in scales]
        for key, tensor in tensors.items():
            term, part, name = key.split(" ", 2)
            if part == "values":
                values = tensor.to(self.like.device)
                if (index := tensors.get(f"{term} index {name}")) is None:
                    factors[int(term)][name] = Dense(values)
                else:
                    height = self.kernels[int(term)].shapes[name][0]
                    factors[int(term)][name] = Lookup(
                        index.to(values.device).long(), values, height
                    )
        return [*map(Features, factors, scales.to(wide(self.like)))]

    def _term(self, features: Features, sizes: Mapping[str, int], sides: Any) -> Features:
        found = {name: projected(factor, name, sides) for name, factor in features.factors.items()}
        parts = [
            found.pop(name).dense().flatten(1).to(self.like)
            if name in found
            else self.like.new_zeros(len(features), size)
            for name, size in sizes.items()
        ]
        found |= {_DENSE: Dense(torch.cat(parts, 1))} if parts else {}
        largest = torch.stack([f.tensors[-1].flatten(1).abs().amax(1) for f in found.values()])
        top = largest.amax(0).clamp(min=torch.finfo(largest.dtype).tiny)
        found = {name: _divided(factor, top) for name, factor in found.items()}
        lengths = sum(factor.squared_norms() for factor in found.values()).sqrt().clamp(min=1e-3)  # type: ignore[union-attr]
        unit = {name: _divided(factor, lengths) for name, factor in found.items()}
        return Features(unit, features.scale * wide(top) * wide(lengths) * (largest > 0).any(0))


def usual_error(engine: Engine, rows: Rows) -> float:
    """That of a candidate's estimate on a sample, relative to the lengths of the two rows."""
    train, embedding, errors = engine.train, engine.examples, [torch.zeros(1)]
    sample = train.spread(_EXAMPLES + _QUERIES // 2)
    asked, examples = sample.flip(0).tensor_split([min(_QUERIES // 2, len(sample) // 2)])
    batches = train.sized(engine.block_size(1)).batches(asked, _TASK)
    for queries in (engine.prepared(embedding(batch), few=True) for batch in batches):
        rough = rows.of(queries, "candidates")
        for block in map(embedding, train.batches(examples, _TASK)):
            stored = rows.of(block, "examples")
            each = zip(queries, block, rough, stored)
            error = sum(q.inner(g) - r.inner(s) for q, g, r, s in each)
            squares = sum((r.scale[:, None] * s.scale) ** 2 for r, s in zip(rough, stored))
            errors.append((error**2 / squares).flatten().cpu())  # type: ignore[union-attr]
    return train.first(float(torch.cat(errors).nanmean().sqrt()))


def _kept_shapes(kernel: Kernel, rank: int) -> Shapes:
    sample = kernel.sample.factors
    return {n: kept_shape(s, rank, is_table(sample.get(n))) for n, s in kernel.shapes.items()}


def _like(engine: Engine) -> Tensor:
    return next(iter(engine.terms[0].kernel.sample.factors.values())).tensors[-1].new_empty(0)


def _divided(factor: Factor, divisors: Tensor) -> Factor:
    if isinstance(factor, Lookup):
        return Lookup(factor.index, factor.values / divisors[:, None, None], factor.shape[0])
    return Dense(factor.dense() / divisors[:, None, None])

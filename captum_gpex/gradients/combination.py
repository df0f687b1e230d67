"""Queries that are weighted sums of many rows, kept as the weights where that is cheaper."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..tensors import product
from .factors import GROUP, LARGE, Dense, Factor, Lookup, Outer, concatenate
from .features import Features


class Combination(Factor):
    """`own + weights @ rows`, for weights (queries, rows)."""

    def __init__(self, own: Factor, weights: Tensor, rows: Factor) -> None:
        self.own, self.weights, self.rows = own, weights, rows
        self.shape, self.tensors = own.shape, (weights, *own.tensors)

    def __getitem__(self, index: Any) -> Combination:
        return Combination(self.own[index], self.weights[index], self.rows)

    def dense(self) -> Tensor:
        return self.rows.combine(self.weights).add_(self.own.dense())

    def as_query(self) -> Factor:
        queries, rows = self.weights.shape
        pays = rows * (self.rows.product_cost() + queries) < queries * math.prod(self.shape)
        return self if pays else super().as_query()

    def against(self, examples: Factor) -> Tensor:
        size = GROUP if isinstance(examples, Lookup) else 2048  # lookups are spread into tables
        parts = (examples[start : start + size] for start in range(0, len(examples), size))
        others = torch.cat([product(self.weights, part.against(self.rows)) for part in parts], 1)
        return self.own.against(examples) + others


def is_thin(factor: Factor) -> bool:
    """Whether its matrices are far larger than their form: two vectors, or a big table's rows."""
    if isinstance(factor, Lookup):
        return math.prod(factor.shape) > LARGE
    return isinstance(factor, Outer) and factor.positions == 1


def combined(own: Features, weights: Tensor, rows: Iterable[Features]) -> Features:
    """`own` plus `weights @ rows`, for float64 weights that are in units of `own.scale`.

    Thin rows are kept. The others are summed as they come, so they need not fit in memory.
    """
    kept: dict[str, list[tuple[Tensor, Factor]]] = {}
    sums: dict[str, Tensor] = {}
    for chunk in rows:
        share, weights = weights[:, : len(chunk)] * chunk.scale, weights[:, len(chunk) :]
        share = share * (share.abs() > 1e-30)  # no denormals
        for name, factor in chunk.factors.items():
            narrow = share.to(factor.tensors[-1])
            if is_thin(factor):
                kept.setdefault(name, []).append((narrow, factor))
            else:
                values = factor.combine(narrow)
                sums[name] = sums[name].add_(values) if name in sums else values
    factors = dict(own.factors)
    for name, values in sums.items():
        factors[name] = Dense(values.add_(factors[name].dense()) if name in factors else values)
    for name, pairs in kept.items():
        shares, parts = torch.cat([s for s, _ in pairs], 1), concatenate([f for _, f in pairs])
        factors[name] = (
            Combination(factors[name].as_query(), shares, parts)
            if name in factors
            else Dense(parts.combine(shares))
        )
    return Features(factors, own.scale)

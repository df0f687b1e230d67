"""Per-example feature vectors, held as one factor per parameter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..tensors import at_least_single, precise, rows, wide
from .factors import Dense, Factor, concatenate, weighted

type Shapes = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Features:
    """Row `i` is `scale[i]` times the factors' matrices for example `i`, end to end.

    The float64 `scale` carries magnitudes, such as a confident prediction's loss gradient, that
    would underflow in the factors. A factor that is missing is zero.
    """

    factors: Mapping[str, Factor]
    scale: Tensor

    @staticmethod
    def of(value: Tensor | Mapping[str, Tensor] | Features) -> Features:
        """Features from a tensor (examples, ...), or a mapping of such tensors."""
        if isinstance(value, Features):
            return value
        named = value if isinstance(value, Mapping) else {"features": value}
        factors = {name: Dense(at_least_single(part.detach())) for name, part in named.items()}
        first = next(iter(factors.values())).values
        return Features(factors, wide(first.new_ones(len(first))))

    def __len__(self) -> int:
        return self.scale.shape[0]

    def __getitem__(self, index: Any) -> Features:
        return Features(self.map(lambda factor: factor[index]).factors, self.scale[index])

    def __mul__(self, scale: Tensor | float) -> Features:
        """Each row times a number."""
        return Features(self.factors, self.scale * scale)

    @property
    def nbytes(self) -> int:
        return self.scale.nbytes + sum(factor.nbytes for factor in self.factors.values())

    @property
    def shapes(self) -> Shapes:
        return {name: factor.shape for name, factor in self.factors.items()}

    def map(self, function: Callable[[Factor], Factor]) -> Features:
        return Features({name: function(f) for name, f in self.factors.items()}, self.scale)

    def compact(self) -> Features:
        """The same rows in the form to keep."""
        return self.map(lambda factor: factor.compact())

    def as_query(self) -> Features:
        """The same rows in the form for the left side of `inner`."""
        return self.map(lambda factor: factor.as_query())

    def query_bytes(self) -> int:
        """What one of these rows takes as a query."""
        return sum(map(_query_bytes, self.factors.values()))

    def scoring_bytes(self) -> int:
        """What it takes beside that, while rows are joined and matrices are written out."""
        factors = self.factors.values()
        thin = [f for f in factors if f.query_elements() < math.prod(f.shape)]
        written = sum(_query_bytes(f) for f in factors if f not in thin)
        return written + max(map(_query_bytes, thin), default=0)

    def inner(self, other: Features) -> Tensor:
        """The inner product of each row with each of `other`'s, in float64."""
        parts = (self.factors[n].against(f) for n, f in other.factors.items() if n in self.factors)
        total = next(parts, None)
        if total is None:
            return self.scale.new_zeros(len(self), len(other))
        for part in parts:
            total = total + part
        return wide(total).mul_(self.scale[:, None]).mul_(other.scale)

    def squared_norms(self) -> Tensor:
        """Each row's inner product with itself, in float64."""
        return self.scale**2 * sum(wide(f.squared_norms()) for f in self.factors.values())

    def combine(self, weights: Tensor) -> Features:
        """`weights @ rows` for float64 weights (sums, rows)."""
        weights, scale = normalised(weights * self.scale)
        combined = self.map(lambda f: Dense(f.combine(weights.to(f.tensors[-1]))))
        return Features(combined.factors, scale)

    def plus(self, other: Features | None) -> Features:
        """The sum, row by row."""
        if other is None:
            return self
        scale = torch.maximum(self.scale.abs(), other.scale.abs()).clamp(min=1e-300)
        sums = {}
        for name in {**self.factors, **other.factors}:
            held = [each for each in (self, other) if name in each.factors]
            factors, shares = zip(*((each.factors[name], each.scale / scale) for each in held))
            sums[name] = weighted(factors, shares).compact()
        return Features(sums, scale)

    def flatten(self, shapes: Shapes) -> Tensor:
        """The rows as one float64 matrix, with the factors in the order of `shapes`."""
        parts = [
            wide(self.factors[name].dense().flatten(1))
            if name in self.factors
            else self.scale.new_zeros(len(self), math.prod(shape))
            for name, shape in shapes.items()
        ]
        return torch.cat(parts, 1).mul_(self.scale[:, None])

    @staticmethod
    def unflatten(matrix: Tensor, shapes: Shapes, like: Tensor) -> Features:
        """The inverse of `flatten`, with factors of the type and on the device of `like`."""
        matrix, scale = normalised(matrix)
        parts = matrix.to(like).split([math.prod(shape) for shape in shapes.values()], 1)
        named = zip(shapes.items(), parts)
        return Features({n: Dense(p.unflatten(1, s).contiguous()) for (n, s), p in named}, scale)

    @staticmethod
    def concatenate(parts: Iterable[Features], thin: bool = False) -> Features:
        """The rows of all `parts`, in order, in the form of `as_query` or if `thin` a smaller.

        Factors that nothing else holds are freed one by one, as they are copied.
        """
        held = [(dict(part.factors), part.scale) for part in parts]
        factors = {}
        for name in dict.fromkeys(name for own, _ in held for name in own):
            found = [own.pop(name, None) for own, _ in held]
            like = next(factor for factor in found if factor is not None)
            zeros = (
                Dense(like.tensors[-1].new_zeros(len(s), *like.shape)) if f is None else f
                for f, (_, s) in zip(found, held)
            )
            factors[name] = concatenate(list(zeros), thin)
        return Features(factors, torch.cat([scale for _, scale in held]))


def _query_bytes(factor: Factor) -> int:
    return factor.query_elements() * factor.tensors[-1].element_size()


def normalised(vectors: Tensor, spent: bool = False) -> tuple[Tensor, Tensor]:
    """Flat `precise` rows divided by their largest magnitudes, and those in float64.

    `spent` vectors may be overwritten; over a vocabulary, new memory costs more than the division.
    """
    vectors = rows(precise(vectors))
    scale = torch.maximum(vectors.amax(1), -vectors.amin(1))
    divisors = scale.clamp(min=torch.finfo(scale.dtype).tiny)[:, None]
    return vectors.div_(divisors) if spent else vectors / divisors, wide(scale)

"""Small stand-ins `L G Rᵀ` for gradient matrices, whose products with queries are unbiased.

A query `Q` gets `L′ Q R′ᵀ`, with `E[Lᵀ L′] = I` and likewise on the right. On each side a sample
gives the strongest directions, and the variances `a` of examples and `b` of queries along them.
Examples are scaled by `(b / a)^¼` and queries by its inverse, which makes both equally long. The
directions with the largest `√(a b)` are kept as they are, and the rest are mixed at random.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..tensors import turned, turned_both, wide
from .combination import Combination
from .convolution import Convolution
from .factors import LARGE, Dense, Factor, Lookup, Outer, Tied
from .rotated import Rotated

type Sides = Mapping[str, Tensor]  # by "name:left" and "name:right"

TABLE = 4  # times the rank, the numbers that a table keeps for each position
EXACT = 0.75  # the most of a side's rows that keep one direction each
_SPAN = 128  # directions of a side that the sample is asked for
_FAINT = 1e-3  # of the mean variance, which is added to each


def between(left: Tensor | None, factor: Factor, right: Tensor | None) -> Factor:
    """`left @ G @ rightᵀ` for each matrix `G`, as thin as it was. None is the identity."""
    if isinstance(factor, Combination):
        own, rows = (between(left, part, right) for part in (factor.own, factor.rows))
        return Dense(rows.combine(factor.weights) + own.dense())
    if isinstance(factor, Rotated):
        return factor.between(left, right)
    if isinstance(factor, Tied):
        return Dense(sum(between(left, part, right).dense() for part in factor.terms))  # type: ignore[arg-type]
    if isinstance(factor, Convolution) and right is not None:  # the patches are never cut out
        shape = (len(right), factor.inputs.shape[1], *factor.geometry.kernel)
        filters = Dense(right[None]).shaped(shape)[0]
        moved = torch.convolution(factor.inputs, filters, None, *factor.geometry.options())
        return Outer(turned(factor.left, left), moved.flatten(2).mT)
    if isinstance(factor, Outer):
        return Outer(turned(factor.left, left), turned(factor.right, right))
    if isinstance(factor, Lookup):
        values = turned(factor.values, right)
        if left is not None and left.ndim == 2:
            return Outer(left.T[factor.index], values)
        values = values if left is None else values * left[factor.index, None]
        return Lookup(factor.index, values, factor.shape[0])
    return Dense(turned_both(factor.dense(), left, right))


def projected(factor: Factor, name: str, sides: Sides) -> Factor:
    """The stand-in of a factor by this name, under the examples' or the queries' sides."""
    return between(sides.get(f"{name}:left"), factor, sides.get(f"{name}:right"))


def kept_shape(shape: tuple[int, int], rank: int, table: bool = False) -> tuple[int, int]:
    """About `rank²` numbers. A large table keeps all of its rows, since an example uses few."""
    if table:
        return shape[0], min(shape[1], TABLE * rank)
    height = min(shape[0], rank**2 // min(shape[1], rank))
    return height, min(shape[1], rank**2 // height)


def is_table(factor: Factor | None) -> bool:
    """Whether its stand-in keeps the form of a `Lookup`."""
    return isinstance(factor, Lookup) and math.prod(factor.shape) > LARGE


class Side:
    """Estimates one side of a factor, from two samples of examples and one of queries.

    Args:
        axis: 0 for the left, 1 for the right.
    """

    def __init__(self, size: int, axis: int, like: Tensor, generator: torch.Generator) -> None:
        self.size, self.axis, self.generator = size, axis, generator
        self.basis = like.new_zeros(size, min(size, _SPAN))
        self.moments = self.basis.new_zeros(2, *self.basis.shape[1:] * 2)
        self.totals = wide(self.basis).new_zeros(2)

    def explore(self, factor: Factor) -> None:
        """Adds random combinations of these matrices' vectors to the basis."""
        span = self.basis.shape[1]
        probe = self._random(min(span, factor.shape[1 - self.axis]), factor.shape[1 - self.axis])
        for vectors in self._vectors(factor, None, probe):
            self.basis += vectors.T @ self._random(len(vectors), span)

    def settle(self) -> None:
        """Makes the basis orthonormal."""
        self.basis = torch.linalg.qr(self.basis / self.basis.abs().max().clamp(min=1e-30)).Q

    def measure(self, factor: Factor, query: bool) -> None:
        """Adds to the examples' or the queries' covariance within the basis."""
        factor = Dense(factor.dense()) if isinstance(factor, Combination) else factor
        self.totals[int(query)] += wide(factor.squared_norms().sum())
        for vectors in self._vectors(factor, self.basis.T, None):
            self.moments[int(query)] += vectors.T @ vectors

    def pair(self, kept: int) -> tuple[Tensor, Tensor, Tensor]:
        """`L` and `L′` with `kept` rows, and the share of each row's products that is no noise."""
        totals = self.totals.clamp(min=1e-300)[:, None, None]
        moments = wide(self.moments) / totals * self.size
        moments = moments if self.totals[1] else moments[[0, 0]]
        turn = torch.linalg.eigh(moments[0]).eigenvectors
        variances = (turn * (moments @ turn)).sum(1).clamp(min=0)
        others = self.size - len(turn)
        rest = (self.size - variances.sum(1, keepdim=True)).clamp(min=0) / max(others, 1)
        a, b = torch.cat([variances, rest], 1) + _FAINT
        weights, order = (a * b).sqrt()[:-1].sort(descending=True)
        counts = torch.arange(min(int(EXACT * kept) + 1, len(turn))).to(weights)
        sums, squares = (
            (weights**power).flip(0).cumsum(0).flip(0)[: len(counts)]
            + others * (a * b)[-1] ** (power / 2)
            for power in (1, 2)
        )
        # Mixing `d` directions of weights `w` into `r` adds `(Σ w)² (1 / r − 1 / d)` to `Σ w²`.
        trusts = squares / (squares + sums**2 * (1 / (kept - counts) - 1 / (self.size - counts)))
        top = int((squares * (1 - trusts)).argmin())
        basis, scales = self.basis @ turn.to(self.basis), ((b / a) ** 0.25).to(self.basis)
        spanned = torch.cat([basis[:, order[:top]], self._random(self.size, kept - top)], 1)
        rows = torch.linalg.qr(spanned).Q.T.contiguous()
        rows[top:] *= ((self.size - top) / (kept - top)) ** 0.5
        first, second = (
            s[-1] * rows + (rows @ basis * (s[:-1] - s[-1])) @ basis.T for s in (scales, 1 / scales)
        )
        return first, second, torch.where(torch.arange(kept) < top, 1, trusts[top].cpu()).to(rows)

    def _vectors(
        self, factor: Factor, own: Tensor | None, other: Tensor | None
    ) -> Iterator[Tensor]:
        left, right = (other, own) if self.axis else (own, other)
        for part in factor.parts(_SPAN * max(factor.shape)):
            values = between(left, part, right).dense()
            yield (values if self.axis else values.mT).flatten(0, 1)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.basis)

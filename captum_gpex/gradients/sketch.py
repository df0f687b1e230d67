"""Small stand-ins `L G Rᵀ` for gradient matrices `G`, fitted to a sample of them.

Each side scales its coordinates as Adam would, keeps the strongest directions, and whitens them.
A table keeps its rows apart, and each counts inversely to how much gradient it gets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from .. import tuned
from ..tensors import product, seeded, wide
from .factors import Factor, Outer, as_lookup
from .features import Features, Shapes
from .projection import Sides, projected

_SPAN = 256  # directions of a covariance that are estimated, and so the most that a side keeps
_FAINT = 1e-3  # of the mean: coordinates below it are not scaled up, and directions fade out


class Moments:
    """Sums over gradients of each side's covariance `C`: its diagonal, above `Ω C` for a fixed `Ω`.

    Args:
        tables: Those of the parameters whose rows are looked up. Their left side is a diagonal.
        dense: Those that count as whole matrices, also where an example alone has factors.
    """

    def __init__(self, shapes: Shapes, tables: set[str], dense: set[str], like: Tensor) -> None:
        self.shapes, self.tables, self.dense = shapes, tables, dense
        self.sums: dict[str, Tensor] = {}
        self.probes: dict[int, Tensor] = {}
        for name, shape in shapes.items():
            for side, size in zip(("left", "right"), shape):
                span = 0 if name in tables and side == "left" else min(size, _SPAN)
                self.sums[f"{name}:{side}"] = like.new_zeros(1 + span, size)
                if span and size not in self.probes:
                    drawn = torch.randn(span, size, generator=seeded(size))
                    self.probes[size] = (drawn if span < size else torch.eye(size)).to(like)

    def add(self, gradients: Features) -> None:
        """Counts these gradients, without their scales."""
        for name, factor in gradients.factors.items():
            if name in self.tables:
                factor = as_lookup(factor)
                squares = factor.values.square().sum(2).flatten()
                self.sums[f"{name}:left"][0].index_add_(0, factor.index.flatten(), squares)
                self._count(f"{name}:right", factor.values.flatten(0, 1))
            else:
                for left, right in _vectors(factor, name in self.dense):
                    self._count(f"{name}:left", left)
                    self._count(f"{name}:right", right)

    def sides(
        self, rank: int, total: Callable[[Tensor], Tensor], tied: Mapping[str, tuple[str, float]]
    ) -> dict[str, Tensor]:
        """`L` and `R` for sketches of about `rank²` numbers.

        Args:
            total: Adds a sum over shards.
            tied: For some matrices, an earlier one whose step size they take, and a factor on it.
        """
        found, steps = {}, dict[str, float]()
        for name, shape in self.shapes.items():
            left, right = (total(self.sums.pop(f"{name}:{side}")) for side in ("left", "right"))
            if name in self.tables:
                usual = left[left > 0].median().nan_to_num(1)
                gain = (tuned.TABLE_SHARE * (usual / shape[1]) ** -0.5) ** 0.5
                # A row is met too seldom for training to settle its strong directions.
                pair = gain * (1 + left[0] / usual).rsqrt(), self._side(right, rank // 2, False)
            else:
                kept = max(rank, rank**2 // min(shape))
                square = float(left[0].sum()) / shape[0] / shape[1]
                steps[name] = square**-0.5 if square else 0
                other, factor = tied.get(name, (name, 1))
                gain = (steps[other] * factor) ** 0.5
                pair = self._side(left, kept) * gain, self._side(right, kept)
            found[f"{name}:left"], found[f"{name}:right"] = pair
        return found

    def _count(self, key: str, vectors: Tensor) -> None:
        squares = vectors.square()
        if not (used := squares.sum(1) > 0).all():  # padding, and tokens that no output reads
            vectors = vectors[used]
        self.sums[key][0] += squares.sum(0)
        self.sums[key][1:] += product(product(self.probes[vectors.shape[1]], vectors), vectors.T)

    def _side(self, sums: Tensor, kept: int, whiten: bool = True) -> Tensor:
        """`(1 + λ / KNEE)^−½ uᵀ S` for the strongest eigenpairs of `S C S`, over their mean."""
        size, unit = sums.shape[1], wide(sums) / wide(sums)[0].mean().clamp(min=1e-300)
        scales = (unit[0] + _FAINT) ** -0.25
        probe, mean = wide(self.probes[size]), (scales**2 * unit[0]).mean().clamp(min=_FAINT)
        # Nyström's approximation, S C S ≈ rootᵀ root. The shift absorbs the sums' rounding.
        shift = 1e-6 * size
        moved = unit[1:] + shift * probe
        factor = torch.linalg.cholesky(moved @ probe.T)
        root = torch.linalg.solve_triangular(factor, moved, upper=False) * scales / mean.sqrt()
        values, vectors = torch.linalg.eigh(root @ root.T)
        values, directions = values[-kept:], vectors.T[-kept:] @ root
        faint = 0 if kept >= size == len(root) else 10 * shift
        squares = (values + faint) * (1 + whiten * values / tuned.KNEE)
        return (directions * squares.rsqrt()[:, None] * scales).to(sums)


def sketched(gradients: Features, sides: Sides) -> Features:
    """`L G Rᵀ`, in a form that still tells the positions apart. A table's rows stay apart too."""
    factors = {
        name: projected(as_lookup(f) if sides[f"{name}:left"].ndim == 1 else f, name, sides)
        for name, f in gradients.factors.items()
    }
    return Features(factors, gradients.scale)


def _vectors(factor: Factor, dense: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of vectors whose outer products sum to each side's covariance, position by position."""
    if isinstance(factor, Outer) and not dense:
        for part in factor.parts(factor.positions * max(factor.shape)):
            left, right = part.left.flatten(0, 1), part.right.flatten(0, 1)
            yield left * right.norm(dim=1, keepdim=True), right * left.norm(dim=1, keepdim=True)
    else:
        for part in factor.parts(factor.shape[0] * factor.shape[1]):
            yield (values := part.dense()).mT.flatten(0, 1), values.flatten(0, 1)

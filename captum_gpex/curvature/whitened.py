"""Low-rank curvature over a Kronecker prior, which damps the strongest directions of each layer."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._store import Store
from .._tensors import product, wide
from ..gradients.factors import Dense, Factor, Lookup, Outer
from ..gradients.features import Features
from .base import State
from .low_rank import LowRank

_EXAMPLES = 2048  # that estimate the prior
_WIDEST = 1024  # of a wider side of a layer, such as a vocabulary, `C` has only the diagonal
_FLOOR = 10  # mean eigenvalues, above which a direction is damped


class Whitened(LowRank):
    """`P` multiplies both sides of a layer's gradient by `(I + C / 10 mean(C))⁻¹`.

    `C` is the rows' covariance on that side, and `mean(C)` its mean eigenvalue. Unlike EK-FAC this
    keeps a gradient in its factors, so products between rows stay cheap. Rows that are not
    inducing ones count towards the damping alone: projecting them would take longer than the rest.
    """

    _shortest = 0.1

    def _fit_prior(self) -> State:
        wanted = self.train.spread(_EXAMPLES, self.members)
        sums: dict[str, Any] = defaultdict(int)
        for batch in self.train.batches(self.train.own(wanted), "Covariances"):
            for rows in self.margin_rows(batch):
                weight = self.narrow_scale(rows)
                for name, factor in rows.factors.items():
                    for side, value in _covariances(factor, weight):
                        sums[f"{name}:{side}"] += wide(value)
        return {key: self._root(self.train.total(sums[key])) for key in sorted(sums)}

    def _root(self, covariance: Tensor) -> Tensor:
        """One side of `√P`."""
        variances = covariance if covariance.ndim == 1 else covariance.diagonal()
        variances += (floor := _FLOOR * variances.mean().clamp(min=1e-300))
        scaled = (covariance / floor).to(self.jacobian.like)
        if scaled.ndim == 1:
            return scaled.rsqrt()
        values, vectors = torch.linalg.eigh(scaled)
        return product(vectors * values.rsqrt(), vectors)

    def _fit_middle(self, gram: Tensor, noise: float, every: Store) -> State:
        """`B = (gram + noise · I)⁻¹`, as the Cholesky factor of that matrix over `noise`."""
        gram.div_(noise).diagonal().add_(1)
        factor = torch.linalg.cholesky(gram).to(self.jacobian.like).contiguous()
        return {"middle": factor, "noise": gram.new_tensor(noise)}

    def _through(self, cross: Tensor) -> Tensor:
        factor, solve = self.state["middle"], torch.linalg.solve_triangular
        half = solve(factor, (cross / self.state["noise"]).T.to(factor), upper=False)
        return wide(solve(factor.T, half, upper=True).T)

    def _prior(self, features: Features) -> Features:
        return self._whiten(self._whiten(features))

    def _lengths(self, features: Features) -> Tensor:
        return torch.cat([self._whiten(run).squared_norms() for run in self._runs(features)])

    def _whiten(self, features: Features) -> Features:
        factors = {
            name: _between(self.state.get(f"{name}:left"), f, self.state.get(f"{name}:right"))
            for name, f in features.factors.items()
        }
        return Features(factors, features.scale)


def _between(left: Tensor | None, factor: Factor, right: Tensor | None) -> Factor:
    """`left @ G @ right` for each matrix `G`. A side is symmetric, a diagonal, or None for 1."""

    def turn(vectors: Tensor, side: Tensor | None) -> Tensor:
        if side is None or side.ndim == 1:
            return vectors if side is None else vectors * side
        return product(vectors.flatten(0, 1), side).unflatten(0, vectors.shape[:2])

    factor = factor.as_query()
    if isinstance(factor, Outer):
        return Outer(turn(factor.left, left), turn(factor.right, right))
    if isinstance(factor, Lookup) and left is not None and left.ndim == 1:
        values = turn(factor.values, right) * left[factor.index, None]
        return Lookup(factor.index, values, factor.shape[0])
    return Dense(turn(turn(factor.dense(), right).mT, left).mT.contiguous())


def _covariances(factor: Factor, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Sums of `G Gᵀ` ("left") and `Gᵀ G` ("right") over runs of the weighted matrices `G`."""

    def total(first: Tensor, second: Tensor) -> Tensor:
        a, b = first.flatten(0, 1).T, second.flatten(0, 1).T
        return product(a, b) if len(a) <= _WIDEST else (a * b).sum(1)

    start = 0
    for part in factor.parts(factor.query_elements()):
        part, scale = part.as_query(), weight[start : (start := start + len(part)), None, None]
        if isinstance(part, Outer):
            left, right = part.left * scale, part.right
            yield "left", total(left, right @ right.mT @ left)
            yield "right", total(right, left @ left.mT @ right)
        elif isinstance(part, Lookup) and part.shape[0] > _WIDEST:
            values = part.merged() * scale
            squares = values.square().sum(2).flatten()
            yield (
                "left",
                squares.new_zeros(part.shape[0]).index_add_(0, part.index.flatten(), squares),
            )
            yield "right", total(values, values)
        else:
            values = part.dense() * scale
            yield from (("left", total(values.mT, values.mT)), ("right", total(values, values)))

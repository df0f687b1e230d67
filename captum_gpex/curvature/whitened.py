"""Low-rank curvature over a Kronecker prior, which damps the strongest directions of each layer."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..gradients import Dense, Factor, Features, Lookup, Outer, Store
from ..gradients.projection import projected
from ..tensors import product, turned, wide
from .base import State
from .low_rank import LowRank

_EXAMPLES = 2048  # that estimate the prior
_WIDEST = 1024  # of a wider side of a layer, such as a vocabulary, `C` has only the diagonal
_DEAREST = 2**20  # multiplications to turn one dense gradient, beyond which both are diagonals
FLOOR = 10  # mean eigenvalues, above which a direction is damped
SIZE_POWER, LEAST_SHARE = 0.75, 1e-6  # in a layer's share of the trace


class Whitened(LowRank):
    """`P` multiplies both sides of a layer's gradient by `(I + C / (FLOOR · mean(C)))⁻¹`.

    `C` is the rows' covariance on that side, and `mean(C)` its mean eigenvalue. Unlike EK-FAC this
    keeps a gradient in its factors, so products between rows stay cheap. `P` also divides the layer
    by `√(trace(C) / size^¾)`, relative to the whole model's, much as Adam would.

    Rows that are not inducing ones count towards the damping alone: projecting them would take
    longer than the rest.
    """

    shortest = 0.1

    def __init__(self, *arguments: Any, rows: int, relative: float) -> None:
        super().__init__(*arguments, relative=relative)
        self.most = rows  # whatever the budget, which changes no score
        size = 24 * min(rows, len(self.members)) ** 2
        self.problem.budget.require(
            size, "The curvature of `recommended`", "Use a sample of the data"
        )

    def _fit_prior(self, every: Store) -> State:
        dear = {
            name
            for name, f in self.margin_rows(self.problem.probe.batch)[0].as_query().factors.items()
            if isinstance(f, Dense) and math.prod(f.shape) * sum(f.shape) > _DEAREST
        }
        sums: dict[str, Any] = defaultdict(int)
        for rows in self._rows_at(self.train.spread(_EXAMPLES, self.members), every, "Covariances"):
            weight = self.narrow_scale(rows)
            for name, factor in rows.factors.items():
                for side, value in _covariances(factor, weight, name in dear):
                    sums[f"{name}:{side}"] += wide(value)
        sums = {key: self.train.total(sums[key]) for key in sorted(sums)}
        gains = self._gains(sums)
        return {key: self._root(total) * gains.get(key, 1) for key, total in sums.items()}

    def _gains(self, covariances: State) -> dict[str, float]:
        """The root of each layer's factor in `P`, by the key of its left side."""
        found = {
            key: (float(_diagonal(covariances[key]).sum()), math.prod(shape) ** SIZE_POWER)
            for name, shape in self.jacobian.shapes.items()
            if (key := f"{name}:left") in covariances
        }
        overall = sum(t for t, _ in found.values()) / sum(n for _, n in found.values()) or 1
        return {key: max(t / n / overall, LEAST_SHARE) ** -0.25 for key, (t, n) in found.items()}

    def _root(self, covariance: Tensor) -> Tensor:
        """One side of `√P`."""
        variances = _diagonal(covariance)
        variances += (floor := FLOOR * variances.mean().clamp(min=1e-300))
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
        return _sided(features, self._squares)

    def _lengths(self, features: Features) -> Tensor:
        return torch.cat([_sided(run, self.state).squared_norms() for run in self._runs(features)])

    def _plain(self) -> Iterator[Features]:
        batches = self._held.batches(self._held.wanted, "Gram matrix")
        return (rows for batch in batches for rows in self.margin_rows(batch))

    @cached_property
    def _squares(self) -> State:
        """The sides of `P`."""
        return {key: turned(root, root) for key, root in self.state.items() if ":" in key}


def _sided(features: Features, sides: State) -> Features:
    """A side is a symmetric matrix or a diagonal."""
    factors = {name: projected(f.as_query(), name, sides) for name, f in features.factors.items()}
    return Features(factors, features.scale)


def _diagonal(covariance: Tensor) -> Tensor:
    return covariance if covariance.ndim == 1 else covariance.diagonal()


def _covariances(factor: Factor, weight: Tensor, diagonal: bool) -> Iterator[tuple[str, Tensor]]:
    """Sums of `G Gᵀ` ("left") and `Gᵀ G` ("right") over runs of the weighted matrices `G`."""

    def total(first: Tensor, second: Tensor) -> Tensor:
        a, b = first.flatten(0, 1).T, second.flatten(0, 1).T
        return product(a, b) if len(a) <= _WIDEST else (a * b).sum(1)

    start = 0
    for part in factor.parts(factor.query_elements()):
        part, scale = part.as_query(), weight[start : (start := start + len(part)), None, None]
        if diagonal:
            squares = torch.tensordot(scale.flatten() ** 2, part.dense().square(), 1)
            yield from (("left", squares.sum(1)), ("right", squares.sum(0)))
        elif isinstance(part, Outer):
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

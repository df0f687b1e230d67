"""The curvature of the margin, inverted through the Gram matrix of its longest rows."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._batch import Batch
from .._store import Store, Weak
from .._tensors import product, wide
from ..gradients.combination import combined, is_thin
from ..gradients.features import Features
from ..posterior import LowRankPosterior
from .base import Curvature, State

INDUCING_ROWS = 2000


class LowRank(Curvature):
    """`H` is the mean outer product of `margin_rows`, projected on the span of the longest.

    With `R` those inducing rows, `H⁻¹ g = P (g − Rᵀ B R P g) / damping`, and fitting finds `B`.
    The damping term of `H` is `damping · P⁻¹`, where the prior `P` is the identity in this class.

    Args:
        rows: The most inducing rows.
        relative: The default damping, in units of `trace(P H) / n`.
    """

    _shortest = 0.0  # of the mean length, below which a row is not an inducing one

    def __init__(self, *arguments: Any, rows: int | None = None, relative: float = 3) -> None:
        super().__init__(*arguments)
        self.most = min(rows or INDUCING_ROWS, int((self.context.budget.queries / 48) ** 0.5))
        self.relative = relative

    def fit(self, damping: float | None) -> State:
        budget, own = self.context.budget.scratch(), self.train.own(self.members)
        every = Store(self.train, self.margin_rows, budget, "Curvature", own)
        self.state = self._fit_prior()
        lengths = [sum(map(self._lengths, chunk)) for _, chunk in every]
        length = self.train.gather(torch.cat(lengths))  # type: ignore[arg-type]
        shift = self.scaled_damping(damping, length.sum(), self.relative)
        count = self.most // len(self.margin_rows(self.context.probe))
        count = max(1, min(count, int((length >= self._shortest * length.mean()).sum())))
        longest = length.argsort(descending=True, stable=True)[:count].sort().values.cpu()
        self.state |= {"inducing": self.members[longest], "damping": shift}
        batches = self.train.batches(self.state["inducing"], "Gram matrix")
        gram = torch.cat([self._cross(rows) for b in batches for rows in self.margin_rows(b)])
        return self.state | self._fit_middle(gram, len(self.members) * float(shift), every)

    def solve(self, features: Features) -> Features:
        unit = Features(features.factors, torch.ones_like(features.scale))
        weights = -self._through(self._cross(unit))
        solved = combined(self._prior(features), weights, self._inducing())
        return solved * (1 / self.state["damping"])

    def quadratic(self, features: Features) -> Tensor:
        cross = self._cross(Features(features.factors, torch.ones_like(features.scale)))
        explained = (self._through(cross) * cross).sum(1) * features.scale**2
        return (self._lengths(features) - explained).clamp(min=0) / self.state["damping"]

    def query_bytes(self, features: Features) -> int:
        """Weights for the thin factors; for the others a sum, its next term and temporaries."""
        rows, factors = len(self.state["middle"]), features.factors.values()
        sizes = (
            rows + f.query_elements() if is_thin(f) else 3 * f.shape[0] * f.shape[1]
            for f in factors
        )
        return (sum(sizes) + 4 * rows) * self.jacobian.like.element_size()

    def _fit_prior(self) -> State:
        return {}

    def _prior(self, features: Features) -> Features:
        """`P g` for each row `g`."""
        return features

    def _lengths(self, features: Features) -> Tensor:
        """`g · P g` for each row `g`."""
        return features.squared_norms()

    def _through(self, cross: Tensor) -> Tensor:
        """`cross @ B`."""
        return cross @ self.state["middle"]

    def _fit_middle(self, gram: Tensor, noise: float, every: Store) -> State:
        """What `_through` needs, given `R P Rᵀ` and `n · damping`."""
        identity = torch.eye(len(gram)).to(gram)
        if len(self.state["inducing"]) == len(self.members):
            system = LowRankPosterior.from_gram(gram[None], 0 * gram[:, :1], noise)
            return {"middle": system.solve(identity[:, None])[:, 0]}
        # `whiten @ R` is an orthonormal basis of the span; the jitter absorbs dependent rows.
        jitter = 1e-4 * gram.diagonal().mean() + 1e-12 * noise
        factor = torch.linalg.cholesky(gram + jitter * identity)
        whiten = torch.linalg.solve_triangular(factor, identity, upper=False)
        # The inducing rows count exactly. The others, which are short, may be sampled.
        known = whiten @ gram / noise**0.5
        outer = known @ known.T + self._others(every, whiten * noise**0.5, noise)
        posterior = LowRankPosterior(outer[None], 0 * outer[:1], 1.0)
        return {"middle": (whiten.T - posterior.solve(whiten.T[:, None])[:, 0]) @ whiten}

    def _others(self, every: Store, whiten: Tensor, noise: float) -> Tensor:
        """The outer products of the other rows' coordinates in the span, over `noise`."""
        wanted = torch.zeros(len(self.train), dtype=torch.bool).index_fill_(0, self.sample, True)
        wanted[self.state["inducing"]] = False
        chunks: Any = every
        if len(self.sample) < len(self.members):
            chunks = (
                (batch.indices, self.margin_rows(batch)) for batch in self.batches("Projecting")
            )
        outer, narrow = torch.zeros_like(whiten), whiten.to(self.jacobian.like)
        for indices, chunk in chunks:
            for rows in chunk if wanted[indices].any() else ():
                cross = self._cross(rows[wanted[indices]]) / noise
                coordinates = product(narrow, cross.to(narrow))
                outer += wide(product(coordinates, coordinates))
        others = len(self.members) - len(self.state["inducing"])
        return self.train.total(outer) * others / max(1, int(wanted.sum()))

    @cached_property
    def _store(self) -> Store:
        budget, indices = self.context.budget, self.state["inducing"].cpu()
        return Store(self.train, Weak(self._prior_rows), budget, "Inducing rows", indices)

    def _prior_rows(self, batch: Batch) -> list[Features]:
        return [self._prior(rows) for rows in self.margin_rows(batch)]

    def _inducing(self) -> Iterator[Features]:
        """`R P`, in runs."""
        return (rows for _, chunk in self._store for rows in chunk)

    def _runs(self, features: Features) -> Iterator[Features]:
        """The rows, as many at a time as the budget holds in the form of queries."""
        size = max(1, self.context.budget.batch // 4 // max(1, features.query_bytes()))
        return (features[at : at + size] for at in range(0, len(features), size))

    def _cross(self, features: Features) -> Tensor:
        """`R P g` for each row `g`: (rows, inducing rows)."""
        parts = (run.as_query() for run in self._runs(features))
        return torch.cat(
            [torch.cat([part.inner(rows) for rows in self._inducing()], 1) for part in parts]
        )

"""The curvature of the margin, inverted through the Gram matrix of its longest rows."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._store import Store, Weak
from .._tensors import product, wide
from ..gradients.features import Features
from ..posterior import LowRankPosterior
from .base import Curvature, State

INDUCING_ROWS = 2000


class LowRank(Curvature):
    """`H` is the mean outer product of `margin_rows`, projected on the span of the longest.

    With `R` those inducing rows, `H⁻¹ g = (g − Rᵀ B R g) / damping`, and fitting finds `B`.
    """

    def __init__(self, *arguments: Any, rows: int | None = None) -> None:
        super().__init__(*arguments)
        self.most = min(rows or INDUCING_ROWS, int((self.context.budget.queries / 48) ** 0.5))

    def fit(self, damping: float | None) -> State:
        every = Store(self.train, self.margin_rows, self.context.budget.scratch(), "Curvature")
        lengths = [sum(rows.squared_norms() for rows in chunk) for _, chunk in every]
        length = self.train.gather(torch.cat(lengths))  # type: ignore[arg-type]
        shift = self.scaled_damping(damping, length.sum())
        noise = len(self.train) * float(shift)
        count = max(1, self.most // len(self.margin_rows(self.context.probe)))
        longest = length.argsort(descending=True, stable=True)[:count].sort().values.cpu()
        self.state = {"inducing": longest, "damping": shift}
        gram = torch.cat([self._cross(rows) for rows in self._inducing()])
        identity = torch.eye(len(gram)).to(gram)
        if len(longest) == len(self.train):
            system = LowRankPosterior.from_gram(gram[None], 0 * gram[:, :1], noise)
            return self.state | {"middle": system.solve(identity[:, None])[:, 0]}
        # `whiten @ R` is an orthonormal basis of the span; the jitter absorbs dependent rows.
        jitter = 1e-4 * gram.diagonal().mean() + 1e-12 * noise
        factor = torch.linalg.cholesky(gram + jitter * identity)
        whiten = torch.linalg.solve_triangular(factor, identity, upper=False)
        # The inducing rows count exactly. The others, which are short, may be sampled.
        known = whiten @ gram / noise**0.5
        outer = known @ known.T + self._others(every, whiten * noise**0.5, noise)
        posterior = LowRankPosterior(outer[None], 0 * outer[:1], 1.0)
        return self.state | {
            "middle": (whiten.T - posterior.solve(whiten.T[:, None])[:, 0]) @ whiten
        }

    def solve(self, features: Features) -> Features:
        weights, start = -self._cross(features) @ self.state["middle"], 0
        total = features
        for rows in self._inducing():
            total = rows.combine(weights[:, start : start + len(rows)]).plus(total)
            start += len(rows)
        return total * (1 / self.state["damping"])

    def quadratic(self, features: Features) -> Tensor:
        cross = self._cross(features)
        explained = ((cross @ self.state["middle"]) * cross).sum(1)
        return (features.squared_norms() - explained).clamp(min=0) / self.state["damping"]

    def query_bytes(self, features: Features) -> int:
        return 3 * super().query_bytes(features)  # a sum, its next term and their temporaries

    def _others(self, every: Store, whiten: Tensor, noise: float) -> Tensor:
        """The outer products of the other rows' coordinates in the span, over `noise`."""
        wanted = torch.zeros(len(self.train), dtype=torch.bool).index_fill_(0, self.sample, True)
        wanted[self.state["inducing"]] = False
        chunks: Any = every
        if len(self.sample) < len(self.train):
            chunks = (
                (batch.indices, self.margin_rows(batch)) for batch in self.batches("Projecting")
            )
        outer, narrow = torch.zeros_like(whiten), whiten.to(self.jacobian.like)
        for indices, chunk in chunks:
            for rows in chunk if wanted[indices].any() else ():
                cross = self._cross(rows[wanted[indices]]) / noise
                coordinates = product(narrow, cross.to(narrow))
                outer += wide(product(coordinates, coordinates))
        others = len(self.train) - len(self.state["inducing"])
        return self.train.total(outer) * others / max(1, int(wanted.sum()))

    @cached_property
    def _store(self) -> Store:
        budget, indices = self.context.budget, self.state["inducing"].cpu()
        return Store(self.train, Weak(self.margin_rows), budget, "Inducing rows", indices)

    def _inducing(self) -> Iterator[Features]:
        return (rows for _, chunk in self._store for rows in chunk)

    def _cross(self, features: Features) -> Tensor:
        """`R g` for each row `g`: (rows, inducing rows)."""
        size = max(1, self.context.budget.batch // 4 // max(1, features.query_bytes()))
        parts = (features[at : at + size].as_query() for at in range(0, len(features), size))
        return torch.cat(
            [torch.cat([part.inner(rows) for rows in self._inducing()], 1) for part in parts]
        )

"""The curvature of the margin, inverted through the Gram matrix of its longest rows."""

import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gradients import Features, Store, Weak, combined, is_thin
from ..posterior import LowRankPosterior
from ..problem import Batch
from ..tensors import product, wide
from .base import DAMPING, Curvature, State
from .held import Held

INDUCING_ROWS = 2000
_RUN = 512  # rows of the Gram matrix at a time


class LowRank(Curvature):
    """`H` is the mean outer product of `margin_rows`, projected on the span of the longest.

    With `R` those inducing rows, `H⁻¹ g = P (g − Rᵀ B R P g) / damping`, and fitting finds `B`.
    The damping term of `H` is `damping · P⁻¹`, where the prior `P` is the identity in this class.

    Args:
        rows: The most inducing rows.
        relative: The default damping, in units of `trace(P H) / n`.
    """

    shortest = 0.0  # of the mean length, below which a row is not an inducing one

    def __init__(self, *arguments: Any, rows: int | None = None, relative: float = DAMPING) -> None:
        super().__init__(*arguments)
        self.most = min(
            rows or INDUCING_ROWS, int((self.problem.budget.nominal.queries / 48) ** 0.5)
        )
        self.relative = relative

    def fit(self, damping: float | None) -> State:
        budget, own = self.problem.budget.scratch(), self.train.own(self.members)
        every = Store(self.train, self.margin_rows, budget, "Curvature", own)
        self.state = self._fit_prior(every)
        lengths = [sum(map(self._lengths, chunk)) for _, chunk in every]
        length = self.train.gather(torch.cat(lengths))  # type: ignore[arg-type]
        shift = self.scaled_damping(damping, length.sum(), self.relative)
        count = self.most // len(self.margin_rows(self.problem.probe.batch))
        count = max(1, min(count, int((length >= self.shortest * length.mean()).sum())))
        longest = length.argsort(descending=True, stable=True)[:count].sort().values.cpu()
        self.state |= {"inducing": self.members[longest], "damping": shift}
        return self.state | self._fit_middle(self._gram(), len(self.members) * float(shift), every)

    def restore(self, state: State) -> None:
        self.state = state
        _ = self._held  # now, before the training set can be edited

    def detached(self) -> dict[str, Any]:
        return {"examples": self._held.whole()}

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

    def _fit_prior(self, every: Store) -> State:
        return {}

    def _prior(self, features: Features) -> Features:
        """`P g` for each row `g`."""
        return features

    def _lengths(self, features: Features) -> Tensor:
        """`g · P g` for each row `g`."""
        return features.squared_norms()

    def _plain(self) -> Iterator[Features]:
        """`R`, in runs."""
        return self._inducing()

    def _gram(self) -> Tensor:
        """`R P Rᵀ`, from its lower half."""
        strips, done = [], 0
        for rows in self._plain():
            for at in range(0, len(rows), _RUN):
                run = rows[at : at + _RUN]
                strips.append(self._cross(run, done := done + len(run)))
        lower = torch.cat([F.pad(strip, (0, done - strip.shape[1])) for strip in strips]).tril_()
        return lower + lower.tril(-1).T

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
        wanted = self.sample[~torch.isin(self.sample, self.state["inducing"])]
        outer, narrow = torch.zeros_like(whiten), whiten.to(self.jacobian.like)
        for rows in self._rows_at(wanted, every, "Projecting"):
            coordinates = product(narrow, (self._cross(rows) / noise).to(narrow))
            outer += wide(product(coordinates, coordinates))
        others = len(self.members) - len(self.state["inducing"])
        return self.train.total(outer) * others / max(1, len(wanted))

    def _rows_at(self, wanted: Tensor, every: Store, task: str) -> Iterator[Features]:
        """This shard's rows at some positions: out of `every`, unless that is far more."""
        if len(self.sample) < len(self.members):
            for batch in self.train.batches(self.train.own(wanted), task):
                yield from self.margin_rows(batch)
            return
        for positions, chunk in every:
            if (chosen := torch.isin(positions, wanted)).any():
                yield from chunk if chosen.all() else (rows[chosen] for rows in chunk)

    @cached_property
    def _held(self) -> Held:
        saved: Any = self.state.get("examples")
        return Held(self.problem, self.state["inducing"].cpu(), saved)

    @cached_property
    def _store(self) -> Store:
        held, budget = self._held, self.problem.budget
        return Store(held, Weak(self._prior_rows), budget, "Inducing rows", held.wanted)

    def _prior_rows(self, batch: Batch) -> list[Features]:
        return [self._prior(rows) for rows in self.margin_rows(batch)]

    def _inducing(self) -> Iterator[Features]:
        """`R P`, in runs."""
        return (rows for _, chunk in self._store for rows in chunk)

    def _runs(self, features: Features) -> Iterator[Features]:
        """The rows, as many at a time as the budget holds in the form of queries."""
        size = max(1, self.problem.budget.batch // 4 // max(1, features.query_bytes()))
        return (features[at : at + size] for at in range(0, len(features), size))

    def _cross(self, features: Features, count: int = sys.maxsize) -> Tensor:
        """`R P g` for each row `g`: (rows, inducing rows), or the first `count` columns."""

        def products(query: Features, left: int) -> Iterator[Tensor]:
            for rows in self._inducing():
                yield query.inner(rows if left >= len(rows) else rows[:left])
                if (left := left - len(rows)) <= 0:
                    return

        queries = (run.as_query() for run in self._runs(features))
        return torch.cat([torch.cat([*products(query, count)], 1) for query in queries])

"""The curvature of the margin, inverted through the Gram matrix of its longest rows."""

from functools import cached_property

import torch
from torch import Tensor

from .._batch import Batch
from .._store import Store
from .._tensors import product, wide
from ..gradients.features import Features
from ..posterior import LowRankPosterior
from .base import Curvature, State

INDUCING_ROWS = 2000


class LowRank(Curvature):
    """`H` is the mean outer product of one row per example, projected on the span of the longest.

    For a classifier the row is `√(r(1 − r))` times the gradient of the margin, with
    `r = sigmoid(−margin / T)`. For other losses the rows are those of the Gauss-Newton matrix.
    With `R` the inducing rows, `H⁻¹ g = (g − Rᵀ B R g) / damping`, and fitting finds `B`.
    """

    def fit(self, damping: float | None) -> State:
        every = Store(self.train, self._rows, self.context.budget.scratch(), "Curvature")
        lengths = torch.cat([sum(r.squared_norms() for r in chunk) for _, chunk in every])  # type: ignore[misc]
        lengths = self.train.gather(lengths)
        shift = self.scaled_damping(damping, lengths.sum())
        noise = len(self.train) * float(shift)
        limit = min(INDUCING_ROWS, int((self.context.budget.queries / 48) ** 0.5))
        count = max(1, limit // len(self._rows(self.context.probe)))
        longest = lengths.argsort(descending=True, stable=True)[:count].sort().values
        self.state = {"inducing": longest.cpu(), "damping": shift}
        gram = torch.cat([self._cross(rows) for rows in self._inducing()])
        identity = torch.eye(len(gram)).to(gram)
        if len(longest) == len(self.train):
            posterior = LowRankPosterior.from_gram(gram[None], 0 * gram[:, :1], noise)
            return self.state | {"middle": posterior.solve(identity[:, None])[:, 0]}
        # Coordinates in an orthonormal basis of the span; the jitter absorbs duplicate rows.
        factor = torch.linalg.cholesky(gram + 1e-4 * gram.diagonal().mean() * identity)
        whiten = torch.linalg.solve_triangular(factor, identity, upper=False)
        outer, like = torch.zeros_like(gram), self.jacobian.like
        narrow = (whiten * noise**0.5).to(like)
        for _, chunk in every:
            for rows in chunk:
                coordinates = product(narrow, (self._cross(rows.as_query()) / noise).to(like))
                outer += wide(product(coordinates, coordinates))
        posterior = LowRankPosterior(self.train.total(outer)[None], 0 * outer[:1], 1.0)
        kept = whiten.T - posterior.solve(whiten.T[:, None])[:, 0]
        return self.state | {"middle": kept @ whiten}

    def solve(self, features: Features) -> Features:
        weights, start = -self._cross(features) @ self.state["middle"], 0
        total = features
        for rows in self._inducing():
            total = rows.combine(weights[:, start : start + len(rows)]).plus(total)
            start += len(rows)
        return total * (1 / self.state["damping"])

    def quadratic(self, features: Features) -> Tensor:
        cross = self._cross(features.as_query())
        explained = ((cross @ self.state["middle"]) * cross).sum(1)
        return (features.squared_norms() - explained).clamp(min=0) / self.state["damping"]

    def query_bytes(self, features: Features) -> int:
        return 3 * super().query_bytes(features) // 2

    def _rows(self, batch: Batch) -> list[Features]:
        loss = self.context.loss
        with self.jacobian.trace(batch) as trace:
            outputs = trace.outputs
            if loss.link == "softmax" and outputs.ndim == 2:
                return [
                    trace.features(
                        loss.margin_root(outputs, batch.require_labels(), self.temperature)
                    )
                ]
            roots = self.roots(batch, outputs, sampled=outputs.ndim > 2 or outputs[0].numel() > 16)
            return [trace.features(root) for root in roots]

    @cached_property
    def _store(self) -> Store:
        budget, indices = self.context.budget, self.state["inducing"].cpu()
        return Store(self.train, self._rows, budget, "Inducing rows", indices)

    def _inducing(self):  # type: ignore[no-untyped-def]
        return (rows for _, chunk in self._store for rows in chunk)

    def _cross(self, features: Features) -> Tensor:
        """`R g` for each row `g`: (rows, inducing rows)."""
        features = features.as_query()
        return torch.cat([features.inner(rows) for rows in self._inducing()], 1)

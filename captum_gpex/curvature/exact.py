"""The Gauss-Newton matrix in full, in float64."""

import torch
from torch import Tensor

from ..gradients import Features, Jacobian
from ..posterior import LowRankPosterior
from ..problem import Problem
from ..tensors import wide
from .base import Curvature, State


class Exact(Curvature):
    """`n H = UᵀU + n · damping · I` is the posterior's matrix, with the rows as `U`."""

    @staticmethod
    def bytes(problem: Problem, jacobian: Jacobian) -> int:
        """The memory for the rows or their outer products, whichever is less, and a factor."""
        side = min(jacobian.size, len(problem.train) * problem.width)
        return 3 * 8 * side * jacobian.size

    def fit(self, damping: float | None) -> State:
        size, what = self.jacobian.size, f"The exact curvature of {self.jacobian.size:,} parameters"
        remedy = 'Pass curvature="auto" or fewer `layers=`'
        self.problem.budget.require(self.bytes(self.problem, self.jacobian), what, remedy)
        parts = (
            rows.flatten(self.jacobian.shapes)
            for batch in self.unsampled.batches(task="Curvature")
            for rows in self.rows(batch)
        )
        if len(self.train) * self.problem.width < size:
            rows = self.train.gather(torch.cat(list(parts)))
            return {"rows": rows, "damping": self.scaled_damping(damping, rows.square().sum())}
        outer = wide(self.jacobian.like).new_zeros(size, size)
        for part in parts:
            outer.addmm_(part.T, part)
        outer = self.train.total(outer)
        return {"outer": outer, "damping": self.scaled_damping(damping, outer.trace())}

    def restore(self, state: State) -> None:
        self.count = int(state.get("count", len(self.train)))
        noise = self.count * float(state["damping"])
        if "rows" in state:
            self.posterior = LowRankPosterior.fit(
                state["rows"][:, None], 0 * state["rows"][:, :1], noise
            )
        else:
            self.posterior = LowRankPosterior(state["outer"][None], 0 * state["outer"][:1], noise)

    def detached(self) -> State:
        return {"count": torch.tensor(self.count)}

    def solve(self, features: Features) -> Features:
        solved = self._solve(features.flatten(self.jacobian.shapes))
        return Features.unflatten(solved, self.jacobian.shapes, self.jacobian.like)

    def quadratic(self, features: Features) -> Tensor:
        flat = features.flatten(self.jacobian.shapes)
        return (flat * self._solve(flat)).sum(1)

    def query_bytes(self, features: Features) -> int:
        return 4 * 8 * self.jacobian.size

    def _solve(self, flat: Tensor) -> Tensor:
        return self.posterior.solve(flat[:, None])[:, 0] * self.count

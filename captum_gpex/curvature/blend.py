"""A weighted mean of two approximate inverses, whose errors differ."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..gradients import Features
from ..problem import Batch
from .base import Curvature, State
from .ekfac import EKFAC
from .low_rank import LowRank
from .spread import relative_scales

EXAMPLES = 10_000  # that estimate the curvature, so that fitting does not grow with the data
_LOW_RANK_WORK = 150_000  # the most numbers in the product of two rows


class Blend(Curvature):
    """EK-FAC, which sees every direction coarsely, and low rank, which sees the main ones exactly.

    With default damping, EK-FAC is scaled to the spread of the low-rank products between training
    rows. The low-rank part is left out where products of rows are too costly.
    """

    def fit(self, damping: float | None) -> State:
        rows = self.margin_rows(self.problem.probe.batch)[0]
        work = sum(factor.product_cost() for factor in rows.factors.values())
        names = ["ekfac", "low_rank"] if work <= _LOW_RANK_WORK else ["ekfac"]
        state = {
            f"{n}/{key}": value for n in names for key, value in self._all[n].fit(damping).items()
        }
        state["shares"] = torch.tensor([0.4, 0.6] if len(names) > 1 else [1.0], dtype=torch.float64)
        self.restore(state)
        if damping is None and len(names) > 1:
            solvers = [part.solve for part in reversed(self.parts)]
            state["shares"][0] *= relative_scales(self.train, self._twice, self._twice, solvers)[1]
        return state

    def restore(self, state: State) -> None:
        self.state, self.parts = state, list(self._all.values())[: len(state["shares"])]
        for name, part in zip(self._all, self.parts):
            own = {key: value for key, value in state.items() if key.startswith(f"{name}/")}
            part.restore({key.partition("/")[2]: value for key, value in own.items()})

    def detached(self) -> dict[str, Any]:
        parts = zip(self._all, self.parts)
        return {f"{n}/{key}": value for n, part in parts for key, value in part.detached().items()}

    def solve(self, features: Features) -> Features:
        total = None
        for part, share in zip(self.parts, self.state["shares"].tolist()):
            total = (part.solve(features) * share).plus(total)
        return total  # type: ignore[return-value]

    def quadratic(self, features: Features) -> Tensor:
        shares = zip(self.parts, self.state["shares"].tolist())
        return sum(share * part.quadratic(features) for part, share in shares)  # type: ignore[return-value]

    def query_bytes(self, features: Features) -> int:
        mixing = 2 * super().query_bytes(features) * (len(self.parts) - 1)  # it writes both out
        return sum(part.query_bytes(features) for part in self.parts) + mixing

    @cached_property
    def _all(self) -> dict[str, Curvature]:
        arguments = self.problem, self.jacobian, self.temperature, EXAMPLES
        return {
            "ekfac": EKFAC(*arguments, relative=0.5),
            "low_rank": LowRank(*arguments, rows=1000),
        }

    def _twice(self, batch: Batch) -> list[Features]:
        return [self.margin_rows(batch)[0].compact()] * 2

"""The influence kernel of a model that saw half of the training set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._network import Weights
from ..curvature import EKFAC, Curvature
from ..curvature.whitened import Whitened
from ..gradients.features import Features
from ..gradients.jacobian import Jacobian
from .base import State
from .influence import Influence

_EXAMPLES = 10_000  # that estimate the curvature, so that fitting does not grow with the data
_WORK = 20_000_000  # the most multiplications between an example and all inducing rows


class HalfInfluence(Influence):
    """A tempered influence kernel whose curvature is that of one random half.

    Args:
        half: Its number; see `TrainSet.half`.
        stiffness: Multiplies the damping.
        rows: The most inducing rows of the whitened low-rank curvature, or 0 for EK-FAC.
        layers: As in `NTK`.
        train: Given the half, returns the weights at which to take the kernel.
    """

    def __init__(
        self,
        half: int,
        stiffness: float,
        rows: int,
        layers: Sequence[str] | None,
        train: Callable[[Tensor], Weights] | None = None,
    ) -> None:
        super().__init__(temperature="auto", layers=layers)
        self.curvature = "whitened" if rows else "ekfac"
        self.half, self.stiffness, self.rows, self._train = half, stiffness, rows, train

    def fit(self) -> State:
        if self._train is not None:
            self.context = self.context.at(self._train(self._members()))
            self.jacobian = Jacobian(self.context.network, list(self.jacobian.parameters))
        return super().fit()

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("half", "stiffness", "rows")}
        return own | {"layers": super().settings()["layers"]}

    def _members(self) -> Tensor:
        return self.context.train.half(self.half, self.context.seed)

    def _solver(self, temperature: float) -> Curvature:
        arguments = self.context, self.jacobian, temperature, _EXAMPLES, self._members()
        if self.rows:
            return Whitened(*arguments, rows=self.rows, relative=self.stiffness)
        return EKFAC(*arguments, relative=self.stiffness / 2)


def affordable_rows(sample: Features) -> int:
    """How many inducing rows suit such features; 0 if too few to be better than EK-FAC."""
    rows = min(2048, _WORK // sum(factor.product_cost() for factor in sample.factors.values()))
    return rows if rows >= 200 else 0

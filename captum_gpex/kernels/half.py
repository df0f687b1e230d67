"""The influence kernel of a model that saw half of the training set."""

from collections.abc import Sequence
from typing import Any

from ..curvature import EKFAC, Curvature
from ..curvature.blend import EXAMPLES
from ..curvature.whitened import Whitened
from ..gradients import Features
from ..problem import Temperature
from .influence import Influence

_WORK = 20_000_000  # multiplications between an example and all inducing rows
_DEAREST = 400_000  # multiplications between two examples, beyond which EK-FAC takes over


class HalfInfluence(Influence):
    """A tempered influence kernel whose curvature is that of one random half.

    Args:
        half: Its number; see `TrainSet.half`.
        stiffness: Multiplies the damping.
        rows: The most inducing rows of the whitened low-rank curvature, or 0 for EK-FAC.
        layers: As in `NTK`.
        smooth: Take the gradients of `Smoothing`.
        temperature: As in `Influence`.
    """

    def __init__(
        self,
        half: int,
        stiffness: float,
        rows: int,
        layers: Sequence[str] | None,
        smooth: bool = False,
        temperature: Temperature = "auto",
    ) -> None:
        super().__init__(temperature=temperature, layers=layers)
        self.curvature = "whitened" if rows else "ekfac"
        self.half, self.stiffness, self.rows, self.smooth = half, stiffness, rows, smooth

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("half", "stiffness", "rows", "smooth")}
        return own | {"layers": super().settings()["layers"]}

    def _decay(self, temperature: float) -> None:
        """The stiffness sets the damping."""

    def _solver(self, temperature: float) -> Curvature:
        members = self.context.train.half(self.half, self.context.seed)
        arguments = (
            self.context.limited(self.example_bytes()),
            self.jacobian,
            temperature,
            EXAMPLES,
            members,
        )
        if self.rows:
            return Whitened(*arguments, rows=self.rows, relative=self.stiffness)
        return EKFAC(*arguments, relative=self.stiffness / 2)


def affordable_rows(sample: Features) -> int:
    """How many inducing rows suit such features; 0 where even the fewest are too dear."""
    cost = sum(factor.product_cost() for factor in sample.factors.values())
    return min(2048, max(200, _WORK // cost)) if cost <= _DEAREST else 0

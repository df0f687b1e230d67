"""The importances of `recommended`'s two recipes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..engine import Importance, Site
from ..gradients import normalised
from ..tensors import rows


@dataclass(frozen=True, eq=False)
class Residual(Importance):
    """The tempered residual `r_i = −L′(f(x_i) / T, y_i)`, over `n`.

    Attributes:
        sizes: By position. With them, `α_i = sizes_i · ‖r_i‖^power · r_i / ‖r_i‖ / n`.
        local: Whether `f` is at the term's weights, or at the model's own.
    """

    temperature: float
    sizes: Tensor | None
    power: float = 0.0
    local: bool = True

    def alpha(self, at: Site) -> Tensor:
        residual = self._residual(at)
        if self.sizes is not None:
            direction, own = normalised(residual)
            residual = direction * (self.sizes[at.positions] * own**self.power)[:, None]
        return residual / len(at.problem.train)

    def slope(self, at: Site) -> Tensor:
        """The final loss gradient; for a softmax, turned towards the classes that rivalled then."""
        final = at.final.slope()
        if at.problem.measure.link != "softmax" or not at.problem.network.weights:
            return final
        return normalised(at.slope())[0] * normalised(final)[1][:, None]

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return (both := self._residual(at) / len(at.problem.train) ** 0.5), both

    def _residual(self, at: Site) -> Tensor:
        return rows((at if self.local else at.final).descent(self.temperature))


@dataclass(frozen=True, eq=False)
class Remaining(Residual):
    """Mostly the residual that remains at the model's own weights, and a `share` of the term's."""

    share: float = 0.0

    def alpha(self, at: Site) -> Tensor:
        final = rows(at.final.descent(self.temperature))
        return final.lerp(self._residual(at), self.share) / len(at.problem.train)


@dataclass(frozen=True, eq=False)
class PerToken(Importance):
    """`−L′` at the term's weights, over `n`, times the example's count of labelled tokens."""

    def alpha(self, at: Site) -> Tensor:
        residual = rows(at.descent())
        return residual * self._weights(at).to(residual)[:, None]

    def slope(self, at: Site) -> Tensor:
        return at.slope()

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        residual = rows(at.descent())
        return (both := residual * self._weights(at).sqrt().to(residual)[:, None]), both

    def _weights(self, at: Site) -> Tensor:
        return (at.batch.labels != -100).sum(1) / len(at.problem.train)

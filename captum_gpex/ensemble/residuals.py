"""The importances of `recommended`'s two recipes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine import Importance, Site
from ..gradients import normalised
from ..problem import IGNORED, Batch, Problem
from ..tensors import rows


@dataclass(frozen=True, eq=False)
class Residual(Importance):
    """The tempered residual `r_i = −L′(f(x_i) / T, y_i)`, over `n`.

    Attributes:
        sizes: By position. With them, `α_i = sizes_i · ‖r_i‖^power · r_i / ‖r_i‖ / n`.
        local: Whether `f` is at the term's weights, or at the model's own.
    """

    positional = "sizes"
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
    """The residual that remains at the model's own weights. Self-influence takes the term's."""

    def alpha(self, at: Site) -> Tensor:
        return rows(at.final.descent(self.temperature)) / len(at.problem.train)


@dataclass(frozen=True, eq=False)
class PerToken(Importance):
    """`−L′ / n` at the term's weights. If `counted`, times the number of labelled tokens."""

    counted: bool

    def alpha(self, at: Site) -> Tensor:
        return self._weighted(at, 1)

    def slope(self, at: Site) -> Tensor:
        return at.slope()

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return (both := self._weighted(at, 1 / 2)), both

    def _weighted(self, at: Site, power: float) -> Tensor:
        residual = rows(at.descent())
        counts = token_counts(at.problem, at.batch) if self.counted else None
        counts = residual.new_ones(1) if counts is None else counts.to(residual)
        return residual.mul_((counts[:, None] / len(at.problem.train)) ** power)


@dataclass(frozen=True, eq=False)
class Even(Importance):
    """The direction of `−L′` at the term's weights, over `n`: a learnt text counts like any."""

    def alpha(self, at: Site) -> Tensor:
        return normalised(at.descent(), spent=True)[0].div_(len(at.problem.train))

    def slope(self, at: Site) -> Tensor:
        return at.slope()

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        direction, size = normalised(at.descent(), spent=True)
        return (both := direction.mul_((size[:, None] / len(at.problem.train)) ** 0.5)), both


def token_counts(problem: Problem, batch: Batch) -> Tensor | None:
    """How many labelled tokens each example has; None if its labels are no tokens."""
    loss, labels = problem.objective, batch.labels
    if loss.link or not loss.loss.own:
        return loss.counts(loss.labels(batch))
    if labels is None or labels.ndim != 2 or labels.is_floating_point():
        return None
    shift = problem.network.generates and not problem.network.decodes
    return (labels[:, shift:] != IGNORED).sum(1)


def averages_tokens(problem: Problem) -> bool:
    """Whether an example's loss is a mean over tokens, which a batch weighs by their number."""
    loss, batch, outputs = problem.objective, problem.probe.batch, problem.probe.outputs
    if token_counts(problem, batch) is None:
        return False
    if loss.loss.own:
        return True
    by_chance = loss.values(torch.zeros_like(outputs), loss.labels(batch))
    return bool(by_chance.max() < 1.5 * math.log(outputs.shape[loss.axis]))

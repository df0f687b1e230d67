"""What the user gave to `recommended`, and which recipe a model gets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .. import tuned
from ..curvature.ekfac import WIDEST
from ..engine import Term
from ..kernels import NTK
from ..kernels.half import affordable_rows
from ..problem import Base, Origin, Problem, Weights, origin_of, read_checkpoint
from ..tracking.tracker import Tracker
from .history import is_pretrained, spaced


class Recipe(NamedTuple):
    """The terms, what they are in words, and their cost in passes over the training set."""

    terms: Sequence[Term]
    words: str
    passes: float


class Sources(NamedTuple):
    """What the user gave."""

    tracker: Tracker | None = None
    checkpoints: Sequence[Any] = ()
    base: Base | None = None
    replicas: int | None = None

    def origin(self, problem: Problem) -> Origin:
        """The base that was given, or a tracker's start if that is pretrained, or one found."""
        model, first = problem.network.given, self.tracker and self.tracker.snapshots.get(0)
        if self.base is None and first and is_pretrained(first.values()):
            return origin_of(model, first)
        return origin_of(model, self.base)

    def earlier(self, problem: Problem) -> tuple[Weights, Sequence[Weights]]:
        """The earliest saved weights, and those from the middle of training."""
        if (tracker := self.tracker) is not None:
            shares = {step / (tracker.steps or 1): each for step, each in tracker.snapshots.items()}
            middle = [weights for share, weights in shares.items() if 0.05 < share < 0.75]
            return shares.get(0, {}), middle
        chosen = [*self.checkpoints[:1], *spaced(list(self.checkpoints[1:]), 6)]
        read = [read_checkpoint(problem.network.given, each)[0] for each in chosen]
        return read[0] if read else {}, read


def is_small(problem: Problem, origin: Origin) -> bool:
    """Whether a curvature on whole gradients is affordable, at many sets of weights."""
    network = problem.network
    names = network.parameter_names()
    # A deep network is most likely pretrained, also where its base cannot be found.
    deep = sum(parameter.ndim > 1 for parameter in network.named.values()) > tuned.DEEP
    fine_tuned = (origin.changed or deep) and size(problem, network.named) > tuned.FINE_TUNED
    if fine_tuned or problem.width > tuned.OUTPUTS or size(problem, names) > 4 * tuned.PARAMETERS:
        return False
    tangent = NTK().bind(problem)
    sides = (side for shape in tangent.shapes.values() for side in shape if side <= WIDEST)
    factors = size(problem, names) + sum(side**2 for side in sides)
    ekfac = size(problem, names) <= tuned.PARAMETERS and factors <= tuned.FACTORS
    return ekfac or affordable_rows(tangent.sample) > 0


def size(problem: Problem, names: Iterable[str]) -> int:
    """How many numbers these parameters hold."""
    return sum(problem.network.named[name].numel() for name in names)

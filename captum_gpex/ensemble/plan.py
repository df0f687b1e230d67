"""The constants of `recommended`, what the user gave it, and which recipe a model gets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..curvature.ekfac import WIDEST
from ..engine import Term
from ..kernels import NTK
from ..kernels.half import affordable_rows
from ..problem import Base, Origin, Problem, Weights, origin_of, read_checkpoint
from ..tracking.tracker import Tracker
from .history import is_pretrained, spaced


class Schedule(NamedTuple):
    """How a replica is trained.

    Attributes:
        keep: The share of the model's weights in its start. The rest is noise.
        length: Of its training, relative to the usual.
        rate: Adam's step on a run of `STEPS`, relative to how far training moves a tensor.
        rewind: Start from the earliest saved weights, if there are any, in place of noise.
        batch: The fewest examples in a step.
    """

    keep: float
    length: float
    rate: float
    rewind: bool = False
    batch: int = 64


# Which recipe. The constants of the sketch itself are in kernels/path.py.
FINE_TUNED = 1_000_000  # parameters, frozen ones too, beyond which a model with a base is large
PARAMETERS = 4_000_000  # the most that EK-FAC covers; the whitened curvature takes four times that
_FACTORS = 2**25  # numbers in one EK-FAC curvature
_OUTPUTS = 2**14  # of one example, beyond which a model is large

# Replicas.
STEPS, EPOCHS = 300, 20  # a run of length 1 ends at the nearer of the two limits
ATTEMPTS = 3
FINE_TUNING = Schedule(0.0, 3 / EPOCHS, 0.05, batch=16)  # three epochs
SCHEDULES = (  # each errs in its own way
    warm := Schedule(0.6, 1 / 3, 0.025),
    rewound := Schedule(0.0, 1 / 3, 0.035, rewind=True),
    brief := Schedule(0.0, 1 / 3, 0.02),
    warm,
    cold := Schedule(0.0, 1, 0.03),
    mild := Schedule(0.2, 1, 0.03),
    *(rewound, brief, mild, cold, Schedule(0.0, 1 / 2, 0.05), Schedule(0.3, 1 / 5, 0.02)),
)

# A fine-tuned or large model.
ADAPTER = 0.1  # of the parameters; a classifier that trained fewer takes the middle point alone
REPLICA_POINT = 0.75  # of the way from the base to a replica
REPLICA_RESIDUAL = 0.5  # the share of its own residual in a replica's importance

# A small model.
REPLICAS, DEAR_REPLICAS = 6, 4  # by default; the second where gradients are dear to multiply
CHEAP_ROWS = 1000  # inducing rows that cheap gradients can afford
SAVED, IMITATED = 3, 2  # the most earlier weights; imitated ones make up for the saved up to this
USUAL_STIFFNESS = 2.0  # where no replica can tell
FITTED = 0.6  # the model's residual over the replicas' unseen one, from which stiffness rises
SOFTEST, STEEPNESS, STEEPEST = 0.6, 6, 3  # stiffness = SOFTEST + min(ratio / FITTED, STEEPEST)⁶
SAVED_SHARE, SAVED_GAIN = 0.6, 1.55  # the saved weights' part in that residual, and its divisor
REGRESSION = 1 / 3  # of the stiffness, since noise in the targets keeps residuals high
UNLIKE = 5  # the stiffness from which replicas count less, and the most that they get
EVEN = 15  # the stiffness from which all examples count more and more alike
SIZE_POWER, TRACKED_POWERS = 1.15, (0.85, 0.38)  # of the difficulty; of it and a tracker's record
PLAIN_SHARE = 0.2  # of the plain tangent term, relative to all others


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
    fine_tuned = origin.changed and size(problem, network.named) > FINE_TUNED
    if fine_tuned or problem.width > _OUTPUTS or size(problem, names) > 4 * PARAMETERS:
        return False
    tangent = NTK().bind(problem)
    sides = (side for shape in tangent.shapes.values() for side in shape if side <= WIDEST)
    factors = size(problem, names) + sum(side**2 for side in sides)
    ekfac = size(problem, names) <= PARAMETERS and factors <= _FACTORS
    return ekfac or affordable_rows(tangent.sample) > 0


def size(problem: Problem, names: Iterable[str]) -> int:
    """How many numbers these parameters hold."""
    return sum(problem.network.named[name].numel() for name in names)

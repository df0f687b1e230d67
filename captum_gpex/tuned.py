"""The constants of `recommended` and its kernels. docs/leaderboard.md has what they are worth."""

from typing import NamedTuple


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


# Which recipe.
FINE_TUNED = 1_000_000  # parameters, frozen ones too, beyond which a model with a base is large
DEEP = 32  # matrices, beyond which that holds without a base too
PARAMETERS = 4_000_000  # the most that EK-FAC covers; the whitened curvature takes four times that
FACTORS = 2**25  # numbers in one EK-FAC curvature
OUTPUTS = 2**14  # of one example, beyond which a model is large

# A fine-tuned or large model.
# Points are shares of the way from the base to the model.
EXAMPLES, TEXTS = (0.5,), (0.0, 0.5)  # where training examples are read; those with token labels
QUERIES = (0.5, 1.0)  # where queries are
POINTS = (0.25, 0.5, 0.75)  # of `Path`, which reads examples and queries alike
WARM = 2.5  # the least temperature of a classifier's residuals
ADAPTER = 0.1  # of the parameters; a model that trained fewer has its residuals taken at the middle
MIDDLE_WARMTH = 0.7  # their temperature, relative to that at the end

# The sketch.
WIDTH = 2**18  # numbers in an example's sketch, which sets the default rank
RANKS = (32, 128)  # the least and the most that it is
SAMPLE = 96  # examples to which the sides are fitted; half as many set the shares
KNEE = 3.0  # times the mean variance, from which a side's directions are whitened
REDRAWN = 5.0  # the weight of an adapter's other starts, relative to its own
VOCABULARY = 1024  # rows, beyond which an embedding is a table and a layer over tokens a head
VECTOR_SHARE = 0.01  # of the parameters, below which biases and norms have weight zero
TABLE_SHARE = 0.25  # of the weight that Adam's steps give a table
SCALED = 1000  # examples up to which the scales count as much as the parameters; beyond, as 1 / n
COMMON, RIDGE = 4, 30.0  # a classifier's directions that are damped; by this many squared lengths
SHORTCUT_SHARE = 1.5  # the squared length of a rare token's shortcut, relative to its gradient's
DECAY, BIAS = 0.9, 0.35  # in the shortcut: a token's weight, for each step back; its constant input

# A classifier's linear probe.
PROBED, PROBE_SPAN = 2048, 512  # examples to which it is fitted; those that span its features
PROBE_SIZE, PROBE_GROWTH = 400, 0.5  # the rate grows, and the ridge shrinks, as (n / size)^growth
PROBE_SHARES = (4.0, 1.5)  # its spread, relative to the sketch's; the second without a base
TOKEN_PROBE_SHARE = 0.4  # the same, if the model reads tokens
PROBE_RIDGE, PROBE_BIAS = 0.025, 0.3  # added to the covariance of unit vectors; a constant input
PROBE_RATE = 60.0  # the sum of its steps on the mean loss, over the root of the number of classes

# Replicas.
STEPS, EPOCHS = 300, 20  # a run of length 1 ends at the nearer of the two limits
ATTEMPTS = 3
FINE_TUNING = Schedule(0.0, 3 / EPOCHS, 0.035, batch=16)  # three epochs
SCHEDULES = (  # each errs in its own way
    warm := Schedule(0.6, 1 / 3, 0.025),
    rewound := Schedule(0.0, 1 / 3, 0.035, rewind=True),
    brief := Schedule(0.0, 1 / 3, 0.02),
    warm,
    cold := Schedule(0.0, 1, 0.03),
    mild := Schedule(0.2, 1, 0.03),
    *(rewound, brief, mild, cold, Schedule(0.0, 1 / 2, 0.05), Schedule(0.3, 1 / 5, 0.02)),
)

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

"""What is explained: the network, its training set and its objective."""

from .arguments import Temperature, check_temperature, integer, positive
from .batch import IGNORED, LABEL_KEYS, Batch, labels_of, map_tensors, read_batch
from .budget import Budget
from .checkpoints import (
    Checkpoints,
    LoadFunction,
    list_checkpoints,
    load_checkpoint,
    natural_order,
    read_checkpoint,
)
from .collation import Collation
from .data import TrainSet
from .isolation import eager, explaining, isolated, seeded_globally, training
from .keys import keys_of, matched, row_keys
from .network import (
    Layer,
    Network,
    Weights,
    capture,
    device_of,
    only_call,
    require_whole,
    state_of,
    unwrap,
)
from .objective import Objective
from .origin import Base, Origin, origin_of
from .padding import mask_of, output_ends, unpadded
from .per_example import LossFunction, PerExample, broadcasting, next_token_cross_entropy
from .probe import require_room
from .problem import Problem, pose
from .readout import output_tensor
from .streams import listed, unbatched
from .tasks import CLASSES, FLAGS, are_flags, default_loss, task_of
from .workers import loader_like

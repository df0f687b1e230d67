"""The two kinds of mapping from an example to a unit vector for each head.

Of a placed batch, `features` gives `u`, (examples, heads, dim); with `linear`, gradients treat
norms as fixed. `run` gives the explained outputs too. `reader` is the module through which inputs
reach `u`, and `state` has every tensor, not copied: training moves those that require gradients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, StorageError
from ..kernels.base import State
from ..problem import Batch, Network
from ..tensors import rows
from .backbone import Branched
from .heads import Heads, unit
from .taps import Tap, read


class FrozenMapping:
    """Small heads on the explained model's own features."""

    def __init__(self, state: State, device: torch.device) -> None:
        self.taps = [Tap(*fields) for fields in state["taps"].tolist()]
        self.heads = Heads({name: value.to(device) for name, value in state.items()})

    def features(self, network: Network, batch: Batch, linear: bool = False) -> Tensor:
        return self.heads(*read(network, batch, self.taps)[1:], linear=linear)

    def run(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs, hidden, units = read(network, batch, self.taps)
        return outputs, self.heads(hidden, units)

    def reader(self, network: Network) -> nn.Module:
        return network.model

    def state(self) -> State:
        return self.heads.state


class ModuleMapping:
    """A module of its own, then the paper's norm and leaky ReLU, then the norm once more."""

    def __init__(self, module: Branched, state: State | None = None) -> None:
        self.module = module
        try:
            module.load_state_dict(module.state_dict() if state is None else state)
        except RuntimeError as error:
            raise StorageError(
                f"The mapping given is not of the architecture that was fitted: {error}"
            ) from error

    def features(self, network: Network, batch: Batch, linear: bool = False) -> Tensor:
        # A leaky ReLU commutes with scaling, so the first norm would change nothing.
        return unit(F.leaky_relu(self.module(batch), 0.1), linear)

    def run(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.features(network, batch)  # first: the model may overwrite its inputs
        with torch.no_grad():
            return network.forward(batch, place=False), features

    def reader(self, network: Network) -> nn.Module:
        return self.module

    def state(self) -> State:
        return self.module.state_dict(keep_vars=True)


type Mapping = FrozenMapping | ModuleMapping


def require_heads(outputs: Tensor, heads: int) -> Tensor:
    """The explained outputs as (examples, heads), which must be as many for every example."""
    if outputs[0].numel() != heads:
        raise InputError(
            f"The explained outputs have {outputs[0].numel()} entries for one example and {heads} "
            "for another; expected one Gaussian process for each. Pad the inputs to one size, or "
            "choose a `layer=` of fixed size."
        )
    return rows(outputs)

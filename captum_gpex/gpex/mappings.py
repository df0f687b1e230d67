"""What every mapping from an example to a vector for each head offers, and the paper's own."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, StorageError
from ..kernels.base import State
from ..problem import Batch, Network
from ..tensors import at_least_single, rows
from .backbone import Branched
from .vectors import Vectors, unit


class Mapping(Protocol):
    def run(self, network: Network, batch: Batch, linear: bool = False) -> tuple[Tensor, Vectors]:
        """A placed batch's outputs and vectors. With `linear`, gradients treat norms as fixed."""

    def reader(self, network: Network) -> nn.Module:
        """The module through which inputs reach the vectors."""

    def state(self) -> State:
        """Every tensor, not copied: training moves those that require gradients."""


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

    def features(self, batch: Batch, linear: bool = False) -> Tensor:
        """`u`, (examples, heads, dim), without a pass of the explained model."""
        # A leaky ReLU commutes with scaling, so the first norm would change nothing.
        return unit(F.leaky_relu(self.module(batch), 0.1), linear)

    def run(self, network: Network, batch: Batch, linear: bool = False) -> tuple[Tensor, Vectors]:
        u = self.features(batch, linear)  # first: the model may overwrite its inputs
        with torch.no_grad():
            outputs = network.forward(batch.map(Tensor.detach), place=False)
        return outputs, Vectors(rows(at_least_single(outputs)), u)

    def reader(self, network: Network) -> nn.Module:
        return self.module

    def state(self) -> State:
        return self.module.state_dict(keep_vars=True)


def require_heads(outputs: Tensor, heads: int) -> Tensor:
    """The explained outputs as (examples, heads), which must be as many for every example."""
    if outputs[0].numel() != heads:
        raise InputError(
            f"The explained outputs have {outputs[0].numel()} entries for one example and {heads} "
            "for another; expected one Gaussian process for each. Pad the inputs to one size, or "
            "choose a `layer=` of fixed size."
        )
    return rows(outputs)

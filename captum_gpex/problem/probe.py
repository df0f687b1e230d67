"""What a few training examples show of a network, before any long work."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError, NumericalError
from ..tensors import close
from .batch import Batch
from .data import TrainSet
from .network import Network

_RESHAPES = ("View", "UnsafeView", "Squeeze", "Reshape", "Clone", "ToCopy", "Select")


class Probe(NamedTuple):
    """A few training examples, and what they showed.

    Attributes:
        sample: Up to 32 examples.
        batch: Five of them.
        outputs: The network's outputs for those five.
        sliceable: Whether a batch can be cut along the first axis of its tensors.
        independent: Whether an example's output is the same whatever shares its batch.
        activation_bytes: The size of all layers' outputs for one example.
    """

    sample: Batch
    batch: Batch
    outputs: Tensor
    sliceable: bool
    independent: bool
    activation_bytes: int


def probed(network: Network, train: TrainSet) -> Probe:
    """Refuses what cannot be explained, and tells the network and the set what they may assume."""
    _check_weights(network)
    sample = _read_twice(train)
    batch = train.read(train.positions(sample.indices[:: len(sample) // 5 or 1][:5]))
    outputs, size = _first_pass(network, batch)
    # More examples are padded to a greater length than these few.
    few, more = (sum(t.nbytes for t in b.tensors()) / len(b) for b in (batch, sample))
    size = int(size / len(batch) * max(1, more / (few or 1)))
    independent = _is_independent(network, train, batch, outputs)
    try:
        sliceable = close(network(batch[1:]), outputs[1:]) or not independent
    except Exception:  # whatever the model makes of tensors that are cut on the wrong axis
        sliceable = False
    if size * len(train) >= 8 * sum(p.nbytes for p in network.named.values()):
        _try_channels_last(network, batch)  # for less work, finding out costs more than it saves
    return Probe(sample, batch, outputs, sliceable, independent, size)


def ends_in_probabilities(network: Network, probe: Probe) -> bool:
    """Whether the last operation is a softmax or a sigmoid."""
    if probe.outputs.min() < 0 or probe.outputs.max() > 1:
        return False
    with network.tracking(network.parameter_names()):
        node = network.forward(probe.batch).grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Sigmoid", "Softmax"))


def _check_weights(network: Network) -> None:
    sums = [p.sum().float().to(network.device) for p in network.named.values()]
    if not sums or torch.stack(sums).sum().isfinite():
        return
    for name, parameter in network.named.items():
        if not parameter.isfinite().all():
            raise NumericalError(
                f"NaN or infinity in the parameter {name!r}; expected finite weights. Explain a "
                "checkpoint from before training diverged."
            )


def _read_twice(train: TrainSet) -> Batch:
    positions = train.spread(32).repeat(2 if len(train) == 1 else 1)
    train.watch()
    try:
        sample = train.read(positions)
    except RuntimeError:  # examples of different shapes, which are then read one at a time
        train.ragged, positions = True, positions[:1].repeat(2)
        sample = train.read(positions)
    if not train.is_unchanged(thorough=True):
        raise InputError(
            "The training set gave other data on a second reading; expected the same example "
            "at each index. Pass a copy of it without random augmentation."
        )
    return sample


def _first_pass(network: Network, batch: Batch) -> tuple[Tensor, int]:
    """The outputs, and the bytes of all inputs and activations."""
    placed = network.place(batch)
    sizes, versions = [t.nbytes for t in batch.tensors()], [t._version for t in placed.tensors()]

    def count(module: nn.Module, inputs: Any, output: Any) -> None:
        parts = output if isinstance(output, tuple) else (output,)
        sizes.extend(part.nbytes for part in parts if isinstance(part, Tensor))

    network.leaks = False
    with ExitStack() as hooks, network.twin.redirected() as redirect:
        for module in network.model.modules():
            if not module._modules or isinstance(module, nn.MultiheadAttention):
                hooks.enter_context(module.register_forward_hook(count))
        outputs = network.forward(placed, place=False)
    network.leaks = bool(redirect.used)
    network.overwrites = versions != [tensor._version for tensor in placed.tensors()]
    return network.checked(outputs, batch), sum(sizes)


def _is_independent(network: Network, train: TrainSet, batch: Batch, outputs: Tensor) -> bool:
    singles = [train.read(position[None]) for position in train.positions(batch.indices)]
    row = min(range(len(singles)), key=lambda i: sum(t.numel() for t in singles[i].tensors()))
    try:  # the shortest example shows best whether padding matters
        alone = network(singles[row])[0]
    except (RuntimeError, ValueError, IndexError):
        return True  # batches are all that the model can take
    together = outputs.clone()
    together[row][tuple(slice(size) for size in alone.shape)] = alone
    if close(together, outputs):
        return True
    if not close(network(batch), outputs):
        raise InputError(
            "The model gave other outputs on a second pass in evaluation mode; expected the "
            "same. Make its sampling or dropout depend on `self.training`."
        )
    return False


def _try_channels_last(network: Network, batch: Batch) -> None:
    """Convolutions on a CPU are half as fast again with the channels innermost.

    That layout is used if it changes nothing; a `view` after a convolution refuses it.
    """
    if network.device.type != "cpu" or all(p.ndim != 4 for p in network.named.values()):
        return
    names = network.parameter_names(frozen=True)

    def results() -> tuple[Tensor, Tensor]:
        with network.tracking(names):
            outputs, by = network.forward(batch[:2]), [network.named[n] for n in names]
            found = torch.autograd.grad(outputs.square().sum(), by, materialize_grads=True)
        return outputs, torch.stack([gradient.norm().float() for gradient in found])

    try:
        usual, network.channels_last = results(), True
        network.channels_last = all(map(close, results(), usual)) and network.channels_last
    except Exception:
        network.channels_last = False

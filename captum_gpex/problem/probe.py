"""What a few training examples show of a network, before any long work."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ExplainerError, InputError, NumericalError
from ..tensors import close, is_large, precise
from .batch import Batch
from .budget import Budget
from .data import TrainSet
from .footprint import Footprint, Meter
from .losses import Loss, arranged
from .network import Network
from .padding import mask_of, unpadded
from .survey import Survey, surveyed
from .tasks import task_of

_OUTPUT_BYTES = 2**26  # of the probe's outputs, beyond which it has fewer examples
_RESHAPES = ("View", "UnsafeView", "Squeeze", "Reshape", "Clone", "ToCopy", "Select")


class Probe(NamedTuple):
    """A few training examples, and what they showed.

    Attributes:
        sample: Up to 32 examples.
        batch: Five of them, or fewer if their outputs are large or a pass takes only one.
        outputs: The network's outputs for those.
        sliceable: Whether a batch can be cut along the first axis of its tensors.
        independent: Whether an example's loss is the same whatever shares its batch.
        activation_bytes: The size of all that a pass computes, for one of those.
        losses: The training loss and that of queries, where they are not the defaults.
        tidy: Drops the padding of a batch of queries, if training examples have none of their own.
    """

    sample: Batch
    batch: Batch
    outputs: Tensor
    sliceable: bool
    independent: bool
    activation_bytes: int
    losses: list[Loss | None]
    tidy: Any


def probed(
    network: Network,
    train: TrainSet,
    budget: Budget,
    functions: Any,
    channels: bool,
    format_1: bool,
) -> Probe:
    """Refuses what cannot be explained, and tells the network and the set what they may assume.

    The other arguments are those of `arranged` and `Problem`.
    """
    _check_weights(network)
    network.decodes &= not format_1
    survey = surveyed(network, train, format_1)
    losses, alone = [None if f is None else Loss(f) for f in functions], False
    if network.layer is None and not format_1:
        losses, alone = arranged(network, _Rows(train, survey.usual), functions, channels)
    positions = survey.five[: 1 if alone else 2 if survey.sizes is not None else None]
    try:
        outputs, footprint = _first_pass(network, batch := train.read(positions))
    except ValueError as error:  # some models of transformers take only one example without padding
        if isinstance(error, ExplainerError):
            raise
        outputs, footprint = _first_pass(network, batch := train.read(positions[:1]))
    if len(batch) > 1:
        count = max(2, _OUTPUT_BYTES // outputs[0].nbytes)
        if len(five := survey.five if format_1 else survey.five[:count]) != len(batch):
            outputs = network(batch := train.read(five))
    size = footprint.of(batch)
    if survey.sizes is not None:
        longest = train.read(survey.sizes.argmax()[None])
        require_room(budget, longest, 3 * footprint.of(longest))
    tidy = None if format_1 else _tidy(network, train, survey, outputs)
    if tidy is not None and survey.varies:
        train.tidy = tidy
        train.watch()
        outputs = network(batch := train.read(train.positions(batch.indices)))
    train.cost = partial(_cost, footprint, size)
    independent = len(batch) > 1 and _is_independent(network, train, survey, batch, losses)
    if not (independent or format_1) and survey.varies:  # a loss may not bear padding
        outputs = network(batch := train.read(train.positions(batch.indices[:1])))
    try:
        sliceable = not independent or close(network(batch[1:]), outputs[1:])
    except Exception:  # whatever the model makes of tensors that are cut on the wrong axis
        sliceable = False
    if independent and size * len(train) >= 8 * sum(p.nbytes for p in network.named.values()):
        _try_channels_last(network, batch)  # for less work, finding out costs more than it saves
    return Probe(survey.sample, batch, outputs, sliceable, independent, int(size), losses, tidy)


def require_room(budget: Budget, row: Batch, size: float) -> None:
    """Refuses an example that takes more than the whole budget."""
    shapes = ", ".join(dict.fromkeys(str(tuple(t.shape[1:])) for t in row.tensors()))
    what = f"One pass over {row.role} {int(row.indices[0])}, of shape {shapes},"
    budget.require(int(size), what, "Shorten it or leave it out")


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


class _Rows(Sequence[Batch]):
    """Single examples, read when they are asked for."""

    def __init__(self, train: TrainSet, positions: Tensor) -> None:
        self.train, self.positions = train, positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, place: Any) -> Any:
        return self.train.read(self.positions[place][None])


def _cost(footprint: Footprint, usual: float, batch: Batch) -> float:
    return footprint.of(batch) / usual


def _first_pass(network: Network, batch: Batch) -> tuple[Tensor, Footprint]:
    placed = network.place(batch)
    versions, network.leaks = [tensor._version for tensor in placed.tensors()], False
    with network.twin.redirected() as redirect, Meter(placed) as meter:
        outputs = network.forward(placed, place=False)
    network.leaks = bool(redirect.used)
    network.overwrites = versions != [tensor._version for tensor in placed.tensors()]
    for_loss = outputs.numel() * (8 if is_large(outputs) else 16)
    return network.checked(outputs, batch), meter.footprint(for_loss)


def _tidy(network: Network, train: TrainSet, survey: Survey, outputs: Tensor) -> Any:
    if network.config is None and not survey.varies:  # the model may need that very length
        return None
    rows = list(_Rows(train, survey.five if survey.sizes is None else survey.usual))
    if any((mask := mask_of(row)) is not None and not mask.all() for row in rows):
        return None

    def by_token(row: Batch) -> bool:
        lengths = [tensor.shape[1:2] for tensor in row.tensors()]
        return row.labels is not None and row.labels.ndim > 1 and row.labels.shape[1:2] in lengths

    positions = survey.varies or network.prediction(outputs).ndim > 2
    return partial(unpadded, labels=positions and not network.decodes and all(map(by_token, rows)))


def _is_independent(
    network: Network, train: TrainSet, survey: Survey, batch: Batch, losses: list[Loss | None]
) -> bool:
    """Compares the shortest example alone and beside a long one, which shows any padding."""
    if train.ragged:
        return False
    batch = batch if survey.pair is None else train.read(survey.pair)
    outputs, row = network(batch), train.read(train.positions(batch.indices[:1]))
    try:
        alone = network(row)
    except (RuntimeError, ValueError, IndexError):
        return True  # batches are all that the model can take
    together = outputs.clone()
    if network.readout is not None and network.readout.packs and alone[0].shape != outputs[0].shape:
        return False
    together[0][tuple(slice(size) for size in alone.shape[1:])] = alone[0]
    if close(together, outputs, 1e-3 if survey.pair is None else 1e-4):
        padded = together[:1], batch[:1]
        each = (losses[0], *filter(None, losses[1:]))
        return alone.shape == padded[0].shape or all(
            _same_loss(loss, (alone, row), padded) for loss in each
        )
    if not close(network(batch), outputs):
        raise InputError(
            "The model gave other outputs on a second pass in evaluation mode; expected the "
            "same. Make its sampling or dropout depend on `self.training`."
        )
    return False


def _same_loss(loss: Loss | None, *cases: tuple[Tensor, Batch]) -> bool:
    values = []
    with suppress(Exception):  # if it fails in the first case, it does again where it is needed
        loss = loss or Loss(task_of(cases[0][0], cases[0][1].require_labels()).loss)
        for outputs, batch in cases:
            values.append(loss.per_example()(precise(outputs), loss.labels(batch)))
    return not values or (len(values) == 2 and close(values[0], values[1], 1e-5))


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

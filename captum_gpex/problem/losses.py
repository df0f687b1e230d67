"""Finds out what each loss takes, and has the network give just that."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from .batch import Batch
from .network import Network
from .own_loss import has_own_loss, known_form, own_loss
from .per_example import LossFunction, PerExample, evaluated, is_stock
from .readout import Readout, opened, output_tensor, place_of_prediction
from .twin import Redirect


@dataclass(frozen=True, eq=False)
class Loss:
    """A loss, as a function of the network's outputs.

    Attributes:
        function: The user's, or one from the table. None for the model's own of unknown form.
        own: Whether it is the model's own.
        whole: Whether it takes the model's result, not only the prediction.
        structured: Whether it takes labels in the structure that the loader gave.
        channel: The output, counted from the end, that carries its gradient by parameters.
        network: Whose `readout` it undoes, and whose parameters it reads.
    """

    function: LossFunction | None
    own: bool = False
    whole: bool = False
    structured: bool = False
    channel: int | None = None
    network: Network | None = None

    def __call__(self, outputs: Tensor, labels: Any) -> Tensor:
        """The loss of one example."""
        network: Any = self.network
        value: Any = 0
        if self.function is not None:
            taken = network.readout.result if self.whole else network.readout.prediction
            with network.twin.redirected() if self.channel else nullcontext():
                value = self.function(taken(outputs), labels).sum()
        return value + outputs[0, self.channel] if self.channel else value

    def per_example(self) -> PerExample:
        """It on each example of a batch."""
        adapted = self.network is not None and (self.whole or self.network.readout.packs)
        return PerExample(self if adapted else self.function)  # type: ignore[arg-type]

    def labels(self, batch: Batch) -> Any:
        """A batch's labels, in the form that it takes."""
        if self.function is None:
            return batch.indices  # the model has read them
        return batch.parts if self.structured and batch.parts else batch.require_labels()

    @property
    def name(self) -> str:
        """For a `repr`."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"the model's own{f' {name}' if self.function else ''}" if self.own else name

    def _by_parameters(self, network: Network, outputs: Tensor, _: Any, batch: Batch) -> Tensor:
        """Zero for each example, with the gradient that its loss has at fixed outputs."""
        if not batch.labelled or not torch.is_grad_enabled():
            return outputs.new_zeros(len(outputs))
        values = replace(self, network=network).per_example()(outputs, self.labels(batch))
        return values - values.detach()


def arranged(
    network: Network,
    rows: Sequence[Batch],
    functions: tuple[LossFunction | None, LossFunction | None],
    channels: bool,
) -> tuple[list[Loss | None], bool]:
    """The training loss and the queries' loss, and whether a pass can take only one example.

    Sets the network's `readout`. A loss that is None is left to the defaults, and one that fails
    is left to fail where it is needed.

    Args:
        rows: Single training examples.
        functions: The two losses, if the user gave them.
        channels: Whether the outputs may hold more than what the model returns.
    """
    losses, readout = [None if f is None else Loss(f) for f in functions], Readout()
    if functions[0] is None and has_own_loss(network, rows[0]):
        form = known_form(network, rows) if rows[0].labelled else None
        losses[0] = Loss(form, own=True)
        readout.opaque = network.feeds = form is None and channels
    if readout.opaque:
        losses[0], readout.channels = Loss(None, own=True, channel=-1), [own_loss]
    alone = readout.opaque
    for place, loss in enumerate(losses):
        if loss and loss.function and not is_stock(loss.function) and rows[0].labelled:
            loss, used, parameters, unbatched = _tried(loss, network, rows[0])
            readout.places += [each for each in used if each not in readout.places]
            if parameters and channels:
                loss = replace(loss, channel=-1 - len(readout.channels))
                readout.channels.insert(0, loss._by_parameters)
            losses[place], alone = loss, alone or unbatched
    if readout.packs or any(loss and loss.whole for loss in losses):
        network.readout = readout
        losses = [loss and replace(loss, network=network) for loss in losses]
    return losses, alone


def _tried(loss: Loss, network: Network, row: Batch) -> tuple[Loss, list[int], bool, bool]:
    """The first way of calling it that works, and what it then reads: the places of other tensors
    than the prediction, whether any parameter, and whether a tensor that lacks a batch axis."""
    function: Any = loss.function
    with suppress(Exception):  # whatever is wrong shows in the probe's own pass
        with network.twin.redirected():
            result = network.run(network.place(row))
        leaves, prediction = opened(result)[0], output_tensor(result)
        first = place_of_prediction(result, leaves)
        wholes = [True, False] if result is not prediction else [False]
        for structured, whole in product([True, False] if row.parts else [False], wholes):
            way = replace(loss, whole=whole, structured=structured)
            watch = Redirect({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)})
            with suppress(Exception), network.twin.redirected() as twin, watch:
                evaluated(function, result if whole else prediction, way.labels(row), prediction)
                used = [i for i, x in enumerate(leaves) if id(x) in watch.used and i not in first]
                parameters = any(isinstance(twin.tensors[key], nn.Parameter) for key in twin.used)
                return way, used, parameters, any(leaves[i].shape[:1] != (1,) for i in used)
    return loss, [], False, False

"""What is explained: a network, its training set and its objective."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..tensors import at_least_single, is_large, precise, require_finite
from .arguments import Temperature
from .batch import Batch
from .budget import Budget
from .data import TrainSet
from .losses import Loss
from .network import UNKNOWN_FORM, Network, Weights
from .objective import Objective
from .per_example import LossFunction, is_stock
from .probe import Probe, ends_in_probabilities, probed
from .refusals import require_separable, require_shifted
from .tasks import VALUES, default_loss, require_suited, require_values

_CPU_BATCH_BYTES = 2**28  # beyond this, page faults cost more than larger batches save
_TEMPERED = 2**23  # logits, beyond which no more examples choose a temperature


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a term is fitted on. Make one with `pose`, and use it inside `isolated`.

    Attributes:
        loss_fn: The training loss, if the user gave one.
        test_loss_fn: What is measured on queries, if it differs.
        literal: As in `Objective`.
        channels: Whether the outputs may hold more than what the model returns; see `Readout`.
        format_1: Read the data and choose the loss as the release that wrote that format did.
        origin: The problem that this one is a variant of.
    """

    network: Network
    train: TrainSet
    probe: Probe
    budget: Budget
    seed: int = 0
    loss_fn: LossFunction | None = None
    test_loss_fn: LossFunction | None = None
    literal: bool = False
    channels: bool = True
    format_1: bool = False
    origin: Problem | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of scores."""
        return at_least_single(self.probe.outputs).dtype

    @property
    def width(self) -> int:
        """How many outputs an example of the probe has."""
        return self.probe.outputs[0].numel()

    def at(self, weights: Weights) -> Problem:
        """The same problem with the network at other weights, if there are any."""
        return replace(self, network=self.network.at(weights), origin=self) if weights else self

    def limited(self, example_bytes: int) -> Problem:
        """The same problem in batches that the budget holds, at this size for each example."""
        size = room = self.budget.batch // max(example_bytes, 1)
        if self.network.device.type == "cpu":
            size = min(size, max(16, _CPU_BATCH_BYTES // max(example_bytes, 1)))
        return replace(self, train=self.train.sized(size, room), origin=self)

    @cached_property
    def objective(self) -> Objective:
        """The training loss. Explainers that read no labels never ask for it."""
        if self.origin is not None:
            return self.origin.objective.at(self.network)
        loss, probe = self.probe.losses[0], self.probe
        if loss is not None and loss.own and loss.function is None and not loss.channel:
            raise InputError(UNKNOWN_FORM)
        if not self.format_1 and (loss is None or not loss.own):
            require_shifted(loss, self.network, probe.batch, probe.outputs)
        return self._objective(loss or self._default())

    @cached_property
    def measure(self) -> Objective:
        """The loss of a query."""
        if self.origin is not None:
            return self.origin.measure.at(self.network)
        return self.objective if (loss := self.probe.losses[1]) is None else self._objective(loss)

    @property
    def reads_labels(self) -> bool:
        """Whether examples need labels. A model may compute its own loss from its inputs."""
        return self.probe.batch.labelled or self.probe.losses[0] is None or bool(self.loss_fn)

    def descent(self, batch: Batch, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        """`−L′(outputs / temperature)` of the training loss, checked to be finite."""
        if self.probe.losses[0] is None and batch.role != "query":
            default: Any = self.objective.loss.function
            prediction = self.network.prediction(outputs)
            require_suited(default, prediction, batch.require_labels(), batch.indices)
        return _downhill(self.objective, batch, outputs, temperature)

    def slope(self, batch: Batch, outputs: Tensor) -> Tensor:
        """`−L′(outputs)` of a query's loss."""
        if self.test_loss_fn is None:
            return self.descent(batch, outputs)
        return _downhill(self.measure, batch, outputs, 1.0)

    def temperature(self, setting: Temperature, among: Tensor | None = None) -> float:
        """A given temperature, or for "auto" the least T ≥ 1 with a mean top probability of 0.9.

        The mean is over the training set, or `among` some of its positions.
        """
        loss = self.objective
        if loss.link is None and setting not in ("auto", 1):
            raise InputError(
                f"temperature={setting} softens logits, but this loss is no cross-entropy on "
                'logits. Leave it at 1, or pass "auto".'
            )
        if setting != "auto" or loss.link is None:
            return 1.0 if setting == "auto" else float(setting)
        count = min(4096, self.budget.nominal.queries // (32 * self.width))
        positions, outputs, size = self.train.spread(max(count, 32), among), [], 0
        # With a vocabulary, the first rows have positions enough. Rows count whole, one by one.
        large = is_large(self.probe.outputs)
        for batch in (self.train.sized(1) if large else self.train).batches(positions, "Tempering"):
            outputs.append(precise(loss.unpadded(self.network(batch), loss.labels(batch))))
            if large and (size := size + outputs[-1].numel()) > _TEMPERED:
                break
        if len({tensor.shape[1:] for tensor in outputs}) == 1:
            outputs = [torch.cat(outputs)]

        def sharp(temperature: float) -> bool:
            top = [loss.confidence(tensor / temperature).flatten() for tensor in outputs]
            return bool(torch.cat(top).mean() > 0.9)

        low = high = 1.0
        while sharp(high):
            low, high = high, 2 * high
        while high - low > 1e-5 * high:
            middle = (low + high) / 2
            low, high = (middle, high) if sharp(middle) else (low, middle)
        return high

    def _default(self) -> Loss:
        probe, many = self.probe, self.train.labels()
        labels, outputs = probe.batch.require_labels(), self.network.prediction(probe.outputs)
        many = probe.sample.require_labels() if many is None else many
        many = many if many.shape[1:] == labels.shape[1:] else labels
        function = default_loss(outputs, many, ends_in_probabilities(self.network, probe))
        if function is VALUES.loss and not self.format_1:
            require_values(outputs, labels, many)
        return Loss(function, network=self.network if self.network.readout else None)

    def _objective(self, loss: Loss) -> Objective:
        batch, outputs = self.probe.batch, self.probe.outputs
        if not (self.format_1 or loss.own or is_stock(loss.function)):  # type: ignore[arg-type]
            require_separable(loss, self.network, batch, outputs)
        return Objective(loss, outputs, loss.labels(batch), self.literal)


def pose(network: Network, train: TrainSet, budget: Budget, **settings: Any) -> Problem:
    """Probes the network. `settings` are further fields of the problem."""
    functions = settings.get("loss_fn"), settings.get("test_loss_fn")
    reading = settings.get("channels", True), settings.get("format_1", False)
    probe = probed(network, train, budget, functions, *reading)
    train = train if probe.independent else train.sized(1)
    return Problem(network, train, probe, budget, **settings).limited(3 * probe.activation_bytes)


def _downhill(loss: Objective, batch: Batch, outputs: Tensor, temperature: float) -> Tensor:
    gradient = loss.gradient(outputs, loss.labels(batch), temperature)
    require_finite(gradient, batch.indices, f"the loss gradient of {batch.role} {{}}")
    return gradient.neg_() if is_large(gradient) and gradient.is_contiguous() else -gradient

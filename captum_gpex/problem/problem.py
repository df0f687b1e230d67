"""What is explained: a network, its training set and its objective."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError
from ..tensors import at_least_single, require_finite, wide
from .arguments import Temperature
from .batch import Batch
from .budget import Budget
from .data import TrainSet
from .network import Network, Weights
from .objective import Objective
from .per_example import LossFunction
from .probe import Probe, ends_in_probabilities, probed
from .tasks import default_loss, require_suited

_CPU_BATCH_BYTES = 2**28  # beyond this, page faults cost more than larger batches save


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a term is fitted on. Make one with `pose`, and use it inside `isolated`.

    Attributes:
        loss_fn: The training loss, if the user gave one.
        test_loss_fn: What is measured on queries, if it differs.
        literal: As in `Objective`.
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
        size = self.budget.batch // max(example_bytes, 1)
        if self.network.device.type == "cpu":
            size = min(size, max(16, _CPU_BATCH_BYTES // max(example_bytes, 1)))
        return replace(self, train=self.train.sized(size), origin=self)

    @cached_property
    def objective(self) -> Objective:
        """The training loss. Explainers that read no labels never ask for it."""
        if self.origin is not None:
            return self.origin.objective
        probe, loss_fn = self.probe, self.loss_fn
        labels = probe.batch.require_labels()
        if loss_fn is None:
            many = self.train.labels()
            many = probe.sample.require_labels() if many is None else many
            sample = many if many.shape[1:] == labels.shape[1:] else labels
            loss_fn = default_loss(
                probe.outputs, sample, ends_in_probabilities(self.network, probe)
            )
        return Objective(loss_fn, probe.outputs, labels, self.literal)

    @cached_property
    def measure(self) -> Objective:
        """The loss of a query."""
        if self.origin is not None:
            return self.origin.measure
        if self.test_loss_fn is None:
            return self.objective
        labels = self.probe.batch.require_labels()
        return Objective(self.test_loss_fn, self.probe.outputs, labels, self.literal)

    def descent(self, batch: Batch, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        """`−L′(outputs / temperature)` of the training loss, checked to be finite."""
        if self.loss_fn is None and batch.role != "query":
            default = self.objective.per_example.loss_fn
            require_suited(default, outputs, batch.require_labels(), batch.indices)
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
        batches = self.train.batches(self.train.spread(max(count, 32), among), "Tempering")
        outputs = [loss.unpadded(wide(self.network(b)), b.require_labels()) for b in batches]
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


def pose(network: Network, train: TrainSet, budget: Budget, **settings: object) -> Problem:
    """Probes the network. `settings` are further fields of the problem."""
    probe = probed(network, train)
    train = train.sized(1) if train.ragged or not probe.independent else train
    problem = Problem(network, train, probe, budget, **settings)  # type: ignore[arg-type]
    return problem.limited(3 * probe.activation_bytes)


def _downhill(loss: Objective, batch: Batch, outputs: Tensor, temperature: float) -> Tensor:
    gradient = loss.gradient(outputs, batch.require_labels(), temperature)
    return -require_finite(gradient, batch.indices, f"the loss gradient of {batch.role} {{}}")

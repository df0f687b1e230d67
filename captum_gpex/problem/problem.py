"""What a kernel is fitted on, with the checks that a few examples allow before the long work."""

from __future__ import annotations

import copy
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, NumericalError
from ..tensors import close, require_finite, wide
from .batch import Batch
from .budget import Budget
from .data import TrainSet, contents
from .network import Network, Weights
from .objective import Loss
from .per_example import LossFunction
from .tasks import default_loss, require_suited

Temperature = float | str

_RESHAPES = ("View", "UnsafeView", "Squeeze", "Reshape", "Clone", "ToCopy", "Select")
_CPU_BATCH_BYTES = 2**28  # beyond this, page faults cost more than larger batches save


class Problem:
    """A network with its training set, loss, memory budget and seed.

    Build it inside `isolated(model)`.

    Attributes:
        probe: A few training examples.
        outputs: The network's outputs for them.
        sliceable: Whether a batch can be cut along the first axis of its tensors.
        independent: Whether an example's output is the same whatever shares its batch.
        activation_bytes: The size of all layers' outputs for one example.
    """

    def __init__(
        self,
        network: Network,
        train: TrainSet,
        loss_fn: LossFunction | None,
        budget: Budget,
        seed: int,
    ) -> None:
        self.network, self.train, self.loss_fn = network, train, loss_fn
        self.budget, self.seed = budget, seed
        _check_weights(network)
        self._sample = self._read_twice()
        self.probe = train.read(self._sample.indices[:: len(self._sample) // 5 or 1][:5])
        self.outputs = self._measure()
        network.overwrites = network.overwrites_inputs(self.probe)
        self.independent = self._is_independent()
        self.sliceable = self._is_sliceable()
        self._try_channels_last()
        if train.ragged or not self.independent:
            train.batch_size = 1
        self.limit_batch(3 * self.activation_bytes)

    def at(self, weights: Weights) -> Problem:
        """The same context with the network at other weights."""
        other = copy.copy(self)
        other.network = self.network.at(weights)
        return other

    def limit_batch(self, example_bytes: int) -> None:
        """Lowers the batch size to what the budget holds of examples that take this much each."""
        size = self.budget.batch // max(example_bytes, 1)
        if self.network.device.type == "cpu":
            size = min(size, max(16, _CPU_BATCH_BYTES // max(example_bytes, 1)))
        self.train.batch_size = max(1, min(self.train.batch_size, size))

    @cached_property
    def loss(self) -> Loss:
        """The training loss. Explainers that read no labels never ask for it."""
        labels = self.probe.require_labels()
        loss_fn = self.loss_fn
        if loss_fn is None:
            many = self.train.labels()
            many = self._sample.require_labels() if many is None else many
            sample = many if many.shape[1:] == labels.shape[1:] else labels
            loss_fn = default_loss(self.outputs, sample, self._ends_in_probabilities())
        return Loss(loss_fn, self.outputs, labels)

    def descent(
        self, batch: Batch, outputs: Tensor, temperature: float = 1.0, loss: Loss | None = None
    ) -> Tensor:
        """`−L′(outputs / temperature)` for a labelled batch, checked to be finite."""
        if loss is None and self.loss_fn is None and batch.role != "query":
            require_suited(self.loss.per_example.loss_fn, outputs, batch)
        gradient = (loss or self.loss).gradient(outputs, batch.require_labels(), temperature)
        return -require_finite(gradient, batch.indices, f"the loss gradient of {batch.role} {{}}")

    def temperature(self, setting: Temperature, among: Tensor | None = None) -> float:
        """A given temperature, or for "auto" the least T ≥ 1 with a mean top probability of 0.9.

        The mean is over the training set, or `among` some of its positions.
        """
        if setting != "auto":
            if setting != 1 and self.loss.link is None:
                raise InputError(
                    f"temperature={setting} softens logits, but this loss is no cross-entropy on "
                    'logits. Leave it at 1, or pass "auto".'
                )
            return float(setting)
        if self.loss.link is None:
            return 1.0
        count = min(4096, self.budget.queries // (32 * self.outputs[0].numel()))
        batches = self.train.batches(self.train.spread(max(count, 32), among), "Tempering")
        outputs = [self.loss.unpadded(wide(self.network(b)), b.require_labels()) for b in batches]
        if len({tensor.shape[1:] for tensor in outputs}) == 1:
            outputs = [torch.cat(outputs)]

        def sharp(temperature: float) -> bool:
            top = [self.loss.confidence(tensor / temperature).flatten() for tensor in outputs]
            return bool(torch.cat(top).mean() > 0.9)

        low = high = 1.0
        while sharp(high):
            low, high = high, 2 * high
        while high - low > 1e-5 * high:
            middle = (low + high) / 2
            low, high = (middle, high) if sharp(middle) else (low, middle)
        return high

    def _read_twice(self) -> Batch:
        indices = self.train.spread(32).repeat(2 if len(self.train) == 1 else 1)
        try:
            sample = self.train.read(indices)
        except RuntimeError:  # examples of different shapes, which are then read one at a time
            self.train.ragged, indices = True, indices[:1].repeat(2)
            sample = self.train.read(indices)
        if contents(sample) != contents(self.train.read(indices)):
            raise InputError(
                "The training set gave other data on a second reading; expected the same example "
                "at each index. Pass a copy of it without random augmentation."
            )
        return sample

    def _measure(self) -> Tensor:
        sizes = [tensor.nbytes for tensor in self.probe.tensors()]

        def count(module: nn.Module, inputs: Any, output: Any) -> None:
            if not module._modules or isinstance(module, nn.MultiheadAttention):
                parts = output if isinstance(output, tuple) else (output,)
                sizes.extend(part.nbytes for part in parts if isinstance(part, Tensor))

        with nn.modules.module.register_module_forward_hook(count):
            outputs = self.network(self.probe)
        # More examples are padded to a greater length than the probe's few.
        few, more = (
            sum(t.nbytes for t in b.tensors()) / len(b) for b in (self.probe, self._sample)
        )
        self.activation_bytes = int(sum(sizes) / len(self.probe) * max(1, more / (few or 1)))
        return outputs

    def _is_independent(self) -> bool:
        singles = [self.train.read(index[None]) for index in self.probe.indices]
        row = min(range(len(singles)), key=lambda i: sum(t.numel() for t in singles[i].tensors()))
        try:  # the shortest example shows best whether padding matters
            alone = self.network(singles[row])[0]
        except (RuntimeError, ValueError, IndexError):
            return True  # batches are all that the model can take
        together = self.outputs.clone()
        together[row][tuple(slice(size) for size in alone.shape)] = alone
        if close(together, self.outputs):
            return True
        if not close(self.network(self.probe), self.outputs):
            raise InputError(
                "The model gave other outputs on a second pass in evaluation mode; expected the "
                "same. Make its sampling or dropout depend on `self.training`."
            )
        return False

    def _is_sliceable(self) -> bool:
        try:
            part = self.network(self.probe[1:])
        except Exception:  # whatever the model makes of tensors that are cut on the wrong axis
            return False
        return close(part, self.outputs[1:]) or not self.independent

    def _try_channels_last(self) -> None:
        """Convolutions on a CPU are half as fast again with the channels innermost.

        That layout is used if it changes nothing; a `view` after a convolution refuses it.
        """
        network = self.network
        if network.device.type != "cpu" or all(p.ndim != 4 for p in network.named.values()):
            return
        if self.activation_bytes * len(self.train) < 8 * sum(
            p.nbytes for p in network.named.values()
        ):
            return  # finding out would cost more than it saves
        names = network.parameter_names(frozen=True)

        def results() -> tuple[Tensor, Tensor]:
            with network.in_place(names):
                outputs, by = network.forward(self.probe[:2]), [network.named[n] for n in names]
                found = torch.autograd.grad(outputs.square().sum(), by, materialize_grads=True)
            return outputs, torch.stack([gradient.norm().float() for gradient in found])

        try:
            usual, network.channels_last = results(), True
            network.channels_last = all(map(close, results(), usual)) and network.channels_last
        except Exception:
            network.channels_last = False

    def _ends_in_probabilities(self) -> bool:
        if self.outputs.min() < 0 or self.outputs.max() > 1:
            return False
        with self.network.in_place(self.network.parameter_names()):
            node = self.network.forward(self.probe).grad_fn
        while node is not None and node.name().startswith(_RESHAPES):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith(("Sigmoid", "Softmax"))


def check_temperature(setting: Temperature) -> Temperature:
    """Returns a valid `temperature` argument."""
    return setting if setting == "auto" else positive("temperature", setting, ' or "auto"')


def positive(name: str, value: Any, alternative: str = "") -> float:
    """Returns an argument that must be a positive, finite number."""
    if not (isinstance(value, Real) and 0 < float(value) < float("inf")):
        raise InputError(f"{name} is {value!r}; expected a positive number{alternative}.")
    return float(value)


def integer(name: str, value: Any, least: int = 1) -> int:
    """Returns an argument that must be an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; expected an integer of at least {least}.")
    return int(value)


def _check_weights(network: Network) -> None:
    for name, parameter in network.named.items():
        if not parameter.sum().isfinite() and not parameter.isfinite().all():
            raise NumericalError(
                f"NaN or infinity in the parameter {name!r}; expected finite weights. Explain a "
                "checkpoint from before training diverged."
            )

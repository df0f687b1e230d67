"""The kernel interface."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gradients import Features, Shapes, Trace, normalised
from ..problem import (
    Batch,
    Checkpoints,
    LoadFunction,
    Problem,
    Weights,
    list_checkpoints,
    positive,
    read_checkpoint,
)
from ..tensors import at_least_single, rows

type State = dict[str, Tensor]
type Part = tuple[Kernel, Problem, float]  # a kernel, the problem at its weights, and its factor


class Kernel(ABC):
    """A matrix-valued kernel, known through `sᵀ K(x, z) α = ψ(x, s) · P ψ(z, α)`.

    A subclass must write `features`, which is `ψ`. `P` is the identity unless it also writes
    `precondition`. Kernels add, and scale by positive numbers. An explainer works on bound copies
    of a kernel, so one object can serve many explainers.

    Attributes:
        context: On a bound copy, the problem: the network, training set, loss, budget and seed.
        state: On a bound copy, what `fit` returned.
    """

    context: Problem
    state: State
    fits_data = False  # whether `fit` is worth keeping on disk, and `restore` can stand in for it
    shows_network = True  # whether the outputs of a trace are the network's
    _unbound: Kernel

    @abstractmethod
    def features(self, batch: Batch, v: Tensor) -> Tensor | Mapping[str, Tensor] | Features:
        """`ψ(x, v)`, one row per example, linear in `v` (examples, outputs).

        The inputs are `batch.inputs` and `batch.kwargs`, on the device of `self.model`. For a
        scalar kernel `φ(x)·φ(z)`, return `v[:, :, None] * φ[:, None, :]`.
        """

    @property
    def model(self) -> nn.Module:
        """A private twin of the explained model, in evaluation mode and at this term's weights."""
        return self.context.network.model

    def fit(self) -> State:
        """Returns the tensors that the kernel needs from `self.context.train`.

        Iterate over `train.batches()` and pass each sum through `train.total`, which adds up the
        shards of a distributed run.
        """
        return {}

    def restore(self, state: State) -> None:
        """Takes on what `fit` returned, now or before a save."""
        self.state = state

    def precondition(self, features: Features) -> Features:
        """`P ψ` for queries. `P` must be symmetric and positive semi-definite."""
        return features

    def diagonal(self, features: Features) -> Tensor:
        """`ψ · P ψ` for each row."""
        if type(self).precondition is Kernel.precondition:
            return features.squared_norms()
        parts = [features[start : start + 32] for start in range(0, len(features), 32)]
        return torch.cat([self.precondition(p.as_query()).inner(p).diagonal() for p in parts])

    def combine(self, batch: Batch, v: Tensor) -> Features:
        """`Σ_i ψ(x_i, v_i)` as one row."""
        with self.trace(batch) as trace:
            features = trace.features(v)
        return features.combine(features.scale.new_ones(1, len(features)))

    def evaluate(self, batch: Batch, row: Features) -> Tensor:
        """`ψ(x_i, e_j) · row` for every example `i` and output `j`, in float64."""
        with self.trace(batch) as trace:
            basis = torch.eye(trace.outputs[0].numel(), device=trace.outputs.device)
            return torch.cat([row.inner(trace.features(e.expand(len(batch), -1))) for e in basis]).T

    def head_features(self, batch: Batch) -> Tensor | None:
        """`u` (examples, 1 or outputs, D) if `K` is diagonal with entries `u_j(x)·u_j(z)`."""
        return None

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        """The network's outputs and `features`. Override it to get both from one pass."""
        network = self.context.network
        outputs = network(batch)

        def features(v: Tensor) -> Features:
            v, scale = normalised(network.by_outputs(rows(v)))
            with network.twin.redirected():  # in case it reads the model of its closure
                given = self.features(network.place(batch), v.to(at_least_single(outputs)))
            found = Features.of(given)
            if len(found) != len(v):
                raise InputError(
                    f"{type(self).__name__}.features gave {len(found)} rows for {len(v)} examples; "
                    "expected one each. Keep the batch axis first."
                )
            return found * scale

        yield Trace(outputs, features)

    def parts(self, problem: Problem) -> Iterator[Part]:
        """The plain kernels of which this one is the sum."""
        yield self, problem, 1.0

    def bind(self, problem: Problem) -> Kernel:
        """A copy of a plain kernel that knows its problem."""
        bound = copy.copy(self)
        vars(bound).pop("sample", None)
        vars(bound).update(problem.network.twin.counterparts(vars(self)), context=problem)
        bound._unbound = self
        return bound

    def moved(self, problem: Problem) -> Kernel:
        """A fitted kernel, with the same fit, on another training set."""
        return self.rebound(problem.at(self.context.network.weights))

    def rebound(self, problem: Problem) -> Kernel:
        """A copy that is bound to this problem, at its weights, and takes over the state."""
        other = self._unbound.bind(problem)
        other.restore(self.state)
        return other

    @cached_property
    def sample(self) -> Features:
        """A bound copy's features for a few examples, which show faults and sizes early."""
        with self.trace(self.context.probe.batch) as trace:
            return trace.features(rows(torch.ones_like(trace.outputs)).cumsum(1))

    @property
    def shapes(self) -> Shapes:
        """The shape of each factor of the features."""
        return self.sample.shapes

    def example_bytes(self) -> int:
        """The memory that one example's features take while they are computed."""
        return 2 * self.sample.nbytes // len(self.sample)

    def query_bytes(self) -> int:
        """The memory that one query takes while it is preconditioned and scored."""
        return self.sample.query_bytes() + self.sample.scoring_bytes()

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments for a bound copy, as JSON values and tensors."""
        return {}

    def at(self, checkpoints: Checkpoints) -> Kernel:
        """The sum of this kernel at each checkpoint's weights: state dicts, files or a folder."""
        return AtCheckpoints(self, checkpoints)

    def __add__(self, other: Kernel) -> Kernel:
        return Sum([self, other]) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> Kernel:
        return self if other == 0 else NotImplemented  # for `sum`

    def __mul__(self, factor: float) -> Kernel:
        return Sum([self], positive("A kernel's factor", factor))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Traced(Kernel):
    """A kernel that writes `trace`, and so gets the outputs and its features from one pass."""

    def features(self, batch: Batch, v: Tensor) -> Features:
        with self.trace(batch) as trace:
            return trace.features(v)


class _Compound(Kernel):
    """A kernel that `parts` takes apart."""

    def features(self, batch: Batch, v: Tensor) -> Features:
        raise InputError("A sum of kernels has no features of its own; ask each of its terms.")


class Sum(_Compound):
    """Kernels added and scaled, and taken with some of the model's tensors at other `values`."""

    def __init__(
        self, kernels: list[Kernel], factor: float = 1.0, values: Weights | None = None
    ) -> None:
        self.kernels, self.factor, self.values = kernels, factor, values

    def parts(self, problem: Problem) -> Iterator[Part]:
        problem = problem.at(self.values or {})
        for kernel in self.kernels:
            yield from ((k, where, f * self.factor) for k, where, f in kernel.parts(problem))

    def __repr__(self) -> str:
        total = " + ".join(map(repr, self.kernels))
        return total if self.factor == 1 else f"{self.factor:g} * ({total})"


class AtCheckpoints(_Compound):
    """A kernel summed over checkpoints. With a `load` function, weighted by its rates."""

    def __init__(
        self, kernel: Kernel, checkpoints: Checkpoints, load: LoadFunction | None = None
    ) -> None:
        self.kernel, self.checkpoints, self.load = kernel, list_checkpoints(checkpoints), load

    def parts(self, problem: Problem) -> Iterator[Part]:
        for checkpoint in self.checkpoints:
            weights, rate = read_checkpoint(problem.network.given, checkpoint, self.load)
            yield from Sum([self.kernel], rate if self.load else 1.0, weights).parts(problem)

    def __repr__(self) -> str:
        return f"{self.kernel!r}.at(<{len(self.checkpoints)} checkpoints>)"

"""What every curvature shares: the rows whose outer products sum to the Gauss-Newton matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, NumericalError
from ..gradients import Features, Jacobian
from ..problem import Batch, Problem, TrainSet
from ..tensors import seeded

DAMPING = 3.0  # the default, in units of `trace(H) / n`
_MOST_OUTPUTS = 2**16  # of an example, for a curvature that does not sample them

type State = dict[str, Tensor]


class Curvature(ABC):
    """Applies `H⁻¹`, for `H = mean(J_iᵀ W_i J_i) + damping · I` and `W_i` the loss's Hessian.

    Args:
        examples: The most from which a mean is estimated.
        members: The sorted positions over which the mean runs; by default all.
    """

    state: State

    def __init__(
        self,
        problem: Problem,
        jacobian: Jacobian,
        temperature: float,
        examples: int | None = None,
        members: Tensor | None = None,
    ) -> None:
        self.problem, self.jacobian, self.temperature = problem, jacobian, temperature
        self.train = problem.train
        self.members = torch.arange(len(self.train)) if members is None else members
        self.sample = self.train.spread(examples or len(self.train), self.members)

    @abstractmethod
    def fit(self, damping: float | None) -> State:
        """Reads the training set, and returns what `restore` needs."""

    def restore(self, state: State) -> None:
        self.state = state

    def detached(self) -> dict[str, Any]:
        """What `restore` needs beside the state, on another training set."""
        return {}

    @abstractmethod
    def solve(self, features: Features) -> Features:
        """`H⁻¹ g` for each row `g`."""

    @abstractmethod
    def quadratic(self, features: Features) -> Tensor:
        """`g · H⁻¹ g` for each row `g`."""

    def query_bytes(self, features: Features) -> int:
        """The memory that `solve` takes for each row."""
        return 2 * self.jacobian.size * self.jacobian.like.element_size()

    def batches(self, task: str, sampled: bool = True) -> Iterator[Batch]:
        """This shard's part of `sample`, the examples from which a mean is estimated."""
        return (self.train if sampled else self.unsampled).batches(
            self.train.own(self.sample), task
        )

    @cached_property
    def unsampled(self) -> TrainSet:
        """The training set, in batches for which `rows` can afford a row for every output."""
        problem, width = self.problem, self.problem.width
        if width > _MOST_OUTPUTS:
            raise InputError(
                f"This curvature takes a backward pass for each of an example's {width:,} outputs. "
                'Pass curvature="auto" or "ekfac", which sample them.'
            )
        if problem.objective.link or problem.objective.hessian != "dense":
            return self.train
        remedy = 'Pass curvature="ekfac"'
        problem.budget.require(32 * width**2, f"The loss's Hessian by {width:,} outputs", remedy)
        return problem.limited(32 * width**2).train

    def roots(self, batch: Batch, outputs: Tensor, sampled: bool = False) -> Iterator[Tensor]:
        """Vectors (examples, outputs) whose outer products sum to `W_i`.

        With `sampled` there is one, a random signed sum of the others, right in expectation.
        """
        loss, width = self.problem.objective, outputs[0].numel()
        binary = width == 2 and loss.link == "softmax"
        sampled = sampled and not binary
        krylov = sampled and not self.problem.format_1
        root = loss.root(outputs, loss.labels(batch), self.temperature, krylov)
        if sampled:
            yield from root(self._signs(batch, outputs)[None])
            return
        for axes in torch.arange(width).split(max(2, 2**19 // outputs.numel())):
            roots = root(F.one_hot(axes, width)[:, None].expand(-1, len(outputs), -1))
            yield from [roots.norm(dim=0) * roots.new_tensor([1, -1])] if binary else roots

    def rows(self, batch: Batch, sampled: bool = False) -> Iterator[Features]:
        """Each of `roots` times the Jacobian. Use them up before the next pass."""
        with self.jacobian.trace(batch) as trace:
            yield from map(trace.features, self.roots(batch, trace.outputs, sampled))

    def margin_rows(self, batch: Batch) -> list[Features]:
        """For a softmax one row an example, `Loss.margin_root` times the Jacobian; else `rows`."""
        loss, outputs = self.problem.objective, self.problem.probe.outputs
        if loss.link != "softmax" or outputs.ndim > 2:
            readout = self.problem.network.readout  # whose rows may differ in width
            many = outputs.ndim > 2 or outputs[0].numel() > 16 or bool(readout and readout.packs)
            return list(self.rows(batch, sampled=many))
        with self.jacobian.trace(batch) as trace:
            root = loss.margin_root(trace.outputs, loss.labels(batch), self.temperature)
            return [trace.features(root)]

    def narrow_scale(self, rows: Features) -> Tensor:
        """The rows' scales in the factors' type, without those whose squares would be denormal."""
        return (rows.scale * (rows.scale > 1e-9 * rows.scale.max())).to(self.jacobian.like)

    def scaled_damping(
        self, damping: float | None, trace: Tensor, relative: float = DAMPING
    ) -> Tensor:
        """`damping`, or for None `relative · trace(H) / n`, given the rows' summed squares."""
        if damping is None:
            return relative * self.checked(trace) / len(self.members) ** 2
        return trace.new_tensor(damping)

    def checked(self, trace: Tensor) -> Tensor:
        """Returns a trace by which damping can be scaled."""
        if not 0 < trace < torch.inf:
            raise NumericalError(
                f"The curvature's trace is {float(trace):g}; expected a positive number. The loss "
                'is flat at these outputs: pass temperature="auto", a `damping`, or a smooth loss.'
            )
        return trace

    def _signs(self, batch: Batch, outputs: Tensor) -> Tensor:
        """One for each output, drawn by index and place, so that batches and padding do not matter.

        Beyond a table's width they are products of several, which are still independent in pairs.
        """
        places = torch.zeros(1, dtype=torch.long)
        for size, usual in zip(outputs.shape[1:], self.problem.probe.outputs.shape[1:]):
            places = (places[:, None] * usual + torch.arange(size)).flatten()
        signs, *others = (table[batch.indices % len(table)] for table in self._tables)
        if self.problem.format_1:
            return signs[:, places % signs.shape[1]]
        for more in others:
            more = F.pad(more, (1, 0), value=1)[:, : int(places.max()) // signs.shape[1] + 1]
            signs = (more[:, :, None] * signs[:, None]).flatten(1)
        return signs[:, places]

    @cached_property
    def _tables(self) -> list[Tensor]:
        problem = self.problem
        fixed = problem.probe.outputs.ndim < 3 and problem.width < 1013
        widths = [problem.width, 32, 32, 32] if fixed else [1013, 1013, 1013]
        generator = seeded(problem.seed)
        return [torch.randint(2, (1009, w), generator=generator) * 2.0 - 1 for w in widths]

"""What every curvature shares: the rows whose outer products sum to the Gauss-Newton matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..errors import NumericalError
from ..gradients import Features, Jacobian
from ..problem import Batch, Problem
from ..tensors import seeded

DAMPING = 3.0  # the default, in units of `trace(H) / n`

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

    @abstractmethod
    def solve(self, features: Features) -> Features:
        """`H⁻¹ g` for each row `g`."""

    @abstractmethod
    def quadratic(self, features: Features) -> Tensor:
        """`g · H⁻¹ g` for each row `g`."""

    def query_bytes(self, features: Features) -> int:
        """The memory that `solve` takes for each row."""
        return 2 * self.jacobian.size * self.jacobian.like.element_size()

    def batches(self, task: str) -> Iterator[Batch]:
        """This shard's part of `sample`, the examples from which a mean is estimated."""
        return self.train.batches(self.train.own(self.sample), task)

    def roots(self, batch: Batch, outputs: Tensor, sampled: bool = False) -> Tensor:
        """Vectors (count, examples, outputs) whose outer products sum to `W_i`.

        With `sampled` there is one, a random signed sum of the others, right in expectation.
        """
        loss, width = self.problem.objective, outputs[0].numel()
        binary = width == 2 and loss.link == "softmax"
        if sampled and not binary:  # drawn by index, so that batches and shards do not matter
            z = self._signs[batch.indices[:, None] % 1009, self._places(outputs) % 1013][None]
        else:
            z = torch.eye(width)[:, None].expand(-1, len(outputs), -1)
        roots = loss.root_product(outputs, batch.require_labels(), self.temperature, z)
        return roots.norm(dim=0, keepdim=True) * roots.new_tensor([1, -1]) if binary else roots

    def rows(self, batch: Batch, sampled: bool = False) -> Iterator[Features]:
        """Each of `roots` times the Jacobian. Use them up before the next pass."""
        with self.jacobian.trace(batch) as trace:
            yield from map(trace.features, self.roots(batch, trace.outputs, sampled))

    def margin_rows(self, batch: Batch) -> list[Features]:
        """For a softmax one row an example, `Loss.margin_root` times the Jacobian; else `rows`."""
        loss, outputs = self.problem.objective, self.problem.probe.outputs
        if loss.link != "softmax" or outputs.ndim > 2:
            return list(self.rows(batch, sampled=outputs.ndim > 2 or outputs[0].numel() > 16))
        with self.jacobian.trace(batch) as trace:
            root = loss.margin_root(trace.outputs, batch.require_labels(), self.temperature)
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

    def _places(self, outputs: Tensor) -> Tensor:
        """Each output's flat position in the probe's shape, which padding does not change."""
        places = torch.zeros(1, dtype=torch.long)
        for size, usual in zip(outputs.shape[1:], self.problem.probe.outputs.shape[1:]):
            places = (places[:, None] * usual + torch.arange(size)).flatten()
        return places

    @cached_property
    def _signs(self) -> Tensor:
        width = min(
            1013,
            self.problem.width if self.problem.probe.outputs.ndim < 3 else 1013,
        )
        return torch.randint(2, (1009, width), generator=seeded(self.problem.seed)) * 2.0 - 1

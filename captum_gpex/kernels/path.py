"""The kernel of a fine-tuned model: sketched gradients, along the line from its base."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from .. import tuned
from ..errors import InputError
from ..gradients import Features
from ..problem import Base, Batch, Layer, Origin, Problem, Weights, origin_of, state_of
from .base import Kernel, Part
from .sketch import Sketch


class Path(Kernel):
    """The mean of `Sketch` at points of the straight line from a fine-tuned model's base to it.

    Args:
        base: The model before fine-tuning: a module, state dict, file, folder or hub name. It may
            lack the new head. By default it is looked for as in `recommended`.
        points: Shares of the way, 0 at the base and 1 at the model.
        layers: As in `NTK`, but by default without the parameters that equal the base's.
        rank: As in `Sketch`.
    """

    def __init__(
        self,
        base: Base | None = None,
        points: Sequence[float] = tuned.POINTS,
        layers: Layer | Sequence[Layer] | None = None,
        rank: int | None = None,
    ) -> None:
        self.base, self.points, self.layers, self.rank = base, tuple(points), layers, rank
        if not self.points or not all(0 <= point <= 1 for point in self.points):
            raise InputError(f"points is {points!r}; expected one or more shares from 0 to 1.")

    def features(self, batch: Batch, v: Tensor) -> Features:
        raise InputError("A path has no features of its own; ask the `Sketch` at each point.")

    def parts(self, problem: Problem) -> Iterator[Part]:
        if not (origin := origin_of(problem.network.given, self.base)).changed:
            raise InputError(
                "The path has no base that differs from the model. Pass the model before "
                "fine-tuning as `base=`, or use `Sketch` at the final weights."
            )
        own = state_of(problem.network.model)
        sketch = Sketch(self.layers or trained_names(problem, origin), self.rank)
        for point in self.points:
            yield sketch, problem.at(between(origin.changed, own, point)), 1 / len(self.points)

    def __repr__(self) -> str:
        return f"Path(points={self.points})"


def trained_names(problem: Problem, origin: Origin) -> list[str]:
    """The trainable parameters that fine-tuning added or changed."""
    names = problem.network.parameter_names()
    return [name for name in names if name not in origin.fixed] or names


def between(start: Weights, end: Weights, share: float) -> Weights:
    """The tensors of `start`, that share of the way to those of `end`."""
    return {name: t.to(end[name]).lerp(end[name].detach(), share) for name, t in start.items()}

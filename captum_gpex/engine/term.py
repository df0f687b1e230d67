"""Every explainer is a sum of terms `scale · s(x)ᵀ K(x, x_i) α_i`, each at its own weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from ..errors import InputError
from ..gradients import Features, Trace
from ..kernels import Kernel
from ..problem import Batch, Problem, TrainSet
from .fits import fit_of

type Block = list[Features]  # the same examples under each term
type Direction = Callable[[Site], Tensor]  # a vector in output space for each example


@dataclass(frozen=True, eq=False)
class Importance(ABC):
    """`α`, and the `s` that goes with it. Its fields are saved, so they are numbers or tensors.

    Attributes:
        is_mean: Whether `α` has the factor `1 / n`.
        positional: The field that has an entry for each training example, if one does.
    """

    is_mean: ClassVar[bool] = True
    positional: ClassVar[str | None] = None

    @abstractmethod
    def alpha(self, at: Site) -> Tensor:
        """`α` for a batch of training examples."""

    def slope(self, at: Site) -> Tensor:
        """`s` in `influence`: by default minus the loss gradient at the model's own weights."""
        return at.final.slope()

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        """The two sides of a self-influence. By default `−L′ / n` stands in for `α`."""
        if at.problem.test_loss_fn is not None:
            return at.final.slope(), at.final.descent() / len(at.problem.train)
        return (both := self.slope(at) / len(at.problem.train) ** 0.5), both

    def by_position(self, train: TrainSet) -> Tensor | None:
        """What each example's `α` depends on beside the example itself."""
        return None if self.positional is None else getattr(self, self.positional)

    def carried(self, train: TrainSet, places: Tensor) -> Self:
        """The same for a set whose examples stood at these positions of `train`, or −1 if new."""
        if (values := self.by_position(train)) is None:
            return self
        if (new := (places < 0).nonzero()[:, 0]).numel():
            raise InputError(
                f"{len(new):,} examples are new or changed, the first at position {int(new[0])}, "
                "and training left no record of them; expected a copy of the set with some left "
                "out. Use `recommended` or `TargetDerivative`, which need no record."
            )
        return replace(self, **{str(self.positional): values[places]})


@dataclass(frozen=True, eq=False)
class Term:
    """A fitted kernel, which knows its weights, with an importance and a scale."""

    kernel: Kernel
    importance: Importance
    scale: float = 1.0


@dataclass(frozen=True)
class Site:
    """A batch, with its outputs at a term's weights."""

    term: Term
    problem: Problem
    batch: Batch
    outputs: Tensor
    _final: Callable[[], tuple[Problem, Tensor]]

    @property
    def final(self) -> Site:
        """The same at the model's own weights."""
        problem, outputs = self._final()
        return Site(self.term, problem, self.batch, outputs, self._final)

    @property
    def positions(self) -> Tensor:
        """Those of a batch of training examples."""
        return self.problem.train.positions(self.batch.indices)

    def descent(self, temperature: float = 1.0) -> Tensor:
        """`−L′(outputs / temperature)` of the training loss."""
        return self.problem.descent(self.batch, self.outputs, temperature)

    def slope(self) -> Tensor:
        """`−L′(outputs)` of a query's loss."""
        return self.problem.slope(self.batch, self.outputs)


def fitted(problem: Problem, kernel: Kernel, importance: Importance) -> tuple[Term, ...]:
    """A term for each part of the kernel. Binding shows faults, so it comes before any fit."""
    parts = [(part.bind(where), scale) for part, where, scale in kernel.parts(problem)]
    for part, _ in parts:
        part.restore(fit_of(part))
    return tuple(Term(part, importance, scale) for part, scale in parts)


def alpha(at: Site) -> Tensor:
    """The direction of a training example."""
    return at.term.importance.alpha(at)


def slope(at: Site) -> Tensor:
    """The direction of a labelled query."""
    return at.term.importance.slope(at)


def visit[T](
    problem: Problem,
    terms: Sequence[Term],
    batch: Batch,
    work: Callable[[Site, Trace], T],
) -> list[T]:
    """`work(site, trace)` during a pass under each term."""
    found, own = {}, list[Tensor]()

    def final() -> tuple[Problem, Tensor]:
        own.extend([] if own else [problem.network(batch)])
        return problem, own[0]

    # A term at the model's own weights goes first, since its pass gives `final` for free.
    for term in sorted(terms, key=lambda term: bool(term.kernel.context.network.weights)):
        with term.kernel.trace(batch) as trace:
            own.extend([] if term.kernel.context.network.weights else [trace.outputs])
            site = Site(term, term.kernel.context, batch, trace.outputs, final)
            found[term] = work(site, trace)
    return [found[term] for term in terms]


def embed(problem: Problem, terms: Sequence[Term], direction: Direction, batch: Batch) -> Block:
    """`ψ(x, direction)` under each term."""
    return visit(problem, terms, batch, lambda at, trace: trace.features(direction(at)).compact())

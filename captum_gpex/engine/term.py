"""Every explainer is a sum of terms `scale · s(x)ᵀ K(x, x_i) α_i`, each at its own weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from torch import Tensor

from ..errors import InputError
from ..gradients import Features, Trace
from ..kernels import Kernel
from ..problem import Batch, Problem, TrainSet, Weights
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


class Point(NamedTuple):
    """A term's kernel at other weights, and its share in an example's and a query's features."""

    kernel: Kernel
    example: float = 1.0
    query: float = 1.0


@dataclass(frozen=True, eq=False)
class Term:
    """A fitted kernel, which knows its weights, with an importance and a scale.

    Attributes:
        points: With any, features are sums over these, in the one space of the kernel's fit.
    """

    kernel: Kernel
    importance: Importance
    scale: float = 1.0
    points: tuple[Point, ...] = ()

    @property
    def depth(self) -> int:
        """The most passes that make one row of features."""
        return max(len(self.sides(asking)) for asking in (False, True))

    def along(self, problem: Problem, points: Iterable[tuple[Weights, float, float]]) -> Term:
        """The same with a point for each set of weights and its two shares."""
        moved = (Point(self.kernel.rebound(problem.at(at)), *shares) for at, *shares in points)
        return replace(self, points=tuple(moved))

    def moved(self, problem: Problem) -> Term:
        """The same, with the same fit, on another training set."""
        points = (point._replace(kernel=point.kernel.moved(problem)) for point in self.points)
        return replace(self, kernel=self.kernel.moved(problem), points=tuple(points))

    def sides(self, asking: bool) -> list[tuple[Kernel, float]]:
        """The kernels and their shares, for queries or else for training examples."""
        points = self.points or [Point(self.kernel)]
        return [(p.kernel, share) for p in points if (share := p.query if asking else p.example)]


@dataclass(frozen=True)
class Site:
    """A batch, with its outputs at a term's weights, or at a point that has this `share`."""

    term: Term
    share: float
    problem: Problem
    batch: Batch
    outputs: Tensor
    _final: Callable[[], tuple[Problem, Tensor]]

    @property
    def final(self) -> Site:
        """The same at the model's own weights."""
        problem, outputs = self._final()
        return Site(self.term, self.share, problem, self.batch, outputs, self._final)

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
    join: Callable[[T, T], T],
    asking: bool = False,
) -> list[T]:
    """`work(site, trace)` during a pass under each term, joined over its points."""
    found, own = dict[Term, T](), list[Tensor]()

    def final() -> tuple[Problem, Tensor]:
        own.extend([] if own else [problem.network(batch)])
        return problem, own[0]

    def is_own(kernel: Kernel) -> bool:
        return kernel.shows_network and not kernel.context.network.weights

    passes = [(kernel, share, term) for term in terms for kernel, share in term.sides(asking)]
    # A pass at the model's own weights goes first, since it gives `final` for free.
    for kernel, share, term in sorted(passes, key=lambda p: not is_own(p[0])):
        with kernel.trace(batch) as trace:
            own.extend([trace.outputs] if is_own(kernel) else [])
            result = work(Site(term, share, kernel.context, batch, trace.outputs, final), trace)
        found[term] = join(found[term], result) if term in found else result
    return [found[term] for term in terms]


def embed(
    problem: Problem,
    terms: Sequence[Term],
    direction: Direction,
    batch: Batch,
    asking: bool,
    keep: bool = True,
) -> Block:
    """`ψ(x, direction)` under each term, and if `keep` in the form to keep."""

    def work(at: Site, trace: Trace) -> Features:
        features = trace.features(direction(at)) * at.share
        return features.compact() if keep else features

    return visit(problem, terms, batch, work, Features.plus, asking)

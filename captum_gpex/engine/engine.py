"""Multiplies blocks of queries with a stream of training features, within the memory budget."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..errors import NumericalError
from ..gradients import Chunk, Features, Store, Trace, normalised
from ..problem import Batch, Problem
from ..tensors import require_finite
from . import ranking
from .queries import Queries
from .ranking import TopK
from .term import Block, Direction, Site, Term, alpha, embed, visit


class FeatureSource(Protocol):
    """The training examples' features: from a pass, from memory or from an index."""

    def __iter__(self) -> Iterator[Chunk]: ...

    def project(self, block: Block) -> Block:
        """Queries, in the space of those features."""


class Engine:
    """Fitted terms at work.

    Attributes:
        store: The training features `ψ(x_i, α_i)`, kept as far as the budget goes.
        source: What queries are scored against: the store, or an index of it.
    """

    def __init__(self, problem: Problem, terms: Sequence[Term]) -> None:
        self.problem = problem.limited(sum(term.kernel.example_bytes() for term in terms))
        self.terms, self.train, self.dtype = tuple(terms), self.problem.train, problem.dtype
        self.store = self.stored(self.embedding(alpha), "Scoring")
        self.source: FeatureSource = self.store
        self.by_head: dict[int, Store] = {}  # unit features, for `neighbors`

    def embedding(self, direction: Direction) -> Callable[[Batch], Block]:
        """A function from a batch to `ψ(x, direction)` under each term."""
        return partial(embed, self.problem, self.terms, direction)

    def stored(self, embedding: Callable[[Batch], Block], task: str) -> Store:
        """An embedding of the training set."""
        return Store(self.train, embedding, self.problem.budget, task)

    def batches(self, queries: Queries, limit: int = 2**62) -> Iterator[Batch]:
        """The queries in batches that fit the budget, and hold at most `limit`."""
        return queries.batches(min(limit, self.train.batch_size))

    def answer(
        self, queries: Queries, direction: Direction, k: int | None, largest: bool, aggregate: bool
    ) -> Tensor | TopK:
        """The scores of all queries, or of their sum, by position in the training set."""
        blocks = self.blocks(partial(self.batches, queries), self.embedding(direction), k)
        results, count = [], 0
        for block in [summed(blocks)] if aggregate else blocks:
            ranking.require_room(self.problem, count := count + len(block[0]), k)
            block = self.source.project(self.prepared(block))
            results.append(self.score(block, self.source, k, largest))
        return ranking.join(results)

    def blocks(
        self,
        batches: Callable[[int], Iterable[Batch]],
        embedding: Callable[[Batch], Block],
        k: int | None,
    ) -> Iterator[Block]:
        """The queries in groups as large as the budget allows, each to share one pass.

        `batches(limit)` gives them in batches of at most `limit`.
        """
        each = ranking.query_bytes(self.train, k) + sum(t.kernel.query_bytes() for t in self.terms)
        limit = max(1, self.problem.budget.queries // each)
        pending: list[Block] = []
        count, longest = 0, 1.0  # rows are padded to the longest of their block

        def flush() -> Block:
            block = [Features.concatenate(rows.pop(0) for rows in pending) for _ in self.terms]
            pending.clear()
            return block

        for batch in batches(limit):
            cost = max(1.0, self.train.cost(batch) if self.train.cost else 1.0)
            for part in batch.split(max(1, int(limit / cost))) if cost > 2 else [batch]:
                if pending and (count + len(part)) * max(longest, cost) > limit:
                    yield flush()
                    count, longest = 0, 1.0
                pending.append(embedding(part))
                count, longest = count + len(part), max(longest, cost)
                _require_finite(pending[-1], part.indices, part.role)
        yield flush()

    def prepared(self, block: Block) -> Block:
        """`P ψ`, with each term's scale."""
        return [t.kernel.precondition(f).as_query() * t.scale for t, f in zip(self.terms, block)]

    def score(
        self, block: Block, source: Iterable[Chunk], k: int | None = None, largest: bool = True
    ) -> Tensor | TopK:
        """All scores of a `prepared` block against training features, or the top `k`."""

        def chunks() -> Iterator[tuple[Tensor, Tensor]]:
            for positions, examples in source:
                parts = (query.inner(features) for query, features in zip(block, examples))
                scores = sum(parts, next(parts))
                if not scores.abs().max() <= torch.finfo(self.dtype).max:
                    _require_finite(examples, self.train.rows[positions], "training example")
                    raise NumericalError(
                        f"Scores overflow {self.dtype}. Scale the data, or use a float64 model."
                    )
                yield positions, scores

        if k is None:
            return ranking.dense(chunks(), self.train, self.dtype)
        return ranking.top(chunks(), self.train, k, largest, self.dtype)

    def own(self, batch: Batch) -> Tensor:
        """Each example's self-influence."""
        values = sum(visit(self.problem, self.terms, batch, _own))
        what = f"the self-influence of {batch.role} {{}}"
        return require_finite(values, batch.indices, what).to(self.dtype)  # type: ignore[arg-type]


def summed(blocks: Iterable[Block]) -> Block:
    """All rows of all blocks, added into one."""
    total: list = []
    for block in blocks:
        sums = [features.combine(features.scale.new_ones(1, len(features))) for features in block]
        total = [new.plus(old) for new, old in zip(sums, total)] or sums
    return total


def _own(at: Site, trace: Trace) -> Tensor:
    def form(v: Tensor) -> Tensor:
        return at.term.scale * at.term.kernel.diagonal(trace.features(v).compact())

    u, v = at.term.importance.own(at)
    if u is v:
        return form(u)
    (u, a), (v, b) = normalised(u), normalised(v)
    return (form(u + v) - form(u - v)) * a * b / 4  # the polarisation identity


def _require_finite(block: Block, indices: Tensor, role: str) -> None:
    for features in block:
        sums = [t.sum().float() for factor in features.factors.values() for t in factor.tensors]
        if sums and not torch.stack(sums).sum().isfinite():
            for name, factor in features.factors.items():
                for tensor in factor.tensors:
                    require_finite(tensor, indices, f"the features of {role} {{}} at {name!r}")

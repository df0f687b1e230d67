"""Multiplies blocks of queries with a stream of training features, within the memory budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from ..errors import NumericalError
from ..gradients import Chunk, Factor, Features, Store, Trace, normalised
from ..problem import Batch, Problem, keys_of
from ..tensors import require_finite
from . import ranking
from .queries import Queries
from .ranking import Chunks, Groups, TopK
from .rescoring import rescored, shortlist_size
from .term import Block, Direction, Site, Term, alpha, embed, visit

if TYPE_CHECKING:
    from .index import Index


class Engine:
    """Fitted terms at work.

    Attributes:
        store: The training features, kept as far as the budget goes.
        index: Their projections on disk, if there are any.
        source: What queries are scored against: the one or the other.
    """

    def __init__(self, problem: Problem, terms: Sequence[Term]) -> None:
        self.problem = problem.limited(sum(t.kernel.example_bytes() * t.depth for t in terms))
        self.terms, self.train, self.dtype = tuple(terms), self.problem.train, problem.dtype
        self.store = self.stored(self.examples, "Scoring")
        self.source: Iterable[Chunk] = self.store
        self.index: Index | None = None
        self.by_head: dict[int, Store] = {}  # unit features, for `neighbors`

    @cached_property
    def keys(self) -> Tensor:
        """A hash of each training example, as it was when this was first asked for."""
        return keys_of(self.train)

    def knowing_rows(self) -> Self:
        """Reads the `keys` now if an importance goes by position, before any example is edited."""
        if any(term.importance.by_position(self.train) is not None for term in self.terms):
            _ = self.keys
        return self

    def adopting(self, old: Engine, places: Tensor) -> Self:
        """Takes over the features that `old` kept of the examples that stood at these positions."""
        ratio, kept = len(old.train) / len(self.train), places >= 0
        positions = torch.full((len(old.train),), -1).index_put(
            (places[kept],), kept.nonzero()[:, 0]
        )
        self.store.adopt(old.store, positions, [ratio**t.importance.is_mean for t in self.terms])
        return self

    @property
    def examples(self) -> Callable[[Batch], Block]:
        """A function from a batch to its training features `ψ(x_i, α_i)` under each term."""
        return partial(embed, self.problem, self.terms, alpha, asking=False)

    def embedding(self, direction: Direction) -> Callable[[Batch], Block]:
        """A function from a batch of queries to `ψ(x, direction)` under each term."""
        return partial(embed, self.problem, self.terms, direction, asking=True)

    def stored(self, embedding: Callable[[Batch], Block], task: str) -> Store:
        """An embedding of the training set."""
        return Store(self.train, embedding, self.problem.budget, task)

    def batches(self, queries: Queries, limit: int = 2**62) -> Iterator[Batch]:
        """The queries in batches that fit the budget, and hold at most `limit`."""
        return queries.batches(min(limit, self.train.batch_size))

    def answer(
        self,
        queries: Queries,
        direction: Direction,
        k: int | None,
        largest: bool,
        aggregate: bool = False,
        groups: Groups | None = None,
    ) -> Tensor | TopK:
        """The scores of all queries, or of their sum, by index or by group."""
        held = k and (3 * shortlist_size(k) if self.index else k)
        held = held if groups is None else groups.size
        blocks = self.blocks(partial(self.batches, queries), self.embedding(direction), held)
        results, count = [], 0
        for block in [summed(blocks)] if aggregate else blocks:
            ranking.require_room(self.problem, count := count + len(block[0]), k, groups)
            block = self.prepared(block, few=self.index is not None)
            results.append(self._answer(block, k, largest, groups))
        result = ranking.join(results)
        return ranking.indexed(result, self.train) if groups is None else result

    def block_size(self, k: int | None) -> int:
        """How many queries of the usual length the budget holds, each with `k` results."""
        each = ranking.query_bytes(self.train, k) + sum(t.kernel.query_bytes() for t in self.terms)
        return max(1, self.problem.budget.queries // each >> self.train.halvings[0])

    def blocks(
        self,
        batches: Callable[[int], Iterable[Batch]],
        embedding: Callable[[Batch], Block],
        k: int | None,
    ) -> Iterator[Block]:
        """The queries in groups as large as the budget allows, each to share one pass.

        `batches(limit)` gives them in batches of at most `limit`.
        """
        limit = self.block_size(k)
        pending: list[Block] = []
        count, longest = 0, 1.0  # rows are padded to the longest of their block

        def flush() -> Block:
            block = [
                Features.concatenate((rows.pop(0) for rows in pending), thin=True)
                for _ in self.terms
            ]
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
                require_finite_features(pending[-1], part.indices, part.role)
        yield flush()

    def prepared(self, block: Block, few: bool = False) -> Block:
        """`P ψ`, with each term's scale, in the best form for all training examples or a `few`."""
        block = [t.kernel.precondition(f).as_query() * t.scale for t, f in zip(self.terms, block)]
        room = self.problem.budget.queries - sum(features.nbytes for features in block)

        def written(factor: Factor) -> Factor:
            nonlocal room
            found = factor.written(len(self.train.shard), room)
            room -= found.nbytes - factor.nbytes
            return found

        return block if few else [features.map(written) for features in block]

    def score(
        self, block: Block, source: Iterable[Chunk], k: int | None = None, largest: bool = True
    ) -> Tensor | TopK:
        """All scores of a `prepared` block against training features, or the top `k`."""
        if k is None:
            return ranking.dense(self.products(block, source), self.train, self.dtype)
        return ranking.top(self.products(block, source), self.train, k, largest, self.dtype)

    def products(self, block: Block, source: Iterable[Chunk]) -> Chunks:
        """The scores of a `prepared` block against each chunk of training features."""
        for positions, examples in source:
            parts = (query.inner(features) for query, features in zip(block, examples))
            scores = sum(parts, next(parts))
            if not scores.abs().max() <= torch.finfo(self.dtype).max:
                require_finite_features(examples, self.train.rows[positions], "training example")
                raise NumericalError(
                    f"Scores overflow {self.dtype}. Scale the data, or use a float64 model."
                )
            yield positions, scores

    def exactly(self, block: Block, positions: Tensor) -> Chunks:
        """`products` with the examples at these positions, computed anew."""
        batches = self.train.batches(positions, "Rescoring")
        return self.products(
            block, ((self.train.positions(b.indices), self.examples(b)) for b in batches)
        )

    def own(self, batch: Batch) -> Tensor:
        """Each example's self-influence."""
        values = sum(visit(self.problem, self.terms, batch, _own, torch.add))
        what = f"the self-influence of {batch.role} {{}}"
        return require_finite(values, batch.indices, what).to(self.dtype)  # type: ignore[arg-type]

    def _answer(
        self, block: Block, k: int | None, largest: bool, groups: Groups | None
    ) -> Tensor | TopK:
        if self.index is not None:
            if k is not None and groups is None:
                return rescored(self, self.index, block, k, largest)
            block = self.index.project(block)
        if groups is None:
            return self.score(block, self.source, k, largest)
        sums = ranking.grouped(self.products(block, self.source), self.train, groups).to(self.dtype)
        return sums if k is None else TopK(*sums.topk(min(k, groups.size), 1, largest)[::-1])


def summed(blocks: Iterable[Block]) -> Block:
    """All rows of all blocks, added into one."""
    total: list = []
    for block in blocks:
        sums = [features.combine(features.scale.new_ones(1, len(features))) for features in block]
        total = [new.plus(old) for new, old in zip(sums, total)] or sums
    return total


def _own(at: Site, trace: Trace) -> Tensor:
    def form(v: Tensor) -> Tensor:
        return at.share * at.term.scale * at.term.kernel.diagonal(trace.features(v).compact())

    u, v = at.term.importance.own(at)
    if u is v:
        return form(u)
    (u, a), (v, b) = normalised(u), normalised(v)
    return (form(u + v) - form(u - v)) * a * b / 4  # the polarisation identity


def require_finite_features(block: Block, indices: Tensor, role: str) -> None:
    """Names the first example, and its layer, with NaN or infinity."""
    for features in block:
        sums = [t.sum().float() for factor in features.factors.values() for t in factor.tensors]
        if sums and not torch.stack(sums).sum().isfinite():
            for name, factor in features.factors.items():
                for tensor in factor.tensors:
                    require_finite(tensor, indices, f"the features of {role} {{}} at {name!r}")

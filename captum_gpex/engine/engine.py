"""Multiplies blocks of queries with a stream of training features, within the memory budget."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from ..errors import NumericalError
from ..gradients.features import Features, normalised
from ..gradients.store import Chunk, Store, Weak
from ..kernels import Kernel
from ..problem.batch import Batch
from ..problem.problem import Problem
from ..tensors import require_finite
from . import ranking
from .queries import Queries, Targets
from .ranking import TopK

# A vector in output space for each example, given the kernel's term, the batch and its outputs.
Direction = Callable[[Kernel, Batch, Tensor], Tensor]
Block = list[Features]  # the same examples under each term of the kernel


class Scorer:
    """The fitted terms of a kernel, at work."""

    def __init__(self, context: Problem, terms: list[Kernel], dtype: torch.dtype) -> None:
        self.context, self.terms, self.dtype = context, terms, dtype
        self._by_head: dict[int, Store] = {}

    def embed(self, batch: Batch, direction: Direction, local: bool = False) -> Block:
        """`ψ(x, direction)` under each term.

        The direction sees the model's own outputs, or if `local` those at each term's weights.
        """
        block, own = {}, None
        # A term at the model's own weights goes first, since its pass gives the outputs for free.
        for term in sorted(self.terms, key=lambda term: bool(term.context.network.weights)):
            if own is None and not local and term.context.network.weights:
                own = self.context.network(batch)
            with term.trace(batch) as trace:
                own = trace.outputs if own is None or local else own
                block[id(term)] = trace.features(direction(term, batch, own)).compact()
        return [block[id(term)] for term in self.terms]

    def blocks(
        self,
        batches: Callable[[int], Iterable[Batch]],
        embed: Callable[[Batch], Block],
        k: int | None,
    ) -> Iterator[Block]:
        """The queries in groups as large as the budget allows, each to share one pass.

        `batches(limit)` gives them in batches of at most `limit`.
        """
        scores = ranking.query_bytes(self.context.train, k)
        each = scores + sum(term.query_bytes() for term in self.terms)
        limit = max(1, self.context.budget.queries // each)
        pending: list[Block] = []

        def flush() -> Block:
            block = [Features.concatenate(parts) for parts in zip(*pending)]
            pending.clear()
            return block

        for batch in batches(limit):
            if pending and sum(len(block[0]) for block in pending) + len(batch) > limit:
                yield flush()
            pending.append(embed(batch))
            _require_finite(pending[-1], batch.indices, batch.role)
        yield flush()

    def score(
        self, block: Block, store: Iterable[Chunk], k: int | None = None, largest: bool = True
    ) -> Tensor | TopK:
        """All scores of a `prepared` block against a store, or the top `k`."""

        def chunks() -> Iterator[tuple[Tensor, Tensor]]:
            for indices, examples in store:
                parts = (query.inner(features) for query, features in zip(block, examples))
                scores = sum(parts, next(parts))
                if not scores.abs().max() <= torch.finfo(self.dtype).max:
                    _require_finite(examples, indices, "training example")
                    raise NumericalError(
                        f"Scores overflow {self.dtype}. Scale the data, or use a float64 model."
                    )
                yield indices, scores

        if k is None:
            return ranking.dense(chunks(), self.context.train, self.dtype)
        return ranking.top(chunks(), self.context.train, k, largest, self.dtype)

    def prepared(self, block: Block) -> Block:
        """`P ψ`, with each term's weight."""
        return [t.precondition(f).as_query() * t.weight for t, f in zip(self.terms, block)]

    def quadratic(self, batch: Batch, direction: Direction, local: bool = False) -> Tensor:
        """`vᵀ K(x, x) v` for each example's direction `v`."""
        return self._diagonal(self.embed(batch, direction, local))

    def bilinear(self, batch: Batch, first: Direction, second: Direction) -> Tensor:
        """`uᵀ K(x, x) v`, as a quarter of the difference of the forms of `u + v` and `u − v`."""
        outputs = self.context.network(batch)
        (u, a), (v, b) = (normalised(d(self.terms[0], batch, outputs)) for d in (first, second))
        plus, minus = (
            self.quadratic(batch, lambda *_: u + v),
            self.quadratic(batch, lambda *_: u - v),
        )
        return (plus - minus) * a * b / 4

    def neighbors(self, queries: Queries, targets: Targets, k: int) -> TopK:
        """The top `k` by the normalised kernel, with a store for each output asked for."""
        found: list[Tensor] = []

        def direction(term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
            heads = targets.positions(batch, outputs) * (not self._scalar)
            found.extend([heads] if term is self.terms[0] else [])
            return torch.nn.functional.one_hot(heads, outputs[0].numel())

        results, done = [], 0
        for block in self.blocks(queries.batches, partial(self._unit, direction=direction), k):
            heads = torch.cat(found)[done : done + len(block[0])].cpu()
            groups = [(heads == head).nonzero()[:, 0] for head in heads.unique()]
            parts = [
                self.score(self.prepared([f[g] for f in block]), self._store(int(heads[g[0]])), k)
                for g in groups
            ]
            order, done = torch.cat(groups).argsort(), done + len(heads)
            results.append(TopK(*(part[order] for part in ranking.join(parts))))
        return ranking.join(results)

    @cached_property
    def _scalar(self) -> bool:
        """Whether the kernel is the same for every output."""
        heads = (term.head_features(self.context.probe) for term in self.terms)
        return all(u is not None and u.shape[1] == 1 for u in heads)

    def _diagonal(self, block: Block) -> Tensor:
        return sum(t.weight * t.diagonal(f) for t, f in zip(self.terms, block))  # type: ignore[return-value]

    def _unit(self, batch: Batch, direction: Direction) -> Block:
        block = self.embed(batch, direction)
        lengths = self._diagonal(block).sqrt()
        return [features * torch.where(lengths > 0, 1 / lengths, 0) for features in block]

    def _store(self, head: int) -> Store:
        if head not in self._by_head:
            compute = partial(Weak(self._unit), direction=along(head))
            self._by_head[head] = Store(
                self.context.train, compute, self.context.budget, "Searching"
            )
        return self._by_head[head]


def along(output: int) -> Direction:
    """The direction of one output, for every example."""
    return partial(_along, output)


def _along(output: int, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
    return Targets(output, 0).one_hot(batch, outputs)


def summed(blocks: Iterable[Block]) -> Block:
    """All rows of all blocks, added into one."""
    total: list = []
    for block in blocks:
        sums = [features.combine(features.scale.new_ones(1, len(features))) for features in block]
        total = [new.plus(old) for new, old in zip(sums, total)] or sums
    return total


def _require_finite(block: Block, indices: Tensor, role: str) -> None:
    for features in block:
        tensors = [tensor for factor in features.factors.values() for tensor in factor.tensors]
        if (
            tensors
            and not torch.stack([tensor.sum().float() for tensor in tensors]).sum().isfinite()
        ):
            for name, factor in features.factors.items():
                for tensor in factor.tensors:
                    require_finite(tensor, indices, f"the features of {role} {{}} at {name!r}")

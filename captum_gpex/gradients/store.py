"""Training-set features, kept while the memory budget lasts and recomputed beyond it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

from ..problem import Batch, Budget
from .features import Features

type Chunk = tuple[Tensor, list[Features]]  # positions in the training set, and their features


class Store:
    """Yields `(positions, compute(batch))` over a training set, as often as asked, in any order.

    Args:
        train: A `TrainSet`, or what has its `batches` and `positions`.
        compute: Makes features from a batch.
        budget: Pays for what is kept.
        task: The title of the progress bar.
        positions: The examples to cover; by default this process's shard.
    """

    def __init__(
        self,
        train: Any,
        compute: Callable[[Batch], Iterable[Features]],
        budget: Budget,
        task: str,
        positions: Tensor | None = None,
    ) -> None:
        self._train, self._compute, self._budget, self._task = train, compute, budget, task
        self._rest = train.shard if positions is None else positions
        self._kept: list[Chunk] = []
        self._full = False

    def __iter__(self) -> Iterator[Chunk]:
        return chain(self._kept, self._fresh(self._rest))

    def adopt(self, other: Store, positions: Tensor, factors: list[float]) -> None:
        """Takes over what another store kept, with each term times a factor.

        `positions` says where each of the other's examples now stands, or is −1.
        """
        self.keep(
            (positions[old], [features * gain for features, gain in zip(block, factors)])
            for old, block in other._kept
        )

    def keep(self, chunks: Iterable[Chunk]) -> None:
        """Takes features that are known already, for the positions that it is to cover."""
        wanted = torch.zeros(len(self._train) + 1, dtype=torch.bool).index_fill_(0, self._rest, 1)
        for positions, block in chunks:
            if (used := wanted[positions]).any():
                block = [features if used.all() else features[used] for features in block]
                if self._budget.reserve(sum(each.nbytes for each in block)):
                    self._kept.append((positions[used], block))
        done = torch.cat([self._rest[:0], *(positions for positions, _ in self._kept)])
        self._rest = self._rest[~torch.isin(self._rest, done)]

    def clear(self) -> None:
        """Lets go of what is kept, and keeps no more."""
        self._rest = torch.cat([*(positions for positions, _ in self._kept), self._rest])
        self._kept, self._full = [], True

    def fill(self) -> None:
        """Computes as much as can be kept."""
        chunks = self._fresh(self._rest)
        while not self._full and next(chunks, None):
            pass

    def _fresh(self, rest: Tensor) -> Iterator[Chunk]:
        for batch in self._train.batches(rest, self._task):
            features = [each.compact() for each in self._compute(batch)]
            chunk = self._train.positions(batch.indices), features
            if len(rest) == len(self._rest) and not self._full:  # no other pass got here first
                self._full = not self._budget.reserve(sum(each.nbytes for each in features))
                if not self._full:
                    self._kept, self._rest = [*self._kept, chunk], rest[len(batch) :]
            rest = rest[len(batch) :]
            yield chunk


class Weak:
    """A bound method that does not keep its object alive.

    An object that owns a `Store` of its own method's results would otherwise be a cycle, and its
    features would stay in memory until Python's next full collection.
    """

    def __init__(self, method: Callable) -> None:
        self._method: Any = WeakMethod(method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method()(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return Weak, (self._method(),)

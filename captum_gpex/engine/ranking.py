"""Gathers chunks of scores into a dense matrix or a running top k."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from captum.influence._utils.common import KMostInfluentialResults as TopK
from torch import Tensor

from ..errors import InputError
from ..problem import Problem, TrainSet, integer

type Chunks = Iterable[tuple[Tensor, Tensor]]  # positions in the training set, and (queries, those)


class Groups(NamedTuple):
    """The column of the result that each position adds to, and how many there are."""

    columns: Tensor
    size: int

    @classmethod
    def of(cls, ids: Any, train: TrainSet) -> Self:
        """From an id for each index. The columns are the distinct ids, in sorted order."""
        ids = np.asarray(ids.cpu() if isinstance(ids, Tensor) else list(ids))
        if ids.shape != (len(train.dataset),) or ids.dtype == object or (ids != ids).any():
            raise InputError(
                f"groups has the shape {ids.shape} and the type {ids.dtype}; expected a number or "
                f"a string for each of the {len(train.dataset):,} training examples, none missing."
            )
        distinct, columns = np.unique(ids, return_inverse=True)
        return cls(torch.tensor(columns)[train.rows], len(distinct))


def require_room(
    problem: Problem, queries: int, k: int | None, groups: Groups | None = None
) -> None:
    """Refuses a wrong `k`, and a result that is larger than the budget."""
    columns = len(problem.train.dataset) if groups is None else groups.size
    columns = columns if k is None else min(integer("k", k), columns)
    size = queries * columns * (problem.dtype.itemsize + (0 if k is None else 8))
    remedy = "Pass `k=` for the top few only, or fewer queries at a time"
    problem.budget.require(size, f"{queries:,} × {columns:,} scores", remedy)


def indexed(result: Tensor | TopK, train: TrainSet) -> Tensor | TopK:
    """A result by position in the training set, as one by index in the data set."""
    if isinstance(result, Tensor):
        return train.indexed(result)
    return result if train.whole else TopK(train.rows.to(result[0])[result[0]], result[1])


def query_bytes(train: TrainSet, k: int | None) -> int:
    """The memory that one query's scores take while they are gathered."""
    return 32 * (train.batch_size + (0 if k is None else min(_backlog(k), len(train))))


def dense(chunks: Chunks, train: TrainSet, dtype: torch.dtype) -> Tensor:
    """All scores, (queries, training examples)."""
    result: Any = None
    for positions, scores in chunks:
        if result is None:
            result = scores.new_empty(len(scores), len(train.shard), dtype=dtype)
        places = positions - train.shard[0]
        if bool((places.diff() == 1).all()):
            result[:, int(places[0]) : int(places[-1]) + 1] = scores
        else:
            result.index_copy_(1, places.to(result.device), scores.to(dtype))
    return train.gather(result, 1)


def grouped(chunks: Chunks, train: TrainSet, groups: Groups) -> Tensor:
    """The sums of the scores in each group, (queries, groups)."""
    result: Any = None
    for positions, scores in chunks:
        result = scores.new_zeros(len(scores), groups.size) if result is None else result
        result.index_add_(1, groups.columns[positions].to(scores.device), scores)
    return train.total(result)


def top(chunks: Chunks, train: TrainSet, k: int, largest: bool, dtype: torch.dtype) -> TopK:
    """The `k` largest or smallest scores of each query, most extreme first."""
    indices: list[Tensor] = []
    values: list[Tensor] = []

    def prune() -> None:
        joined = torch.cat(values, 1)
        best = joined.topk(min(k, joined.shape[1]), largest=largest)
        indices[:], values[:] = [torch.cat(indices, 1).gather(1, best.indices)], [best.values]

    for positions, scores in chunks:
        indices.append(positions.to(scores.device).expand_as(scores))
        values.append(scores)
        if sum(part.shape[1] for part in values) >= _backlog(k):
            prune()
    prune()
    indices[:], values[:] = [train.gather(indices[0], 1)], [train.gather(values[0], 1)]
    prune()
    return TopK(indices[0], values[0].to(dtype))


def join(parts: list) -> Tensor | TopK:
    """The results for consecutive blocks of queries, as one."""
    if len(parts) == 1:
        return parts[0]
    return TopK(*map(torch.cat, zip(*parts))) if isinstance(parts[0], tuple) else torch.cat(parts)


def _backlog(k: int) -> int:
    """How many scores of a query may wait before all but the top `k` are dropped."""
    return 2 * k + 1024

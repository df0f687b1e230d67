"""Gathers chunks of scores into a dense matrix or a running top k."""

from collections.abc import Iterable

import torch
from captum.influence._utils.common import KMostInfluentialResults as TopK
from torch import Tensor

from ..problem import Problem, TrainSet, integer

type Chunks = Iterable[tuple[Tensor, Tensor]]  # positions in the training set, and (queries, those)


def require_room(problem: Problem, queries: int, k: int | None) -> None:
    """Refuses a wrong `k`, and a result that is larger than the budget."""
    train = problem.train
    columns = len(train.dataset) if k is None else min(integer("k", k), len(train))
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
    result, start = None, 0
    for _, scores in chunks:
        if result is None:
            result = scores.new_empty(len(scores), len(train.shard), dtype=dtype)
        result[:, start : start + scores.shape[1]] = scores
        start += scores.shape[1]
    return train.gather(result, 1)  # type: ignore[arg-type]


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

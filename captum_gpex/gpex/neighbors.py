"""Similarities under one head of a learned kernel: to all inducing points, or between pairs."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..engine import ranking
from ..engine.queries import Queries, Target, Targets
from ..engine.ranking import TopK
from ..errors import InputError
from ..gradients.store import Chunk
from ..problem.batch import Batch
from .kernel import LearnedKernel


def nearest(
    kernel: LearnedKernel,
    queries: Queries,
    targets: Targets,
    store: Iterable[Chunk],
    inducing: Tensor,
    k: int,
) -> TopK:
    """Each query's `k` most similar among the stored examples that the mask `inducing` marks."""
    train, found = kernel.context.train, []
    for batch in queries.batches():
        outputs, u = kernel.run(batch)
        heads = targets.positions(batch, outputs)
        found.append((u[torch.arange(len(u)), heads], heads))
    vectors, heads = map(torch.cat, zip(*found))
    heads, order = heads.sort()

    def chunks(vectors: Tensor, heads: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        distinct, counts = (part.tolist() for part in heads.unique_consecutive(return_counts=True))
        for indices, (features,) in store:
            u = features.factors["heads"].u  # type: ignore[attr-defined]
            scores = torch.cat([v @ u[:, h].T for h, v in zip(distinct, vectors.split(counts))])
            yield indices, scores.masked_fill_(~inducing[indices].to(u.device), -torch.inf)

    size = max(1, kernel.context.budget.queries // ranking.query_bytes(train, k))
    blocks = zip(vectors[order].split(size), heads.split(size))
    best = ranking.join([ranking.top(chunks(*b), train, k, True, vectors.dtype) for b in blocks])
    return TopK(*(part[order.argsort()] for part in best))


def paired(
    kernel: LearnedKernel, inputs: Any, other: Any, target: Target, extra: Any = None
) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """Batches of `inputs`, with each row's head and its partner's `u` under that head."""
    first, second = (Queries(kernel.context, side, False, extra) for side in (inputs, other))
    if second.count not in (1, first.count):
        raise InputError(
            f"`other` has {second.count} rows for {first.count} inputs; expected one, or one each. "
            "Under NoiseTunnel or sensitivity_max, pass it as `additional_forward_args`."
        )
    targets, batches = Targets(target, first.count), list(first.batches())
    with torch.no_grad():
        # A given target needs only the outputs' shape, and then no hook sees an extra pass.
        like = kernel.context.outputs[:1]
        outputs = (
            kernel.network(b) if target is None else like.expand(len(b), *like.shape[1:])
            for b in batches
        )
        heads = torch.cat([targets.positions(*each) for each in zip(batches, outputs)])
    if second.count == 1:
        partners = kernel.differentiable(next(second.batches()))[0, heads]
    else:
        partners = torch.cat([kernel.head(b, heads[b.indices]) for b in second.batches()])
    for batch in batches:
        yield batch, heads[batch.indices], partners[batch.indices]

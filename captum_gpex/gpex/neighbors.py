"""Similarities under one head of a learned kernel: to all inducing points, or between pairs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..engine import Engine, Queries, Target, Targets, TopK, ranking
from ..errors import InputError
from ..problem import Batch


def nearest(engine: Engine, queries: Queries, targets: Targets, inducing: Tensor, k: int) -> TopK:
    """Each query's `k` most similar among the positions that the mask `inducing` marks."""
    kernel: Any = engine.terms[0].kernel
    train, found = engine.train, []
    for batch in engine.batches(queries):
        outputs, own = kernel.run(batch)
        heads = targets.positions(batch, outputs)
        found.append((own.directions(heads), heads))
    vectors, heads = map(torch.cat, zip(*found))
    heads, order = heads.sort()

    def chunks(vectors: Tensor, heads: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for positions, (features,) in engine.store:
            scores = features.factors["heads"].vectors.products(vectors, heads, cosine=True)  # type: ignore[attr-defined]
            yield positions, scores.masked_fill_(~inducing[positions].to(heads.device), -torch.inf)

    size = max(1, kernel.context.budget.queries // ranking.query_bytes(train, k))
    blocks = zip(vectors[order].split(size), heads.split(size))
    best = ranking.join([ranking.top(chunks(*b), train, k, True, vectors.dtype) for b in blocks])
    return TopK(*(part[order.argsort()] for part in best))


def paired(
    engine: Engine, inputs: Any, other: Any, target: Target, extra: Any = None
) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """Batches of `inputs`, with each row's head and its partner's `u / ‖u‖` under that head."""
    kernel: Any = engine.terms[0].kernel
    first, second = (Queries(engine.problem, side, False, extra) for side in (inputs, other))
    if second.count not in (1, first.count):
        raise InputError(
            f"`other` has {second.count} rows for {first.count} inputs; expected one, or one each. "
            "Under NoiseTunnel or sensitivity_max, pass it as `additional_forward_args`."
        )
    targets, batches = (
        Targets(engine.problem.network, target, first.count),
        list(engine.batches(first)),
    )
    with torch.no_grad():
        # A given target needs only the outputs' shape, and then no hook sees an extra pass.
        like = kernel.context.probe.outputs[:1]
        outputs = (
            kernel.network(b) if target is None else like.expand(len(b), *like.shape[1:])
            for b in batches
        )
        heads = torch.cat([targets.positions(*each) for each in zip(batches, outputs)])
    partners = torch.cat(
        [
            kernel.differentiable(b).directions(heads[b.indices] if second.count > 1 else heads)
            for b in engine.batches(second)
        ]
    )
    for batch in batches:
        yield batch, heads[batch.indices], partners[batch.indices]

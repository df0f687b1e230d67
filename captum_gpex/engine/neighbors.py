"""Ranks training examples by the normalised kernel alone."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..problem import Batch
from . import ranking
from .engine import Engine
from .queries import Queries, Targets
from .ranking import TopK
from .term import Block, Site, Term


def nearest(engine: Engine, queries: Queries, targets: Targets, k: int) -> TopK:
    """The top `k`, from a store for each output that is asked for."""
    found, first = list[Tensor](), engine.terms[0].sides(asking=True)[0][0]
    features = (term.kernel.head_features(engine.problem.probe.batch) for term in engine.terms)
    scalar = all(u is not None and u.shape[1] == 1 for u in features)  # the same for every output

    def direction(at: Site) -> Tensor:
        heads = targets.positions(at.batch, at.final.outputs) * (not scalar)
        prediction = at.problem.network.prediction(at.outputs)
        # A language model's examples are compared on one token, each at its own last position.
        shared = heads % prediction.shape[-1] if targets.by_token(prediction) else heads
        found.extend([shared] if at.term is engine.terms[0] and at.problem is first.context else [])
        return torch.nn.functional.one_hot(heads, at.outputs[0].numel())

    def best(block: Block, head: int) -> Tensor | TopK:
        if head not in engine.by_head:
            unit = partial(_unit, engine.terms, engine.embedding(partial(along, head)))
            engine.by_head[head] = engine.stored(unit, "Searching")
        return engine.score(engine.prepared(block), engine.by_head[head], k)

    results, done = [], 0
    unit = partial(_unit, engine.terms, engine.embedding(direction))
    for block in engine.blocks(partial(engine.batches, queries), unit, k):
        heads = torch.cat(found)[done : done + len(block[0])].cpu()
        groups = [(heads == head).nonzero()[:, 0] for head in heads.unique()]
        parts = [best([f[group] for f in block], int(heads[group[0]])) for group in groups]
        order, done = torch.cat(groups).argsort(), done + len(heads)
        results.append(TopK(*(part[order] for part in ranking.join(parts))))
    return ranking.join(results)


def along(output: int, at: Site) -> Tensor:
    """The direction of one output, for every example."""
    return Targets(at.problem.network, output, 0).one_hot(at.batch, at.outputs)


def _unit(terms: Sequence[Term], embedding: Callable[[Batch], Block], batch: Batch) -> Block:
    block = embedding(batch)
    lengths = torch.stack([t.scale * t.kernel.diagonal(f) for t, f in zip(terms, block)]).sum(0)
    return [features * torch.where(lengths > 0, lengths.rsqrt(), 0) for features in block]

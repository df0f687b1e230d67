"""The top k from an index: its best candidates, scored again without the projection."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import ranking
from .ranking import Chunks, TopK
from .term import Block

if TYPE_CHECKING:
    from .engine import Engine
    from .index import Index

MISSED = 0.02  # the share of the top k that may be expected to be missing


def shortlist_size(k: int) -> int:
    """The most candidates of a query."""
    return 1000 + 10 * k


def rescored(engine: Engine, index: Index, block: Block, k: int, largest: bool) -> TopK:
    """Takes candidates in rounds, until the errors seen so far make a better one unlikely.

    An estimate's error is in proportion to the lengths of the query's and the example's rows.
    """
    sign, rough, train = 1 if largest else -1, index.project(block, "candidates"), engine.train
    squares = torch.stack([features.scale for features in rough], 1).square()
    lengths, prior = index.scales.to(squares).square(), 2 * index.error

    def hopes() -> Iterator[tuple[Tensor, Tensor]]:
        for positions, scores in engine.products(rough, engine.source):
            yield positions, sign * scores + prior * (squares @ lengths[:, positions]).sqrt()

    size, k = shortlist_size(k), min(k, len(train))
    candidates, hoped = ranking.top(hopes(), train, size, True, squares.dtype)
    spread = sum(q[:, None] * g[candidates] for q, g in zip(squares.T, lengths)).sqrt()  # type: ignore[union-attr]
    estimates, spread = hoped - prior * spread, spread.clamp(min=1e-300)
    exact, known = torch.zeros_like(hoped), torch.zeros_like(hoped, dtype=torch.bool)
    wanted, count = known.scatter(1, hoped.topk(min(k + 8, len(train))).indices, True), k + 8
    while wanted.any():
        positions = candidates[wanted].unique().cpu()
        exact += sign * train.total(_at(candidates, engine.exactly(block, train.own(positions))))
        known |= torch.isin(candidates, positions.to(candidates))
        errors = torch.where(known, (exact - estimates) / spread, 0)
        error = (errors.square().sum(1) / known.sum(1)).sqrt()[:, None] * spread
        best = exact.masked_fill(~known, -torch.inf).topk(k)
        # The logistic distribution of that spread, whose tails are heavier than the normal's.
        chances = torch.sigmoid(1.8 * (estimates - best.values[:, -1:]) / error).nan_to_num(0)
        chances, order = chances.masked_fill(known, 0).sort(descending=True)
        remaining = chances.flip(1).cumsum(1).flip(1)
        needed = (remaining > MISSED * k / 2) & (remaining[:, :1] > MISSED * k)
        needed[:, (count := 2 * count) :] = False
        wanted = train.first(needed.scatter(1, order, needed)).to(known)
    return TopK(candidates.gather(1, best.indices), (sign * best.values).to(engine.dtype))


def _at(candidates: Tensor, chunks: Chunks) -> Tensor:
    """The scores of each query's candidates, from chunks of sorted positions; zero if in none."""
    found = torch.zeros_like(candidates, dtype=torch.float64)
    for positions, scores in chunks:
        positions = positions.to(candidates).contiguous()
        places = torch.searchsorted(positions, candidates).clamp(max=len(positions) - 1)
        found += torch.where(positions[places] == candidates, scores.gather(1, places), 0)
    return found

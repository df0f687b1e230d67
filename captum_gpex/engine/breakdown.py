"""Splits scores by the layer, or by the position in the training example, that they arise at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..gradients import Features, Trace
from ..problem import IGNORED, Batch, Network, mask_of
from .engine import Engine
from .queries import Queries
from .term import Block, Site, alpha, slope, visit


def by_layer(engine: Engine, queries: Queries, indices: Tensor) -> dict[str, Tensor]:
    """For each layer, (queries, k)."""
    named = engine.problem.network.named
    sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, indices.shape, dtype=torch.float64))
    for example, asked in _pairs(engine, queries, indices):
        own = engine.examples(example)
        for place, block in asked:
            for query, features in zip(block, own):
                for name, factor in features.factors.items():
                    part = query.inner(Features({name: factor}, features.scale))
                    sums[(name in named and name.rpartition(".")[0]) or name][place] += part.item()
    return {
        layer: total.to(engine.problem.network.device, engine.dtype)
        for layer, total in sums.items()
    }


def by_token(engine: Engine, queries: Queries, indices: Tensor) -> Tensor:
    """(queries, k, positions). What arises at no position is spread evenly over the real ones."""
    network, found = engine.problem.network, {}
    for example, asked in _pairs(engine, queries, indices):
        masks = _real_positions(network, example)
        lengths = [len(mask) for mask in masks]
        if len(set(lengths)) < len(lengths):  # their lengths tell an encoder's from a decoder's
            example, lengths[1] = _with_longer_answer(example), lengths[1] + 1
        terms = visit(engine.problem, engine.terms, example, partial(_split, lengths), _added)
        real = torch.cat(masks).cpu().double()
        for place, block in asked:
            total = sum(query.inner(whole) for query, (whole, *_) in zip(block, terms))
            each = (torch.cat([*map(q.inner, parts)], 1) for q, (_, *parts) in zip(block, terms))
            shares = torch.stack(list(each)).sum((0, 1)).cpu()[: len(real)]
            found[place] = shares + (float(total) - shares.sum()) * real / real.sum()
    result = torch.zeros(
        *indices.shape, max(map(len, found.values()), default=0), dtype=engine.dtype
    )
    for place, shares in found.items():
        result[place][: len(shares)] = shares
    return result.to(network.device)


def require_positions(network: Network, batch: Batch) -> None:
    """Refuses examples that are no sequences."""
    if not _real_positions(network, batch):
        raise InputError('These examples have no tokens; expected sequences. Pass by="layer".')


def read_indices(indices: Any, queries: int, size: int) -> Tensor:
    """The argument as (queries, k); one row stands for all."""
    given = torch.atleast_2d(torch.as_tensor(indices)).cpu()
    whole = given.ndim == 2 and not given.is_floating_point() and given.dtype != torch.bool
    if not whole or len(given) not in (1, queries) or ((given < 0) | (given >= size)).any():
        raise InputError(
            f"indices has the shape {tuple(given.shape)}; expected ({queries}, k) integers from 0 "
            f"to {size - 1}, such as those that `influence(inputs, k=k)` returns."
        )
    return given.long().expand(queries, -1)


def _pairs(
    engine: Engine, queries: Queries, indices: Tensor
) -> Iterator[tuple[Batch, Iterator[tuple[tuple[int, int], Block]]]]:
    """Each training example once a block, with the places and queries that ask about it."""
    start, train = 0, engine.train
    for block in engine.blocks(partial(engine.batches, queries), engine.embedding(slope), 1):
        block, places = engine.prepared(block, few=True), defaultdict(list)
        own = indices[start : start + len(block[0])]
        for row, column in torch.isin(own, train.rows).nonzero().tolist():
            places[int(own[row, column])].append((row, column))
        for index, pairs in places.items():
            asked = (((start + i, j), [f[i : i + 1] for f in block]) for i, j in pairs)
            yield train.read(train.positions(torch.tensor([index]))), asked
        start += len(own)


def _split(lengths: list[int], at: Site, trace: Trace) -> list[Features]:
    """The whole features, and those by position of each sequence."""
    if trace.by_position is None:
        raise InputError(
            f"The kernel {at.term.kernel!r} is not made of gradients, so nothing of it arises at a "
            'token. Use the kernel "ntk" or "influence", or pass by="layer".'
        )
    v = alpha(at)
    return [f * at.share for f in (trace.features(v), *trace.by_position(v, lengths))]


def _added(first: list[Features], second: list[Features]) -> list[Features]:
    return [*map(Features.plus, first, second)]


def _real_positions(network: Network, batch: Batch) -> list[Tensor]:
    """A mask of the first example's input, and one of its decoder's, as far as it has them."""
    named = batch.keywords.get("input_ids")
    inputs = (t for t in batch.tensors() if t.ndim == 2 + t.is_floating_point())
    text = named if named is not None or network.decodes else next(inputs, None)
    answer = batch.keywords.get("decoder_input_ids", batch.labels) if network.decodes else None
    masks = []
    if text is not None:
        mask = mask_of(batch)
        masks.append(torch.ones(text.shape[1], dtype=torch.bool) if mask is None else mask[0].cpu())
    if answer is not None and answer.ndim == 2:
        masks.append(answer[0].cpu() != IGNORED)
    return masks


def _with_longer_answer(batch: Batch) -> Batch:
    def longer(values: dict[str, Any]) -> dict[str, Any]:
        return {k: F.pad(v, (0, 1)) if k.startswith("decoder") else v for k, v in values.items()}

    inputs = batch.inputs if batch.kwargs else (longer(batch.keywords),)
    labels = F.pad(batch.require_labels(), (0, 1), value=IGNORED)
    return replace(batch, inputs=inputs, kwargs=longer(batch.kwargs), labels=labels)

"""Which examples of a data set its loader can give, in any epoch and on any rank."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from .isolation import seeded_globally

_EPOCHS = 32  # that are drawn from a sampler of an unknown kind


def sampled_rows(source: Any) -> Tensor | None:
    """Their sorted positions; None if that is all of them, or `source` is no loader."""
    if getattr(source, "batch_sampler", None) is None:
        return None
    size = len(source.dataset)
    rows = _rows(source.batch_sampler, source.dataset, batched=True)
    rows = torch.where(rows < 0, rows + size, rows).unique()
    return None if len(rows) == size else rows


def _rows(sampler: Any, dataset: Any, batched: bool = False) -> Tensor:
    kind: Any = type(sampler).__iter__ if hasattr(sampler, "__iter__") else None
    if kind is data.BatchSampler.__iter__:
        return _rows(sampler.sampler, dataset)
    if batched and hasattr(sampler, "batch_sampler"):  # Accelerate's share for one rank
        return _rows(sampler.batch_sampler, dataset, batched)
    if kind in (data.SequentialSampler.__iter__, data.RandomSampler.__iter__):
        return torch.arange(len(sampler.data_source))
    if kind is data.DistributedSampler.__iter__:
        return torch.arange(len(sampler.dataset))
    if kind is data.WeightedRandomSampler.__iter__:
        return sampler.weights.nonzero()[:, 0].cpu()
    if kind is data.SubsetRandomSampler.__iter__:
        return torch.as_tensor(sampler.indices, dtype=torch.long, device="cpu")
    seen: set[int] = set()
    with seeded_globally(0):
        for epoch, drawn in enumerate(_epochs(sampler, dataset, batched)):
            if (epoch >= _EPOCHS // 2 and not drawn <= seen) or len(seen) == len(dataset):
                return torch.arange(len(dataset))  # one that still finds new rows may find any
            seen |= drawn
    return torch.tensor(sorted(seen), dtype=torch.long)


def _epochs(sampler: Any, dataset: Any, batched: bool) -> Iterator[set[int]]:
    """What a copy gives on all ranks, epoch by epoch. It may have no end."""
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    ranks = getattr(sampler, "num_replicas", None) or getattr(sampler, "world_size", 1)
    for epoch in range(_EPOCHS):
        drawn: set[int] = set()
        for rank in range(ranks):
            if ranks > 1:
                sampler.rank = rank
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            indices = chain.from_iterable(sampler) if batched else sampler
            drawn.update(map(int, islice(indices, 2 * len(dataset))))
        yield drawn

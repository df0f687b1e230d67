"""Knows examples by their content, wherever they stand in a data set."""

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from ..storage.digest import bits, short_digest
from .data import TrainSet
from .progress import bar


def keys_of(train: TrainSet) -> Tensor:
    """A hash of each example, by position. Each is collated alone, so no padding enters it."""
    if train.is_even:
        parts = (train.read(part).contents() for part in train.split(train.shard))
        return train.gather(torch.cat([row_keys(tensors) for tensors in parts]))
    runs = bar("Comparing examples", train.shard.split(256), unit="batch")
    hashes = b"".join(short_digest(row) for run in runs for row in train.singles(run))
    return train.gather(_numbers(hashes))


def row_keys(tensors: list[Tensor]) -> Tensor:
    """A hash of each row of these tensors."""
    table = np.hstack([np.asarray(bits(tensor)).reshape(len(tensor), -1) for tensor in tensors])
    return _numbers(b"".join(map(xxh3_64_digest, table)))


def matched(keys: Tensor, among: Tensor) -> Tensor:
    """The place of each key among others, or −1. Equal keys are paired off in their order."""
    if not len(among):
        return torch.full_like(keys, -1)
    (own, order), (known, places) = keys.sort(stable=True), among.sort(stable=True)
    repeats = torch.arange(len(own)) - torch.searchsorted(own, own)
    at = torch.searchsorted(known, own) + repeats
    inside = at.clamp(max=len(known) - 1)
    found = torch.where((at == inside) & (known[inside] == own), places[inside], -1)
    return torch.empty_like(found).scatter_(0, order, found)


def _numbers(hashes: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(hashes, "<i8"))

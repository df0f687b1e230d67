"""Finds out how a training set's rows collate, and how long they are, without running the model."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .batch import LABEL_KEYS, SPAN_KEYS, Batch
from .data import TrainSet
from .network import Network

_OUTLIER = 4  # times the median size, beyond which a row does not stand for the others


class Survey(NamedTuple):
    """Positions in the training set.

    Attributes:
        sample: The batch of `usual`, or of one example twice if they do not collate.
        usual: Up to 32, spread over the set, and none far longer than most.
        five: Up to five of the sample's.
        sizes: The size of every row, if they may differ.
        pair: The shortest row and a long one, if they do.
    """

    sample: Batch
    usual: Tensor
    five: Tensor
    sizes: Tensor | None
    pair: Tensor | None

    @property
    def varies(self) -> bool:
        """Whether rows differ in size."""
        return self.pair is not None


def surveyed(network: Network, train: TrainSet, format_1: bool) -> Survey:
    """Also sets the set's `collate` and `ragged`, and starts its `watch`."""
    usual = train.spread(32).repeat(2 if len(train) == 1 else 1)
    if not format_1 and train.has_columns:
        _choose_columns(network, train, usual)
    sizes, pair = None if format_1 else _sizes(train, usual), None
    if sizes is not None and sizes.min() < sizes.max():
        short = sizes <= _OUTLIER * sizes[usual].median()
        usual = usual[short[usual]].repeat(2 if short[usual].sum() == 1 else 1)
        longer = (sizes > sizes.min()).nonzero()[:, 0]
        partner = longer[torch.where(short, -sizes, sizes)[longer].argmin()]
        pair = torch.stack([sizes.argmin(), partner])
    sample = _read(train, usual, pair)
    while not train.is_unchanged(thorough=True):
        if train.collate.random or train.collate.given is None:
            raise InputError(
                "The training set gave other data on a second reading; expected the same example "
                "at each index. Pass a copy of it without random augmentation."
            )
        train.collate = replace(train.collate, random=True)
        sample = _read(train, usual, pair)
    five = train.positions(sample.indices[:: len(sample) // 5 or 1][:5])
    return Survey(sample, usual, five, sizes, pair)


def _choose_columns(network: Network, train: TrainSet, positions: Tensor) -> None:
    """Pads texts for a model of transformers, and drops the columns that will not collate."""
    if hasattr(network.config, "problem_type") and "attention_mask" in network.arguments:
        pad = getattr(network.config, "pad_token_id", None)
        train.collate = replace(train.collate, pad=pad if isinstance(pad, int) else 0)
    taken = frozenset((*network.arguments, *LABEL_KEYS, *SPAN_KEYS))
    usual = train.collate
    for train.collate in (usual, replace(usual, columns=taken)):
        try:
            if train.read(positions).tensors():
                return
        except Exception:  # such as a tokenizer's collator that meets the text itself
            continue
    train.collate = usual


def _sizes(train: TrainSet, usual: Tensor) -> Tensor | None:
    """Reading every row is worth it only for sequences, or where the sample shows a difference."""
    if train.is_even:
        return None
    pads = train.collate.given is not None or train.collate.pad is not None
    sequences = pads and all(tensor.ndim < 4 for tensor in train.read(usual[:1]).tensors())
    if not sequences and len(train.sizes(usual).unique()) == 1:
        return None
    return train.sizes(torch.arange(len(train)))


def _read(train: TrainSet, usual: Tensor, pair: Tensor | None) -> Batch:
    train.watch()
    try:
        sample = train.read(usual)
        if pair is not None:
            train.read(pair)
    except RuntimeError:  # examples of different shapes, which are then read one at a time
        train.ragged = True
        sample = train.read(usual[:1].repeat(2))
    return sample

"""Joins a data set's rows into a batch, the same at every reading."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from xxhash import xxh32_intdigest

from .batch import IGNORED, LABEL_KEYS, MASK, map_tensors
from .isolation import reseed, seeded_globally


@dataclass(frozen=True)
class Collation:
    """A collate function.

    Attributes:
        given: The user's. By default torch's, but that reads lists in a mapping as tensors.
        columns: The only keys of a row that are kept, if not all.
        pad: The token with which texts of different lengths are padded, if they may be.
        random: Whether `given` draws random numbers. It then gets each row alone, under a seed
            that follows from the row.
    """

    given: Callable[[list], Any] | None = None
    columns: frozenset[str] | None = None
    pad: int | None = None
    random: bool = False

    def __call__(self, rows: list) -> Any:
        if self.columns is not None:
            rows = [{key: row[key] for key in row if key in self.columns} for row in rows]
        if self.given is not None:
            return self._seeded(self.given, rows) if self.random else self.given(rows)
        return self._joined(rows) if isinstance(rows[0], Mapping) else default_collate(rows)

    def _seeded(self, collate: Any, rows: list) -> Any:
        if hasattr(collate, "generator"):  # the collators of transformers may keep their own
            collate = copy.copy(collate)
            collate.seed = collate.generator = None
        singles = []
        with seeded_globally(0):
            for row in rows:
                reseed(xxh32_intdigest(repr(map_tensors(Tensor.tolist, row)).encode()))
                singles.append(map_tensors(lambda tensor: tensor[0], collate([row])))
        return Collation(pad=self.pad)(singles)

    def _joined(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        columns = {key: [_numbers(row[key]) for row in rows] for key in rows[0]}
        texts = columns.get("input_ids", ())
        if self.pad is not None and MASK not in columns and len({*map(len, texts)}) > 1:
            columns[MASK] = [torch.ones_like(text) for text in texts]
        return {key: self._column(key, values) for key, values in columns.items()}

    def _column(self, key: str, values: list) -> Any:
        if not all(isinstance(value, Tensor) for value in values):
            with suppress(TypeError):  # it may hold anything, if the model does not take it
                return default_collate(values)
            return values
        uneven = len({value.shape for value in values}) > 1
        if self.pad is None or not uneven or values[0].is_floating_point():
            return torch.stack(values)
        fill = IGNORED if key in LABEL_KEYS else self.pad if key.endswith("input_ids") else 0
        return pad_sequence(values, batch_first=True, padding_value=fill)


def size_of_row(row: Any) -> int:
    """How many numbers or characters it holds."""
    if isinstance(row, Tensor | np.ndarray):
        return int(np.prod(row.shape))
    if isinstance(row, str) or (isinstance(row, list) and row and isinstance(row[0], Number)):
        return len(row)
    items = row.values() if isinstance(row, Mapping) else row
    return sum(map(size_of_row, items)) if isinstance(row, Mapping | list | tuple) else 1


def _numbers(value: Any) -> Any:
    """A list or an array as a tensor, if it holds numbers."""
    if isinstance(value, np.ndarray) or (isinstance(value, list) and not _holds_tensors(value)):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(value))
    return value


def _holds_tensors(values: list) -> bool:
    return bool(values) and isinstance(values[0], Tensor)

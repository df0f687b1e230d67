"""Reads a stream of examples by position, without holding all of it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .batch import map_tensors, read_batch
from .collation import size_of_row

_KEPT = 2**25  # numbers, up to which the first examples are kept


class Stream:
    """Item `i` is the `i`th that the stream yields. Reading in order goes through it once."""

    def __init__(self, source: IterableDataset) -> None:
        self.source, self._kept, self._size = source, list[Any](), 0
        self._items: Iterator[Any] | None = None
        self._next = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if index < len(self._kept):
            return self._kept[index]
        if self._items is None or index < self._next:
            self._items, self._next = iter(self.source), 0
        skip, self._next = index - self._next, index + 1
        return next(islice(self._items, skip, None))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_items": None}

    @cached_property
    def _length(self) -> int:
        count = 0
        for count, item in enumerate(self.source, 1):  # noqa: B007
            self._size += size_of_row(item) if self._size <= _KEPT else 0
            self._kept += [item] if self._size <= _KEPT else []
        return count


class _Unbatched(IterableDataset):
    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        for raw in self.loader:
            for row in range(len(read_batch(raw))):
                yield map_tensors(itemgetter(row), raw)


def unbatched(data: Any) -> Any:
    """A loader of ready batches, as a stream of their examples. Other data stays as it is."""
    ready = isinstance(data, DataLoader) and data.batch_sampler is None
    return _Unbatched(data) if ready else data


def listed(data: Any) -> Any:
    """A stream, or a loader of one, as the same with positions. Other data stays as it is."""
    if isinstance(data, IterableDataset):
        return Stream(data)
    if isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset):
        stream: Any = Stream(data.dataset)
        return DataLoader(stream, data.batch_size, collate_fn=data.collate_fn)
    return data

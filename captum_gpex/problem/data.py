"""The training set: read by position, in batches, and sharded over ranks on request."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    default_collate,
)

from ..errors import InputError
from ..storage.digest import digest
from ..tensors import seeded
from .arguments import integer
from .batch import Batch, map_tensors, read_batch
from .collation import Collation, size_of_row
from .progress import bar
from .samplers import sampled_rows
from .streams import listed
from .workers import Workers

_GLANCE_ROWS, _GLANCE_BYTES = 512, 2**19  # of the data that every call reads again


class TrainSet:
    """The examples that count, read by *position* among them, whatever order a loader would give.

    A position is the index in the data set, unless the loader's sampler leaves examples out.

    Args:
        whole: Count every example, whatever the sampler.

    Attributes:
        rows: The index in the data set of each position.
        shard: The positions that this process reads: all of them, unless distributed.
        ranks: How many processes share the set.
        halvings: One count, which all copies share: how often memory has run out.
        ragged: Whether examples of different shapes cannot be collated.
        tidy: Is applied to each batch after `collate`.
        cost: How many of the probe's examples each example of a batch counts for, in memory.
        room: How many of the probe's examples the budget holds in one pass.
    """

    tidy: Callable[[Batch], Batch] | None = None
    cost: Callable[[Batch], float] | None = None
    room = math.inf

    def __init__(
        self,
        data: Dataset | DataLoader,
        batch_size: int | None = None,
        distributed: bool = False,
        whole: bool = False,
    ) -> None:
        data = listed(data)
        self.loader = data if isinstance(data, DataLoader) else None
        self.dataset = cast(Any, data if self.loader is None else self.loader.dataset)
        _check(self.dataset, self.loader)
        given = self.loader.collate_fn if self.loader is not None else default_collate
        own = Collation(None if given is default_collate else given)
        self.collate = given if isinstance(given, Collation) else own
        self.distributed, self.ragged, self.workers = distributed, False, Workers(self.loader)
        rows = None if whole else sampled_rows(self.loader)
        self.whole, self.rows = (
            rows is None,
            torch.arange(len(self.dataset)) if rows is None else rows,
        )
        if not len(self):
            raise InputError("The training set is empty; expected at least one example.")
        self._seen: list[tuple[Tensor, int, str]] | None = None
        self.shard, self.ranks = torch.arange(len(self)), 1
        if distributed:
            if not dist.is_initialized() or dist.get_world_size() > len(self):
                raise InputError(
                    "distributed=True needs a process group with no more ranks than examples. "
                    "Call torch.distributed.init_process_group first."
                )
            self.ranks = dist.get_world_size()
            self.shard = self.shard.tensor_split(self.ranks)[dist.get_rank()]
        self._columns, self._positions = (
            _columns(self.dataset) if given is default_collate else ((), None)
        )
        # Tensors are sliced at no cost, so for a small model the count of batches is what matters.
        usual = 2048 if self._columns else 256
        self.halvings = [0]
        self._batch_size = usual if batch_size is None else integer("batch_size", batch_size)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def batch_size(self) -> int:
        """How many examples share a pass."""
        return max(1, self._batch_size >> self.halvings[0])

    def sized(self, batch_size: int, room: float = math.inf) -> Self:
        """The same set in batches of at most this size, and with at most this `room`."""
        other = copy.copy(self)
        other.room = min(self.room, room)
        other._batch_size = max(1, min(self._batch_size, batch_size))
        return other

    def like(self, data: Dataset | DataLoader) -> Dataset | DataLoader:
        """Other data, under this set's collator unless it brings its own loader."""
        if isinstance(data, DataLoader) or self.loader is None or self.collate.given is None:
            return data
        return DataLoader(data, collate_fn=self.loader.collate_fn)

    def read(self, positions: Tensor) -> Batch:
        """The examples at these positions, as one batch. It may share the data set's memory."""
        indices = self.rows[positions]
        if not self._columns:
            return self._batch(self.collate(self._rows(indices)), indices)
        at = indices if self._positions is None else self._positions[indices]
        first = int(at[0]) if len(at) else 0
        if torch.equal(at, torch.arange(first, first + len(at))):
            return self._batch([c[first : first + len(at)] for c in self._columns], indices)
        return self._batch([c.index_select(0, at.to(c.device)) for c in self._columns], indices)

    def singles(self, positions: Tensor) -> Iterator[Any]:
        """Each of these examples, as its collator gives it alone."""
        return (self.collate([row]) for row in self._rows(self.rows[positions]))

    def sizes(self, positions: Tensor) -> Tensor:
        """How many numbers or characters these examples hold, before collation."""
        rows = (row for part in self.rows[positions].split(256) for row in self._rows(part))
        return torch.tensor(list(map(size_of_row, rows)))

    @property
    def has_columns(self) -> bool:
        """Whether its rows are mappings."""
        return not self._columns and isinstance(self.dataset[int(self.rows[0])], Mapping)

    @property
    def is_even(self) -> bool:
        """Whether all examples are known to have one shape."""
        return bool(self._columns)

    def positions(self, indices: Tensor) -> Tensor:
        """The inverse of `rows`."""
        return indices if self.whole else torch.searchsorted(self.rows, indices.contiguous())

    def indexed(self, values: Tensor) -> Tensor:
        """Values by position along the last axis, as values by index. The others are zero."""
        if self.whole:
            return values
        full = values.new_zeros(*values.shape[:-1], len(self.dataset))
        return full.index_copy_(-1, self.rows.to(values.device), values)

    def batches(self, positions: Tensor | None = None, task: str = "Reading") -> Iterator[Batch]:
        """The examples at these positions, by default this process's shard, in order."""
        batches = self.stream(self.split(self.shard if positions is None else positions), task)
        return (part for batch in batches for part in self.within(batch, self._again))

    def within(self, batch: Batch, part: Callable[[Batch], Batch]) -> Iterator[Batch]:
        """A batch in pieces that fit the `room`. `part` drops the padding that a piece lacks."""
        if self.cost is None or len(batch) == 1 or len(batch) * self.cost(batch) <= self.room:
            yield batch
            return
        for half in batch.split(math.ceil(len(batch) / 2)):
            yield from self.within(part(half), part)

    def split(self, positions: Tensor) -> Sequence[Tensor]:
        """Runs of positions that each fit one pass."""
        return positions.split(self.batch_size) if len(positions) else ()

    def stream(self, parts: Sequence[Tensor], task: str) -> Iterator[Batch]:
        """A batch for each run of positions, read by the loader's workers if it has any."""
        lists = [self.rows[part].tolist() for part in parts] if self.loader is not None else []
        ahead = self.workers.read(lists, self.collate) if len(lists) > 1 else iter(())
        for part in bar(task, parts, unit="batch"):
            raw = next(ahead, None)
            yield self.read(part) if raw is None else self._batch(raw, self.rows[part])

    def labels(self) -> Tensor | None:
        """Every label, if that takes no reading."""
        if len(self._columns) < 2:
            return None
        labels = (
            self._columns[-1] if self._positions is None else self._columns[-1][self._positions]
        )
        return labels if self.whole else labels[self.rows]

    def own(self, positions: Tensor) -> Tensor:
        """Those of the positions that lie in this process's shard."""
        return positions[(self.shard[0] <= positions) & (positions <= self.shard[-1])]

    def half(self, number: int, seed: int) -> Tensor:
        """Sorted positions of a random half; numbers `2j` and `2j + 1` are complements.

        It has one of every two neighbours, so it is even over shards and over sorted classes. A
        very small set is not halved.
        """
        positions = torch.arange(len(self))
        if len(self) < 8 * self.ranks:
            return positions
        sides = torch.randint(2, (len(self),), generator=seeded(seed, 2 * (number // 2)))
        return positions[(sides[positions // 2] + positions + number) % 2 == 0]

    def spread(self, count: int, among: Tensor | None = None) -> Tensor:
        """Up to `count` positions spread over the set or `among` some, the same on every rank."""
        size = len(self if among is None else among)
        count = min(count, size)
        # An offset within each stride keeps periodic data (labels 0, 1, 0, 1, …) from aliasing.
        offsets = torch.randint(size // count, (count,), generator=seeded(0))
        chosen = torch.arange(count) * size // count + offsets
        return chosen if among is None else among[chosen]

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of a statistic over all shards, in place."""
        if self.distributed:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Every shard's part of a result, joined in order along `dim`."""
        if not self.distributed:
            return tensor
        return torch.cat(self.everywhere(tensor.cpu()), dim).to(tensor.device)

    def everywhere[T](self, value: T) -> list[T]:
        """Every rank's value. Each waits here for the others."""
        parts: list[Any] = [value] * self.ranks
        if self.distributed:
            dist.all_gather_object(parts, value)
        return parts

    def anywhere(self, flag: bool) -> bool:
        """Whether it holds on any rank."""
        return any(self.everywhere(flag))

    def first[T](self, value: T) -> T:
        """The first rank's value. Tensors in it may come back on the CPU."""
        return self.everywhere(map_tensors(Tensor.cpu, value))[0] if self.distributed else value

    def watch(self) -> None:
        """From now on, remembers a digest of the batch in which each example is first read."""
        self._seen, self._unseen = [], torch.ones(len(self.dataset), dtype=torch.bool)
        self._edits = self._edit_counts()

    def is_unchanged(self, thorough: bool) -> bool:
        """Whether what was read is still the same: all of it, or as much as a glance covers."""
        if len(self.dataset) != len(self._unseen):
            return False
        now, rows, size = copy.copy(self), 0, 0
        if self._columns:  # the data set may hold other tensors by now
            now._columns, now._positions = _columns(self.dataset)
        thorough = thorough or now._edit_counts() != self._edits
        for indices, nbytes, before in self._seen or ():
            rows, size = rows + len(indices), size + nbytes
            if not thorough and (rows > _GLANCE_ROWS or size > _GLANCE_BYTES):
                break
            if digest(now.read(self.positions(indices)).contents()) != before:
                return False
        self._edits = now._edit_counts()
        return True

    def _edit_counts(self) -> list[tuple[int, int]]:
        """A free sign that tensors in memory may have changed."""
        return [(id(c), c._version) for c in self._columns if not c.is_inference()]

    def contents(self) -> Iterator[list[Tensor]]:
        """Every example's tensors, in batches that do not depend on `batch_size`."""
        parts = torch.arange(len(self)).split(1 if self.ragged else 64)
        return (self.read(part).contents() for part in parts)

    def _rows(self, indices: Tensor) -> list:
        many = getattr(type(self.dataset), "__getitems__", None)  # far faster for Arrow tables
        at = indices.tolist()
        return [self.dataset[i] for i in at] if many is None else many(self.dataset, at)

    def _again(self, batch: Batch) -> Batch:
        return self.read(self.positions(batch.indices))

    def _batch(self, raw: Any, indices: Tensor) -> Batch:
        batch = replace(read_batch(raw), indices=indices, role="training example")
        batch = batch if self.tidy is None else self.tidy(batch)
        if self._seen is not None and self._unseen[indices].any():
            contents = batch.contents()
            self._seen.append((indices, sum(t.nbytes for t in contents), digest(contents)))
            self._unseen[indices] = False
        return batch


def _columns(dataset: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """The tensors behind a data set that merely indexes them, and its positions in them."""
    if type(dataset) is TensorDataset:
        return dataset.tensors, None
    if type(dataset) is Subset:
        columns, positions = _columns(dataset.dataset)
        if columns:
            own = torch.as_tensor(dataset.indices).cpu().long() % len(dataset.dataset)  # type: ignore[arg-type]
            return columns, own if positions is None else positions[own]
    return (), None


def _check(dataset: Any, loader: DataLoader | None) -> None:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, tuple) or not indexable:
        raise InputError(
            f"train_dataset is a {type(dataset).__name__}; expected a Dataset with a length whose "
            "item i is example i, or a DataLoader of one. Wrap tensors in a TensorDataset."
        )
    if loader is not None and loader.batch_sampler is None:
        raise InputError(
            "The loader has batch_size=None, so its data set holds batches; expected single "
            "examples, which scores are indexed by. Pass a data set of examples."
        )

"""The training set: read by position, in batches, and sharded over ranks on request."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)
from tqdm.auto import tqdm

from ..errors import InputError
from ..tensors import checksum
from .batch import Batch, read_batch


class TrainSet:
    """Every example of a data set, whatever order or subset its loader would give.

    Attributes:
        shard: The positions that this process reads: all of them, unless distributed.
        ranks: How many processes share the set.
        batch_size: How many examples share a pass. The memory budget may lower it.
        ragged: Whether examples of different shapes cannot be collated.
        show_progress: Whether passes draw a bar.
    """

    def __init__(
        self, data: Dataset | DataLoader, batch_size: int | None = None, distributed: bool = False
    ) -> None:
        self.loader = data if isinstance(data, DataLoader) else None
        self.dataset: Any = data.dataset if isinstance(data, DataLoader) else data
        _check(self.dataset, self.loader, batch_size)
        self.collate = self.loader.collate_fn if self.loader is not None else default_collate
        self.distributed = distributed
        self.show_progress = False
        self.ragged = False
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
            _columns(self.dataset) if self.collate is default_collate else ((), None)
        )
        # Tensors are sliced at no cost, so for a small model the count of batches is what matters.
        self.batch_size = batch_size or (2048 if self._columns else 256)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: Tensor) -> Batch:
        """The examples at these positions, as one batch. It may share the data set's memory."""
        if not self._columns:
            raw = self.collate([self.dataset[index] for index in indices.tolist()])
            return self._batch(raw, indices)
        at = indices if self._positions is None else self._positions[indices]
        first = int(at[0]) if len(at) else 0
        if torch.equal(at, torch.arange(first, first + len(at))):
            return self._batch([c[first : first + len(at)] for c in self._columns], indices)
        return self._batch([c.index_select(0, at.to(c.device)) for c in self._columns], indices)

    def batches(self, indices: Tensor | None = None, task: str = "Reading") -> Iterator[Batch]:
        """The examples at `indices`, by default this process's shard, in order."""
        return self.stream(self.split(self.shard if indices is None else indices), task)

    def split(self, indices: Tensor) -> Sequence[Tensor]:
        """Runs of positions that each fit one pass."""
        return indices.split(self.batch_size) if len(indices) else ()

    def stream(self, parts: Sequence[Tensor], task: str) -> Iterator[Batch]:
        """A batch for each run of positions, read by the loader's workers if it has any."""
        batches: Any = map(self.read, parts)
        if self.loader is not None and self.loader.num_workers and len(parts) > 1:
            loader = loader_like(self.loader, [part.tolist() for part in parts], torch.Generator())
            batches = map(self._batch, loader, parts)
        if self.show_progress:
            batches = tqdm(batches, desc=task, total=len(parts), unit="batch")
        return iter(batches)

    def labels(self) -> Tensor | None:
        """Every label, if that takes no reading."""
        if len(self._columns) < 2:
            return None
        labels = self._columns[-1]
        return labels if self._positions is None else labels[self._positions]

    def own(self, indices: Tensor) -> Tensor:
        """Those of the positions that lie in this process's shard."""
        return indices[(self.shard[0] <= indices) & (indices <= self.shard[-1])]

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
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, tensor.cpu())
        return torch.cat(parts, dim).to(tensor.device)

    def stamp(self) -> tuple[int, ...]:
        """A free sign of change: the length, and the edit counts of tensors held in memory."""
        return len(self), *(c._version for c in self._columns if not c.is_inference())

    def fingerprint(self) -> str:
        """A digest of every example, which takes one reading of the set."""
        size = 1 if self.ragged else 64
        parts = torch.arange(len(self)).split(size)
        return hashlib.sha256("".join(contents(self.read(p)) for p in parts).encode()).hexdigest()

    def _batch(self, raw: Any, indices: Tensor) -> Batch:
        return replace(read_batch(raw), indices=indices, role="training example")


def seeded(seed: int, stream: int = 0) -> torch.Generator:
    """A CPU generator of its own, which leaves the global one alone."""
    return torch.Generator().manual_seed((int(seed) + 1_000_003 * stream) % 2**64)


def contents(batch: Batch) -> str:
    """A digest of a batch's inputs and labels."""
    return checksum(batch.tensors() + ([] if batch.labels is None else [batch.labels]))


def loader_like(loader: DataLoader, batch_sampler: Any, generator: Any) -> DataLoader:
    """A loader with the same data set, collation and workers, but other batches."""
    settings = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context"
    settings += " prefetch_factor persistent_workers"
    kept = {name: getattr(loader, name) for name in settings.split()}
    return DataLoader(loader.dataset, batch_sampler=batch_sampler, generator=generator, **kept)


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


def _check(dataset: Any, loader: DataLoader | None, batch_size: int | None) -> None:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset | tuple) or not indexable:
        raise InputError(
            f"train_dataset is a {type(dataset).__name__}; expected a Dataset with a length whose "
            "item i is example i, or a DataLoader of one. Wrap tensors in a TensorDataset."
        )
    if loader is not None and loader.batch_sampler is None:
        raise InputError(
            "The loader has batch_size=None, so its data set holds batches; expected single "
            "examples, which scores are indexed by. Pass a data set of examples."
        )
    if len(dataset) == 0:
        raise InputError("The training set is empty; expected at least one example.")
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise InputError(f"batch_size is {batch_size!r}; expected a positive integer or None.")

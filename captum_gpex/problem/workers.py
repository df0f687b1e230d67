"""A loader's worker processes, put to reading other batches."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader


class Workers:
    """Keeps the processes from pass to pass, since each takes seconds to import torch anew."""

    def __init__(self, loader: DataLoader | None) -> None:
        self._given, self._idle = loader, loader is not None and loader.num_workers > 0
        self._loader: Any = None

    def read(self, batches: list[list[int]], collate: Any) -> Iterator[Any]:
        """The collated batches; or none of them, if the workers are busy or cannot start."""
        if not self._idle or self._given is None:
            return
        self._idle = False
        if self._loader is None:
            own = {"persistent_workers": True, "collate_fn": collate}
            self._loader = loader_like(self._given, [], torch.Generator(), **own)
        self._loader.batch_sampler[:] = batches
        try:
            started = iter(self._loader)
        except (pickle.PicklingError, TypeError):  # a local function cannot travel to a worker
            return
        try:
            yield from started
        finally:
            self._idle = True

    def release(self) -> None:
        """Ends the processes, unless the user's loader keeps its own."""
        if self._given is not None and not self._given.persistent_workers:
            self._loader = None

    def __reduce__(self) -> tuple:
        return Workers, (self._given,)


def loader_like(loader: DataLoader, batch_sampler: Any, generator: Any, **other: Any) -> DataLoader:
    """A loader with the same data set, collation and workers, but other batches."""
    settings = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context"
    settings += " prefetch_factor persistent_workers"
    kept = {name: getattr(loader, name) for name in settings.split()} | other
    return DataLoader(loader.dataset, batch_sampler=batch_sampler, generator=generator, **kept)

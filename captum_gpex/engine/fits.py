"""Keeps kernels' fits beside an index, so that a killed or repeated build does not fit again."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import StorageError
from ..kernels import Kernel
from ..kernels.base import State
from ..storage import archive, shards
from ..storage.digest import digest
from ..tensors import wide

FITS = "[0-9a-f]" * 32 + ".fit"

_keeper: ContextVar[tuple[Path, Any, set[Path]] | None] = ContextVar("keeper", default=None)


@contextmanager
def kept_in(folder: Path, problem: Any) -> Iterator[None]:
    """Inside it, fits are kept in the folder, and afterwards no others are.

    `problem` stands for all that a fit depends on beside its kernel and weights.
    """
    token = _keeper.set((folder, problem, used := set[Path]()))
    try:
        yield
    finally:
        _keeper.reset(token)
    for path in {*folder.glob(FITS)} - used:
        path.unlink(missing_ok=True)


def drop_large_fits(folder: Path) -> None:
    """Fits over half the size of a whole index were made on few examples, and are soon redone."""
    with suppress(FileNotFoundError):  # another rank has been first
        fits, rows = (
            sum(p.stat().st_size for p in folder.glob(own)) for own in (FITS, shards.PATTERN)
        )
        for path in folder.glob(FITS) if fits > rows / 2 else ():
            path.unlink()


def fit_of(kernel: Kernel) -> State:
    """What a bound kernel's `fit` returns."""
    keeper, name = _keeper.get(), archive.class_name(kernel)
    if keeper is None or not kernel.fits_data or name != type(kernel).__name__:
        return kernel.fit()
    (folder, problem, used), context, state = keeper, kernel.context, None
    key = digest([problem, name, kernel.settings(), context.network.weights, list(kernel.shapes)])
    used.add(path := folder / f"{key}.fit")
    with suppress(StorageError, FileNotFoundError):
        state = placed(archive.read(path)["state"], context.network.device)
    if context.train.anywhere(state is None) or state is None:
        archive.write(path, {"state": (state := kernel.fit())})
    return state


def placed(values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Saved values, with each tensor where a fit on this device would have left it."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    doubles = wide(torch.empty(0, device=device)).device
    homes = {torch.float64: doubles, torch.int64: torch.device("cpu")}
    return values | {name: t.to(homes.get(t.dtype, device)) for name, t in tensors.items()}

"""Finished results on disk, in a folder for each way of training."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ..errors import StorageError
from ..storage import archive
from ..tensors import close


class Cache:
    """Tensors by name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, name: str) -> Tensor | None:
        """The stored tensor, or None if it is absent or damaged."""
        with suppress(OSError, StorageError):
            return archive.read(self.folder / f"{name}.safetensors")["value"]
        return None

    def put(self, name: str, value: Tensor) -> None:
        archive.write(self.folder / f"{name}.safetensors", {"value": value})


def opened(
    root: str | os.PathLike, identity: str, seed: int, run: Callable[[int, int], Tensor] | None
) -> Cache:
    """The folder whose runs the training function would make again, or else a new one.

    Nothing tells whether training has changed but to train. So each folder keeps the outputs of one
    run on all the data, which is made again. Where training does not repeat itself, the difference
    between two new runs is the yardstick.

    Args:
        identity: A digest of the data and the queries, and of `cache_key` if there is one.
        seed: That of a new folder's run.
        run: Given a seed and the number of the attempt, gives those outputs. None trusts the key.
    """
    root = Path(root).expanduser() / identity
    if run is None:
        return Cache(root)
    folders = [(Cache(each), int(each.name.split("_")[0])) for each in sorted(root.glob("*_*/"))]
    kept = [(cache, own, old) for cache, own in folders if (old := cache.get("check")) is not None]
    for cache, own, old in kept:
        if close(run(own, 0), old, 1e-5):
            return cache
    for cache, own, old in kept:
        first, second = run(own, 0), run(own, 1)
        alike = first.shape == second.shape == old.shape
        # By noise alone, the distance to the mean of two is 0.87 times that between them.
        if alike and ((first + second) / 2 - old).norm() <= 2 * (first - second).norm():
            return cache
    outputs, cache = run(seed, 0), Cache(root / f"{seed}_{uuid.uuid4().hex}")
    cache.put("check", outputs)
    return cache

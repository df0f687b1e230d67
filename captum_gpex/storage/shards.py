"""Files of tensors that are read often: a line of JSON, which the name hashes, and raw bytes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

from .archive import atomic
from .digest import bits

PATTERN = "[0-9a-f]" * 32 + ".shard"
_TYPES = {str(kind): kind for kind in (torch.int32, torch.float16)}  # the wider go first


class Shard(NamedTuple):
    """A file whose first line was found sound.

    Attributes:
        notes: What it was written with.
        layout: The name, type and shape of each tensor.
        start: The length of the first line.
        checksum: That of all after it.
    """

    path: Path
    notes: dict[str, Any]
    layout: list[tuple[str, str, list[int]]]
    start: int
    checksum: str

    @property
    def nbytes(self) -> int:
        return sum(_TYPES[kind].itemsize * math.prod(shape) for _, kind, shape in self.layout)

    def read(self, buffer: Tensor | None = None) -> dict[str, Tensor] | None:
        """Its tensors, as views of a `buffer` of bytes; None if it is gone or damaged."""
        size = self.nbytes
        rest = (
            torch.empty(size, dtype=torch.uint8, device="cpu") if buffer is None else buffer[:size]
        )
        try:
            with open(self.path, "rb") as file:
                file.seek(self.start)
                found = file.readinto(raw := bits(rest))
        except FileNotFoundError:
            return None
        if found != size or xxh3_128_hexdigest(raw) != self.checksum:
            return None
        tensors = {}
        for name, kind, shape in self.layout:
            own, rest = rest.tensor_split([_TYPES[kind].itemsize * math.prod(shape)])
            tensors[name] = own.view(_TYPES[kind]).view(shape)
        return tensors


def write(folder: Path, notes: dict[str, Any], tensors: Mapping[str, Tensor]) -> Shard:
    """Adds a shard to the folder, atomically. Its checksums stand in for a flush to the disk."""
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize)
    layout = [(name, str(tensor.dtype), list(tensor.shape)) for name, tensor in ordered]
    body, total = [bits(tensor) for _, tensor in ordered], xxh3_128()
    for part in body:
        total.update(part)
    line = f"{json.dumps([notes, layout, total.hexdigest()])}\n".encode()
    path = folder / f"{xxh3_128_hexdigest(line)}.shard"
    with atomic(path, durable=False) as temporary, open(temporary, "wb") as file:
        file.writelines([line, *body])
    return Shard(path, notes, layout, len(line), total.hexdigest())


def opened(path: Path) -> Shard | None:
    """The shard at this path, unless its first line is damaged or its length is wrong."""
    with open(path, "rb") as file:
        if xxh3_128_hexdigest(line := file.readline()) != path.stem:
            return None
    notes, layout, checksum = json.loads(line)
    shard = Shard(path, notes, layout, len(line), checksum)
    return shard if path.stat().st_size == shard.start + shard.nbytes else None

"""Finished results on disk, in a folder named after everything that they depend on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import InputError
from ..storage.archive import atomic
from ._fingerprint import fingerprint


class Cache:
    """Tensors by name, for one training function and one `context` (the data and the queries)."""

    def __init__(self, root: str | os.PathLike, function: Any, context: Any) -> None:
        self.root, self.function = Path(root).expanduser(), function
        self.key = self.identify(function)
        self.folder = self.root / fingerprint((self.key, context))
        self.folder.mkdir(parents=True, exist_ok=True)

    def identify(self, function: Any) -> str:
        """The function's fingerprint from before its own calls changed any state."""
        key = fingerprint(function)
        alias = self.root / f"{key}.alias"
        return alias.read_text() if alias.exists() else key

    @contextmanager
    def calling(self, function: Any, key: str) -> Iterator[None]:
        """A function that counts its calls or keeps a log is the same function afterwards."""
        try:
            yield
        finally:
            with suppress(InputError):
                if (after := fingerprint(function)) != key:
                    _write(self.root / f"{after}.alias", key.encode())

    def get(self, name: str) -> Tensor | None:
        """The stored tensor, or None if it is absent or damaged."""
        try:
            stored = safetensors.torch.load((self.folder / f"{name}.safetensors").read_bytes())
        except (OSError, SafetensorError):
            return None
        return next((value for key, value in stored.items() if key == fingerprint(value)), None)

    def put(self, name: str, value: Tensor) -> None:
        """Stores a tensor under its own digest, by which `get` finds damage."""
        data = safetensors.torch.save({fingerprint(value): value.contiguous()})
        _write(self.folder / f"{name}.safetensors", data)


def _write(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)

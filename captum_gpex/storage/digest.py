"""The one hash by which weights, data and files are known again."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_digest, xxh3_128


def digest(value: Any) -> str:
    """A hash of tensors and plain values in nested containers, the same on every device."""
    total = xxh3_128()
    _feed(total, value)
    return total.hexdigest()


def short_digest(value: Any) -> bytes:
    """Eight bytes of another hash, which is faster for one small example."""
    return xxh3_64_digest(repr(_plain(value)).encode())


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (
            value.tolist()
            if value.numel() <= 256 and not value.is_floating_point()
            else digest(value)
        )
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, Mapping):
        return [(key, _plain(item)) for key, item in value.items()]
    return value if isinstance(value, str | int | float | None) else digest(value)


def bits(tensor: Tensor) -> memoryview:
    """A tensor's bytes. `Tensor.numpy` would stop its owner from ever resizing it."""
    flat = tensor.detach().cpu().to_dense().resolve_conj().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return np.from_dlpack(flat.view(torch.uint8)).data


def _feed(total: xxh3_128, value: Any) -> None:
    if isinstance(value, Tensor):
        total.update(f"{value.dtype}{tuple(value.shape)}".encode())
        total.update(bits(value) if value.numel() else b"")
    elif isinstance(value, Mapping | list | tuple | Iterator):
        total.update(b"[")
        for item in value.items() if isinstance(value, Mapping) else value:
            _feed(total, item)
        total.update(b"]")
    else:
        total.update(pickle.dumps(value, protocol=4))

"""The one hash by which weights, data and files are known again."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128


def digest(value: Any) -> str:
    """A hash of tensors and plain values in nested containers, the same on every device."""
    total = xxh3_128()
    _feed(total, value)
    return total.hexdigest()


def short_digest(value: Any) -> bytes:
    """Eight bytes of the same kind of hash."""
    total = xxh3_128()
    _feed(total, value)
    return total.digest()[:8]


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

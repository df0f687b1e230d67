"""Randomly projected training features in a file."""

import zlib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..gradients.combination import Combination
from ..gradients.factors import Factor, Lookup, Outer
from ..gradients.features import Features
from ..gradients.store import Chunk, Store
from ..kernels import Kernel
from ..problem.data import seeded
from ..storage.archive import atomic
from ..tensors import require_finite, turned, turned_both, wide

_MAGIC = b"captum_gpex index 1\n"


class ProjectedIndex:
    """Holds `L G Rᵀ` for each gradient matrix `G`, with random `L` and `R`.

    Since `E[LᵀL] = I` and likewise for `R`, inner products are right in expectation. The file is a
    128-byte header and then one row of little-endian float32 per example.
    """

    def __init__(
        self, path: str | PathLike, rank: int, identity: str, terms: list[Kernel], store: Store
    ) -> None:
        if not isinstance(rank, int) or rank < 1:
            raise InputError(f"rank is {rank!r}; expected a positive integer.")
        self.context, shard = terms[0].context, terms[0].context.train.shard
        self.like = next(iter(terms[0].sample.factors.values())).tensors[-1].new_empty(0)
        self.sides = [
            {name: self._sides(f"{i}{name}", shape, rank) for name, shape in term.shapes.items()}
            for i, term in enumerate(terms)
        ]
        self.width = self._rows([term.sample for term in terms]).shape[1]
        self.path = Path(f"{path}.{int(shard[0])}" if self.context.train.distributed else path)
        self.header = (_MAGIC + f"{identity} {rank}".encode()).ljust(128)
        if not self._is_current():
            with atomic(self.path) as temporary, open(temporary, "wb") as file:
                file.write(self.header)
                for indices, block in store:
                    what = "the features of training example {}"
                    rows = require_finite(self._rows(block), indices, what)
                    file.write(rows.cpu().numpy().astype("<f4").tobytes())
        self.rows = np.memmap(self.path, "<f4", "r", len(self.header), (len(shard), self.width))

    def __iter__(self) -> Iterator[Chunk]:
        size = max(1, min(self.context.train.batch_size, 2**22 // self.width))
        for place, indices in enumerate(self.context.train.shard.split(size)):
            rows = torch.from_numpy(np.array(self.rows[place * size : (place + 1) * size]))
            yield indices, [Features.of(rows.to(self.like))]

    def project(self, block: list[Features]) -> Features:
        """The projection of all terms' features, end to end."""
        scale = torch.stack([f.scale.abs() for f in block]).amax(0).clamp(min=1e-300)
        return Features.of(self._rows([features * (1 / scale) for features in block])) * scale

    def _rows(self, block: list[Features]) -> Tensor:
        parts = []
        for features, sides in zip(block, self.sides):
            for name, (left, right, size) in sides.items():
                if (factor := features.factors.get(name)) is None:
                    parts.append(self.like.new_zeros(len(features), size))
                else:
                    projected = wide(_projected(factor, left, right).flatten(1))
                    parts.append((projected * features.scale[:, None]).to(self.like))
        return torch.cat(parts, 1)

    def _sides(self, name: str, shape: tuple[int, int], rank: int) -> tuple:
        generator = seeded(zlib.crc32(f"{self.context.seed}{name}".encode()))
        height = min(shape[0], rank**2 // min(shape[1], rank))
        width = min(shape[1], rank**2 // height)

        def side(kept: int, full: int) -> Tensor | None:
            if kept == full:
                return None
            orthonormal = torch.linalg.qr(torch.randn(full, kept, generator=generator)).Q
            return (orthonormal.T * (full / kept) ** 0.5).to(self.like).contiguous()

        return side(height, shape[0]), side(width, shape[1]), height * width

    def _is_current(self) -> bool:
        if not self.path.exists() or not (size := self.path.stat().st_size):
            return False
        with open(self.path, "rb") as file:
            header = file.read(len(self.header))
        if not header.startswith(_MAGIC):
            raise InputError(f"{str(self.path)!r} exists and is no index; choose another path.")
        rows = len(self.context.train.shard)
        return header == self.header and size == len(header) + 4 * rows * self.width


def _projected(factor: Factor, left: Tensor | None, right: Tensor | None) -> Tensor:
    if isinstance(factor, Combination):
        own, rows = (_projected(part, left, right) for part in (factor.own, factor.rows))
        return own + torch.tensordot(factor.weights, rows, 1)
    if isinstance(factor, Outer):
        return Outer(turned(factor.left, left), turned(factor.right, right)).dense()
    if isinstance(factor, Lookup) and left is not None:
        return Outer(left.T[factor.index], turned(factor.values, right)).dense()
    return turned_both(factor.dense(), left, right)

"""Randomly projected training features in a file."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor
from xxhash import xxh3_128

from ..errors import InputError, StorageError
from ..gradients import Chunk, Combination, Factor, Features, Lookup, Outer, Store, Tied
from ..problem import integer
from ..storage.archive import atomic
from ..storage.digest import bits
from ..tensors import require_finite, seeded, turned, turned_both, wide
from .engine import Engine

_MAGIC = b"captum_gpex index "


class ProjectedIndex:
    """Holds `L G Rᵀ` for each gradient matrix `G`, with random `L` and `R`.

    Since `E[LᵀL] = I` and likewise for `R`, inner products are right in expectation. The file is a
    128-byte header, one row of float32 per example, and a checksum that every reading verifies.
    """

    def __init__(self, path: str | PathLike, rank: int, identity: str, engine: Engine) -> None:
        self.problem, train, rank = engine.problem, engine.train, integer("rank", rank)
        kernels = [term.kernel for term in engine.terms]
        self.like = next(iter(kernels[0].sample.factors.values())).tensors[-1].new_empty(0)
        self.sides = [
            {name: self._sides(f"{i}{name}", shape, rank) for name, shape in kernel.shapes.items()}
            for i, kernel in enumerate(kernels)
        ]
        self.width = self._rows([kernel.sample for kernel in kernels]).shape[1]
        self.path = Path(f"{path}.{int(train.shard[0])}" if train.distributed else path).absolute()
        self.header = (_MAGIC + f"2\n{identity} {rank}".encode()).ljust(128)
        if not self._is_current():
            self._write(engine.store)

    def __iter__(self) -> Iterator[Chunk]:
        train, total = self.problem.train, xxh3_128(self.header)
        size = max(1, min(train.batch_size, 2**22 // self.width))
        with open(self.path, "rb") as file:
            sound = file.read(len(self.header)) == self.header
            for positions in train.shard.split(size):
                rows = torch.empty(len(positions), self.width, dtype=torch.float32, device="cpu")
                sound = sound and file.readinto(raw := bits(rows)) == rows.nbytes
                if not (sound := sound and bool(rows.sum(1).isfinite().all())):
                    break
                total.update(raw)
                yield positions, [Features.of(rows.to(self.like))]
            if not sound or file.read(17) != total.digest():
                raise StorageError(
                    f"The index {str(self.path)!r} is damaged or was replaced; expected what was "
                    "written for this fit. Call `use_index` again, which writes it anew."
                )

    def project(self, block: list[Features]) -> list[Features]:
        """The projection of all terms' features, end to end."""
        scale = torch.stack([f.scale.abs() for f in block]).amax(0).clamp(min=1e-300)
        return [Features.of(self._rows([features * (1 / scale) for features in block])) * scale]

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
        generator = seeded(zlib.crc32(f"{self.problem.seed}{name}".encode()))
        height = min(shape[0], rank**2 // min(shape[1], rank))
        width = min(shape[1], rank**2 // height)

        def side(kept: int, full: int) -> Tensor | None:
            if kept == full:
                return None
            orthonormal = torch.linalg.qr(torch.randn(full, kept, generator=generator)).Q
            return (orthonormal.T * (full / kept) ** 0.5).to(self.like).contiguous()

        return side(height, shape[0]), side(width, shape[1]), height * width

    def _write(self, store: Store) -> None:
        total, what = xxh3_128(self.header), "the features of training example {}"
        with atomic(self.path) as temporary, open(temporary, "wb") as file:
            file.write(self.header)
            for positions, block in store:
                indices = self.problem.train.rows[positions]
                file.write(raw := bits(require_finite(self._rows(block).float(), indices, what)))
                total.update(raw)
            file.write(total.digest())

    def _is_current(self) -> bool:
        if not self.path.exists():
            return False
        with open(self.path, "rb") as file:
            if not _MAGIC.startswith(file.read(len(_MAGIC))):
                raise InputError(f"{str(self.path)!r} exists and is no index; choose another path.")
        with suppress(StorageError):
            return all(True for _ in self)
        return False


def _projected(factor: Factor, left: Tensor | None, right: Tensor | None) -> Tensor:
    if isinstance(factor, Combination):
        own, rows = (_projected(part, left, right) for part in (factor.own, factor.rows))
        return own + torch.tensordot(factor.weights, rows, 1)
    if isinstance(factor, Tied):
        return _projected(factor.head, left, right) + _projected(factor.table, left, right)
    if isinstance(factor, Outer):
        return Outer(turned(factor.left, left), turned(factor.right, right)).dense()
    if isinstance(factor, Lookup) and left is not None:
        return Outer(left.T[factor.index], turned(factor.values, right)).dense()
    return turned_both(factor.dense(), left, right)

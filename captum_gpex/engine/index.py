"""Projected training features in a folder of shards, found again by the examples' content."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, StorageError
from ..gradients import Chunk, Features
from ..kernels.tangent import JacobianKernel
from ..problem import matched, row_keys
from ..problem.progress import bar
from ..storage import archive, shards
from ..storage.digest import digest
from ..tensors import close
from .engine import Engine, require_finite_features
from .fits import FITS
from .rows import Rows, fit_projection, usual_error
from .saving import described
from .term import Block, alpha, embed

_PROJECTION = "captum_gpex.projection"
_RELEASED = b"captum_gpex index "  # how an index began when it was one file
_SHARD_BYTES, _SHARD_SECONDS = 2**23, 10  # after either, the rows so far are written


class _Part(NamedTuple):
    """Those `rows` of a shard that stand for `positions` of this process, and their scales."""

    shard: shards.Shard
    rows: Tensor
    positions: Tensor
    scales: Tensor


def index_folder(path: str | PathLike) -> Path:
    """The folder, made ready. Nothing that is no index gives way to it."""
    folder = Path(path).absolute()
    with suppress(FileNotFoundError, IsADirectoryError):  # another rank may have been first
        if folder.is_file():
            with open(folder, "rb") as file:
                if _RELEASED.startswith(file.read(len(_RELEASED))):
                    folder.unlink()
    names = [each for each in folder.glob("*") if not each.name.startswith(".")]
    own = any(each.match(own) for each in names for own in (_PROJECTION, shards.PATTERN, FITS))
    if folder.is_file() or (names and not own):
        raise InputError(f"{str(folder)!r} exists and is no index; choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    archive.sweep(folder)
    return folder


class Index:
    """Brings a folder up to date with an engine, and then yields its rows.

    A row is known by its example's content, so any subset or order of the examples finds theirs.
    Every reading verifies a shard, and a damaged one is computed again.

    Args:
        model: The digest of the model's weights.
        autocast: The type in which the examples' passes may run.
    """

    def __init__(
        self, folder: Path, rank: int, model: str, autocast: torch.dtype | None, engine: Engine
    ) -> None:
        self.folder, self.rank, self.model, self.autocast = folder, rank, model, autocast
        self.problem, self.terms, self.train = engine.problem, engine.terms, engine.train
        given = (term.importance.by_position(self.train) for term in self.terms)
        extra = [*{id(each): each for each in given if each is not None}.values()]
        self.parts: list[_Part] = []
        self.keys = row_keys([engine.keys, *extra]) if extra else engine.keys
        self.identity = digest(
            [model, rank, str(autocast), self.problem.seed, *map(_identity, self.terms)]
        )
        if not self._open(engine, self._projection()):
            self._open(engine, None)

    def __iter__(self) -> Iterator[Chunk]:
        size = max((part.shard.nbytes for part in self.parts), default=0)
        buffers, parts = (
            torch.empty(2, size + -size % 8, dtype=torch.uint8, device="cpu"),
            self.parts,
        )
        with ThreadPoolExecutor(1) as reader:  # which verifies the next shard meanwhile
            reads = (reader.submit(p.shard.read, buffers[i % 2]) for i, p in enumerate(parts))
            ahead: Any = next(reads, None)
            for part in bar("Searching the index", parts, unit="shard"):
                found, ahead = ahead.result(), next(reads, None)
                for each, tensors in self._mended(part) if found is None else [(part, found)]:
                    if len(each.rows) < len(each.shard.notes["scales"][0]):
                        tensors = {name: tensor[each.rows] for name, tensor in tensors.items()}
                    yield each.positions, self.rows.unpacked(tensors, each.scales)

    def following(self, engine: Engine) -> Index:
        """The same index, brought up to date with another engine."""
        return Index(self.folder, self.rank, self.model, self.autocast, engine)

    def project(self, block: Block, role: str = "queries") -> Block:
        """Queries, in the space of the rows."""
        return [features.as_query() for features in self.rows.of(block, role)]

    def _projection(self) -> dict[str, Any] | None:
        """What the folder holds, if it is sound and for these terms."""
        with suppress(StorageError, FileNotFoundError):
            content = archive.read(self.folder / _PROJECTION)
            return content if content["identity"] == self.identity else None
        return None

    def _open(self, engine: Engine, found: dict[str, Any] | None) -> bool:
        """Computes what is missing. False if the stored rows are not what the terms now give."""
        train, fresh = self.train, self.train.anywhere(found is None)
        content: Any = found
        sides = fit_projection(engine, self.rank) if fresh else content["sides"]
        self.rows = Rows(engine, self.rank, sides)
        if fresh:
            content = {"identity": self.identity, "sides": sides}
            content["error"] = usual_error(engine, self.rows)
        self.error: float = content["error"]
        self.tag = digest([self.identity, content["sides"]])
        paths = sorted(self.folder.glob(shards.PATTERN))
        known = [s for s in map(shards.opened, paths) if s and s.notes["tag"] == self.tag]
        self._take(known, train.shard)
        if train.anywhere(not self._is_true()):
            if not fresh:
                return False
            self.parts, known = [], []
        used = train.everywhere({part.shard.path.name for part in self.parts})
        # A set that shares no example with the index is a pool, and leaves the rest as it is.
        kept = set().union(*used) or {shard.path.name for shard in known}
        for path in paths:
            if path.name not in kept:
                path.unlink(missing_ok=True)
        if fresh:
            archive.write(self.folder / _PROJECTION, content)
        train.everywhere(None)  # so that no rank deletes what another is about to write
        done = torch.cat([train.shard[:0], *(part.positions for part in self.parts)])
        self.parts += self._write(train.shard[~torch.isin(train.shard, done)])
        self.parts.sort(key=lambda part: int(part.positions[0]))
        scales = torch.zeros(len(self.terms), len(train.shard), dtype=torch.float64, device="cpu")
        for part in self.parts:
            scales[:, part.positions - train.shard[0]] = part.scales
        self.scales = train.gather(scales, 1)
        return True

    def _take(self, known: list[shards.Shard], wanted: Tensor) -> None:
        """Sets `parts` to the rows of these shards that stand for wanted positions."""
        stored = [torch.tensor(shard.notes["keys"]) for shard in known]
        places = matched(torch.cat([self.keys[:0], *stored]), self.keys)
        places = torch.where(torch.isin(places, wanted), places, -1)
        each = zip(known, places.split([len(keys) for keys in stored]))
        self.parts = [self._part(shard, own) for shard, own in each if (own >= 0).any()]

    def _part(self, shard: shards.Shard, positions: Tensor) -> _Part:
        rows = (positions >= 0).nonzero()[:, 0]
        ratio = shard.notes["examples"] / len(self.train)
        factors = [[ratio if term.importance.is_mean else 1] for term in self.terms]
        scales, gains = (
            torch.tensor(x, dtype=torch.float64) for x in (shard.notes["scales"], factors)
        )
        return _Part(shard, rows, positions[rows], scales[:, rows] * gains)

    def _is_true(self) -> bool:
        """Whether a few rows are as long as they would be now, under the user's loss and kernel."""
        if not self.parts:
            return True
        positions = torch.cat([part.positions for part in self.parts])
        chosen = torch.linspace(0, len(positions) - 1, min(5, len(positions))).long()
        then = torch.cat([part.scales for part in self.parts], 1)[:, chosen]
        now = [[f.scale for f in block] for _, block in self._computed(positions[chosen])]
        tolerance = 0.02 if self.autocast is None else 0.25
        return all(close(torch.cat(a).cpu(), b, tolerance) for a, b in zip(zip(*now), then))

    def _computed(self, positions: Tensor) -> Iterator[Chunk]:
        for batch in self.train.batches(positions, "Indexing"):
            with (
                torch.autocast(self.problem.network.device.type, self.autocast)
                if self.autocast
                else nullcontext()
            ):
                block = embed(self.problem, self.terms, alpha, batch, asking=False, keep=False)
            rows = self.rows.of(block, "examples")
            if not sum(features.scale.sum() for features in rows).isfinite():  # type: ignore[union-attr]
                require_finite_features(block, batch.indices, batch.role)
            yield self.train.positions(batch.indices), rows

    def _write(self, positions: Tensor) -> list[_Part]:
        """Stores the rows at these positions. Examples of like size share a pass, to pad less."""
        if len(positions) and not self.train.is_even:
            positions = positions[self.train.sizes(positions).argsort(stable=True)]
        limit, pending = min(_SHARD_BYTES, self.problem.budget.batch // 8), list[Chunk]()
        parts, size, since = list[_Part](), 0, time.monotonic()
        try:
            for chunk in self._computed(positions):
                pending.append(chunk)
                size += sum(features.nbytes for features in chunk[1]) // 2
                if size > limit or time.monotonic() > since + _SHARD_SECONDS:
                    parts.append(self._flush(pending))
                    size, since = 0, time.monotonic()
        finally:
            if pending:
                parts.append(self._flush(pending))
        return parts

    def _flush(self, pending: list[Chunk]) -> _Part:
        positions = torch.cat([positions for positions, _ in pending])
        block = [*map(Features.concatenate, zip(*(block for _, block in pending)))]
        pending.clear()
        notes = {
            "tag": self.tag,
            "examples": len(self.train),
            "keys": self.keys[positions].tolist(),
        }
        notes["scales"] = [features.scale.tolist() for features in block]
        shard = shards.write(self.folder, notes, self.rows.packed(block))
        return self._part(shard, positions)

    def _mended(self, part: _Part) -> Iterator[tuple[_Part, Any]]:
        """New shards for a damaged one's rows, with their tensors."""
        content, cause = (
            self._projection(),
            StorageError(
                f"The index {str(self.folder)!r} is damaged or was replaced; expected what was "
                "written for this fit. Call `use_index` again, which mends it."
            ),
        )
        if content is None or digest([self.identity, content["sides"]]) != self.tag:
            raise cause
        part.shard.path.unlink(missing_ok=True)
        mended = self._write(part.positions)
        self.parts = [each for each in self.parts if each is not part] + mended
        for each in mended:
            if (tensors := each.shard.read()) is None:
                raise cause
            yield each, tensors


def _identity(term: Any) -> list[Any]:
    """What a term's rows depend on beside the examples. A curvature acts on the queries alone."""
    saved = described(term)
    kernel, fields = saved["kernel"], saved["importance"]["fields"]
    state = {} if isinstance(term.kernel, JacobianKernel) else kernel["state"]
    fields = {name: value for name, value in fields.items() if not isinstance(value, Tensor)}
    named = (sorted(each.items()) for each in (saved["weights"], kernel["settings"], state, fields))
    points = ([sorted(weights.items()), share] for weights, share, _ in saved["points"])
    return [kernel["class"], saved["importance"]["class"], *named, *points]

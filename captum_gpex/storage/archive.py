"""The file format: nested JSON values and tensors in one safetensors file, with a checksum."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import StorageError
from . import format_1
from .digest import digest

FORMAT = 2
_KEY = "captum_gpex"
_PARTIAL = f".{_KEY}.partial."  # how the name of a folder begins in which a file is written


def class_name(instance: object) -> str:
    """The name of one of this package's classes; anyone else's is marked as custom."""
    kind = type(instance)
    return kind.__name__ if kind.__module__.startswith(f"{_KEY}.") else f"custom {kind.__name__}"


def write(path: str | os.PathLike, content: Mapping[str, Any], durable: bool = True) -> None:
    """Writes nested mappings and lists of JSON values and tensors. A cache needs no `durable`."""
    text, tensors = _encode(content)
    metadata = {_KEY: str(FORMAT), "content": text, "xxh3": _digest(text, tensors)}
    if durable:
        sweep(Path(path).parent)
    with atomic(Path(path), durable) as temporary:
        save_file(tensors, temporary, metadata)


def read(path: str | os.PathLike) -> dict[str, Any]:
    """What `write` was given, in today's form, and the file's "format". No code in it is run."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise _damaged(path, "is cut short, or is no safetensors file") from error
    if not metadata.get(_KEY, "").isdecimal():
        raise _damaged(path, "was not written by this package")
    if (version := int(metadata[_KEY])) > FORMAT:
        raise StorageError(
            f"{str(path)!r} has the newer format {version}; this version reads formats up "
            f"to {FORMAT}. Upgrade captum_gpex."
        )
    key, check = ("sha256", format_1.file_digest) if version == 1 else ("xxh3", _digest)
    if metadata.get(key) != check(metadata.get("content", ""), tensors):
        raise _damaged(path, "is damaged: it does not match its checksum")
    content = json.loads(
        metadata["content"], object_hook=lambda item: tensors.get(item.get("$tensor"), item)
    )
    return (format_1.upgraded(content) if version == 1 else content) | {"format": version}


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write to. It replaces `path` in one step, and only if the block completes."""
    work = path.with_name(_PARTIAL + uuid.uuid4().hex)
    work.mkdir(parents=True)
    try:
        with FileLock(work / "lock"):  # which tells `sweep` that this writer lives
            (temporary := work / "file").touch()
            mode = temporary.stat().st_mode  # the umask's; safetensors writes for the owner alone
            yield temporary
            temporary.chmod(mode)
            if durable:
                with open(temporary, "r+b") as file:
                    os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Deletes what killed writers left in a folder."""
    for work in folder.glob(f"{_PARTIAL}*"):
        with suppress(Timeout, OSError):
            # A writer takes its lock before it makes its file, and gives it up only at the end.
            if (work / "file").exists() or time.time() > work.stat().st_mtime + 1:
                with FileLock(work / "lock", blocking=False):
                    shutil.rmtree(work)


def _encode(content: Mapping[str, Any]) -> tuple[str, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}  # terms may share a tensor

    def store(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.item()  # a NumPy scalar
        if (name := names.setdefault(id(value), str(len(names)))) not in tensors:
            plain = torch.contiguous_format
            tensors[name] = value.detach().to("cpu", copy=True, memory_format=plain)
        return {"$tensor": name}

    return json.dumps(content, default=store), tensors


def _digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    return digest([text, sorted(tensors.items())])


def _damaged(path: str | os.PathLike, cause: str) -> StorageError:
    return StorageError(
        f"{str(path)!r} {cause}; expected a whole file from `save`. Restore a copy, or fit and "
        "save again."
    )

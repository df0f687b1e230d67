"""Reads weights from state dicts and from the files and folders that training loops write."""

import copy
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from ..errors import InputError, StorageError
from ..storage.digest import digest
from .network import Weights, state_of, unwrap
from .twin import Twin

type Checkpoints = str | PathLike | Mapping | Iterable[Any]
type LoadFunction = Callable[[nn.Module, Any], float]

_WEIGHT_FILES = ("*model*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl"}
_WRAPPERS = {"module", "_orig_mod", "default", "modules_to_save"}


def list_checkpoints(checkpoints: Checkpoints) -> list[Any]:
    """One entry per checkpoint. A folder gives its contents, in natural order."""
    if isinstance(checkpoints, Mapping):
        return [checkpoints]
    if isinstance(checkpoints, str | PathLike):
        folder = Path(checkpoints)
        if not folder.exists():
            raise InputError(f"No checkpoints at {str(folder)!r}; expected a file or a folder.")
        found = [*folder.glob("checkpoint-*/")]  # a Hugging Face Trainer's output folder
        if not found:
            single = folder.is_file() or (
                _weight_files(folder) and any(folder.glob("*config.json"))
            )
            found = [folder] if single else _contents(folder)
        checkpoints = sorted(map(str, found), key=_natural)
    if not (entries := list(checkpoints)):
        raise InputError("`checkpoints` is empty; expected at least one file or state dict.")
    return entries


def natural_order(checkpoints: Checkpoints) -> list[Any]:
    """`list_checkpoints`, with a list of names sorted too, as Captum has it."""
    entries = list_checkpoints(checkpoints)
    return sorted(entries, key=_natural) if all(isinstance(e, str) for e in entries) else entries


def read_checkpoint(
    model: nn.Module, checkpoint: Any, load: LoadFunction | None = None
) -> tuple[Weights, float]:
    """A checkpoint's weights, under the model's own names, and its learning rate.

    Args:
        model: Stays as it is; `load` gets a copy.
        checkpoint: A state dict, a module, or the path of a file or Hugging Face folder.
        load: Captum's `checkpoints_load_func`, which loads into a model and returns the rate.
    """
    own = state_of(model)
    if load is not None and load is not load_checkpoint:
        twin = Twin(model, {id(t): t.detach().clone() for t in own.values()})
        with twin.redirected():  # in case it loads into the model of its closure
            rate = load(twin.model, checkpoint)
        weights = {k: v for k, v in unwrap(twin.model).state_dict().items() if k in own}
        if not isinstance(rate, int | float | Tensor):
            raise InputError(f"checkpoints_load_func returned {rate!r}; expected a learning rate.")
        return weights, float(rate)
    content = _content(checkpoint)
    rate = content.get("learning_rate", 1.0)
    if isinstance(rate, _Inert):
        raise InputError(f"The learning rate in {str(checkpoint)!r} is an object; save a float.")
    try:
        return _matched(_flat(content), own, checkpoint), float(rate)
    except InputError:
        if (renamed := _renamed(unwrap(model), content)) is None:
            raise
        return _matched(_flat(renamed), own, checkpoint), float(rate)


def read_tensors(checkpoint: Any) -> dict[str, Tensor]:
    """All tensors of a checkpoint, under their own names without those of wrappers."""
    return _flat(_content(checkpoint))


def load_checkpoint(model: nn.Module, path: Any) -> float:
    """The default `checkpoints_load_func`: returns the file's "learning_rate", or 1."""
    weights, rate = read_checkpoint(model, path)
    unwrap(model).load_state_dict(weights, strict=False)
    return rate


def _natural(name: str) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _contents(folder: Path) -> list[Path]:
    """A folder's checkpoints, without logs and notes, and without copies such as `best.pt`."""
    paths = sorted(
        (p for p in folder.iterdir() if p.name[0] != "."), key=lambda p: _natural(p.name)
    )
    paths = [path for path in paths if _may_hold_weights(path)] or paths
    copies = [path for path in paths if re.search("best|last|latest|final", path.name.lower())]
    known = {path: _digests(path) for path in paths} if copies else {}
    for path in reversed(copies):
        own, others = known[path], (known[other] for other in paths if other != path)
        if own and any(other and (own <= other or other <= own) for other in others):
            paths.remove(path)
    return paths


def _may_hold_weights(path: Path) -> bool:
    if path.is_dir():
        return any(_may_hold_weights(each) for each in path.iterdir() if each.is_file())
    with path.open("rb") as file:  # torch writes a zip file, or a pickle
        return bool(_SUFFIXES & {*path.suffixes}) or file.read(2) in (b"PK", b"\x80\x02")


def _digests(path: Path) -> set[str]:
    with suppress(StorageError):  # a `checkpoints_load_func` may yet read it
        return {digest([t]) for t in _flat(_content(path)).values() if t.ndim}
    return set()


def _renamed(model: nn.Module, content: Mapping[str, Any]) -> Mapping[str, Tensor] | None:
    """The weights as transformers reads them, which renames and joins some when it saves."""
    if not hasattr(model, "save_pretrained") or hasattr(model, "peft_config"):
        return None
    kind: Any = type(model)
    options = {"config": copy.deepcopy(model.config), "output_loading_info": True}
    with suppress(RuntimeError, ValueError, TypeError, AttributeError):
        loaded, report = kind.from_pretrained(None, state_dict=dict(content), **options)
        return {k: v for k, v in loaded.state_dict().items() if k not in report["missing_keys"]}
    return None


class _Inert:
    """Stands for any object in a file, such as a script's arguments, so that no code is run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])


def _content(checkpoint: Any) -> Mapping[str, Any]:
    if isinstance(checkpoint, nn.Module):
        return checkpoint.state_dict()
    if isinstance(checkpoint, Mapping):
        return checkpoint
    path = Path(checkpoint)
    if path.is_dir():
        return {key: value for file in _weight_files(path) for key, value in _content(file).items()}
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        load = partial(torch.load, path, map_location="cpu", weights_only=True)
        with suppress(pickle.UnpicklingError):  # listing a file's objects takes a second parse
            return dict(load())
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
            return dict(load())
    except (
        OSError,
        EOFError,
        RuntimeError,
        LookupError,
        TypeError,
        ValueError,
        pickle.PickleError,
        SafetensorError,
    ) as error:
        raise StorageError(
            f"Cannot read the checkpoint {str(path)!r} ({type(error).__name__}); expected a whole "
            "file of tensors and plain values, since no code in it is run. Pass its state dict."
        ) from error


def _flat(content: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for key, value in content.items():
        if isinstance(value, Mapping) and key != "callbacks":  # Lightning's, with snapshots
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            flat[_plain(f"{prefix}{key}")] = value.detach()
    return flat


def _plain(name: str) -> str:
    return "".join(f".{part}" for part in name.split(".") if part not in _WRAPPERS)


def _matched(found: dict[str, Tensor], own: dict[str, Tensor], source: Any) -> Weights:
    """Finds the model's tensors under one prefix, such as Lightning's "state_dict.model"."""
    label = repr(str(source)) if isinstance(source, str | PathLike) else "given"
    needed = {id(t): name for name, t in own.items() if t.requires_grad}
    needed = needed or {id(t): name for name, t in own.items() if isinstance(t, nn.Parameter)}
    first = tuple(_plain(name) for name, t in own.items() if id(t) == next(iter(needed)))
    prefixes = {key.removesuffix(name) for key in found for name in first if key.endswith(name)}
    matches, missing = [], list(needed.values())
    for prefix in [""] if "" in prefixes else sorted(prefixes):
        match = {name: found[key] for name in own if (key := prefix + _plain(name)) in found}
        match = {name: value for name, value in match.items() if value.shape == own[name].shape}
        covered = {id(own[name]) for name in match}
        missing = [name for key, name in needed.items() if key not in covered]
        matches += [] if missing else [match]
    if len(matches) > 1:
        raise InputError(
            f"The checkpoint {label} holds several copies of the model, under {sorted(prefixes)}; "
            "expected one. Pass the state dict that you mean."
        )
    if not matches:
        raise InputError(
            f"The checkpoint {label} lacks {missing[:3]}, or has them in other shapes; expected "
            "every trainable parameter of this model. Pass checkpoints of the same architecture."
        )
    return matches[0]

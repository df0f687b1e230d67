"""The base of a fine-tuned model: the weights that it had before, given or found locally."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError, StorageError
from .checkpoints import read_tensors
from .network import Weights, state_of, unwrap

type Base = nn.Module | Mapping[str, Any] | str | PathLike

_ZERO_AT_FIRST, _ADAPTED = (
    re.compile(r"\blora_(B|embedding_A)\b"),
    re.compile("lora_|modules_to_save"),
)
_ZERO_STARTS = (True, "gaussian", "eva")  # of PEFT's `init_lora_weights`


class Origin(NamedTuple):
    """What is known of a model before fine-tuning. A tensor in neither field is new.

    Attributes:
        changed: The tensors that have other values now. Empty where no base is known.
        fixed: The names of those that have not.
    """

    changed: Weights
    fixed: frozenset[str] = frozenset()


def origin_of(model: nn.Module, base: Base | None = None) -> Origin:
    """Compares a model with its base. One whose parameters equal the model's counts as none.

    Args:
        base: A module, state dict, file, folder or hub name; it may lack a new head. By default
            the zero adapter of a PEFT model, or else the files that the model was loaded from.
    """
    model = unwrap(model)
    adapter = _zero_adapter(model)
    if base is not None:
        return _compared(model, adapter | _given(model, base))
    return _compared(model, adapter or _loaded_from(model))


def _compared(model: nn.Module, weights: Weights) -> Origin:
    own = state_of(model)
    distinct = {id(own[name]): name for name in weights if own[name].is_floating_point()}
    cast = {name: weights[name].to(own[name].dtype) for name in distinct.values()}
    changed = {n: value for n, value in cast.items() if not torch.equal(value.to(own[n]), own[n])}
    if not any(isinstance(own[name], nn.Parameter) for name in changed):
        return Origin({})
    same = {id(own[name]) for name in cast if name not in changed}
    return Origin(changed, frozenset(name for name in own if id(own[name]) in same))


def _zero_adapter(model: nn.Module) -> dict[str, Tensor]:
    """LoRA's second factors at zero, and the frozen parameters outside the adapter as they are."""
    configs = (c for m in model.modules() for c in vars(m).get("peft_config", {}).values())
    named = dict(model.named_parameters())
    zeros = {n: torch.zeros_like(p) for n, p in named.items() if _ZERO_AT_FIRST.search(n)}
    if not zeros or any(getattr(c, "init_lora_weights", True) not in _ZERO_STARTS for c in configs):
        return {}
    frozen = {n: p for n, p in named.items() if not (p.requires_grad or _ADAPTED.search(n))}
    return frozen | zeros


def _given(model: nn.Module, base: Base) -> dict[str, Tensor]:
    if not isinstance(base, nn.Module | Mapping | str | PathLike):
        raise InputError(
            f"base is a {type(base).__name__}; expected a module, a state dict, or the name of a "
            "file, a folder or a model on the Hugging Face hub."
        )
    if isinstance(base, str | PathLike) and not Path(base).is_file():
        owner = next((module for _, module in _pretrained(model)), model)
        base = _read(owner, str(base), download=True)
    if not (found := _matched(model, base)):
        raise InputError(
            "`base` has none of the model's matrices by name and shape; expected the model before "
            "fine-tuning. Pass that, or leave `base` out."
        )
    return found


def _loaded_from(model: nn.Module) -> dict[str, Tensor]:
    """What `from_pretrained` or timm read, if it is still here and the model descends from it."""
    found: dict[str, Tensor] = {}
    for prefix, module in _pretrained(model):
        name = getattr(module, "name_or_path", None) or _timm_name(module)
        with suppress(StorageError):
            weights = _matched(module, _read(module, name, download=False)) if name else {}
            # A model that was built from a configuration alone has the name, but not the weights.
            if _descends(module, weights):
                found |= {prefix + key: value for key, value in weights.items()}
    return found


def _pretrained(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost parts that transformers or timm built, each with the prefix of its names."""
    if _is_transformer(module) or _timm_name(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _pretrained(child, f"{prefix}{name}.")


def _is_transformer(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers"), "PreTrainedModel", ()))


def _timm_name(module: nn.Module) -> str | None:
    return vars(module).get("pretrained_cfg", {}).get("hf_hub_id")


def _read(module: Any, name: str, download: bool) -> Base:
    """A folder or a model of the hub. transformers reads its own, since it renames their keys."""
    try:
        if _is_transformer(module) and (
            not Path(name).is_dir() or any(Path(name).glob("config.*"))
        ):
            return _read_transformer(module, name, download)
        if Path(name).is_dir():
            return name
        from huggingface_hub import hf_hub_download

        return hf_hub_download(name, "model.safetensors", local_files_only=not download)
    except Exception as error:  # each library and each transport has errors of its own
        raise StorageError(
            f"Cannot read the base {name!r} ({type(error).__name__}); expected a file, a folder or "
            "a model on the Hugging Face hub. Pass the model before fine-tuning itself."
        ) from error


def _read_transformer(module: Any, name: str, download: bool) -> dict[str, Tensor]:
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with _quiet():
        base, report = type(module).from_pretrained(
            name, config=module.config, local_files_only=not download, **options
        )
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    return {key: value for key, value in base.state_dict().items() if key not in new}


@contextmanager
def _quiet() -> Iterator[None]:
    """Keeps transformers from telling the user to train a head that is thrown away."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _matched(model: nn.Module, base: Base) -> dict[str, Tensor]:
    """The base's tensors under the model's names, by the two prefixes that pair most matrices."""
    theirs, own = {_parts(k): v for k, v in read_tensors(base).items()}, state_of(model)
    alike, votes = defaultdict(list), Counter[tuple]()
    for key, value in theirs.items():
        alike[key[-1], value.shape].append(key)
    for mine, value in ((_parts(name), value) for name, value in own.items() if value.ndim > 1):
        for key in alike[mine[-1], value.shape]:
            for cut in range(1, min(len(mine), len(key)) + 1):
                if mine[-cut:] == key[-cut:]:
                    votes[mine[:-cut], key[:-cut]] += 1
    if not votes:
        return {}
    ours, prefix = max(votes, key=lambda pair: (votes[pair], -len(pair[0] + pair[1])))
    inside = {name: key for name in own if (key := _parts(name))[: len(ours)] == ours}
    found = {name: theirs.get(prefix + key[len(ours) :]) for name, key in inside.items()}
    return {n: t for n, t in found.items() if t is not None and t.shape == own[n].shape}


def _parts(name: str) -> tuple[str, ...]:
    wrappers = ("", "module", "_orig_mod", "default", "modules_to_save", "base_layer")
    return tuple(part for part in name.split(".") if part not in wrappers)


def _descends(model: nn.Module, weights: Weights) -> bool:
    """Whether most matrices still point much the same way."""
    own = state_of(model)
    pairs = ((own[n].flatten(), w.flatten()) for n, w in weights.items() if w.ndim > 1)
    cosines = [float(torch.cosine_similarity(a.float(), b.to(a).float(), 0)) for a, b in pairs]
    return 2 * sum(cosine > 0.5 for cosine in cosines) > len(cosines)

"""The migration from format 1, with the digests that only its files use. It never changes."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .digest import bits


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """An explainer's kernel and state as terms. `model` and `data` keep the digests of format 1."""
    if "kernel" not in content:  # a tracker, or a checkpoint of GPEX's training
        return content
    kind, state, terms = content["class"], content.pop("state"), []
    for place, saved in enumerate(content.pop("kernel")):
        kernel = {name: saved[name] for name in ("class", "settings", "state")}
        kernel["settings"].pop("fitted_on", None)
        kernel["state"] |= state if kind == "GPEX" else {}
        name, fields = _importance(kind, content["settings"], state, place, kernel["state"])
        term = {"weights": saved["checkpoint"], "kernel": kernel, "scale": saved["weight"]}
        terms.append(term | {"importance": {"class": name, "fields": fields}})
    content["settings"].pop("_local", None)
    return content | {"terms": terms}


def _importance(kind: str, settings: dict, state: dict, place: int, kernel: dict) -> tuple:
    match kind:
        case "TargetDerivative":
            return "Descent", {"temperature": float(state["temperature"])}
        case "SurrogateDerivative":
            return "Dual", {"values": state["importance"], "weights": state[f"weights {place}"]}
        case "TrackingRepresenter":
            return "Tracked", {"values": state["importance"]}
        case "TracInCP" | "TracInCPFast":
            return "Gradient", {}
        case "GPEX":
            return "Observed", {"inducing": settings["inducing"]}
        case "Recommended":
            fields = {"temperature": float(kernel["temperature"]), "local": settings["_local"]}
            if "difficulty" in state:  # it holds no replicas
                return "Residual", fields | {"sizes": state["difficulty"] ** 0.75, "power": 0.5}
            return "Residual", fields | {"sizes": state.get("sizes")}
    return kind, {}


def file_digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    """Of a file's content."""
    total = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        total.update(bits(tensor) if tensor.numel() else b"")
    return total.hexdigest()


def model_digest(tensors: Iterable[Tensor]) -> str:
    """Of shapes, and the sums of bits along rows and columns."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(str((tuple(tensor.shape), tensor.dtype)).encode())
        if tensor.numel():
            table = torch.atleast_1d(tensor.detach())
            word = {1: torch.int8, 2: torch.int16}.get(table.element_size(), torch.int32)
            words = table.contiguous().flatten().view(word).view(len(table), -1)
            for axis in (0, 1):
                total.update(words.sum(axis, dtype=torch.int32).cpu().numpy().tobytes())
    return total.hexdigest()


def data_digest(batches: Iterable[Iterable[Tensor]]) -> str:
    """Of a training set, in batches of 64."""
    return hashlib.sha256("".join(map(model_digest, batches)).encode()).hexdigest()


def training_digest(identity: Mapping[str, Any]) -> str:
    """Of the fit to which a checkpoint of GPEX's training belongs."""
    size, probe = identity["data"]
    plain = {"fitted_on": model_digest(identity["model"])}
    order = "batch_size mixing detach_variance layer mapping dim noise whiten fitted_on seed"
    fields = {name: (plain | dict(identity))[name] for name in order.split()}
    fields |= {"data": [size, model_digest(probe)], "rows": {"$tensor": "0"}}
    text = json.dumps(fields, default=lambda scalar: scalar.item())
    return file_digest(text, {"0": identity["rows"]})

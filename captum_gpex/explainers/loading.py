"""Loads what an explainer's or a tracker's `save` wrote."""

from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..ensemble.recommended import Recommended
from ..errors import InputError, StaleError
from ..gpex.explainer import GPEX
from ..gpex.kernel import LearnedKernel
from ..kernels import NTK, Influence, Kernel, LastLayer
from ..kernels.base import State, Sum
from ..kernels.half import HalfInfluence
from ..kernels.last_layer import Activations
from ..problem.data import TrainSet
from ..problem.network import Network
from ..problem.per_example import LossFunction
from ..storage import archive
from ..tensors import close, wide
from ..tracking.tracker import Tracker
from .base import Explainer
from .surrogate import SurrogateDerivative
from .target import TargetDerivative
from .tracin import TracInCP, TracInCPFast
from .tracking import TrackingRepresenter

_EXPLAINERS: list[type[Explainer]] = [
    GPEX,
    Recommended,
    SurrogateDerivative,
    TargetDerivative,
    TracInCP,
    TracInCPFast,
    TrackingRepresenter,
]
_KERNELS: list[type[Kernel]] = [
    Activations,
    HalfInfluence,
    Influence,
    LastLayer,
    LearnedKernel,
    NTK,
]


def load(
    path: str | PathLike,
    model: nn.Module,
    train_dataset: Dataset | DataLoader,
    *,
    loss_fn: LossFunction | None = None,
    test_loss_fn: LossFunction | None = None,
    kernel: Kernel | None = None,
    **options: Any,
) -> Any:
    """A fitted explainer, or a tracker, from its file. Nothing is refitted, and no code in it runs.

    Args:
        path: What `save` wrote.
        model: The same model with the same weights, on any device.
        train_dataset: The same examples in the same order.
        loss_fn: Pass it again if the explainer was given one.
        test_loss_fn: Likewise.
        kernel: Pass it again if any part of it is a class of your own.
        **options: GPEX's own `mapping`; another `batch_size`, `memory_budget` or `distributed`; or
            for a tracker that is to go on, `optimizer` and `scaler`.
    """
    content = archive.read(path)
    if Network(model).fingerprint() != content["model"]:
        raise StaleError(
            f"{str(path)!r} was made for another model, or other weights; expected those it was "
            "fitted to. Load them into the model first, or fit again."
        )
    if content["class"] == "Tracker":
        options = {"optimizer": None, "max_snapshots": content["max_snapshots"]} | options
        tracker = Tracker(model, train_loader=train_dataset, loss_fn=loss_fn, **options)
        tracker.load_state_dict(content["state"])
        tracker._ledger.require_match(TrainSet(train_dataset))
        return tracker
    terms = content["kernel"]
    if (mapping := options.pop("mapping", None)) is not None:
        for term in terms:
            term["settings"].update({"mapping": mapping} if term["settings"].get("mapping") else {})
    options = content["common"] | options | {"loss_fn": loss_fn, "kernel": kernel or _kernel(terms)}
    kind = _named(_EXPLAINERS, content["class"], "only this package's explainers can be loaded")
    explainer = kind._rebuild(model, train_dataset, content["settings"], **options)
    vars(explainer).update({"test_loss_fn": test_loss_fn} if test_loss_fn else {})
    if missing := [name for name in content["losses"] if getattr(explainer, name, None) is None]:
        raise InputError(
            f"{str(path)!r} was fitted with a custom loss; pass `{missing[0]}=` again."
        )
    with explainer._session():
        _require_same(explainer, content, str(path))
        device = explainer._network.device
        states = [term["state"] for term in terms] + [content["state"]]
        explainer._prepare(states=[_placed(state, device) for state in states])
    return explainer


def _kernel(terms: list[dict[str, Any]]) -> Kernel:
    parts = []
    for term in terms:
        part = _named(_KERNELS, term["class"], "pass that kernel again as `kernel=`")(
            **term["settings"]
        )
        plain = term["weight"] == 1 and not term["checkpoint"]
        parts.append(part if plain else Sum([part], term["weight"], term["checkpoint"]))
    return parts[0] if len(parts) == 1 else Sum(parts)


def _named(classes: list[Any], name: str, remedy: str) -> Any:
    for kind in classes:
        if kind.__name__ == name:
            return kind
    raise InputError(f"The file was made with a {name}, whose code it does not hold; {remedy}.")


def _require_same(explainer: Explainer, content: dict[str, Any], path: str) -> None:
    if explainer._train.fingerprint() != content["data"]:
        raise StaleError(
            f"{path!r} was made for another training set; expected the same examples and labels in "
            "the same order. Pass that set, or fit again."
        )
    saved = [(term["class"], term["weight"]) for term in content["kernel"]]
    if (given := [(archive.class_name(t), t.weight) for t in explainer._terms]) != saved:
        raise InputError(f"`kernel` has the terms {given}; pass the one that was saved: {saved}.")
    losses = explainer._loss_samples()
    for name, values in content["losses"].items():
        if not close(losses[name].cpu(), values, 0.02):
            raise InputError(
                f"`{name}` is not the loss that {path!r} was fitted with; pass that one."
            )


def _placed(state: State, device: torch.device) -> State:
    def place(tensor: Tensor) -> Tensor:
        return tensor.to(
            wide(torch.empty(0, device=device)).device if tensor.dtype == torch.float64 else device
        )

    return {name: place(tensor) for name, tensor in state.items()}

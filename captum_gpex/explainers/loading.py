"""Loads what an explainer's or a tracker's `save` wrote."""

from os import PathLike
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, named, restored
from ..errors import InputError, StaleError
from ..kernels.base import Kernel, Sum
from ..problem import LossFunction, TrainSet, state_of
from ..storage import archive, format_1
from ..storage.digest import digest
from ..tensors import close
from ..tracking.tracker import Tracker
from .base import Explainer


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
    content, name = archive.read(path), repr(str(path))
    old = content["format"] == 1
    if (format_1.model_digest if old else digest)([*state_of(model).values()]) != content["model"]:
        raise StaleError(
            f"{name} was made for another model, or other weights; expected those it was "
            "fitted to. Load them into the model first, or fit again."
        )
    if content["class"] == "Tracker":
        options = {"optimizer": None, "max_snapshots": content["max_snapshots"]} | options
        tracker = Tracker(model, train_loader=train_dataset, loss_fn=loss_fn, **options)
        tracker.load_state_dict(content["state"])
        tracker._ledger.require_match(TrainSet(train_dataset))
        return tracker
    losses = {"loss_fn": loss_fn, "test_loss_fn": test_loss_fn}
    if missing := [each for each in content["losses"] if losses[each] is None]:
        raise InputError(f"{name} was fitted with a custom loss; pass `{missing[0]}=` again.")
    mapping = options.pop("mapping", None)
    kernel = kernel or Sum([_kernel(term, mapping) for term in content["terms"]])
    kind = named(Explainer, content["class"], "only this package's explainers can be loaded")
    options = content["common"] | options | losses
    explainer = kind._blank(model, train_dataset, kernel, content["settings"], **options)
    explainer._whole = content.get("whole", True)
    explainer._format_1 = content.get("format_1", old)
    with explainer._session() as problem:
        if (format_1.data_digest if old else digest)(problem.train.contents()) != content["data"]:
            raise StaleError(
                f"{name} was made for another training set; expected the same examples and labels "
                "in the same order. Pass that set, or fit again."
            )
        samples = explainer._loss_samples(problem)
        for each, values in content["losses"].items():
            if not close(samples[each].cpu(), values, 0.02):
                raise InputError(f"`{each}` is not the loss of {name}; pass that one.")
        explainer._engine = Engine(
            problem, restored(problem, kernel, content["terms"])
        ).knowing_rows()
    return explainer


def _kernel(term: dict[str, Any], mapping: Any) -> Kernel:
    saved = term["kernel"]
    own = {"mapping": mapping} if mapping is not None and saved["settings"].get("mapping") else {}
    kind = named(Kernel, saved["class"], "pass that kernel again as `kernel=`")
    return Sum([kind(**saved["settings"] | own)], term["scale"], term["weights"])

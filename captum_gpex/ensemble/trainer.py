"""`recommended`, set up from a Hugging Face `Trainer`."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ..errors import InputError
from ..explainers.base import Explainer
from ..problem import (
    IGNORED,
    LABEL_KEYS,
    Collation,
    LossFunction,
    Network,
    device_of,
    isolated,
    map_tensors,
)
from ..tensors import close
from .recommended import recommended


def from_trainer(trainer: Any, **options: Any) -> Explainer:
    """`recommended` on a `Trainer`'s model, training set, collator and attached tracker.

    The loss is the one that it trained on: `compute_loss_func`, the smoothed one, or the model's
    own. A subclass whose `compute_loss` gives another is refused, unless `loss_fn` is passed.

    Args:
        **options: Those of `recommended`.
    """
    if not hasattr(trainer, "data_collator") or trainer.train_dataset is None:
        raise InputError(
            f"trainer is a {type(trainer).__name__}; expected a Hugging Face Trainer that has a "
            "`train_dataset`. Otherwise call `recommended(model, train_dataset, tracker)`."
        )
    network, data = Network(trainer.model), trainer.train_dataset
    taken = frozenset((*network.arguments, *LABEL_KEYS, *trainer.label_names))
    collate = Collation(
        trainer.data_collator, taken if trainer.args.remove_unused_columns else None
    )
    loader = DataLoader(data, batch_size=8, collate_fn=collate)
    if options.get("loss_fn") is None:
        options["loss_fn"] = _loss_of(trainer, network)
        if not type(trainer).compute_loss.__module__.startswith("transformers."):
            _require_usual_loss(trainer, network, loader)
    if options.get("checkpoints") is None:
        trackers = (vars(each).get("tracker") for each in trainer.callback_handler.callbacks)
        options.setdefault("tracker", next(filter(lambda t: t is not None, trackers), None))
    return recommended(trainer.model, loader, **options)


def _loss_of(trainer: Any, network: Network) -> LossFunction | None:
    shift = network.generates and not network.decodes
    if trainer.compute_loss_func is not None:
        return partial(_custom, trainer.compute_loss_func, shift)
    if trainer.label_smoother is not None:
        return partial(_smoothed, trainer.label_smoother, shift)
    return None


def _custom(function: Any, shift: bool, outputs: Any, labels: Tensor) -> Tensor:
    count = ((labels[..., 1:] if shift else labels) != IGNORED).sum().clamp(min=1)
    return function(outputs, labels, num_items_in_batch=count)


def _smoothed(smoother: Any, shift: bool, outputs: Any, labels: Tensor) -> Tensor:
    if not ((labels[..., 1:] if shift else labels) != IGNORED).any():
        return 0 * outputs["logits"].sum()
    return smoother(outputs, labels, shift_labels=shift)


def _require_usual_loss(trainer: Any, network: Network, loader: DataLoader) -> None:
    """Compares a subclass's `compute_loss` with the one that it overrides, on a few batches."""
    methods = (vars(kind).get("compute_loss") for kind in type(trainer).__mro__)
    usual = next(m for m in methods if m and m.__module__.startswith("transformers."))
    with isolated(device_of(network.model)):
        for _, batch in zip(range(4), loader):
            batch = map_tensors(lambda tensor: tensor.to(network.device), batch)
            own = trainer.compute_loss(network.model, dict(batch))
            if not close(own.float(), usual(trainer, network.model, dict(batch)).float(), 1e-5):
                raise InputError(
                    f"{type(trainer).__name__}.compute_loss is not the model's own loss. Pass it "
                    "as `loss_fn(outputs, labels)`."
                )

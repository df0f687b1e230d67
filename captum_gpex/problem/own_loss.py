"""Asks a model for its own loss, and finds out whether that is a known function of its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..tensors import close, wide
from .batch import IGNORED, Batch
from .network import Network
from .per_example import LossFunction, evaluated
from .readout import opened, output_tensor
from .tasks import CLASSES, CLASSES_LAST, FLAGS, NEXT_TOKEN, VALUES, span_loss

_KEYWORDS = ("labels", "label", "targets", "target", "y")
_FORMS = (NEXT_TOKEN.loss, CLASSES_LAST.loss, CLASSES.loss, FLAGS.loss, VALUES.loss, span_loss)


def has_own_loss(network: Network, row: Batch) -> bool:
    """Whether the model returns a loss for this example. Sets the network's `keyword`."""
    named = network.arguments
    keywords = [key for key in _KEYWORDS if key in named] or ["labels"] * ("kwargs" in named)
    if row.labelled and not keywords and not isinstance(row.parts, Mapping):
        return False
    network.keyword = next(iter(keywords), "labels")
    with suppress(Exception):  # then it was not trained by a loss of these labels
        return _loss_in(network.run(network.place(row), True), row.labelled) is not None
    return False


def known_form(network: Network, rows: Sequence[Batch]) -> LossFunction | None:
    """The loss of the table that is the model's own on each of these examples, if one is."""
    forms, compared = list(_FORMS), 0
    # A class of transformers has one form for all rows. A user's may weigh a single class.
    stock = type(network.base).forward.__module__.startswith("transformers.")
    for row in rows if stock else _with_every_class(network, rows):
        if _is_unlabelled(row) or (stock and compared == 2):
            continue
        with network.tracking(network.parameter_names()), network.twin.redirected():
            result = network.run(network.place(row), True)
            loss, predictions = _loss_in(result), _predictions(result)
        if loss is None or not predictions or _bypasses(loss, predictions):
            return None
        if loss.isfinite().all():
            forms = [form for form in forms if _gives(form, result, row, loss)]
            compared += 1
        if not forms or (compared == 1 and _needs_labels(network, row, predictions[0])):
            return None
    return forms[0] if compared else None


def own_loss(network: Network, outputs: Tensor, result: Any, batch: Batch) -> Tensor:
    """The channel of a `Readout` for one example's loss, which is zero if it has no label."""
    loss = _loss_in(result)
    ignored = batch.labels is not None and bool((batch.labels[..., -1] == IGNORED).all())
    if loss is None or (ignored and not loss.isfinite().all()):  # the mean of no terms
        tensors = (leaf for leaf in opened(result)[0] if torch.is_tensor(leaf) and leaf.ndim)
        return 0 * next(tensors).flatten()[:1].to(outputs)
    return loss.sum()[None]


def _loss_in(result: Any, labelled: bool = True) -> Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if loss is None and labelled and isinstance(result, Tensor | tuple | list):
        items = [result] if isinstance(result, Tensor) else result
        loss = next((item for item in items if torch.is_tensor(item) and not item.ndim), None)
    return loss if isinstance(loss, Tensor) else None


def _predictions(result: Any) -> list[Tensor]:
    if hasattr(result, "start_logits"):
        return [result.start_logits, result.end_logits]
    with suppress(ValueError):
        return [tensor for tensor in [output_tensor(result)] if tensor.ndim]
    return []


def _is_unlabelled(row: Batch) -> bool:
    return row.labels is not None and bool((row.labels == IGNORED).all())


def _with_every_class(network: Network, rows: Sequence[Batch]) -> Iterator[Batch]:
    yield from rows
    labels = rows[0].labels
    if labels is not None and labels.ndim == 1 and not labels.is_floating_point():
        predictions = _predictions(network.run(network.place(rows[0]), True))
        for label in range(min(predictions[0].numel(), 100)):
            yield replace(rows[0], labels=torch.full_like(labels, label))


def _bypasses(loss: Tensor, predictions: list[Tensor]) -> bool:
    """Whether some gradient flows from the loss to a parameter, but through no prediction."""
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in predictions)}
    stack: list[Any] = [loss.grad_fn]
    while stack:
        if (node := stack.pop()) not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return False


def _gives(form: LossFunction, result: Any, row: Batch, loss: Tensor) -> bool:
    try:
        spans, prediction = form is span_loss, output_tensor(result).detach()
        labels = row.parts if spans else row.labels
        value = wide(evaluated(form, result if spans else prediction, labels, prediction))
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
        return False
    rounding = torch.finfo(loss.dtype if loss.dtype != torch.float64 else torch.float32).eps
    return bool((value - wide(loss.sum())).abs() <= rounding * (2 + 8 * value) + 1e-5 * value)


def _needs_labels(network: Network, row: Batch, prediction: Tensor) -> bool:
    """Whether the model predicts otherwise, or not at all, when it gets no labels."""
    with suppress(Exception):
        return not close(output_tensor(network.run(network.place(row))), prediction.detach())
    return True

"""Evaluates a user's loss on each example alone, in the precision of the outputs."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..tensors import precise
from .batch import IGNORED, map_tensors

type LossFunction = Callable[[Any, Any], Tensor]

broadcasting = ContextVar("broadcasting", default=False)  # of an example's labels, as in Captum

_BY_CLASS = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_BY_ELEMENT = {
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.huber_loss: nn.HuberLoss,
    F.l1_loss: nn.L1Loss,
    F.mse_loss: nn.MSELoss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
}
_KNOWN: dict[Any, Any] = {**_BY_CLASS, **_BY_ELEMENT}


def token_cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    """With the classes on the last axis."""
    labels = _aligned(outputs.movedim(-1, 1), labels, by_class=True)
    return F.cross_entropy(outputs.flatten(0, -2), labels.flatten())


def next_token_cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    """Each position predicts the label of the next."""
    return token_cross_entropy(outputs, _next(labels))


def token_gradient(loss_fn: Any, logits: Tensor, labels: Any) -> Tensor | None:
    """Each example's gradient of those two losses, with no temporary of the logits' size.

    None for another loss, or for labels that are not a class at each position.
    """
    if loss_fn not in (token_cross_entropy, next_token_cross_entropy) or logits.ndim != 3:
        return None
    if labels.shape != logits.shape[:2] or labels.dtype != torch.long:
        return None
    labels = (labels if loss_fn is token_cross_entropy else _next(labels)).to(logits.device)
    known = (labels != IGNORED)[..., None]
    labels = labels[..., None] * known
    if ((labels < 0) | (labels >= logits.shape[2])).any():
        return None
    gradient = logits.softmax(2).scatter_(2, labels, 0.0)
    gradient.scatter_(2, labels, -gradient.sum(2, keepdim=True))  # `p − 1` would round to zero
    return gradient.mul_(known / known.sum(1, keepdim=True).clamp(min=1).to(logits))


def _next(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def is_stock(loss_fn: LossFunction) -> bool:
    """Whether it is one of torch's or of the table's, which need no call for each example."""
    functions = (*_KNOWN, token_cross_entropy, next_token_cross_entropy)
    return type(loss_fn) in _KNOWN.values() or any(loss_fn is f for f in functions)


def evaluated(loss_fn: LossFunction, result: Any, labels: Any, prediction: Tensor) -> Tensor:
    """The loss of one example, from anything that the model returned for it."""
    like = precise(prediction)
    with _Regrouped(1, like, check=True):
        return loss_fn(result, map_tensors(lambda t: t.to(like.device), labels)).sum()


class PerExample:
    """`loss_fn` as it would be on a batch of one, for every example of a batch.

    Any reduction is accepted. A mean divides by the number of the example's own terms, never by
    its class weight, which would cancel.
    """

    def __init__(self, loss_fn: LossFunction) -> None:
        if isinstance(loss_fn, type) or not callable(loss_fn):
            raise InputError(
                f"loss_fn is {loss_fn!r}; expected a function of outputs and labels, not a class. "
                "Pass `nn.CrossEntropyLoss()`, say."
            )
        self.loss_fn = loss_fn
        self.known = is_stock(loss_fn)
        self.vectorises = True

    def __call__(self, outputs: Tensor, labels: Any) -> Tensor:
        labels = map_tensors(lambda tensor: tensor.to(outputs.device), labels)
        if self.known:
            return self._grouped(outputs, labels)
        if self.vectorises:
            try:
                return torch.vmap(self._single)(outputs, labels)
            except (RuntimeError, NotImplementedError):  # it branches on its data, say
                self.vectorises = False
        each = (map_tensors(itemgetter(row), labels) for row in range(len(outputs)))
        return torch.stack([self._single(*pair) for pair in zip(outputs, each)])

    def _single(self, output: Tensor, label: Any) -> Tensor:
        labels = map_tensors(itemgetter(None), label)
        return self._grouped(output[None], labels, check=not self.vectorises)[0]

    def _grouped(self, outputs: Tensor, labels: Any, check: bool = True) -> Tensor:
        with _Regrouped(len(outputs), outputs, check):
            values = self.loss_fn(outputs, labels)
        if not isinstance(values, Tensor):
            raise InputError(f"loss_fn returned {values!r}; expected a tensor. Drop any `.item()`.")
        return values.reshape(len(outputs), -1).sum(1)


class _Regrouped(TorchFunctionMode):
    """Gives every float the type of `like`, and reduces torch's own losses by example."""

    def __init__(self, examples: int, like: Tensor, check: bool) -> None:
        super().__init__()
        self.examples, self.check = examples, check
        self.device, self.dtype = like.device, like.dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [self._widen(value) for value in args]
        kwargs = {key: self._widen(value) for key, value in (kwargs or {}).items()}
        if func not in _KNOWN:
            return func(*args, **kwargs)
        outputs, labels, *rest = args
        if func in _BY_ELEMENT and broadcasting.get():
            outputs, labels = _broadcast(outputs, labels)
        labels = _aligned(outputs, labels, by_class=func in _BY_CLASS)
        counted = None if labels.is_floating_point() else labels != kwargs["ignore_index"]
        if counted is not None and self.check:
            _check_classes(labels[counted], outputs.shape[min(1, outputs.ndim - 1)])
        terms = func(outputs, labels, *rest, **{**kwargs, "reduction": "none"})
        if kwargs["reduction"] == "none":
            return terms
        terms = terms.reshape(self.examples, -1)
        count = terms.shape[1] if counted is None else counted.reshape_as(terms).sum(1).clamp(min=1)
        values = terms.sum(1) / (count if kwargs["reduction"] == "mean" else 1)
        return values.squeeze(0)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.device, self.dtype)
        return value


def _broadcast(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one shape, where that keeps each example to itself."""
    if outputs.ndim == labels.ndim and outputs.shape[:1] == labels.shape[:1]:
        with suppress(RuntimeError):  # `_aligned` says what is wrong
            outputs, labels = torch.broadcast_tensors(outputs, labels)
    return outputs, labels


def _aligned(outputs: Tensor, labels: Tensor, by_class: bool) -> Tensor:
    """Labels in the shape and type that torch's loss wants, where that takes no guess."""
    soft = labels.shape == outputs.shape and outputs.ndim > 1
    if by_class and not soft:
        shape, dtype = outputs.shape[:1] + outputs.shape[2:] if outputs.ndim > 1 else (), torch.long
        fits = not labels.is_floating_point() or bool((labels == labels.round()).all())
    else:
        shape, dtype, fits = outputs.shape, outputs.dtype, True
    if not fits or [n for n in labels.shape if n != 1] != [n for n in shape if n != 1]:
        raise InputError(
            f"Labels of shape {tuple(labels.shape)} and type {labels.dtype} do not fit outputs of "
            f"shape {tuple(outputs.shape)}, or would broadcast against them; expected "
            f"{'class indices' if dtype == torch.long else 'values'} of shape {tuple(shape)}. "
            "Reshape the labels, or pass a `loss_fn` that does."
        )
    return labels.reshape(shape).to(dtype)


def _check_classes(labels: Tensor, classes: int) -> None:
    if (wrong := (labels < 0) | (labels >= classes)).any():
        raise InputError(
            f"The label {int(labels[wrong][0])} is out of range; expected 0 to {classes - 1}. "
            "Number the classes from 0, or pass a `loss_fn` with that `ignore_index`."
        )

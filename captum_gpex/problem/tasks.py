"""The table of tasks that labels can stand for, with each one's default loss and decision."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..tensors import rows
from .batch import IGNORED, SPAN_KEYS
from .per_example import LossFunction, next_token_cross_entropy, token_cross_entropy


class Task(NamedTuple):
    """A default loss, and how outputs become decisions. A regression decides nothing."""

    loss: LossFunction
    decide: Callable[[Tensor], Tensor] | None


def span_loss(result: Any, labels: Mapping[str, Tensor]) -> Tensor:
    """The mean cross-entropy of an answer's start and end. One beyond the text is ignored."""
    logits, size = (result.start_logits, result.end_logits), result.start_logits.shape[1]
    places = (labels[key].flatten().clamp(0, size) for key in SPAN_KEYS)
    start, end = (F.cross_entropy(*pair, ignore_index=size) for pair in zip(logits, places))
    return (start + end) / 2


CLASSES = Task(F.cross_entropy, lambda outputs: outputs.argmax(1))
CLASSES_LAST = Task(token_cross_entropy, lambda outputs: outputs.argmax(-1))
NEXT_TOKEN = Task(next_token_cross_entropy, CLASSES_LAST.decide)
FLAGS = Task(F.binary_cross_entropy_with_logits, lambda outputs: outputs > 0)
VALUES = Task(F.mse_loss, None)


def task_of(outputs: Tensor, labels: Tensor) -> Task:
    """The task that some outputs and some labels suggest, not necessarily of the same examples."""
    width, count = outputs[0].numel(), labels[0].numel()
    if count == width:
        return (
            CLASSES if width > 1 and _on_simplex(labels) else FLAGS if are_flags(labels) else VALUES
        )
    if count > width or (labels != labels.long()).any():
        return VALUES  # whose loss explains that these labels would broadcast
    last = outputs.ndim > 2 and labels.shape[1:] == outputs.shape[1:-1] != outputs.shape[2:]
    return CLASSES_LAST if last else CLASSES


def default_loss(outputs: Tensor, labels: Tensor, probabilities: bool) -> LossFunction:
    """The task's loss, unless that would be a guess.

    Args:
        probabilities: Whether the model ends in a softmax or a sigmoid.
    """
    task, shape, width = task_of(outputs, labels), outputs.shape[1:], outputs[0].numel()
    if task is not VALUES and (probabilities or (width > 1 and _on_simplex(outputs))):
        raise _guess("The model's outputs are already probabilities", "nn.BCELoss(), say")
    if task is FLAGS and width == 1 and labels.is_floating_point():
        choice = "nn.BCEWithLogitsLoss() or nn.MSELoss()"
        raise _guess("One output with float labels of 0 and 1 may be either task", choice)
    if task is CLASSES and len(shape) > 1 and labels.shape[1:] == shape[1:] == shape[:-1]:
        raise _guess(f"Outputs of shape {tuple(shape)} have two possible class axes", "yours")
    return task.loss


def require_values(outputs: Tensor, labels: Tensor, many: Tensor) -> None:
    """Refuses a regression on labels that look like flags or probabilities.

    Args:
        labels: Those of the examples that have these outputs.
        many: Those of more examples.
    """
    many = rows(many).double()
    known = many[(many != IGNORED) & ~many.isnan()]
    values = set(known[:4096].unique().tolist())
    unit = all(0 <= value <= 1 for value in values)
    coded = values <= {-1, 0, 1} or values <= {0, 1, 255} or (unit and len(values) == 2)
    if coded and len(values) > 1 and len(known) > 5:
        raise _guess(f"The labels are only {sorted(values)}", "on flags of 0 and 1, or on values")
    if not unit or labels.numel() != outputs.numel():
        return
    f, y = rows(outputs).double().cpu(), rows(labels).double().cpu()
    sums = many.shape[1] > 1 and bool(((many.sum(1) - 1).abs() < 0.15).all())
    errors = [(guess - y).square().mean() for guess in (f, f.sigmoid(), f.softmax(1))]
    if (sums and errors[0] > 0.1 * errors[2]) or min(errors[1:]) < errors[0] / 2:
        raise _guess("The labels look like probabilities", "a cross-entropy or nn.MSELoss(), say")


def require_suited(default: LossFunction, outputs: Tensor, labels: Tensor, indices: Tensor) -> None:
    """Refuses training labels that belie a default loss which was chosen from a sample."""
    soft = default is CLASSES.loss and labels.shape == outputs.shape
    if (default is FLAGS.loss and not are_flags(labels)) or (soft and not _on_simplex(labels)):
        first, last = indices[[0, -1]].tolist()
        cause = f"Most labels look like classes, but not all of examples {first} to {last}"
        raise _guess(cause, "nn.MSELoss() or nn.BCEWithLogitsLoss(), say")


def are_flags(labels: Tensor) -> bool:
    """Whether each is 0 or 1."""
    return bool(((labels == 0) | (labels == 1)).all())


def _on_simplex(values: Tensor) -> bool:
    values = rows(values).float()
    ones = torch.ones_like(values[:, 0])
    return bool((values >= 0).all()) and torch.allclose(values.sum(1), ones, atol=2e-3)


def _guess(cause: str, choice: str) -> InputError:
    return InputError(
        f"{cause}, so a default loss would be a guess. Pass the training loss as `loss_fn`: "
        f"{choice}."
    )

"""Chooses the loss when the user gives none, and refuses where that would be a guess."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..tensors import rows
from .batch import Batch
from .per_example import LossFunction


def default_loss(outputs: Tensor, labels: Tensor, probabilities: bool) -> LossFunction:
    """Cross-entropy for classes, binary cross-entropy for flags, else the mean squared error.

    Args:
        outputs: Some outputs of the model.
        labels: Some labels, not necessarily of the same examples.
        probabilities: Whether the model ends in a softmax or a sigmoid.
    """
    shape, width = outputs.shape[1:], outputs[0].numel()
    floating, flags = labels.is_floating_point(), bool(((labels == 0) | (labels == 1)).all())
    elementwise = labels[0].numel() == width
    simplex = width > 1 and elementwise and _on_simplex(labels)
    if elementwise and not flags and not simplex:
        return F.mse_loss
    if probabilities or (width > 1 and _on_simplex(outputs)):
        raise _guess("The model's outputs are already probabilities", "nn.BCELoss(), say")
    if simplex:
        return F.cross_entropy
    if elementwise:
        if width == 1 and floating:
            choice = "nn.BCEWithLogitsLoss() or nn.MSELoss()"
            raise _guess("One output with float labels of 0 and 1 may be either task", choice)
        return F.binary_cross_entropy_with_logits
    if floating and not (labels == labels.round()).all():
        return F.mse_loss  # which explains that these labels would broadcast
    if len(shape) > 1 and labels.ndim == outputs.ndim - 1:
        first, last = labels.shape[1:] == shape[1:], labels.shape[1:] == shape[:-1]
        if first and last:
            raise _guess(f"Outputs of shape {tuple(shape)} have two possible class axes", "yours")
        if last:
            return _classes_last
    return F.cross_entropy


def require_suited(default: LossFunction, outputs: Tensor, batch: Batch) -> None:
    """Refuses training labels that belie a default loss which was chosen from a sample."""
    labels = batch.require_labels()
    if default is F.binary_cross_entropy_with_logits:
        suited = bool(((labels == 0) | (labels == 1)).all())
    else:
        suited = (
            default is not F.cross_entropy or labels.shape != outputs.shape or _on_simplex(labels)
        )
    if not suited:
        first, last = batch.indices[[0, -1]].tolist()
        cause = f"Most labels look like classes, but not all of examples {first} to {last}"
        raise _guess(cause, "nn.MSELoss() or nn.BCEWithLogitsLoss(), say")


def _classes_last(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(outputs.movedim(-1, 1), labels)


def _on_simplex(values: Tensor) -> bool:
    values = rows(values).float()
    ones = torch.ones_like(values[:, 0])
    return bool((values >= 0).all()) and torch.allclose(values.sum(1), ones, atol=2e-3)


def _guess(cause: str, choice: str) -> InputError:
    return InputError(
        f"{cause}, so a default loss would be a guess. Pass the training loss as `loss_fn`: "
        f"{choice}."
    )

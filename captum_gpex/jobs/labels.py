"""Classes, flags, token tags and values, all as *units*: an example, or one labelled token."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..problem import IGNORED, Batch, Problem, are_flags
from ..tensors import fitted_to, require_finite, rows


@dataclass(frozen=True)
class Kind:
    """What the labels are. A unit has `groups` of them, each of `classes` classes or a value.

    Attributes:
        name: "classes", "tags", "flags" or "values".
        axis: The class axis of the prediction.
    """

    name: str
    groups: int
    classes: int
    axis: int = -1

    def labels(self, batch: Batch) -> Tensor:
        """(examples, tokens, groups) on the CPU. All but tags have one token."""
        labels = batch.require_labels().cpu()
        require_finite(labels, batch.indices, f"the label of {batch.role} {{}}")
        if self.name == "values":
            return rows(labels).double()[:, None]
        if self.name == "flags":
            return (rows(labels) > 0.5).long()[:, None]
        if self.name == "classes" and labels[0].numel() > 1:
            labels = labels.argmax(1)
        labels = rows(labels).long()
        if (outside := ((labels < 0) | (labels >= self.classes)) & (labels != IGNORED)).any():
            raise InputError(
                f"The label of {batch.role} {int(batch.indices[outside.any(1)][0])} is out of "
                f"range; expected 0 to {self.classes - 1}, or {IGNORED} for none."
            )
        return labels[..., None]

    def known(self, labels: Tensor) -> Tensor:
        """Which of those tokens are units."""
        return (labels[..., 0] != IGNORED) | (self.name == "values")

    def outputs(self, prediction: Tensor) -> Tensor:
        """(examples, tokens, groups, classes) on the CPU."""
        prediction = prediction.movedim(self.axis, -1).cpu()
        if self.name == "values":
            return rows(prediction).double()[:, None, :, None]
        if self.name == "flags":
            return rows(prediction).float()[:, None, :, None] * torch.tensor([-0.5, 0.5])
        return prediction.float().reshape(len(prediction), -1, 1, self.classes)

    def targets(self, labels: Tensor) -> Tensor:
        """Units' labels as what a regression predicts: (units, groups, classes)."""
        return (
            labels[..., None] if self.name == "values" else F.one_hot(labels, self.classes).float()
        )


@dataclass(frozen=True)
class Units:
    """The training set's labels.

    Attributes:
        labels: (units, groups).
        owners: The position of each unit's example.
        tokens: Its place in that example.
        table: (examples, tokens, groups), with `IGNORED` where there is no unit.
    """

    labels: Tensor
    owners: Tensor
    tokens: Tensor
    table: Tensor


def kind_of(problem: Problem) -> Kind:
    """From the loss and a few labels, or an error if they are of no kind."""
    link, network = problem.objective.link, problem.network
    prediction, labels = network.prediction(problem.probe.outputs), problem.probe.batch.labels
    if labels is not None and not is_language(problem):
        width, count = prediction[0].numel(), labels[0].numel()
        if prediction.ndim == 2 and width > 1 and (count == 1 or link == "softmax"):
            return Kind("classes", 1, width)
        if prediction.ndim == 3 and labels.ndim == 2 and count < width:
            last = problem.objective.axis != 1 if link else labels.shape == prediction.shape[:2]
            return Kind("tags", 1, prediction.shape[2 if last else 1], 2 if last else 1)
        if count == width and prediction.ndim <= 2:
            flags = link == "sigmoid" or are_flags(problem.probe.sample.require_labels())
            return Kind("flags", width, 2) if flags else Kind("values", width, 1)
    raise InputError(
        f"The model predicts {tuple(prediction.shape[1:])} numbers for an example; expected "
        "classes, flags, token tags or a vector of values as labels. For language models, spans "
        "and masks, rank the examples by `recommended(model, train_dataset).self_influence()`."
    )


def is_language(problem: Problem) -> bool:
    """Whether the model predicts tokens."""
    network = problem.network
    prediction = network.prediction(problem.probe.outputs)
    vocabulary = (
        prediction.ndim == 3 and min(prediction.shape[1:]) > 1 and prediction.shape[2] >= 1000
    )
    return prediction.ndim == 3 and (network.generates or vocabulary)


def units_of(kind: Kind, parts: list[Tensor], positions: Tensor) -> Units:
    """From the `Kind.labels` of the batches that held these positions. Units keep that order."""
    shape = max(part.shape[1] for part in parts), kind.groups
    if kind.name == "tags":
        parts = [fitted_to(part - IGNORED, shape) + IGNORED for part in parts]
    table = torch.cat(parts)
    places, tokens = kind.known(table).nonzero(as_tuple=True)
    return Units(table[places, tokens], positions[places], tokens, table[positions.argsort()])

"""The prediction score whose change the evaluators measure."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from ..problem import TrainSet, are_flags, read_batch
from ..tensors import require_finite, rows, wide

_KINDS = ("auto", "margin", "output")


class Measure:
    """One number for each query, from a model's outputs.

    The margin of a class is its logit minus the log-sum-exp of the others. The margin of a 0/1
    label is its own logit, negated for 0.

    Args:
        inputs: The labelled queries.
        train: The training set, whose labels tell regression from classification.
        kind: "margin", "output", or "auto": the output in regression and else the margin.
        target: Which output or 0/1 label, where there are several.
        losses: Loss functions in use, which settle whether labels of 0.0 and 1.0 are classes.

    Attributes:
        by_class: Whether this is the margin of a query's only label, which its loss follows.
        scale: A size that the outputs of a sound model may have.
    """

    def __init__(
        self, inputs: Any, train: TrainSet, kind: str, target: int | None, losses: Iterable[Any]
    ) -> None:
        if kind not in _KINDS:
            raise InputError(f"measure is {kind!r}; expected one of {_KINDS}.")
        if target is not None and not isinstance(target, Integral):
            raise InputError(f"target is {target!r}; expected the index of one output.")
        if isinstance(inputs, DataLoader | Dataset):
            raise InputError(f"inputs is a {type(inputs).__name__}; expected one labelled batch.")
        self.inputs, self.queries = inputs, read_batch(inputs)
        labels = self.queries.require_labels().cpu()
        if not len(labels):
            raise InputError("inputs is empty; expected at least one labelled query.")
        self.labels = require_finite(rows(labels), self.queries.indices, "the label of query {}")
        self.kind = self._infer(train, losses) if kind == "auto" else kind
        several = self.labels.shape[1] > 1
        self.by_class = self.kind == "margin" and not several
        if several == (target is None) and (several or self.by_class):
            raise InputError(
                f"target is {target} and each query has {self.labels.shape[1]} labels; expected a "
                "target where there are several. Pass class indices as labels for the margin of a "
                'class, or measure="output" with the `target` to follow.'
            )
        self.target, self.chosen = int(target or 0), target is not None
        if several:
            _column(self.labels, self.target)  # a target out of range is refused at once
        self.scale = max(1.0, float(self.labels.double().abs().max()) * (self.kind == "output"))

    def __call__(self, outputs: Tensor) -> Tensor:
        outputs = rows(outputs)
        if not self.by_class:
            if outputs.shape[1] > 1 and not self.chosen:
                raise InputError(
                    f"The model has {outputs.shape[1]} outputs and the labels are not classes; "
                    "expected one. Pass integer labels, or name an output with `target`."
                )
            sign = _signs(_column(self.labels, self.target)) if self.kind == "margin" else 1
            return sign * _column(outputs, self.target)
        if outputs.shape[1] == 1:
            return _signs(self.labels[:, 0]) * outputs[:, 0]
        own = self.labels == torch.arange(outputs.shape[1])
        if not own.any(1).all():
            raise InputError(
                f"The label {self.labels[~own.any(1)][0].item()} is out of range; expected 0 to "
                f"{outputs.shape[1] - 1}. Number the classes from 0."
            )
        return outputs[own] - outputs.masked_fill(own, -torch.inf).logsumexp(1)

    def slopes(self, outputs: Tensor) -> Tensor:
        """Each query's derivative by its outputs, (queries, outputs)."""
        with torch.inference_mode(False), torch.enable_grad():
            values = rows(wide(outputs)).cpu().clone().requires_grad_()
            return torch.autograd.grad(self(values).sum(), values)[0]

    def _infer(self, train: TrainSet, losses: Iterable[Any]) -> str:
        if not self.labels.is_floating_point():
            return "margin"
        labels = (train.read(index[None]).require_labels() for index in train.spread(256))
        if not (are_flags(self.labels) and all(map(are_flags, labels))):
            return "output"
        for loss in losses:
            if isinstance(loss, nn.MSELoss) or loss is functional.mse_loss:
                return "output"
            binary = functional.binary_cross_entropy_with_logits
            if isinstance(loss, nn.BCEWithLogitsLoss) or loss is binary:
                return "margin"
        raise InputError(
            "Float labels of 0 and 1 may be classes or a regression's values. Pass "
            'measure="margin" for classes or measure="output" for regression. In place of '
            "one-hot labels, give the queries class indices."
        )


def _signs(labels: Tensor) -> Tensor:
    if not are_flags(labels):
        raise InputError(
            f"Labels from {labels.min().item()} to {labels.max().item()} for a single output; "
            'expected 0 or 1 for its margin. Pass measure="output" for regression.'
        )
    return 2 * labels.double() - 1


def _column(values: Tensor, target: int) -> Tensor:
    if not 0 <= target < values.shape[1]:
        raise InputError(f"target is {target}; expected 0 to {values.shape[1] - 1}.")
    return values[:, target]

"""Explainers that fit a kernel machine to the model, and how well it matches."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..engine import Engine, Queries
from ..problem import CLASSES, FLAGS, Batch, task_of
from ..tensors import at_least_single, rows, wide
from .base import Explainer


@dataclass(frozen=True)
class Fidelity:
    """How closely a kernel machine follows the model.

    Attributes:
        correlation: Pearson's, for each output. An output on which the model never varies has 1.
        error: The root mean square difference, for each output. It shows a bias too.
        agreement: The share of examples with the model's decision. None where nothing is decided.
        model_accuracy: The share that the model gets right. None without class labels.
        surrogate_accuracy: The share that the kernel machine gets right.
        constant: Which outputs of the model never vary.
        outputs: The model's outputs, (examples, outputs).
        predictions: The kernel machine's.
        agrees: For each example, whether the decisions are the same.
    """

    correlation: Tensor
    error: Tensor
    agreement: float | None
    model_accuracy: float | None
    surrogate_accuracy: float | None
    constant: Tensor = field(repr=False)
    outputs: Tensor = field(repr=False)
    predictions: Tensor = field(repr=False)
    agrees: Tensor | None = field(repr=False)


class KernelMachine(Explainer):
    """An explainer whose scores add up to a prediction of its own."""

    _channels = False

    def predict(self, inputs: Any) -> Tensor:
        """The kernel machine's outputs, (queries, outputs), for inputs as in `attribute`."""
        with self._session() as problem:
            queries, engine = Queries(problem, inputs, labelled=False), self._fitted(problem)
            parts = [self._predict(engine, batch) for batch in engine.batches(queries)]
            return torch.cat(parts).to(problem.dtype)

    def fidelity(self, dataset: Any) -> Fidelity:
        """Compares the kernel machine with the model on a held-out data set, loader or batch."""
        with self._session() as problem:
            queries, engine = Queries(problem, dataset, labelled=None), self._fitted(problem)
            parts = [
                (
                    *self._compared(engine, batch),
                    None if problem.network.next_only else batch.labels,
                )
                for batch in engine.batches(queries)
            ]
        columns: list[Any] = [c[0] if c[0] is None else torch.cat(c).cpu() for c in zip(*parts)]
        return _fidelity(*columns)

    @abstractmethod
    def _predict(self, engine: Engine, batch: Batch) -> Tensor:
        """The kernel machine's outputs, (examples, outputs)."""

    def _compared(
        self, engine: Engine, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The explained outputs and the kernel machine's, then the two that decisions rest on.

        The pairs differ only where a submodule is explained. None: no decision rests on it.
        """
        outputs, predictions = engine.problem.network(batch), self._predict(engine, batch)
        return rows(outputs), predictions, outputs, predictions.view(outputs.shape)


def _fidelity(
    outputs: Tensor,
    predictions: Tensor,
    final: Tensor | None,
    replaced: Tensor,
    labels: Tensor | None,
) -> Fidelity:
    own, other = (wide(values) - wide(values).mean(0) for values in (outputs, predictions))
    constant = own.abs().amax(0) <= 1e-6 * outputs.abs().amax(0)
    lengths = (own.norm(dim=0) * other.norm(dim=0)).clamp(min=1e-300)
    correlation = torch.where(constant, 1.0, (own * other).sum(0) / lengths).float()
    tensors = constant, at_least_single(outputs), predictions.to(at_least_single(outputs))
    error = (wide(outputs) - wide(predictions)).square().mean(0).sqrt().float()
    if final is None or (decide := _decision(final, labels)) is None:
        return Fidelity(correlation, error, None, None, None, *tensors, None)
    model, machine = rows(decide(final)), rows(decide(replaced))
    accuracies: list[Any] = [None, None]
    if labels is not None:
        truth = rows(labels if labels.numel() == model.numel() else labels.argmax(1))
        counted = truth >= 0  # a negative label is an ignored one
        accuracies = [float((each == truth)[counted].float().mean()) for each in (model, machine)]
    same = model == machine
    return Fidelity(
        correlation, error, float(same.float().mean()), *accuracies, *tensors, same.all(1)
    )  # type: ignore[call-arg]


def _decision(outputs: Tensor, labels: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """How outputs become decisions, as far as the labels tell; None for a regression."""
    if labels is None:
        return CLASSES.decide if outputs.ndim == 2 and outputs.shape[1] > 1 else None
    if (task := task_of(outputs, labels)) is FLAGS and outputs.min() >= 0 and outputs.max() <= 1:
        return lambda probabilities: probabilities > 0.5
    return task.decide

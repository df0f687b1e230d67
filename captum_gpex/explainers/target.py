"""The target derivative: each example's loss gradient at the trained model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..kernels import Kernel
from ..kernels.base import State
from ..problem.batch import Batch
from ..problem.problem import Temperature, check_temperature
from .base import Explainer


class TargetDerivative(Explainer):
    """`α_i = −L′(f(x_i) / T, y_i) / n`. With the influence kernel, these are influence functions.

    Args:
        temperature: `T`. A trained network's residuals are near zero on all but a few outliers;
            softening its logits spreads the importance. "auto" is the least `T ≥ 1` at which the
            mean top probability on the training set is at most 0.9.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    _saved = ("temperature",)

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        *,
        kernel: Kernel | str = "ntk",
        temperature: Temperature = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(model, train_dataset, kernel, **options)
        self.temperature = check_temperature(temperature)

    def _check(self) -> None:
        self._context.descent(self._context.probe, self._context.outputs)

    def _fit(self) -> State:
        temperature = self._context.temperature(self.temperature)
        return {"temperature": torch.tensor(temperature, dtype=torch.float64)}

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        temperature = float(self._state["temperature"])
        return self._context.descent(batch, outputs, temperature) / len(self._train)

    def _self_influence(self, batch: Batch) -> Tensor:
        if self._state["temperature"] == 1:
            return super()._self_influence(batch)
        return self._scorer.bilinear(batch, self._test_descent, self._importance)

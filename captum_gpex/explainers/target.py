"""The target derivative: each example's loss gradient at the trained model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Site, fitted
from ..kernels import Kernel
from ..problem import Problem, Temperature, check_temperature
from .base import Explainer


@dataclass(frozen=True, eq=False)
class Descent(Importance):
    """`α_i = −L′(f(x_i) / T, y_i) / n`, at the model's own weights."""

    temperature: float = 1.0

    def alpha(self, at: Site) -> Tensor:
        return at.final.descent(self.temperature).div_(len(at.problem.train))

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return super().own(at) if self.temperature == 1 else (self.slope(at), self.alpha(at))


class TargetDerivative(Explainer):
    """`α_i = −L′(f(x_i) / T, y_i) / n`. With the influence kernel, these are influence functions.

    Args:
        temperature: `T`. A trained network's residuals are near zero on all but a few outliers;
            softening its logits spreads the importance. "auto" is the least `T ≥ 1` at which the
            mean top probability on the training set is at most 0.9.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """

    _settings = ("temperature",)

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

    def _build(self, problem: Problem) -> Engine:
        importance = Descent(problem.temperature(self.temperature))
        return Engine(problem, fitted(problem, self.kernel, importance))

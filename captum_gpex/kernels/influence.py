"""The influence-function kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..curvature import CURVATURES, Curvature, choose
from ..curvature.decay import weight_decay
from ..errors import InputError
from ..gradients import Features
from ..problem import Checkpoints, Layer, Problem, Temperature, check_temperature, positive
from .base import Kernel, State
from .tangent import NTK


class Influence(NTK):
    """`K(x, z) = J(x) H⁻¹ J(z)ᵀ`, with `H` the mean Gauss-Newton matrix plus `damping · I`.

    Args:
        curvature: How `H` is inverted. "exact" suits a few thousand parameters; "cg" is exact to a
            tolerance at any size, but slow; "ekfac" and "low_rank" are approximations whose cost
            is linear in the training set, and "blend" is their mean. "auto" is "exact" for small
            models and "blend" for the rest.
        damping: Absolute. By default the weight decay, if the weights show that training converged
            under one, and otherwise it is scaled to the curvature.
        temperature: Divides the logits in `H`, which keeps a confident model's curvature from
            resting on a few examples. "auto" is the least at which the mean top probability on the
            training set is at most 0.9.
        layers: As in `NTK`.
        checkpoints: As in `NTK`. Each has its own curvature and temperature.
    """

    solver: Curvature
    fits_data = True

    def __init__(
        self,
        curvature: str = "auto",
        damping: float | None = None,
        temperature: Temperature = 1.0,
        layers: Layer | Sequence[Layer] | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        super().__init__(layers, checkpoints)
        if curvature != "auto" and curvature not in CURVATURES:
            raise InputError(
                f"curvature is {curvature!r}; expected one of {['auto', *CURVATURES]}."
            )
        self.curvature, self.temperature = curvature, check_temperature(temperature)
        self.damping = None if damping is None else positive("damping", damping, " or None")

    def bind(self, problem: Problem) -> Kernel:
        bound: Any = super().bind(problem)
        if self.curvature == "auto":
            bound.curvature = choose(problem, bound.jacobian, self.damping)
        return bound

    def moved(self, problem: Problem) -> Kernel:
        other: Any = self._unbound.bind(problem.at(self.context.network.weights))
        other.curvature = self.curvature
        other.restore(self.state | self.solver.detached())
        return other

    def fit(self) -> State:
        temperature = self.context.temperature(self.temperature)
        self.solver = self._solver(temperature)
        return {
            "temperature": torch.tensor(temperature, dtype=torch.float64),
            **self.solver.fit(self.damping or self._decay(temperature)),
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        if not hasattr(self, "solver"):
            self.solver = self._solver(float(state["temperature"]))
        self.solver.restore(state)

    def precondition(self, features: Features) -> Features:
        return self.solver.solve(features)

    def diagonal(self, features: Features) -> Tensor:
        return self.solver.quadratic(features)

    def query_bytes(self) -> int:
        return self.sample.query_bytes() + self.solver.query_bytes(self.sample)

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("curvature", "damping", "temperature")}
        return own | super().settings()

    def _decay(self, temperature: float) -> float | None:
        problem = self.context.limited(self.example_bytes())
        labelled = problem.probe.batch.labelled and temperature == 1
        return weight_decay(problem, self.jacobian) if labelled else None

    def _solver(self, temperature: float) -> Curvature:
        problem = self.context.limited(self.example_bytes())
        return CURVATURES[self.curvature](problem, self.jacobian, temperature)

    def _arguments(self) -> list[str]:
        own = [repr(self.curvature), f"damping={self.damping}", f"temperature={self.temperature!r}"]
        return own + super()._arguments()

"""Fits a kernel machine to the model's outputs, given only products with the kernel matrix."""

__lazy_modules__ = ["scipy.optimize"]

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from scipy.optimize import brentq
from torch import Tensor

from ..errors import NumericalError

ITERATIONS = 3000
_MEMORY = 100

type Operator = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SoftLoss:
    """The task's plain loss between a machine's outputs and the model's, (examples, outputs).

    Attributes:
        link: "softmax", "sigmoid", or None for the squared loss. The last two are means over the
            outputs, as in torch.
        shape: One example's outputs.
        axis: The class axis of a softmax, counting the batch's.
    """

    link: str | None
    shape: tuple[int, ...]
    axis: int

    def gradient(self, values: Tensor, targets: Tensor) -> Tensor:
        """`L′(values, targets)`."""
        return self.mean(values) - self.mean(targets)

    def miss(self, values: Tensor, targets: Tensor) -> float:
        """How far a machine is from the model: 1 at an error of 3%, or 5% of other decisions."""
        if self.link is None:
            errors, spreads = (values - targets).abs(), (targets - targets.median(0).values).abs()
            usual = errors.median(0).values / spreads.median(0).values  # whatever the outliers
            live = spreads.median(0).values > 1e-6 * targets.abs().median(0).values
            whole = (errors.norm(dim=0) / spreads.norm(dim=0)).nan_to_num(0, 0)
            return float(torch.where(live, usual.maximum(whole), 0).max()) / 0.03
        own, other = (
            each > 0 if self.link == "sigmoid" else each.view(-1, *self.shape).argmax(self.axis)
            for each in (values, targets)
        )
        return float((own != other).double().mean()) / 0.05

    def steepness(self) -> float:
        """The most that the Hessian's largest eigenvalue can be."""
        classes = self.shape[self.axis - (self.axis > 0)] if self.link == "softmax" else 1
        return (
            {"softmax": 1 / 2, "sigmoid": 1 / 4, None: 2}[self.link]
            * classes
            / math.prod(self.shape)
        )

    def mean(self, values: Tensor) -> Tensor:
        """The part of the gradient that each side gives."""
        if self.link == "softmax":
            probabilities = values.view(-1, *self.shape).softmax(self.axis).flatten(1)
            return probabilities.mul_(self.shape[self.axis - (self.axis > 0)] / values.shape[1])
        return (values.sigmoid() if self.link else 2 * values) / values.shape[1]


def solve(
    kernel: Operator,
    precondition: Operator,
    newton: Callable[[Tensor, Tensor], Tensor] | None,
    loss: SoftLoss,
    targets: Tensor,
    offset: Tensor,
    l2: float,
    tolerance: float,
    room: int,
    trial: bool = False,
) -> Tensor:
    """The `α = −L′(g, targets) / (n · l2)` at which `g = K α + offset`.

    This minimises `mean L(g, targets) + (l2 / 2) αᵀKα` by L-BFGS in the kernel's function space.
    A function is held as the pair `(a, K a)`, so inner products and the line search are free, and
    an iteration costs one product with `K`.

    Args:
        kernel: `a ↦ K a`.
        precondition: Approximates `(l2 · I + W K / n)⁻¹`, for `W` the loss's Hessian.
        newton: Applies that exactly, given `g` and `a`. It then replaces L-BFGS.
        tolerance: The largest gap between `K α + offset` and `g`, relative to the targets' size.
        room: Bytes for the history of L-BFGS.
        trial: Give up early, since a higher `l2` will do.
    """
    n, size = len(targets), float(targets.square().mean().sqrt()) or 1.0

    def paired(coefficients: Tensor) -> Tensor:
        return torch.stack([coefficients, kernel(coefficients)])

    def dot(a: Tensor, b: Tensor) -> float:
        return float(torch.vdot(a[0].flatten(), b[1].flatten()))

    def residual(point: Tensor) -> Tensor:
        return (loss.mean(point[1] + offset) - wanted) / n + l2 * point[0]

    def slope(point: Tensor, direction: Tensor, length: float) -> float:
        return dot(residual(point.add(direction, alpha=length))[None], direction)

    point, wanted = targets.new_zeros(2, *targets.shape), loss.mean(targets)
    gradient = paired(residual(point))
    history: list[tuple[Tensor, Tensor, float]] = []
    memory = max(2, min(_MEMORY, room // (2 * point.nbytes)))
    for _ in range(math.ceil(ITERATIONS / (10 if trial else 1))):
        gap = float(gradient[1].abs().max()) / l2 / size
        if gap <= tolerance:
            return point[0] - gradient[0] / l2
        direction, shares = -gradient, []
        for step, change, curvature in reversed(history):
            shares.append(dot(step, direction) / curvature)
            direction.sub_(change, alpha=shares[-1])
        direction = (
            paired(newton(point[1] + offset, direction[0])) if newton else precondition(direction)
        )
        for (step, change, curvature), share in zip(history, reversed(shares)):
            direction.add_(step, alpha=share - dot(change, direction) / curvature)
        if not (length := _line_search(cache(partial(slope, point, direction)))):
            if not history:
                break
            history = []
            continue
        point = point + length * direction
        before, gradient = gradient, paired(residual(point))
        step, change = length * direction, gradient - before
        if not newton and (curvature := dot(step, change)) > 0:
            history = [*history[1 - memory :], (step, change, curvature)]
    raise NumericalError(
        f"The surrogate's scores miss its prediction by {gap:.1e} of the outputs' size; expected "
        f"{tolerance:g}. Raise `l2` (now {l2:g}) or `tolerance`, or use a float64 model."
    )


def descend(
    kernel: Operator, loss: SoftLoss, targets: Tensor, steps: int, rate: float | None
) -> Tensor:
    """The `α` that sums `−rate · L′(K α, targets) / n` over steps of gradient descent from zero.

    The default rate is the inverse of the largest curvature, found by power iteration.
    """
    if rate is None:
        vector = loss.gradient(0 * targets, targets)
        for _ in range(8):
            vector = kernel(vector / vector.norm().clamp(min=1e-300))
        rate = len(targets) / loss.steepness() / (float(vector.norm()) or 1.0)
    importance = torch.zeros_like(targets)
    for _ in range(steps):
        importance -= rate * loss.gradient(kernel(importance), targets) / len(targets)
    start, end = (loss.gradient(g, targets).norm() for g in (0 * targets, kernel(importance)))
    if not end <= start:
        raise NumericalError(f"Gradient descent diverged at learning_rate={rate:g}. Lower it.")
    return importance


def _line_search(slope: Callable[[float], float]) -> float:
    """The root of a convex function's slope; zero if it does not fall at first."""
    if not slope(0.0) < 0:
        return 0.0
    high = 1.0
    while slope(high) < 0 and high < 1e12:
        high *= 4
    return brentq(slope, 0.0, high, xtol=1e-300, rtol=1e-4, maxiter=500) if high < 1e12 else 0.0

"""The one place that knows the task: the per-example loss and its derivatives, at any margin."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..tensors import close, precise, rows, seeded, wide
from .batch import IGNORED
from .hessian import Hessian
from .losses import Loss
from .network import Network
from .per_example import LossFunction, next_token_cross_entropy, token_cross_entropy, token_gradient

_SATURATED = 100.0  # a logit whose probability rounds to 0 or 1


class Objective:
    """A loss, and what a few examples reveal about its form.

    Args:
        literal: Differentiate the loss as it is, even if the outputs are log-probabilities.

    Attributes:
        link: "softmax" or "sigmoid" for a cross-entropy on logits (with any weights, smoothing or
            ignored labels), else None. It is found numerically, so plain functions have one too.
        axis: The class axis of a softmax.
        labels: Gives a batch's labels in the form that the other methods take.
    """

    def __init__(
        self, loss: Loss | LossFunction, outputs: Tensor, labels: Any, literal: bool = False
    ) -> None:
        self.loss = loss if isinstance(loss, Loss) else Loss(loss)
        self.per_example, self.labels = self.loss.per_example(), self.loss.labels
        outputs = precise(outputs)
        self.axis = 1
        # Normalising log-probabilities again changes no gradient by the parameters, and turns
        # their negative log-likelihood, which is flat in them, into a cross-entropy.
        axes = [a for a in (1, -1) if outputs.ndim > 1 and outputs.shape[a] > 1]
        normalised = (a for a in axes if not literal and outputs.logsumexp(a).abs().max() < 0.02)
        self._log_axis = next(normalised, None)
        self.link = self._find_link(outputs, labels, axes)
        self._probe = outputs, labels

    def at(self, network: Network) -> Objective:
        """The same, for a loss that reads parameters at this network's weights."""
        if not self.loss.channel:
            return self
        other = copy.copy(self)
        other.per_example = replace(self.loss, network=network).per_example()
        return other

    def values(self, outputs: Tensor, labels: Any) -> Tensor:
        """The loss of each example, in float64."""
        outputs = precise(outputs)
        if self._log_axis is not None:
            outputs = outputs.log_softmax(self._log_axis)
        return wide(self.per_example(outputs, labels))

    def counts(self, labels: Any) -> Tensor | None:
        """How many labelled tokens each example has, if labels are tokens or their tags."""
        if self.link != "softmax" or not torch.is_tensor(labels) or labels.is_floating_point():
            return None
        shift = self.loss.function is next_token_cross_entropy
        return rows(labels[:, shift:] != IGNORED).sum(1) if labels.ndim > 1 else None

    def gradient(self, outputs: Tensor, labels: Any, temperature: float = 1.0) -> Tensor:
        """`L′(outputs / temperature)`, `precise` and shaped like `outputs`."""
        logits = precise(outputs) if temperature == 1 else precise(outputs) / temperature
        if self.link == "sigmoid":
            up, down = self._sigmoid_weights(logits, labels)
            return up * logits.sigmoid() - down * (-logits).sigmoid()
        if (gradient := token_gradient(self.loss.function, logits, labels)) is not None:
            return gradient
        gradient = self._autograd(logits, labels)
        if self.link == "softmax":  # p − 1 rounds to zero, but the entries sum to zero
            top = logits.max(self.axis, keepdim=True).indices
            others = gradient.contiguous().scatter_(self.axis, top, 0.0)
            return others.scatter_(self.axis, top, -others.sum(self.axis, keepdim=True))
        return gradient

    def root(
        self, outputs: Tensor, labels: Any, temperature: float, sampled: bool = False
    ) -> Callable[[Tensor], Tensor]:
        """`z ↦ R z` per example, where `R Rᵀ` is the loss's Hessian at `outputs / temperature`.

        Both `z` and the result are (count, examples, outputs), and `sampled` promises a count of
        one. A piecewise linear loss has no curvature of its own, and gets the identity. A model's
        own loss of unknown form gets the outer product of its gradient.
        """
        logits = precise(outputs) / temperature
        if self.link == "softmax":  # R = √m (diag √p − p √pᵀ)
            p, axis = logits.softmax(self.axis), self.axis % logits.ndim - logits.ndim
            roots = (self._mass(logits, labels).clamp(min=0) * p).sqrt_()

            def product(z: Tensor) -> Tensor:
                scaled = roots * z.to(p).reshape(len(z), *p.shape)
                return scaled.addcmul_(p, -scaled.sum(axis, keepdim=True)).reshape(z.shape)

            return product
        if self.link == "sigmoid":
            weight = sum(self._sigmoid_weights(logits, labels))
            diagonal = rows(weight * logits.sigmoid() * (-logits).sigmoid()).sqrt()
        elif self.loss.function is None:
            diagonal = self._autograd(logits, labels)
        elif self.hessian == "flat":
            diagonal = rows(torch.ones_like(logits))
        else:
            hessian = Hessian(partial(self.values, labels=labels), logits)
            return lambda z: (hessian.sampled_root if sampled else hessian.root)(z.to(hessian.ones))
        return lambda z: diagonal * z.to(diagonal)

    @cached_property
    def hessian(self) -> str:
        """Without a link, its form by the outputs: "flat", "diagonal" or "dense"."""
        outputs, labels = self._probe
        try:
            diagonal = Hessian(partial(self.values, labels=labels), outputs).diagonal
        except RuntimeError:  # torch has no second derivative of its hinge losses
            return "flat"
        return "dense" if diagonal is None else "diagonal" if (diagonal > 0).any() else "flat"

    def margin_root(self, outputs: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """`√(r(1 − r))` times the margin's gradient, with `r = sigmoid(−margin / temperature)`.

        The margin of logits (examples, classes) is the label's minus the log-sum-exp of the rest.
        """
        logits = wide(outputs)
        label = self._autograd(torch.zeros_like(logits), labels).argmin(1, keepdim=True)
        others = logits.scatter(1, label, -torch.inf)
        margin = (logits.gather(1, label) - others.logsumexp(1, keepdim=True)) / temperature
        weight = self._mass(logits, labels).clamp(min=0) * margin.sigmoid() * (-margin).sigmoid()
        return weight.sqrt() * (-others.softmax(1)).scatter(1, label, 1.0)

    def unpadded(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A softmax over several positions as (positions, classes), without the ignored ones.

        Other outputs are returned as they are.
        """
        if self.link != "softmax" or outputs.ndim < 3:
            return outputs
        counted = self._mass(precise(outputs), labels).squeeze(self.axis) > 0
        return outputs.movedim(self.axis, -1)[counted]

    def confidence(self, outputs: Tensor) -> Tensor:
        """The top class's probability in each of a classifier's `unpadded` predictions."""
        if self.link == "softmax":
            return outputs.softmax(-1).amax(-1)
        return outputs.abs().sigmoid()

    def _autograd(self, outputs: Tensor, labels: Tensor) -> Tensor:
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            return torch.autograd.grad(self.values(outputs, labels).sum(), outputs)[0]

    def _mass(self, like: Tensor, labels: Tensor) -> Tensor:
        """The `m` of a softmax loss's gradient `m p − t`: class weight, or zero if ignored."""
        first = torch.zeros_like(like)
        first.narrow(self.axis, 0, 1).fill_(_SATURATED)
        change = self._autograd(first, labels) - self._autograd(-first, labels)
        return change.narrow(self.axis, 0, 1)

    def _sigmoid_weights(self, like: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The `a` and `b` of a sigmoid loss's gradient `a σ(f) − b σ(−f)`."""
        high = torch.full_like(like, 10 * _SATURATED)
        return self._autograd(high, labels), -self._autograd(-high, labels)

    def _find_link(self, outputs: Tensor, labels: Any, axes: list[int]) -> str | None:
        self.values(outputs, labels)  # faults in the labels or the loss surface here
        if self.loss.function in (token_cross_entropy, next_token_cross_entropy):
            self.axis = -1
            return "softmax"
        logits = torch.randn(outputs.shape, generator=seeded(0), device="cpu").to(outputs)
        try:
            gradient = self._autograd(logits, labels)
        except RuntimeError:  # the loss takes probabilities only
            return None
        change = gradient - self._autograd(torch.zeros_like(logits), labels)
        if not change.any():
            return None
        matches = partial(close, change, tolerance=1e-8 if logits.dtype == torch.float64 else 1e-3)
        for self.axis in axes:
            shift = logits.softmax(self.axis) - 1 / logits.shape[self.axis]
            if matches(self._mass(logits, labels) * shift):
                return "softmax"
        weight = torch.add(*self._sigmoid_weights(logits, labels))  # infinite for an exponential
        sigmoid = weight.isfinite().all() and matches(weight * (logits.sigmoid() - 0.5))
        return "sigmoid" if sigmoid else None

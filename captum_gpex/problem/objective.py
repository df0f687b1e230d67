"""The one place that knows the task: the per-example loss and its derivatives, at any margin."""

from functools import cached_property

import torch
from torch import Tensor

from ..tensors import close, rows, seeded, wide
from .per_example import LossFunction, PerExample

_SATURATED = 100.0  # a logit whose probability rounds to 0 or 1


class Objective:
    """A loss, and what a few examples reveal about its form.

    Args:
        literal: Differentiate the loss as it is, even if the outputs are log-probabilities.

    Attributes:
        link: "softmax" or "sigmoid" for a cross-entropy on logits (with any weights, smoothing or
            ignored labels), else None. It is found numerically, so plain functions have one too.
        axis: The class axis of a softmax.
    """

    def __init__(
        self, loss_fn: LossFunction, outputs: Tensor, labels: Tensor, literal: bool = False
    ) -> None:
        self.per_example = PerExample(loss_fn)
        outputs = wide(outputs)
        self.axis = 1
        # Normalising log-probabilities again changes no gradient by the parameters, and turns
        # their negative log-likelihood, which is flat in them, into a cross-entropy.
        axes = [a for a in (1, -1) if outputs.ndim > 1 and outputs.shape[a] > 1]
        normalised = (a for a in axes if not literal and outputs.logsumexp(a).abs().max() < 0.02)
        self._log_axis = next(normalised, None)
        self.link = self._find_link(outputs, labels, axes)
        self._probe = outputs, labels

    def values(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The loss of each example, in float64."""
        outputs = wide(outputs)
        if self._log_axis is not None:
            outputs = outputs.log_softmax(self._log_axis)
        return self.per_example(outputs, labels.to(outputs.device))

    def gradient(self, outputs: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
        """`L′(outputs / temperature)` in float64, shaped like `outputs`."""
        logits = wide(outputs) / temperature
        if self.link == "sigmoid":
            up, down = self._sigmoid_weights(logits, labels)
            return up * logits.sigmoid() - down * (-logits).sigmoid()
        gradient = self._autograd(logits, labels)
        if self.link == "softmax":  # p − 1 rounds to zero, but the entries sum to zero
            top = logits.argmax(self.axis, keepdim=True)
            others = gradient.scatter(self.axis, top, 0.0)
            return others.scatter(self.axis, top, -others.sum(self.axis, keepdim=True))
        return gradient

    def root_product(
        self, outputs: Tensor, labels: Tensor, temperature: float, z: Tensor
    ) -> Tensor:
        """`R z` per example, where `R Rᵀ` is the loss's Hessian at `outputs / temperature`.

        Both `z` and the result are (..., examples, outputs). For a piecewise linear loss, which has
        no curvature of its own, `R` is the identity.
        """
        logits = wide(outputs) / temperature
        z = z.to(logits)
        if self.link == "softmax":  # R = √m (diag √p − p √pᵀ)
            p, axis = logits.softmax(self.axis), self.axis % logits.ndim - logits.ndim
            scaled = (self._mass(logits, labels).clamp(min=0) * p).sqrt()
            scaled = scaled * z.reshape(*z.shape[:-2], *logits.shape)
            return (scaled - p * scaled.sum(axis, keepdim=True)).reshape(z.shape)
        if self.link == "sigmoid":
            weight = sum(self._sigmoid_weights(logits, labels))
            return rows(weight * logits.sigmoid() * (-logits).sigmoid()).sqrt() * z
        return z if self._is_flat else self._general_root_product(logits, labels, z)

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
        counted = self._mass(outputs, labels).squeeze(self.axis) > 0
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

    def _find_link(self, outputs: Tensor, labels: Tensor, axes: list[int]) -> str | None:
        self.values(outputs, labels)  # faults in the labels or the loss surface here
        logits = torch.randn(outputs.shape, generator=seeded(0), device="cpu").to(outputs)
        try:
            gradient = self._autograd(logits, labels)
        except RuntimeError:  # the loss takes probabilities only
            return None
        change = gradient - self._autograd(torch.zeros_like(logits), labels)
        if not change.any():
            return None
        for self.axis in axes:
            shift = logits.softmax(self.axis) - 1 / logits.shape[self.axis]
            if close(change, self._mass(logits, labels) * shift, 1e-8):
                return "softmax"
        up, down = self._sigmoid_weights(logits, labels)
        return "sigmoid" if close(change, (up + down) * (logits.sigmoid() - 0.5), 1e-8) else None

    @cached_property
    def _is_flat(self) -> bool:
        outputs, labels = self._probe
        try:
            return not self._general_root_product(
                outputs, labels, rows(torch.ones_like(outputs))
            ).any()
        except RuntimeError:  # torch has no second derivative of its hinge losses
            return True

    def _general_root_product(self, outputs: Tensor, labels: Tensor, z: Tensor) -> Tensor:
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            total = self.values(outputs, labels).sum()
            gradient = rows(torch.autograd.grad(total, outputs, create_graph=True)[0])

        def times(vector: Tensor) -> Tensor:
            if not gradient.requires_grad:
                return torch.zeros_like(vector)
            options = {"retain_graph": True, "materialize_grads": True}
            return rows(torch.autograd.grad(gradient, outputs, vector, **options)[0])

        ramp = torch.arange(1, gradient.shape[1] + 1).to(gradient).expand_as(gradient).detach()
        diagonal = times(torch.ones_like(ramp))
        if close(times(ramp), diagonal * ramp, 1e-8):
            return diagonal.clamp(min=0).sqrt() * z
        hessian = torch.stack([times((ramp == j).to(ramp)) for j in ramp[0]], 1)
        values, vectors = torch.linalg.eigh(hessian)
        return (vectors @ (values.clamp(min=0).sqrt() * z)[..., None])[..., 0]

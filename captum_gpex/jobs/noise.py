"""How likely each label is to be wrong, given predictions that never saw it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import seeded

_FITTED = 2**18  # numbers of one view, beyond which a sample of the units fits the noise
_PATTERN = 5.0  # the log-likelihood for each class by which a pattern must beat even noise
# The views' expected total weight. Where classes lie far apart, noisy labels and vague predictions
# fit equally well, and this decides for the noise.
_SHARP = 5.0
_ROUNDS = 50
_CLEAN, _BROAD = 8.0, 3.0  # degrees of freedom of a right value's error, and of a wrong value


class Confusion(NamedTuple):
    """`P(true = k | x) ∝ exp(logits_k)`, and `P(given | true = k) = exp(channel_k)`.

    Both are (units, groups, classes).
    """

    logits: Tensor
    channel: Tensor

    def verdict(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds that each label is wrong, and the likeliest other class."""
        joint, own = self.logits + self.channel, labels[..., None]
        others = joint.scatter(2, own, -torch.inf)
        return others.logsumexp(2) - joint.gather(2, own)[..., 0], others.argmax(2)


class Spread(NamedTuple):
    """A right value lies near `centre`. A `share` of all values are drawn from `broad` instead."""

    centre: Tensor
    scale: Tensor
    share: Tensor
    broad: Tensor

    def verdict(self, labels: Tensor) -> Tensor:
        """The log-odds that each value is wrong."""
        near = _student(labels - self.centre, self.scale, _CLEAN)
        return self.share.logit() + self.broad - near


def standardised(view: Tensor) -> Tensor:
    """Logits, centred over the classes and at unit spread."""
    view = view - view.mean(2, keepdim=True)
    return view / view.square().mean().sqrt().clamp(min=1e-12)


def confusion(views: list[Tensor], labels: Tensor) -> Confusion:
    """Fits a weight for each view, the classes' offsets and the noise, by maximum likelihood.

    Wrong labels fall evenly on the other classes, unless a pattern explains them far better: one
    in which each class is also mistaken, at its own rate, for one particular other.
    """
    stack = torch.stack([standardised(view) for view in views], -1)
    groups, classes = stack.shape[1:3]
    most = max(2000, _FITTED // (groups * classes))
    some = torch.randperm(len(labels), generator=seeded(0), device="cpu")[:most]
    x, y = stack[some], labels[some]
    partners = _partners(x.sum(3).softmax(2), y)
    even, patterned = _fitted(x, y, partners * 0), _fitted(x, y, partners)
    far_better = even[0] - patterned[0] > _PATTERN * groups * classes
    _, weights, offsets, table = patterned if far_better else even
    return Confusion(stack @ weights + offsets, _given(table, labels))


def spread(views: list[Tensor], labels: Tensor) -> Spread:
    """Fits a weight for each view, the error's scale and the share of wrong values, by EM."""
    middle, width = middle_and_width(labels)
    broad = _student(labels - middle, width, _BROAD)
    x = torch.cat([torch.cat(views, 2) - middle[:, None], width[:, None].expand_as(views[0])], 2)
    x, y = x.transpose(0, 1), (labels - middle).T[..., None]
    fit = Spread(middle.expand_as(labels), width, labels.new_tensor(0.1), broad)
    for _ in range(_ROUNDS):
        right = (-fit.verdict(labels)).sigmoid()
        sizes = ((labels - fit.centre) / fit.scale).square()
        root = (right * (_CLEAN + 1) / (_CLEAN + sizes)).sqrt().T[..., None]
        predicted = x @ torch.linalg.lstsq(x * root, y * root, driver="gelsd").solution
        scale = (((y - predicted) * root).square().sum((1, 2)) / right.sum(0)).sqrt()
        centre, share = middle + predicted[..., 0].T, (1 - right.mean()).clamp(1e-6, 0.5)
        fit = Spread(centre, scale.maximum(1e-6 * width), share, broad)
    return fit


def middle_and_width(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median and typical distance from it, which a few wild values do not move."""
    middle = values.median(0).values
    distances = (values - middle).abs()
    width = 1.5 * distances.median(0).values
    width = torch.where(width > 0, width, distances.mean(0))
    return middle, torch.where(width > 0, width, 1)


def _student(errors: Tensor, scale: Tensor, freedom: float) -> Tensor:
    peak = math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2) - math.log(freedom) / 2
    return peak - scale.log() - (freedom + 1) / 2 * ((errors / scale).square() / freedom).log1p()


def _partners(beliefs: Tensor, labels: Tensor) -> Tensor:
    """(groups, true, given): one where a class is most often given as another."""
    classes = beliefs.shape[2]
    given = torch.zeros_like(beliefs).scatter_(2, labels[..., None], 1.0)
    counts = torch.einsum("ngk,ngc->gkc", beliefs.square(), given) - 1e9 * torch.eye(classes)
    return torch.zeros_like(counts).scatter_(2, counts.argmax(2, keepdim=True), 1.0)


def _given(table: Tensor, labels: Tensor) -> Tensor:
    return table.mT[torch.arange(len(table)), labels]


def _fitted(x: Tensor, y: Tensor, partners: Tensor) -> tuple[float, Tensor, Tensor, Tensor]:
    """The least penalised loss, and there the weights, the offsets and `log P(given | true)`.

    No weight is negative: leaving a label out moves a view away from it, which would give it away.
    """
    groups, classes, views = x.shape[1:]
    weights, rate = x.new_full((views,), _SHARP / views), x.new_tensor(-3.0)
    offsets, bonus = x.new_zeros(groups, classes), x.new_zeros(groups, classes, 1)
    parameters = [each.requires_grad_() for each in (weights, rate, offsets, bonus)]

    def table() -> Tensor:
        odds = rate - math.log(classes - 1) + 2 * bonus * partners
        return (odds * (1 - torch.eye(classes))).log_softmax(2)

    def loss() -> Tensor:
        joint = (x @ weights.abs() + offsets).log_softmax(2) + _given(table(), y)
        priors = weights.abs() / _SHARP - 1 / views, (rate + 3) / 2, offsets / 2, bonus
        return sum(each.square().sum() for each in priors) / 2 - joint.logsumexp(2).sum()

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss() / y.numel()).backward()
        return value.detach()

    optimizer = torch.optim.LBFGS(parameters, max_iter=60, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    return loss().item(), weights.detach().abs(), offsets.detach(), table().detach()

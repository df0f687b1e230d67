"""Small trained problems that many tests share."""

from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, TensorDataset

import captum_gpex as cg


@dataclass
class Problem:
    model: nn.Module
    train: TensorDataset
    test: tuple
    tracker: cg.Tracker
    checkpoints: list
    loss: object


def trained(task="classes", n=24, seed=0, epochs=6, rows=None):
    """A 4-5-c network trained under a tracker, with a checkpoint from each third of training."""
    torch.manual_seed(seed)
    x = torch.randn(n + 5, 4)
    y, width, loss = {
        "classes": (x[:, :3].argmax(1), 3, F.cross_entropy),
        "flags": ((x[:, :2] > 0).float(), 2, F.binary_cross_entropy_with_logits),
        "regression": (x[:, :2].sin(), 2, F.mse_loss),
    }[task]
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, width))
    train = TensorDataset(x[:n], y[:n])
    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.5)
    loader = DataLoader(
        train, 8, sampler=SubsetRandomSampler(rows) if rows else RandomSampler(train)
    )
    tracker, checkpoints = cg.Tracker(model, optimizer, loader), []
    for epoch in range(epochs):
        for inputs, labels in tracker:
            optimizer.zero_grad()
            loss(model(inputs), labels).backward()
            optimizer.step()
        if (epoch + 1) % (epochs // 3) == 0:
            checkpoints.append({k: v.clone() for k, v in model.state_dict().items()})
    return Problem(model, train, (x[n:], y[n:]), tracker, checkpoints, loss)


class InputKernel(cg.kernels.Kernel):
    """A user's kernel: the inner product of the squashed inputs."""

    def features(self, batch, v):
        return v[:, :, None] * batch.inputs[0].tanh()[:, None, :]


def explainers(p, last="2", **options):
    """A maker of each kind of explainer, by name."""
    args, influence = (p.model, p.train), cg.kernels.Influence

    def tracin(kind, *first):
        explainer = kind(p.model, *first, p.train, p.checkpoints, loss_fn=p.loss)
        vars(explainer).update(options)
        return explainer

    def target(curvature):
        return lambda: cg.TargetDerivative(*args, kernel=influence(curvature), **options)

    return {
        "target": lambda: cg.TargetDerivative(*args, temperature="auto", **options),
        **{name: target(name) for name in ("exact", "ekfac", "low_rank", "blend")},
        "surrogate": lambda: cg.SurrogateDerivative(*args, **options),
        "surrogate ntk": lambda: cg.SurrogateDerivative(*args, kernel="ntk", **options),
        "tracking": lambda: cg.TrackingRepresenter(*args, p.tracker, kernel="influence", **options),
        "checkpoints": lambda: cg.TrackingRepresenter.from_checkpoints(
            *args, p.checkpoints, **options
        ),
        "descent": lambda: cg.TrackingRepresenter.from_surrogate(*args, steps=10, **options),
        "recommended": lambda: cg.recommended(*args, **options),
        "recommended tracker": lambda: cg.recommended(*args, p.tracker, **options),
        "gpex": lambda: cg.GPEX(*args, training=cg.Training(steps=5), **options),
        "tracin": lambda: tracin(cg.TracInCP),
        "tracin fast": lambda: tracin(cg.TracInCPFast, last),
    }


def along_the_path(p, **options):
    """`recommended` with the recipe of a large model, which the first checkpoint is the base of."""
    with patch("captum_gpex.tuned.FINE_TUNED", 0):
        return cg.recommended(p.model, p.train, base=p.checkpoints[0], **options).fit()


def every_call(explainer, x, y):
    found = (
        explainer.influence((x, y)),
        explainer.influence((x, y), k=3)[1],
        explainer.attribute(x, 1),
    )
    fitted = (explainer.predict(x),) if hasattr(explainer, "predict") else ()
    return [*found, *fitted, explainer.self_influence(), explainer.neighbors(x)[1]]


NAMES = list(explainers(Problem(*[None] * 6)))

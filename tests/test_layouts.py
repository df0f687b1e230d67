"""The channels-last layout of convolutions changes no score, and breaks no model or loss."""

import pytest
import torch
import torch.nn.functional as F
from architectures import Net
from oracle import assert_close
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0].view(-1).view(gradient.shape) ** 2 * gradient


def residual(m, x):
    h = m.conv(x)
    return m.head(m.mix(h + m.instance(m.mix(h))).mean((2, 3)))


MODELS = {
    "instance norm in a residual block": residual,
    "batch norm, then tokens": lambda m, x: m.head(
        F.layer_norm(m.batch(m.conv(x)).flatten(2).transpose(1, 2), [4]).sin().mean(1)
    ),
    "a view in a backward pass": lambda m, x: m.head(m.conv(Cube.apply(m.first(x))).mean((2, 3))),
    "a view after a convolution": lambda m, x: m.head(m.conv(x).view(len(x), -1)[:, :4]),
}


def network(function):
    torch.manual_seed(0)
    convolutions = {"conv": nn.Conv2d(3, 4, 2), "mix": nn.Conv2d(4, 4, 3, padding=1)}
    norms = {"first": nn.BatchNorm2d(3), "batch": nn.BatchNorm2d(4)}
    others = {"instance": nn.InstanceNorm2d(4, affine=True), "head": nn.Linear(4, 3)}
    return Net(function, **convolutions, **norms, **others).double().eval()


def many(*tensors):
    """Forty copies, since the layout is not tried on a small training set."""
    return TensorDataset(*(torch.cat([tensor] * 40) for tensor in tensors))


def scores(model, loss, queries, train):
    """From gradients within batches, since torch's own are wrong for some lone examples."""

    def gradients(x, y):
        values, by = loss(model(x), y), list(model.parameters())
        each = (torch.autograd.grad(v, by, None, True, materialize_grads=True) for v in values)
        return torch.stack([torch.cat([g.flatten() for g in found]) for found in each])

    return gradients(*queries) @ gradients(*train).T / len(train[0])


@pytest.mark.parametrize("name", MODELS)
def test_one_query_and_a_last_batch_of_one(name):
    model, loss = network(MODELS[name]), nn.CrossEntropyLoss(reduction="none")
    x, y = torch.randn(7, 3, 6, 6).double(), torch.arange(7) % 3
    found = cg.TargetDerivative(model, many(x, y), batch_size=279).influence((x[:1], y[:1]))
    assert_close(40 * found, scores(model, loss, (x, y), (x, y))[:1].repeat(1, 40))


def test_a_loss_that_views_the_outputs():
    def loss(outputs, labels):
        return (outputs.view(len(outputs), -1) - labels).square().sum(1)

    model = network(lambda m, x: m.conv(x))
    data = torch.randn(5, 3, 3, 3).double(), torch.randn(5, 16).double()
    found = 40 * cg.TargetDerivative(model, many(*data), loss_fn=loss).influence(data)[:, :5]
    assert_close(found, scores(model, loss, data, data))


def test_a_view_that_only_larger_queries_cannot_take():
    model, y = network(MODELS["a view after a convolution"]), torch.arange(5) % 3
    train, queries = ((torch.randn(5, 3, side, side).double(), y) for side in (2, 4))
    found = 40 * cg.TargetDerivative(model, many(*train)).influence(queries)[:, :5]
    assert_close(found, scores(model, nn.CrossEntropyLoss(reduction="none"), queries, train))

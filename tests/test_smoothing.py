"""Smoothed gradients, against plain autograd on a model that has their formulas written out."""

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, Net, build
from oracle import assert_close, contract, jacobians, singles
from torch import nn
from torch.utils.checkpoint import checkpoint

from captum_gpex.gradients.jacobian import Jacobian
from captum_gpex.gradients.smoothing import LEAN, REACH, STEEPNESS
from captum_gpex.problem.batch import read_batch
from captum_gpex.problem.isolation import isolated
from captum_gpex.problem.network import Network


def smoothed(model, *inputs, v):
    """The outputs, and each example's gradient of `v · outputs`, flat."""
    network = Network(model)
    jacobian = Jacobian(network, network.parameter_names(), smooth=True)
    with isolated(network.device), jacobian.trace(read_batch((*inputs, v))) as trace:
        features = trace.features(v)
    shapes = {name: parameter.shape for name, parameter in jacobian.parameters.items()}
    found = (name for name in shapes if name in features.factors)
    flat = torch.cat([features.factors[n].shaped(shapes[n]).reshape(len(v), -1) for n in found], 1)
    return trace.outputs, flat * features.scale[:, None]


def size(z, axis):
    return z.detach().square().mean(axis, keepdim=True).sqrt()


def relu(z, axis, leak=0.0):
    slope = leak + (1 - leak) * (STEEPNESS * z.detach() / size(z, axis) + LEAN).sigmoid()
    return F.leaky_relu(z, leak).detach() + (z - z.detach()) * slope


def maximum(z):
    top = z.detach().amax(2, keepdim=True)
    slope = ((z.detach() - top) / (REACH * size(top, 1))).exp()
    return top[..., 0] + ((z - z.detach()) * slope).sum(2)


def compare(given, written):
    torch.manual_seed(0)
    parts = {"conv": nn.Conv1d(2, 6, 3), "mix": nn.Linear(6, 5), "out": nn.Linear(5, 3)}
    x, v = torch.randn(7, 2, 9), torch.randn(7, 3).double()
    outputs, found = smoothed(Net(given, **parts), x, v=v)
    f, J = jacobians(Net(written, **parts), singles(x))
    assert_close(outputs, f)
    assert_close(found, contract(v, J))


@pytest.mark.parametrize(
    ("act", "leak"),
    [
        (nn.ReLU(), 0),
        (nn.ReLU(inplace=True), 0),
        (torch.relu, 0),
        (torch.Tensor.relu_, 0),
        (nn.LeakyReLU(0.2), 0.2),
        (lambda z: F.leaky_relu_(z, 0.1), 0.1),
        (lambda z: checkpoint(F.relu, z, use_reentrant=False), 0),
    ],
)
def test_relus_over_channels_and_over_the_last_axis(act, leak):
    compare(
        lambda m, x: m.out(act(m.mix(act(m.conv(x)).mT.contiguous())).mean(1)),
        lambda m, x: m.out(relu(m.mix(relu(m.conv(x), 1, leak).mT), 2, leak).mean(1)),
    )


@pytest.mark.parametrize(
    "pool",
    [
        lambda z: z.amax(2),
        lambda z: z.amax(dim=(-1,), keepdim=True)[..., 0],
        lambda z: z.mT.max(axis=1).values,
        lambda z: z.permute(2, 0, 1).max(0, keepdim=True)[0][0],
        lambda z: F.pad(z, (0, 3), mode="replicate").amax(2),
        lambda z: torch.max(z.permute(2, 0, 1), dim=0)[0],
        lambda z: F.max_pool1d(z, z.shape[2]).squeeze(2),
        lambda z: nn.AdaptiveMaxPool1d(1)(z).flatten(1),
        lambda z: F.adaptive_max_pool2d(z[..., None], 1).flatten(1),
        lambda z: F.pad(z, (0, 3), value=-torch.inf).amax(2),
        lambda z: F.pad(z, (0, 3), value=-1e9).amax(2),
    ],
)
def test_a_maximum_over_all_positions(pool):
    compare(
        lambda m, x: m.out(m.mix(pool(m.conv(x)))), lambda m, x: m.out(m.mix(maximum(m.conv(x))))
    )


@pytest.mark.parametrize(
    "step",
    [
        lambda z: F.max_pool1d(z, 2),
        lambda z: torch.max(z, z.flip(1)),
        lambda z: torch.max(z.sum(2, keepdim=True), z[..., :1]),
        lambda z: z[..., :6].mT.relu().mT,
        lambda z: z * z.amax(1, keepdim=True),
    ],
    ids=["local pooling", "elementwise", "one position", "unknown axis", "over features"],
)
def test_other_switches_keep_their_derivative(step):
    def forward(m, x):
        return m.out(m.mix(step(m.conv(x)).mean(2)))

    compare(forward, forward)


@pytest.mark.parametrize("mask", [-1e9, -torch.inf])
def test_an_added_mask_hides_its_positions(mask):
    hidden = torch.tensor([0, 0, 0, 0, mask, mask, mask])
    compare(
        lambda m, x: m.out(m.mix((m.conv(x) + hidden).relu().sum(2))),
        lambda m, x: m.out(m.mix(relu(m.conv(x), 1)[..., :4].sum(2))),
    )


def test_a_squeezed_example_is_smoothed_like_one_in_a_batch():
    model = Net(lambda m, x: m.out(m.a(x).squeeze().relu()), a=nn.Linear(2, 5), out=nn.Linear(5, 3))
    x, v = torch.randn(4, 2), torch.randn(4, 3).double()
    assert_close(smoothed(model, x[:1], v=v[:1])[1], smoothed(model, x, v=v)[1][:1])


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "mixes examples"])
def test_other_examples_change_no_gradient(name):
    model, make = build(name)
    data, v = make(6), torch.randn(6, 3).double()
    together = smoothed(model, *(t.clone() for t in data), v=v)[1]
    flipped = smoothed(model, *(t.roll(1, 0)[:5] for t in data), v=v.roll(1, 0)[:5])[1]
    assert_close(flipped, together.roll(1, 0)[:5], 1e-3)

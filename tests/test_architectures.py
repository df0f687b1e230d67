"""Every kind of layer and reuse gives plain autograd's scores."""

import pytest
import torch
from architectures import ARCHITECTURES, Net, build
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, singles, tangent_influence
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg

GENERAL = {"embedding bag", "packed gru", "einsum", "bilinear", "custom function"}
GENERAL |= {"experts", "sorted", "reversed", "norms"}


def problem(name, examples=16, queries=5):
    model, make = build(name)
    train, test = make(examples), make(queries)
    return model, (*train, torch.arange(examples) % 3), (*test, torch.arange(queries) % 3)


def expected(model, train, test):
    train_rows, test_rows = (singles(*(t.clone() for t in each[:-1])) for each in (train, test))
    return tangent_influence(model, train_rows, train[-1], test_rows, test[-1])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_tangent_scores(name):
    model, train, test = problem(name)
    reference = expected(model, train, test)
    for batch_size in (5, 256):  # five equals the sequences' length, and leaves a last batch of one
        explainer = cg.TargetDerivative(model, TensorDataset(*train), batch_size=batch_size)
        assert_close(explainer.influence(test), reference)
        assert_close(explainer.influence([t[:1] for t in test]), reference[:1])
    assert_close(explainer.influence(test, aggregate=True), reference.sum(0, keepdim=True))
    assert_close(explainer.self_influence(), expected(model, train, train).diagonal())


@pytest.mark.parametrize("name", sorted(set(ARCHITECTURES) - GENERAL - {"mixes examples"}))
def test_rules_cover(name, monkeypatch):
    monkeypatch.setattr("captum_gpex.gradients.general.GeneralRoute.__call__", None)
    model, train, test = problem(name)
    assert cg.TargetDerivative(model, TensorDataset(*train)).influence(test).shape == (5, 16)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_recipe_of_large_models_is_the_same_in_any_batches(name, monkeypatch):
    monkeypatch.setattr("captum_gpex.tuned.PARAMETERS", 0)
    model, train, test = problem(name)
    whole, parts = (cg.recommended(model, TensorDataset(*train), batch_size=n) for n in (256, 5))
    assert_close(parts.influence([t[:1] for t in test]), whole.influence(test)[:1], 1e-3)


@pytest.mark.parametrize("curvature", ["ekfac", "low_rank"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_curvature_leaves_no_parameter_out(name, curvature):
    model, train, test = problem(name)
    kernel = cg.kernels.Influence(curvature, damping=1e9)  # H is then a multiple of the identity
    explainer = cg.TargetDerivative(model, TensorDataset(*train), kernel=kernel, batch_size=7)
    assert_close(explainer.influence(test) * 1e9, expected(model, train, test), 1e-3)
    explainer = cg.TargetDerivative(
        model, TensorDataset(*train), kernel=cg.kernels.Influence(curvature)
    )
    assert_close(explainer.self_influence(), explainer.influence(train).diagonal(), 1e-3)


BLOCKS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Conv1d(4, 4, 3, padding=2, dilation=2, groups=2),
    lambda: nn.Conv1d(4, 4, 3, padding="same", bias=False),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.LayerNorm(4),
    lambda: nn.LeakyReLU(0.3, inplace=True),
    lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True),
    lambda: Net(lambda m, x: m.a(x.transpose(0, 1))[0].transpose(0, 1), a=nn.GRU(4, 4)),
    lambda: Net(lambda m, x: x + m.a(m.a(x).tanh().flatten(0, 1)).view_as(x), a=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: x * m.w.sigmoid(), w=nn.Parameter(torch.randn(4, 1))),
]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(BLOCKS), max_size=4), st.integers(1, 9), st.permutations(range(8)))
def test_random_architectures(blocks, batch_size, order):
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for block in blocks), nn.Flatten(), nn.Linear(16, 3)).double()
    x, y = torch.randn(8, 4, 4).double(), torch.arange(8) % 3
    explainer = cg.TargetDerivative(model, TensorDataset(x[order], y[order]), batch_size=batch_size)
    expected = tangent_influence(model, singles(x.clone()), y, singles(x[:4].clone()), y[:4])
    assert_close(explainer.influence((x[:4], y[:4])), expected[:, order], 1e-9)

"""Every kind of layer and reuse gives plain autograd's scores."""

import pytest
import torch
from architectures import ARCHITECTURES, build
from oracle import assert_close, singles, tangent_influence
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

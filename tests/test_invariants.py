"""What is always true, for every explainer."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import Net
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, singles, tangent_influence
from problems import NAMES, explainers, trained
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg


@pytest.mark.parametrize("name", NAMES)
def test_batch_size_budget_and_other_queries_change_nothing(name):
    p = trained()
    x, y = p.test
    expected = explainers(p)[name]().influence((x, y))
    for options in ({"batch_size": 1}, {"batch_size": 23}, {"memory_budget": 200_000}):
        explainer = explainers(p, **options)[name]()
        assert_close(explainer.influence((x.flip(0), y.flip(0))).flip(0), expected, 1e-3)
        assert_close(explainer.influence((x[2:3], y[2:3])), expected[2:3], 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_top_k_and_aggregate(name):
    p = trained()
    explainer = explainers(p, batch_size=5)[name]()
    scores = explainer.influence(p.test)
    for k, proponents in ((3, True), (4, False), (100, True)):
        found, best = (
            explainer.influence(p.test, k, proponents),
            scores.topk(min(k, 24), largest=proponents),
        )
        assert torch.equal(found.indices, best.indices)
        assert_close(found.influence_scores, best.values)
    assert_close(explainer.influence(p.test, aggregate=True), scores.sum(0, keepdim=True))
    assert not scores.requires_grad


def snapshot(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [
            (id(t), t.data_ptr(), t.tolist(), t.requires_grad, t.grad is None or t.grad.tolist())
            for t in tensors
        ],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (torch.backends.mha.get_fastpath_enabled(), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("stop", [None, 3, 9])
@pytest.mark.parametrize("name", NAMES)
def test_model_comes_back_as_it_came(name, stop):
    p = trained()
    p.model[0].bias.requires_grad_(False)
    p.model[2].eval()
    p.model.register_buffer("calls", torch.zeros(()))
    calls = []

    def meddle(module, inputs):
        calls.append(random.random() + np.random.rand() + torch.rand(()))
        module.calls += 1
        if len(calls) == stop:
            raise KeyboardInterrupt

    p.model.register_forward_pre_hook(meddle)
    before = snapshot(p.model)
    explainer = explainers(p, batch_size=4)[name]()
    if stop:
        with pytest.raises(KeyboardInterrupt):
            explainer.influence(p.test)
        assert snapshot(p.model) == before
    found = explainer.influence(p.test)
    explainer.neighbors(p.test[0], 2)
    assert snapshot(p.model) == before
    assert_close(found, explainers(p)[name]().influence(p.test), 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_callers_modes_change_nothing(name):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            found = explainers(p)[name]().influence(tuple(t.clone() for t in p.test))
        assert torch.equal(found, expected)


def test_reduced_matmul_precision_changes_nothing():
    torch.manual_seed(0)
    model, data = nn.Linear(512, 64), (torch.randn(300, 512), torch.arange(300) % 64)
    expected = cg.TargetDerivative(model, TensorDataset(*data)).influence(data)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(
            cg.TargetDerivative(model, TensorDataset(*data)).influence(data), expected
        )
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", NAMES)
def test_degenerate_data_gives_finite_scores_and_equal_duplicates(name):
    p = trained(n=4)
    x, y = p.train.tensors
    x[:, 1], x[3] = 0, x[0] * torch.tensor([1, 0, 1, 1])
    twins = bool(y[3] == y[0]) and name not in ("tracking", "recommended tracker")
    explainer = explainers(p)[name]()
    scores = explainer.influence(p.test)
    assert scores.isfinite().all() and explainer.self_influence().isfinite().all()
    assert not twins or torch.allclose(scores[:, 0], scores[:, 3], rtol=1e-3, atol=1e-7)
    assert set(explainer.neighbors(x[:1], k=2).indices[0].tolist()) == {0, 3}


@pytest.mark.parametrize("name", [name for name in NAMES if name != "gpex"])  # see test_gpex.py
def test_removing_proponents_raises_the_loss(name):
    p = trained(n=60, epochs=30)
    x, y = p.train.tensors

    def loss_without(removed, row):
        torch.manual_seed(0)
        model, kept = copy.deepcopy(p.model), ~torch.isin(torch.arange(60), removed)
        for layer in (model[0], model[2]):
            layer.reset_parameters()
        optimizer = torch.optim.Adam(model.parameters(), 0.1, weight_decay=0.01)
        for _ in range(25):
            optimizer.zero_grad()
            F.cross_entropy(model(x[kept]), y[kept]).backward()
            optimizer.step()
        return F.cross_entropy(model(p.test[0][row]), p.test[1][row])

    order = explainers(p)[name]().influence(p.test).argsort(1)
    rises = [loss_without(order[i, -10:], i) > loss_without(order[i, :10], i) for i in range(5)]
    assert sum(rises) >= 4


def test_progress_bars(capsys):
    p = trained()
    cg.TargetDerivative(p.model, p.train).influence(p.test)
    assert not capsys.readouterr().err
    cg.TargetDerivative(p.model, p.train).influence(p.test, show_progress=True)
    assert "Scoring" in capsys.readouterr().err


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

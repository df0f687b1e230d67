"""Each approximate curvature where it must be exact, and influence against real retraining."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex.kernels import Influence


def scores(model, data, curvature, **options):
    kernel = Influence(curvature, damping=0.03)
    return cg.TargetDerivative(model, TensorDataset(*data), kernel=kernel, **options).influence(
        data
    )


def test_ekfac_is_exact_for_linear_least_squares():
    torch.manual_seed(0)
    model, data = nn.Linear(6, 3), (torch.randn(40, 6) @ torch.randn(6, 6), torch.randn(40, 3))
    assert_close(scores(model, data, "ekfac"), scores(model, data, "exact"))


def test_ekfac_is_exact_for_a_table_of_values():
    torch.manual_seed(0)
    model, data = nn.Embedding(7, 2), (torch.randint(7, (30,)), torch.randn(30, 2))
    assert_close(scores(model, data, "ekfac"), scores(model, data, "exact"))


def test_sampled_ekfac_is_seeded_and_near_the_unsampled(monkeypatch):
    torch.manual_seed(0)
    model, data = nn.Linear(6, 4), (torch.randn(900, 6), torch.randint(4, (900,)))
    full = scores(model, data, "ekfac")
    monkeypatch.setattr("captum_gpex.curvature.ekfac.EXACT_WORK", 0)
    sampled = scores(model, data, "ekfac")
    assert_close(sampled, full, 0.15)
    assert_close(scores(model, data, "ekfac", batch_size=100), sampled, 1e-3)
    assert not torch.allclose(scores(model, data, "ekfac", seed=1), sampled, rtol=1e-2)


@pytest.mark.parametrize(("examples", "budget"), [(6, None), (900, None), (6, 400_000)])
def test_ekfac_scores_are_the_same_wherever_the_queries_are_turned(examples, budget, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(48, 30)
    )
    model = model.append(nn.Tanh()).append(nn.Linear(30, 3)).double()
    x, y = torch.randn(examples + 40, 3, 1, 2).double(), torch.arange(examples + 40) % 3
    data, kernel = TensorDataset(x[40:], y[40:]), Influence("ekfac", damping=0.01)
    explainer = cg.TargetDerivative(model, data, kernel=kernel, memory_budget=budget)
    found = explainer.influence((x[:40], y[:40]))
    monkeypatch.setattr("captum_gpex.curvature.ekfac.is_smaller", lambda factor: False)
    assert_close(found, explainer.influence((x[:40], y[:40])), 1e-9)


@pytest.mark.parametrize("inducing", [2000, 60])
def test_low_rank_is_exact_for_two_classes_when_its_rows_span_all(inducing, monkeypatch):
    monkeypatch.setattr("captum_gpex.curvature.low_rank.INDUCING_ROWS", inducing)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2))
    data = torch.randn(200, 3), torch.randint(2, (200,))
    assert_close(scores(model, data, "low_rank"), scores(model, data, "exact"), 2e-3)


def test_exact_with_fewer_rows_than_parameters():
    torch.manual_seed(0)
    model, data = nn.Linear(50, 3), (torch.randn(8, 50), torch.arange(8) % 3)
    assert_close(scores(model, data, "exact"), scores(model, data, "cg"))


@pytest.mark.parametrize("told", [True, False], ids=["given", "read off the weights"])
@pytest.mark.parametrize("curvature", ["auto", "cg", "low_rank"])
def test_influence_predicts_leave_one_out(curvature, told):
    torch.manual_seed(0)
    n, decay = 300, 0.02
    x = torch.randn(n + 3, 5).double()
    y = (x @ torch.randn(5).double() + torch.randn(n + 3) > 0).double()
    design = F.pad(x, (0, 1), value=1)

    def newton(kept):
        w, X = torch.zeros(6).double(), design[:n][kept]
        for _ in range(12):
            p = (X @ w).sigmoid()
            hessian = X.T @ (X * (p * (1 - p))[:, None]) / n + decay * torch.eye(6)
            w = w - torch.linalg.solve(hessian, X.T @ (p - y[:n][kept]) / n + decay * w)
        return w

    w, model = newton(torch.arange(n) >= 0), nn.Linear(5, 1).double()
    model.load_state_dict({"weight": w[None, :5], "bias": w[5:]})
    falls = torch.stack([design[n:] @ (w - newton(torch.arange(n) != i)) for i in range(n)], 1)
    train, kernel = (
        TensorDataset(x[:n], y[:n].long()),
        Influence(curvature, decay if told else None),
    )
    found = cg.TargetDerivative(model, train, kernel=kernel).attribute(x[n:])
    for row, fall in zip(found, falls):
        assert torch.corrcoef(torch.stack([row, fall]))[0, 1] > 0.999
        assert 0.95 < row @ fall / (row @ row) < 1.06


@pytest.mark.parametrize("decay", [1e-3, 3e-2])
def test_a_converged_network_is_damped_by_its_weight_decay_though_biases_had_none(decay):
    torch.manual_seed(0)
    x, model = torch.randn(40, 3), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    train = TensorDataset(x, y := x[:, :1].sin() + x[:, 1:2] * x[:, 2:])
    optimizer = torch.optim.LBFGS(model.parameters(), 1, 400, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        squares = sum(layer.weight.square().sum() for layer in model[::2])
        (total := F.mse_loss(model(x), y) + decay / 2 * squares).backward()
        return total.detach()

    assert "converged" not in repr(cg.recommended(model, train, replicas=0).fit())
    optimizer.step(loss)
    told = cg.TargetDerivative(model, train, kernel=Influence(damping=decay)).attribute(x[:3])
    assert_close(cg.TargetDerivative(model, train, kernel="influence").attribute(x[:3]), told, 0.05)
    assert_close((best := cg.recommended(model, train)).attribute(x[:3]), told, 0.05)
    assert "converged at a weight decay" in repr(best)

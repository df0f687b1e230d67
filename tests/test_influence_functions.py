"""The influence functions against a dense Hessian from plain autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import build
from oracle import assert_close, logits
from problems import trained
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex.problem import budget

NAMES = ["norms", "large table", "class token", "packed gru", "tied", "unused", "checkpointed"]

KINDS = [cg.NaiveInfluenceFunction, cg.ArnoldiInfluenceFunction]


def exact(kind, damping):
    """The arguments under which nothing is left out."""
    whole = {"arnoldi_dim": 10**6, "arnoldi_tol": 0} if kind is KINDS[1] else {}
    return {"projection_dim": None, "hessian_reg": damping, **whole}


def scores(model, data, damping, loss=F.cross_entropy, test_loss=None, copied=True):
    """`gᵀ (H + damping)⁻¹ g` on the positive eigenvalues; the first three examples are queries."""
    model = (copy.deepcopy(model) if copied else model).double().eval()
    parameters = [p for p in model.parameters() if p.requires_grad]

    def flat(value, **options):
        found = torch.autograd.grad(value, parameters, materialize_grads=True, **options)
        return torch.cat([each.to_dense().flatten() for each in found])

    def gradient(index, loss):
        *x, y = (t.double() if t.is_floating_point() else t for t in data[index : index + 1])
        with sdpa_kernel(SDPBackend.MATH):
            return flat(loss(logits(model(*x)), y), create_graph=True)

    rows = torch.stack([gradient(index, loss) for index in range(len(data))])
    hessian = torch.stack([flat(entry, retain_graph=True) for entry in rows.sum(0)])
    queries = torch.stack([gradient(index, test_loss or loss) for index in range(3)])
    values, vectors = torch.linalg.eigh(hessian + damping * torch.eye(len(hessian)))
    return queries @ vectors * torch.where(values > 0, 1 / values, 0) @ vectors.T @ rows.T


@pytest.mark.parametrize("name", NAMES)
def test_architectures(name):
    """By the smallest parameters, which keeps the dense Hessian quick."""
    (model, make), other, size = build(name), build(name, seed=1)[0], 0
    for both in sorted(zip(model.parameters(), other.parameters()), key=lambda b: b[0].numel()):
        for parameter in both:
            parameter.requires_grad_(size < 60)
        size += parameter.numel()
    data = TensorDataset(*make(4), torch.arange(4) % 3)
    expected = scores(model, data, 9.0)
    for kind in KINDS:
        explainer = kind(other, data, model, loss_fn=F.cross_entropy, **exact(kind, 9.0))
        assert_close(explainer.influence(data[:3]), expected)


def test_a_loss_that_reads_parameters():
    def penalised(model):
        return lambda f, y: F.cross_entropy(f * model[0].bias[:3], y) + model[2].bias.square().sum()

    p = trained()
    options = exact(KINDS[0], 9.0) | {"loss_fn": penalised(other := trained(seed=1).model)}
    explainer = cg.NaiveInfluenceFunction(other, p.train, p.model, **options)
    p.model.double()
    expected = scores(p.model, p.train, 9.0, penalised(p.model), copied=False)
    assert_close(explainer.influence(p.train[:3]), expected)


def test_weight_norm_has_the_hessian_of_its_formula():
    torch.manual_seed(0)
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    data, plain = TensorDataset(torch.randn(9, 4), torch.arange(9) % 3), copy.deepcopy(model)
    plain.parametrizations.weight[0].forward = lambda g, v: g * F.normalize(v)
    explainer = cg.NaiveInfluenceFunction(model, data, model, **exact(KINDS[0], 9.0))
    assert_close(explainer.influence(data[:3]), scores(plain, data, 9.0))


def test_an_operation_with_no_second_derivative_is_refused():
    model, make = build("custom function")
    data = TensorDataset(*make(4), torch.arange(4) % 3)
    with pytest.raises(cg.errors.InputError, match="no second derivative"):
        cg.ArnoldiInfluenceFunction(model, data, model)


@pytest.mark.parametrize("kind", KINDS)
def test_repeated_eigenvalues_and_a_test_loss_in_the_top_k(kind):
    """Captum's eigenvectors are then not orthogonal, and its top k takes the training loss."""
    torch.manual_seed(0)
    model, data = nn.Linear(4, 3), TensorDataset(torch.randn(20, 4), torch.randn(20, 3))
    losses = {"loss_fn": F.mse_loss, "test_loss_fn": F.l1_loss}
    explainer = kind(model, data, model.state_dict(), **losses, **exact(kind, 1e-3))
    expected = scores(model, data, 1e-3, F.mse_loss, F.l1_loss)
    assert_close(explainer.influence(data[:3], k=4).influence_scores, expected.topk(4).values)


@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_that_keeps_few_graphs_changes_nothing(kind, monkeypatch):
    monkeypatch.setattr(budget, "DEFAULT_BYTES", 20_000)
    p = trained(n=60)
    explainer = kind(p.model, p.train, p.model, **exact(kind, 40.0))
    assert_close(explainer.influence(p.train[:3]), scores(p.model, p.train, 40.0))


@pytest.mark.parametrize("kind", KINDS)
def test_the_checkpoint_is_read_once_by_a_loader_that_returns_nothing(kind, tmp_path):
    def load(model, path):
        model.load_state_dict(torch.load(path))

    p = trained()
    torch.save(p.model.state_dict(), path := tmp_path / "final.pt")
    expected, other = scores(p.model, p.train, 9.0), trained(seed=1).model
    explainer = kind(other, p.train, path, load, **exact(kind, 9.0))
    path.unlink()
    other.load_state_dict(p.checkpoints[0])
    assert_close(explainer.influence(p.train[:3]), expected)


def test_a_hessian_with_nothing_to_invert_is_refused():
    model, data = nn.Linear(2, 1), TensorDataset(torch.randn(5, 2), torch.randn(5, 1))
    with pytest.raises(cg.errors.NumericalError, match="no positive eigenvalues"):
        cg.NaiveInfluenceFunction(model, data, model, loss_fn=lambda f, y: -F.mse_loss(f, y))

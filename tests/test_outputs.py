"""Losses get whole outputs and labels, may read parameters, and are never guessed."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from families import gradients, tangent_scores
from oracle import assert_close
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate

import captum_gpex as cg
from captum_gpex.errors import BudgetError, InputError
from captum_gpex.problem.hessian import Hessian

Pair = namedtuple("Pair", "kind amount")
PACKS = {
    "tuple": (lambda a, b: (a, b), tuple),
    "named tuple": (Pair, lambda pair: (pair.kind, pair.amount)),
    "list": (lambda a, b: [a, b], tuple),
    "dict": (lambda a, b: {"kind": a, "amount": b}, lambda d: (d["kind"], d["amount"])),
    "nested": (lambda a, b: (a, {"more": [b]}), lambda p: (p[0], p[1]["more"][0])),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))


def applied(loss_fn):
    return lambda model, batch: loss_fn(model(batch[0]), batch[1])


def scores(model, rows, **options):
    queries = default_collate([rows[i] for i in range(3)])
    return cg.TargetDerivative(model, rows, **options).influence(queries)


class TwoHeads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.kind, self.amount, self.pack = mlp(5), nn.Linear(5, 3), mlp(1), pack

    def forward(self, x):
        return self.pack(self.kind(self.body(x)), self.amount(x)[:, 0])


@pytest.mark.parametrize("outputs", PACKS)
@pytest.mark.parametrize("labels", ["tuple", "named tuple", "dict"])
def test_structured_outputs_and_labels(outputs, labels):
    def loss_fn(result, wanted):
        (logits, value), (kind, amount) = PACKS[outputs][1](result), PACKS[labels][1](wanted)
        return F.cross_entropy(logits, kind) + 0.4 * F.mse_loss(value, amount)

    model, pack = TwoHeads(PACKS[outputs][0]), PACKS[labels][0]
    rows = [(torch.randn(4), pack(torch.tensor(i % 3), torch.randn(()))) for i in range(9)]
    expected = tangent_scores(model, rows, applied(loss_fn))
    assert_close(scores(model, rows, loss_fn=loss_fn), expected)


def test_loss_that_reads_parameters_does_so_at_each_checkpoint():
    def penalised(model):
        return lambda f, y: F.cross_entropy(f, y) + 0.3 * model[0].weight.square().sum()

    model, earlier, data = mlp(), mlp(), TensorDataset(torch.randn(9, 4), torch.arange(9) % 3)
    own, then = (
        tangent_scores(each, data, lambda m, batch: applied(penalised(m))(m, batch))
        for each in (model, earlier)
    )
    assert_close(scores(model, data, loss_fn=penalised(model)), own)
    checkpoints = [copy.deepcopy(each.state_dict()) for each in (earlier, model)]
    tracin = cg.TracInCP(model, data, checkpoints, loss_fn=penalised(model))
    assert_close(tracin.influence(data[:3]), 9 * (own + then))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda f, y: F.cross_entropy(f[:, :3] @ f[:, 3:].T, torch.arange(len(f))),
        lambda f, y: (torch.cdist(f, f) * (y[:, None] == y)).mean() + F.cross_entropy(f, y),
        lambda f, y: F.triplet_margin_loss(f, f.roll(1, 0), f.roll(2, 0)),
    ],
)
def test_loss_that_couples_examples_is_refused(loss_fn):
    data = TensorDataset(torch.randn(12, 4), torch.arange(12) % 3)
    with pytest.raises(InputError, match="compares the examples"):
        scores(mlp(6), data, loss_fn=loss_fn)


@pytest.mark.parametrize(
    "coded",
    [
        lambda flags: flags.clamp(0.1, 0.9),
        lambda flags: 2 * flags - 1,
        lambda flags: 255 * flags,
        lambda flags: flags.index_fill(0, torch.tensor([2, 5]), -1),
        lambda flags: (flags + torch.randn_like(flags)).softmax(1).round(decimals=1),
    ],
)
def test_labels_that_only_code_classes_are_no_regression(coded):
    data = TensorDataset(torch.randn(30, 4), coded(F.one_hot(torch.arange(30) % 3).float()))
    with pytest.raises(InputError, match="would be a guess"):
        scores(mlp(), data)


def tversky(outputs, masks):
    p = outputs.sigmoid()
    hits = (p * masks).sum(1)
    return (
        1 - hits / (hits + 0.3 * (p - p * masks).sum(1) + 0.7 * (masks - p * masks).sum(1))
    ).mean()


@pytest.mark.parametrize(
    "loss_fn", [nn.PoissonNLLLoss(), tversky, lambda f, y: (y * (-f).exp() + f).mean()]
)
def test_exponential_and_overlap_losses(loss_fn):
    model, data = mlp(5), TensorDataset(torch.randn(9, 4), (torch.rand(9, 5) < 0.7).float())
    expected = tangent_scores(model, data, applied(loss_fn))
    assert_close(scores(model, data, loss_fn=loss_fn), expected)


def test_sampled_root_of_a_dense_hessian_is_the_symmetric_one():
    def each(outputs):
        return outputs.logsumexp(1) + outputs.square().sum(1) / 50

    outputs, z = torch.randn(2, 90).double(), torch.randn(1, 2, 90).double()
    for f, vector, found in zip(outputs, z[0], Hessian(each, outputs).sampled_root(z)[0]):
        values, vectors = torch.linalg.eigh(torch.func.hessian(lambda f: each(f[None])[0])(f))
        assert_close(found, vectors @ (values.sqrt() * (vectors.T @ vector)), 1e-6)


def test_sampled_curvature_of_many_outputs_is_unbiased():
    model = nn.Linear(2, 1100, bias=False)
    data = TensorDataset(torch.randn(3000, 2), torch.randn(3000, 1100))
    x = data.tensors[0].double()
    each = gradients(model, [data[i] for i in range(5)], applied(F.mse_loss)).view(5, 1100, 2)
    solved = each @ torch.linalg.inv(2 / 1100 * x.T @ x / 3000 + 1e-2 * torch.eye(2))
    found = scores(model, data, kernel=cg.kernels.Influence("ekfac", damping=1e-2))[:, :5]
    assert_close(found, solved[:3].flatten(1) @ each.flatten(1).T / 3000, 0.03)


def test_stream_is_read_in_order():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows)

    model, rows = mlp(), [(torch.randn(4), torch.tensor(i % 3)) for i in range(9)]
    found = cg.TargetDerivative(model, Stream()).influence(default_collate(rows[:3]))
    assert_close(found, tangent_scores(model, rows, applied(F.cross_entropy)))


@pytest.mark.parametrize("kind", [cg.SurrogateDerivative, cg.GPEX])
def test_regression_is_matched_as_well_far_from_zero(kind, tmp_path):
    def error():
        data = TensorDataset(x[50:], model(x[50:]))
        kind(model, data).save(tmp_path / "file")
        return (cg.load(tmp_path / "file", model, data).predict(x[:50]) - model(x[:50])).std()

    model, x = mlp(2).requires_grad_(False), torch.randn(250, 4)
    centred = error()
    model[2].bias += torch.tensor([-300, 40])
    assert error() < 2 * centred + 0.02 * model(x).std(0).min()


def test_surrogate_of_many_classes_is_refused_before_it_exceeds_the_budget():
    data = TensorDataset(torch.randn(3000, 4), torch.arange(3000) % 1000)
    with pytest.raises(BudgetError, match="TargetDerivative"):
        cg.SurrogateDerivative(mlp(1000), data, memory_budget=2**28).fit()

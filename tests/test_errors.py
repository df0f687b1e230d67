"""What is refused, with its cause and remedy."""

import pytest
import torch
import torch.nn.functional as F
from architectures import Net
from problems import trained
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import BudgetError, InputError, NumericalError
from captum_gpex.kernels import NTK, Influence, LastLayer

Target = cg.TargetDerivative


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn_like(x), y


def relabelled(p, labels):
    return TensorDataset(p.train.tensors[0], labels)


REFUSED = {
    "empty": lambda p: Target(p.model, []),
    "Wrap tensors": lambda p: Target(p.model, p.train.tensors),
    "batch_size=None": lambda p: Target(p.model, DataLoader(p.train, None)),
    "batch_size is 0": lambda p: Target(p.model, p.train, batch_size=0),
    "memory_budget is '1GB'": lambda p: Target(p.model, p.train, memory_budget="1GB"),
    "torch.nn.Module": lambda p: Target(lambda x: x, p.train),
    "kernel is 'rbf'": lambda p: Target(p.model, p.train, kernel="rbf"),
    "curvature is 'kfac'": lambda p: Influence("kfac"),
    "damping is -1": lambda p: Influence(damping=-1),
    "temperature is 0": lambda p: Target(p.model, p.train, temperature=0),
    "factor is -1": lambda p: -1 * NTK(),
    "l2 is 0": lambda p: cg.SurrogateDerivative(p.model, p.train, l2=0),
    r"no layer '22'.*\['2'": lambda p: Target(p.model, p.train, kernel=NTK(["22"])).fit(),
    "no layer 'head'": lambda p: Target(p.model, p.train, kernel=LastLayer("head")).fit(),
    "No parameters": lambda p: Target(p.model, p.train, kernel=NTK(["1"])).fit(),
    "k is 0": lambda p: Target(p.model, p.train).influence(p.test, k=0),
    "target is out of range": lambda p: Target(p.model, p.train).attribute(p.test[0], 3),
    "contrast is out of range": lambda p: Target(p.model, p.train).attribute(
        p.test[0], contrast=-1
    ),
    "2 entries for 5": lambda p: Target(p.model, p.train).attribute(p.test[0], [0, 1]),
    "label 7 is out of range": lambda p: Target(p.model, p.train).influence((p.test[0], [7] * 5)),
    "without a label": lambda p: Target(p.model, p.train).influence(p.test[0]),
    "No queries": lambda p: Target(p.model, p.train).attribute(p.test[0][:0]),
    r"x\[None\]": lambda p: Target(p.model, p.train).attribute(p.test[0][0]),
    "as many rows as labels": lambda p: Target(p.model, p.train).influence((p.test[0], [0, 1])),
    "class names": lambda p: Target(p.model, p.train).influence((p.test[0], ["cat"] * 5)),
    "keywords": lambda p: Target(p.model, [{"x": x, "label": y} for x, y in p.train]).fit(),
    "broadcast": lambda p: Target(p.model, relabelled(p, torch.randn(24))).fit(),
    "would broadcast": lambda p: Target(
        p.model, relabelled(p, torch.randn(24, 1)), loss_fn=lambda o, y: F.mse_loss(o, y)
    ).fit(),
    "already probabilities": lambda p: Target(nn.Sequential(p.model, nn.Softmax(1)), p.train).fit(),
    "probabilities": lambda p: Target(
        nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), relabelled(p, torch.arange(24) % 2)
    ).fit(),
    "float labels of 0 and 1": lambda p: Target(
        nn.Linear(4, 1), relabelled(p, torch.arange(24.0) // 12)
    ).fit(),
    "softens logits": lambda p: Target(
        p.model, relabelled(p, torch.randn(24, 3)), temperature=2
    ).fit(),
    "second reading": lambda p: Target(p.model, Augmented(*p.train.tensors)).fit(),
    "second pass": lambda p: Target(Net(lambda m, x: F.dropout(m.a(x)), a=p.model), p.train).fit(),
    "use_reentrant=False": lambda p: Target(
        Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), a=p.model, b=nn.Linear(3, 3)),
        p.train,
    ).fit(),
    "differ in length": lambda p: cg.TrackingRepresenter(
        p.model, TensorDataset(*p.train[:9]), p.tracker
    ),
    "the tracker saw": lambda p: cg.TrackingRepresenter(
        p.model, relabelled(p, p.train.tensors[1].flip(0)), p.tracker
    ).fit(),
    "expected a Tracker": lambda p: cg.TrackingRepresenter(p.model, p.train, p.checkpoints),
    "recorded no": lambda p: cg.TrackingRepresenter(
        p.model, p.train, cg.Tracker(p.model, None, p.train)
    ).fit(),
    "same architecture": lambda p: Target(
        p.model, p.train, kernel=NTK(checkpoints=[nn.Linear(4, 3).state_dict()])
    ).fit(),
    "a solve per": lambda p: Target(p.model, p.train, kernel=Influence("cg")).self_influence(),
    "process group": lambda p: Target(p.model, p.train, distributed=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(InputError, match=message):
        REFUSED[message](trained())


def test_non_finite_weights_and_labels_are_named():
    p = trained("regression")
    p.train.tensors[1][7] = torch.nan
    with pytest.raises(NumericalError, match="training example 7"):
        Target(p.model, p.train).fit()
    p.model[2].bias.data[0] = torch.nan
    with pytest.raises(NumericalError, match=r"2\.bias"):
        Target(p.model, p.train).fit()


def test_bad_queries_are_refused_before_fitting(monkeypatch):
    monkeypatch.setattr(Influence, "fit", None)
    p = trained()
    with pytest.raises(InputError, match="out of range"):
        Target(p.model, p.train, kernel="influence").attribute(p.test[0], target=5)


def test_too_large_a_result_names_k():
    p = trained()
    explainer, queries = Target(p.model, p.train, memory_budget=2000), p.train.tensors
    with pytest.raises(BudgetError, match=r"2,304 bytes.*k="):
        explainer.influence(queries)
    assert explainer.influence(queries, k=2).indices.shape == (24, 2)


def test_solvers_that_miss_their_tolerance_raise(monkeypatch):
    monkeypatch.setattr("captum_gpex.curvature.conjugate_gradients.ITERATIONS", 2)
    monkeypatch.setattr("captum_gpex.explainers.surrogate_solver.ITERATIONS", 2)
    p = trained()
    with pytest.raises(NumericalError, match="Raise `damping`"):
        Target(p.model, p.train, kernel=Influence("cg")).influence(p.test)
    with pytest.raises(NumericalError, match="Raise `l2`"):
        cg.SurrogateDerivative(p.model, p.train).fit()
    assert cg.SurrogateDerivative(p.model, p.train, tolerance=1e6).fit()
    with pytest.raises(NumericalError, match="diverged"):
        cg.TrackingRepresenter.from_surrogate(
            *[(q := trained("regression")).model, q.train], learning_rate=50
        ).fit()

"""Tasks and losses, against plain autograd on one example at a time."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, contract, jacobians, singles, tangent_influence
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError

N = 12
WEIGHT = torch.tensor([0.2, 1.0, 5.0])
BCE = F.binary_cross_entropy_with_logits


def classes(*shape):
    return lambda: torch.randint(3, (N, *shape))


def flags(*shape):
    return lambda: torch.randint(2, (N, *shape))


def values(*shape):
    return lambda: torch.randn(N, *shape)


def ignored():
    return torch.tensor([0, -100, 2, 1] * 3)


def weighted(o, y):
    return F.cross_entropy(o, y, WEIGHT.double(), reduction="sum")


def one_logit(o, y):
    return BCE(o.flatten(), y.flatten().double())


def squared(o, y):
    return F.mse_loss(o.flatten(), y.flatten().double())


def branching(o, y):
    return (o - y).square().sum() if y.sum() > 0 else (o - y).abs().sum()


# The shape of one output, the labels, the user's loss, and the reference on a batch of one.
CASES = {
    "sum": ((3,), classes(), nn.CrossEntropyLoss(reduction="sum"), F.cross_entropy),
    "none": ((3,), classes(), nn.CrossEntropyLoss(reduction="none"), F.cross_entropy),
    "function": (
        (3,),
        classes(),
        lambda o, y: -o.log_softmax(1).gather(1, y[:, None]).mean(),
        F.cross_entropy,
    ),
    "weights": ((3,), classes(), nn.CrossEntropyLoss(WEIGHT), weighted),
    "weights in a function": (
        (3,),
        classes(),
        lambda o, y: F.cross_entropy(o, y, WEIGHT),
        weighted,
    ),
    "smoothing": (
        (3,),
        classes(),
        nn.CrossEntropyLoss(label_smoothing=0.2),
        nn.CrossEntropyLoss(label_smoothing=0.2),
    ),
    "ignored": ((3,), ignored, None, nn.CrossEntropyLoss(reduction="sum")),
    "soft labels": (
        (3,),
        lambda: torch.randn(N, 3).softmax(1),
        None,
        lambda o, y: F.cross_entropy(o, y.double()),
    ),
    "hinge": ((3,), classes(), nn.MultiMarginLoss(), F.multi_margin_loss),
    "logit (n, 1), labels (n,)": ((1,), flags(), None, one_logit),
    "logit (n,), labels (n, 1)": ((), flags(1), None, one_logit),
    "float flags": ((1,), lambda: flags()().float(), nn.BCEWithLogitsLoss(), one_logit),
    "several labels": ((3,), lambda: flags(3)().float(), None, one_logit),
    "positive weights": (
        (3,),
        flags(3),
        nn.BCEWithLogitsLoss(pos_weight=WEIGHT),
        lambda o, y: BCE(o, y.double(), pos_weight=WEIGHT),
    ),
    "one value": ((1,), values(), None, squared),
    "counts": ((), classes(), None, squared),
    "many values": ((3,), values(3), None, squared),
    "absolute": ((3,), values(3), nn.L1Loss(), lambda o, y: F.l1_loss(o, y.double())),
    "branching": ((3,), values(3), branching, branching),
    "classes first": ((3, 4), classes(4), None, F.cross_entropy),
    "classes last": ((4, 3), classes(4), None, lambda o, y: F.cross_entropy(o.mT, y)),
    "value maps": ((2, 2), values(2, 2), None, squared),
}


def case(name):
    torch.manual_seed(1)
    shape, labels, loss_fn, reference = CASES[name]
    last = nn.Unflatten(1, shape) if shape else nn.Flatten(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, torch.Size(shape).numel()), last)
    return model, torch.randn(N, 4), labels(), loss_fn, lambda o, y: reference(o.view(1, *shape), y)


@pytest.mark.parametrize("name", CASES)
def test_scores(name):
    model, x, y, loss_fn, reference = case(name)
    explainer = cg.TargetDerivative(model, TensorDataset(x, y), loss_fn=loss_fn, batch_size=11)
    expected = tangent_influence(model, singles(x), y, singles(x), y, reference)
    assert_close(explainer.influence((x, y)), expected)


@pytest.mark.parametrize("name", CASES)
def test_exact_curvature(name):
    model, x, y, loss_fn, reference = case(name)
    f, J = jacobians(model, singles(x))
    losses = [lambda o, label=label: reference(o, label[None]).sum() for label in y]
    if name in ("hinge", "absolute"):  # piecewise linear, so the squared loss stands in
        W = torch.eye(3).double().expand(N, 3, 3)
    else:
        W = torch.stack([torch.autograd.functional.hessian(*pair) for pair in zip(losses, f)])
    H = torch.einsum("iap,iab,ibq->pq", J, W, J) / N + 0.05 * torch.eye(J.shape[2])
    g = contract(
        torch.stack([torch.autograd.functional.jacobian(*pair) for pair in zip(losses, f)]), J
    )
    kernel = cg.kernels.Influence("exact", damping=0.05)
    explainer = cg.TargetDerivative(model, TensorDataset(x, y), kernel=kernel, loss_fn=loss_fn)
    assert_close(explainer.influence((x, y)), g @ torch.linalg.solve(H, g.T) / N)


@pytest.mark.parametrize("name", CASES)
def test_surrogate_scores_sum_to_its_prediction(name):
    model, x, y, loss_fn, _ = case(name)
    explainer = cg.SurrogateDerivative(model, TensorDataset(x, y), loss_fn=loss_fn, l2=1e-4)
    assert_close(explainer.attribute(x, 0).sum(1), explainer.predict(x)[:, 0], 1e-3)
    fidelity = explainer.fidelity((x, y))
    assert fidelity.agreement is None or fidelity.agreement > 0.9


@pytest.mark.parametrize("margin", [20.0, 60.0, 200.0])
@pytest.mark.parametrize("loss_fn", [None, lambda o, y: F.cross_entropy(o, y)])
def test_confident_query_keeps_its_direction(margin, loss_fn):
    torch.manual_seed(0)
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = torch.eye(3)
    x, y = torch.randn(N, 3), torch.arange(N) % 3
    explainer = cg.TargetDerivative(model, TensorDataset(x, y), loss_fn=loss_fn)
    query = torch.tensor([[margin, 0.0, -1.0]])
    others = query[0, 1:].double().softmax(0)
    expected = sum(p * explainer.attribute(query, 0, contrast=j + 1) for j, p in enumerate(others))
    top = explainer.influence((query, [0]), k=N)
    assert top.indices.tolist() == expected.argsort(descending=True).tolist()
    if margin < 80:  # beyond that, float32 cannot hold the scores
        size = (query[0, 1:].double() - margin).exp().sum()
        assert_close(explainer.influence((query, [0])), size * expected)


def test_a_rare_label_decides_the_default_loss_or_is_refused():
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 2), torch.randn(200, 4), torch.zeros(200, 2)
    y[7] = 5.5
    expected = cg.TargetDerivative(model, TensorDataset(x, y), loss_fn=F.mse_loss).self_influence()
    assert torch.equal(cg.TargetDerivative(model, TensorDataset(x, y)).self_influence(), expected)
    with pytest.raises(InputError, match="loss_fn"):
        cg.TargetDerivative(model, list(zip(x, y))).fit()


@pytest.mark.parametrize("loss_fn", [nn.MSELoss, "mse", lambda outputs, labels: 1.0])
def test_what_is_no_loss_is_refused(loss_fn):
    data = TensorDataset(torch.ones(3, 4), torch.ones(3, 2))
    with pytest.raises(InputError, match="loss_fn"):
        cg.TargetDerivative(nn.Linear(4, 2), data, loss_fn=loss_fn).fit()

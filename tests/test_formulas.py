"""Every importance with every kernel, against dense float64 formulas."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, descent, jacobians, singles
from problems import InputKernel, trained

import captum_gpex as cg
from captum_gpex.curvature.base import DAMPING
from captum_gpex.curvature.ekfac import BLOCK_DAMPING
from captum_gpex.kernels import NTK, Influence, LastLayer

TASKS = ["classes", "flags", "regression"]
N, L2 = 24, 2e-2


@cache
def problem(task):
    p = trained(task)
    p.x, p.y = (
        torch.cat([p.train.tensors[0], p.test[0]]),
        torch.cat([p.train.tensors[1], p.test[1]]),
    )
    p.f, p.J = jacobians(p.model, singles(p.x))
    return p


def at(p, checkpoint):
    model = copy.deepcopy(p.model)
    model.load_state_dict(checkpoint)
    return jacobians(model, singles(p.x))


def tangent(J, middle=None):
    return torch.einsum("xap,zbp->xazb", J if middle is None else J @ middle, J)


def scalar(p, phi):
    phi = phi.detach().double()
    return torch.einsum("xd,zd,ab->xazb", phi, phi, torch.eye(p.f.shape[1]).double())


def gauss_newton(p, temperature=1.0):
    hessian = torch.autograd.functional.hessian
    W = [
        hessian(lambda o, y=y: p.loss(o[None], y[None]), f / temperature)
        for f, y in zip(p.f[:N], p.y)
    ]
    return torch.einsum("iap,iab,ibq->pq", p.J[:N], torch.stack(W), p.J[:N]) / N


def margin_curvature(p):
    if p.loss is not F.cross_entropy:
        return gauss_newton(p)
    f = p.f[:N].clone().requires_grad_()
    own = F.one_hot(p.y[:N], 3).bool()
    margin = f[own] - f.masked_fill(own, -torch.inf).logsumexp(1)
    r = (-margin.detach()).sigmoid()
    rows = torch.einsum("ia,iap->ip", torch.autograd.grad(margin.sum(), f)[0], p.J[:N])
    return rows.T @ (rows * (r * (1 - r))[:, None]) / N


def inverse(H, damping=None):
    return torch.linalg.inv(H + (damping or DAMPING * H.trace() / N) * torch.eye(len(H)))


def kronecker_inverse(p):
    """EK-FAC with each bias joined to its weight, from exact roots of the loss's Hessian."""
    H, middle, start = gauss_newton(p), torch.zeros(p.J.shape[2], p.J.shape[2]).double(), 0
    inputs = [p.x[:N].double(), p.model[:2](p.x[:N]).detach().double()]
    for layer, a in zip((p.model[0], p.model[2]), inputs):
        out, width = layer.weight.shape
        bias = start + out * width + torch.arange(out)
        order = torch.cat(
            [start + torch.arange(out * width).view(out, width), bias[:, None]], 1
        ).flatten()
        a = F.pad(a, (0, 1), value=1)
        basis = torch.kron(
            *(torch.linalg.eigh(m)[1].contiguous() for m in (H[bias][:, bias], a.T @ a))
        )
        values = (basis.T @ H[order][:, order] @ basis).diagonal()
        middle[order[:, None], order] = basis / (values + BLOCK_DAMPING * values.mean()) @ basis.T
        start += out * (width + 1)
    return middle


def last_layer(p):
    return scalar(p, F.pad(p.model[:2](p.x), (0, 1), value=1))


KERNELS = {
    "last layer": lambda p: ("last_layer", last_layer(p)),
    "hidden layer": lambda p: (LastLayer("1"), scalar(p, p.model[:2](p.x))),
    "ntk": lambda p: ("ntk", tangent(p.J)),
    "layers": lambda p: (NTK(["0"]), tangent(p.J[..., :25])),
    "checkpoints": lambda p: (
        NTK(checkpoints=p.checkpoints[:2]),
        sum(tangent(at(p, c)[1]) for c in p.checkpoints[:2]),
    ),
    "auto": lambda p: ("influence", tangent(p.J, inverse(gauss_newton(p)))),
    "exact": lambda p: (Influence("exact", 0.1), tangent(p.J, inverse(gauss_newton(p), 0.1))),
    "cg": lambda p: (Influence("cg"), tangent(p.J, inverse(gauss_newton(p)))),
    "ekfac": lambda p: (Influence("ekfac"), tangent(p.J, kronecker_inverse(p))),
    "low rank": lambda p: (Influence("low_rank"), tangent(p.J, inverse(margin_curvature(p)))),
    "sum": lambda p: (sum([2 * LastLayer(), NTK() * 0.5]), 2 * last_layer(p) + tangent(p.J) / 2),
    "own": lambda p: (InputKernel(), scalar(p, p.x.tanh())),
}


def soft_gradient(p, g):
    f = p.f[:N]
    soft = {F.cross_entropy: f.softmax(1), F.mse_loss: f}.get(p.loss, f.sigmoid())
    g = g.view_as(f)
    return torch.func.grad(lambda g: p.loss(g, soft) * N)(g)


def surrogate_importance(p, K, offset):
    """Newton's method on α + L′(Kα + b) / (nλ) = 0."""
    K = K[:N, :, :N].flatten(0, 1).flatten(1)

    def residual(alpha):
        return alpha + soft_gradient(p, K @ alpha + offset[:N].flatten()).flatten() / (N * L2)

    alpha = torch.zeros(len(K)).double()
    while residual(alpha).norm() > 1e-10:
        step = torch.linalg.solve(torch.func.jacrev(residual)(alpha), residual(alpha))
        while residual(alpha - step).norm() >= residual(alpha).norm():
            step /= 2
        alpha -= step
    return alpha.view(N, -1)


def offset(p, name):
    theta = torch.cat([q.detach().double().flatten() for q in p.model.parameters()])
    size = {"ntk": len(theta), "layers": 25}.get(name)
    return p.f - p.J[..., :size] @ theta[:size] if size else 0 * p.f


def descended(p, K):
    alpha = 0 * p.f[:N]
    for _ in range(4):
        alpha -= 0.01 * soft_gradient(p, torch.einsum("xazb,zb->xa", K[:N, :, :N], alpha)) / N
    return alpha


def importance(kind, p, name, kernel, K):
    args, tracking = (p.model, p.train), cg.TrackingRepresenter
    if kind == "target":
        return cg.TargetDerivative(*args, kernel=kernel), descent(p.f, p.y, p.loss)[:N] / N
    if kind == "surrogate":
        return cg.SurrogateDerivative(*args, kernel=kernel, l2=L2), surrogate_importance(
            p, K, offset(p, name)
        )
    if kind == "tracker":  # test_tracker.py checks the record itself
        return tracking(*args, p.tracker, kernel=kernel), p.tracker.importance
    if kind == "checkpoints":
        alpha = sum(descent(at(p, c)[0], p.y, p.loss)[:N] for c in p.checkpoints) / N
        return tracking.from_checkpoints(*args, p.checkpoints, kernel=kernel), alpha
    return tracking.from_surrogate(*args, kernel=kernel, steps=4, learning_rate=0.01), descended(
        p, K
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", ["target", "surrogate", "tracker", "checkpoints", "descent"])
def test_scores(kind, name, task):
    p = problem(task)
    kernel, K = KERNELS[name](p)
    explainer, alpha = importance(kind, p, name, kernel, K)
    scores = torch.einsum("xazb,zb->xaz", K[:, :, :N], alpha)
    influence = torch.einsum("xa,xaz->xz", descent(p.f, p.y, p.loss), scores)
    assert_close(explainer.attribute(p.test[0], target=1), scores[N:, 1], 5e-4)
    assert_close(explainer.influence(p.test), influence[N:], 5e-4)
    if kind == "surrogate":
        assert_close(explainer.predict(p.test[0]), (scores.sum(2) + offset(p, name))[N:], 1e-3)
    elif name != "cg":
        assert_close(explainer.self_influence(), influence[:N].diagonal(), 5e-4)


@pytest.mark.parametrize("name", sorted(set(KERNELS) - {"cg"}))
def test_neighbors_rank_by_the_normalised_kernel(name):
    p = problem("classes")
    kernel, K = KERNELS[name](p)
    found = cg.TargetDerivative(p.model, p.train, kernel=kernel).neighbors(p.test[0], k=4)
    for row, head in enumerate(p.f[N:].argmax(1)):
        k = K[:, head, :, head]
        best = (k[N + row] / (k[N + row, N + row] * k.diagonal()).sqrt())[:N].topk(4)
        assert found.indices[row].tolist() == best.indices.tolist()
        assert_close(found.influence_scores[row], best.values, 5e-4)


@pytest.mark.parametrize("name", KERNELS)
def test_axioms(name):
    """With s = α, the training set's scores on itself are symmetric and positive semi-definite."""
    p = problem("regression")
    x, y = (tensor.clone() for tensor in p.train.tensors)
    y[0] = p.model(x)[0].detach()  # an example with no self-explanation explains nothing else
    train = torch.utils.data.TensorDataset(x, y)
    scores = (
        cg.TargetDerivative(p.model, train, kernel=KERNELS[name](p)[0]).influence((x, y)).double()
    )
    assert_close(scores, scores.T)
    assert torch.linalg.eigvalsh(scores).min() > -1e-5 * scores.max()
    assert scores[:, 0].abs().max() < 1e-5 * scores.max()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["ntk", "last layer", "exact", "sum", "own"])
def test_matrix_free_surrogate(name, task):
    p = problem(task)
    kernel, K = KERNELS[name](p)
    budget = 45_000 if name == "exact" else 3000  # too little for features or a Gram matrix
    explainer = cg.SurrogateDerivative(p.model, p.train, kernel=kernel, l2=L2, memory_budget=budget)
    scores = torch.einsum("xzb,zb->xz", K[N:, 0, :N], surrogate_importance(p, K, offset(p, name)))
    assert_close(explainer.attribute(p.test[0], target=0), scores, 5e-4)


def test_tempering():
    p = problem("classes")
    K = tangent(p.J, inverse(gauss_newton(p, 3.0)))
    scores = torch.einsum("xzb,zb->xz", K[N:, 2, :N], descent(p.f / 2, p.y)[:N] / N)
    explainer = cg.TargetDerivative(
        p.model, p.train, kernel=Influence(temperature=3), temperature=2
    )
    assert_close(explainer.attribute(p.test[0], target=2), scores)


def test_auto_temperature_is_the_least_with_confidence_nine_tenths():
    p = trained()
    with torch.no_grad():
        p.model[2].weight *= 10
        logits = p.model(p.train.tensors[0])
    grid = torch.linspace(1, 20, 20_000)
    least = grid[(logits / grid[:, None, None]).softmax(2).amax(2).mean(1) <= 0.9][0].item()
    auto, fixed = (cg.TargetDerivative(p.model, p.train, temperature=t) for t in ("auto", least))
    assert least > 1.5
    assert_close(auto.influence(p.test), fixed.influence(p.test), 2e-3)

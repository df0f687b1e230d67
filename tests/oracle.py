"""Dense float64 references, written from the formulas with plain autograd, an example at a time."""

import copy

import torch
import torch.nn.functional as F


def logits(output):
    return getattr(output, "logits", output)


def jacobians(model, examples, names=None):
    """Outputs (n, c) and Jacobians (n, c, P) for (args, kwargs) batches of one example."""
    model = copy.deepcopy(model).double().eval()
    named = dict(model.named_parameters())
    names = names or [n for n, p in named.items() if p.requires_grad] or list(named)
    parameters = [named[name].requires_grad_() for name in names]

    def double(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    outputs, rows = [], []
    for args, kwargs in examples:
        output = model(*map(double, args), **{k: double(v) for k, v in kwargs.items()})
        output = logits(output).flatten()
        gradients = [
            torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True)
            for entry in output
        ]
        rows.append(
            torch.stack([torch.cat([g.to_dense().flatten() for g in gs]) for gs in gradients])
        )
        outputs.append(output.detach())
    return torch.stack(outputs), torch.stack(rows)


def singles(*tensors):
    return [(tuple(t[i : i + 1] for t in tensors), {}) for i in range(len(tensors[0]))]


def descent(outputs, labels, loss=F.cross_entropy):
    """−L′ for each example."""
    outputs = outputs.clone().requires_grad_()
    total = sum(loss(o[None], y[None]).sum() for o, y in zip(outputs, labels))
    return -torch.autograd.grad(total, outputs)[0]


def contract(v, jacobian):
    return torch.einsum("nc,ncp->np", v, jacobian)


def tangent_influence(model, train, train_labels, test, test_labels, loss=F.cross_entropy):
    """Target derivative × tangent kernel."""
    (f, J), (g, Q) = jacobians(model, train), jacobians(model, test)
    alpha = descent(f, train_labels, loss) / len(f)
    return contract(descent(g, test_labels, loss), Q) @ contract(alpha, J).T


def assert_close(found, expected, tolerance=1e-4):
    """Equal relative to the largest expected entry, which must not be zero."""
    assert found.shape == expected.shape
    assert expected.abs().max() > 0
    error = (found.double() - expected).abs().max() / expected.abs().max()
    assert error <= tolerance, f"relative error {error:.2e}"

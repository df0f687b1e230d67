"""Races each of Captum's six classes with ours: the first table of docs/captum.md.

python -m benchmarks.captum_classes [part of a row's name]

A time is the constructor and one call: the least of up to nine rounds, which the two take in turn.
"""

import copy
import sys
import tempfile
import warnings
from functools import cache
from time import process_time
from types import SimpleNamespace

import captum.influence
import torch
import torchvision
from captum.influence._core.arnoldi_influence_function import ArnoldiInfluenceFunction
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from benchmarks.tables import by_rows
from captum_gpex.explainers.tracin_projected import ExactNeighbors

CAPTUM = SimpleNamespace(
    **vars(captum.influence), ArnoldiInfluenceFunction=ArnoldiInfluenceFunction
)


def mlp(inputs, hidden):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 10))


def cnn():
    first = nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), *mlp(400, 32))


def resnet():
    return torchvision.models.resnet18(num_classes=10)


# The model, the shape of its data, and the batch size that both sides are given.
SETTINGS = {
    "tiny MLP, 100, batch 1": (lambda: mlp(10, 8), (100, 10), 1),
    "tiny MLP, 100, batch 16": (lambda: mlp(10, 8), (100, 10), 16),
    "tiny MLP, 100, batch 100": (lambda: mlp(10, 8), (100, 10), 100),
    "MLP, 2,000": (lambda: mlp(64, 24), (2000, 64), 500),
    "CNN, 1,000": (cnn, (1000, 3, 32, 32), 250),
    "ResNet-18, 128": (resnet, (128, 3, 32, 32), 128),
}


@cache
def prepared(name, folder):
    make, shape, batch_size = SETTINGS[name]
    torch.manual_seed(0)
    files = [f"{folder}/{name} {step}.pt" for step in range(3)]
    for file in files:
        torch.save((model := make().eval()).state_dict(), file)
    data = TensorDataset(torch.randn(shape), torch.randint(10, shape[:1]))
    *_, before, last = (layer for layer, _ in model.named_children())
    options = {"loss_fn": nn.CrossEntropyLoss(reduction="sum"), "batch_size": batch_size}
    return SimpleNamespace(**locals(), test=data[:10])


def tracin(package, model, p):
    """Captum's faster mode drops batch norms, so a ResNet takes its loop, in small batches."""
    options = p.options | {"sample_wise_grads_per_batch": True}
    if "ResNet" in p.name and package is CAPTUM:
        options = {"loss_fn": nn.CrossEntropyLoss(reduction="none"), "batch_size": 2}
    return package.TracInCP(model, p.data, p.files, **options).influence(p.test)


def fast(package, model, p):
    return package.TracInCPFast(model, p.last, p.data, p.files, **p.options).influence(p.test)


def projected(package, model, p):
    """Captum gets an exact search, which at these sizes is faster than Annoy."""
    search = ExactNeighbors() if package is CAPTUM else None
    options = p.options | {"nearest_neighbors": search, "projection_dim": 25}
    explainer = package.TracInCPFastRandProj(model, p.last, p.data, p.files, **options)
    return explainer.influence(p.test).influence_scores


def similarity(package, model, p):
    with tempfile.TemporaryDirectory() as folder:
        arguments = model, [p.before, p.last], p.data, folder
        explainer = package.SimilarityInfluence(*arguments, batch_size=p.batch_size)
        return explainer.influence(p.test[0], 4)[p.before][1]


def naive(package, model, p):
    """On the last layer of the convolutional models; for a ResNet even that takes too long."""
    options = p.options | {"sample_wise_grads_per_batch": True, "projection_dim": 9}
    options["layers"] = None if "MLP" in p.name else [p.last]
    return package.NaiveInfluenceFunction(model, p.data, p.files[-1], **options).influence(p.test)


def arnoldi(package, model, p):
    options = p.options | {"sample_wise_grads_per_batch": True, "projection_dim": 9}
    options |= {"layers": [p.last] if "ResNet" in p.name else None, "arnoldi_dim": 30}
    return package.ArnoldiInfluenceFunction(model, p.data, p.files[-1], **options).influence(p.test)


RACES = {
    "TracInCP": tracin,
    "TracInCPFast": fast,
    "TracInCPFastRandProj": projected,
    "SimilarityInfluence": similarity,
    "NaiveInfluenceFunction": naive,
    "ArnoldiInfluenceFunction": arnoldi,
}


def race(call, p, patience=3.0):
    times, results = ([], []), [None, None]
    while len(times[0]) < 9 and sum(map(sum, times)) < patience:
        for side, package in enumerate((cg, CAPTUM)):
            model = copy.deepcopy(p.model)
            start = process_time()
            results[side] = call(package, model, p).detach()
            times[side].append(process_time() - start)
    ours, theirs = map(min, times)
    error = (results[0] - results[1]).abs().max() / results[1].abs().max()
    cells = {"Ours (s)": f"{ours:.3g}", "Captum (s)": f"{theirs:.3g}"}
    return cells | {"Ratio": f"{theirs / ours:.1f}×", "Error": f"{error:.0e}"}


def main(wanted=""):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, call in RACES.items():
            for name in SETTINGS:
                if wanted in (row := f"{kind}: {name}") and not (call is naive and "ResNet" in row):
                    rows[row] = race(call, prepared(name, folder))
                    print(row, rows[row], file=sys.stderr)
    print(by_rows(rows.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])

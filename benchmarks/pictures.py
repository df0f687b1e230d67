"""Draws the images of docs/pictures.md: `python -m benchmarks.pictures [FUNCTION ...]`."""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_iris, load_wine
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from benchmarks import gpex_tasks
from captum_gpex import demo, visualization

FOLDER = Path(__file__).parents[1] / "docs" / "images"
QUERY = 2


def digits():
    train_set, test_set = demo.digits()
    gpex = cg.GPEX(demo.train(demo.small_cnn(), train_set), train_set, inducing=30)
    fidelity = gpex.fidelity(test_set)
    yield "scatter", visualization.plot_fidelity(fidelity)
    yield "outputs", visualization.plot_outputs(fidelity)


def flowers():
    iris = load_iris()
    x, y = torch.tensor(iris.data).float(), torch.tensor(iris.target)
    texts = ["sepal {:.1f} × {:.1f} cm, petal {:.1f} × {:.1f} cm".format(*row) for row in iris.data]
    train_set = TensorDataset(x[::2], y[::2])
    model = demo.train(nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)), train_set, 200)
    found = cg.GPEX(model, train_set).neighbors(x[[1, 77]], k=3)
    options = {"labels": y[::2], "classes": iris.target_names}
    yield "texts", visualization.plot_texts([texts[1], texts[77]], texts[::2], found, **options)


def photographs():
    task = gpex_tasks.load("ResNet-18")
    gpex, shown = cg.GPEX(task.model, task.train), {"mean": gpex_tasks.MEAN, "std": gpex_tasks.STD}
    query = task.test[QUERY][0]
    yield (
        "similarity",
        visualization.plot_similarity(gpex, query, 6, classes=gpex_tasks.CLASSES, **shown),
    )
    task = gpex_tasks.load("ResNet-18", planted=True)
    x, y = task.test.tensors
    cats = x[y == 0][:16]
    gpex, classes = cg.GPEX(task.model, task.train), ["cat", "dog"]
    yield (
        "shortcut",
        visualization.plot_similarity(
            gpex, cats[task.logits(cats)[:, 1].argmax()], 6, classes=classes, **shown
        ),
    )


def news():
    task = gpex_tasks.load("DistilBERT")
    query = "The striker scored twice as Liverpool beat Chelsea in London on Sunday."
    options = {"tokenizer": task.tokenizer, "classes": ["world", "sports"]}
    yield (
        "words",
        visualization.plot_similarity(cg.GPEX(task.model, task.loader), query, 3, **options),
    )


def wines():
    wine = load_wine()
    x = torch.tensor(wine.data).float()
    std, mean = torch.std_mean(x, 0)
    train_set = TensorDataset(((x - mean) / std)[1:], torch.tensor(wine.target[1:]))
    model = demo.train(nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3)), train_set, 50)
    options = {"feature_names": wine.feature_names, "mean": mean, "std": std}
    query = (x[0] - mean) / std
    yield "table", visualization.plot_similarity(cg.GPEX(model, train_set), query, 4, **options)


if __name__ == "__main__":
    for draw in digits, flowers, wines, photographs, news:
        if draw.__name__ in (sys.argv[1:] or [draw.__name__]):
            torch.manual_seed(0)
            for name, figure in draw():
                figure.savefig(FOLDER / f"{name}.png", dpi=90)

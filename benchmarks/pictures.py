"""Draws the images of docs/pictures.md: `python -m benchmarks.pictures`."""

from pathlib import Path

import torch
from sklearn.datasets import load_iris
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex import demo, visualization

FOLDER = Path(__file__).parents[1] / "docs" / "images"


def digits():
    train_set, test_set = demo.digits()
    gpex = cg.GPEX(demo.train(demo.small_cnn(), train_set), train_set, inducing=300)
    fidelity = gpex.fidelity(test_set)
    yield "scatter", visualization.plot_fidelity(fidelity)
    yield "outputs", visualization.plot_outputs(fidelity)
    yield (
        "similarity",
        visualization.plot_similarity(cg.GPEX(gpex.model, train_set), test_set[1][0]),
    )


def flowers():
    iris = load_iris()
    x, y = torch.tensor(iris.data).float(), torch.tensor(iris.target)
    texts = ["sepal {:.1f} × {:.1f} cm, petal {:.1f} × {:.1f} cm".format(*row) for row in iris.data]
    train_set = TensorDataset(x[::2], y[::2])
    model = demo.train(nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)), train_set, 200)
    found = cg.GPEX(model, train_set).neighbors(x[[1, 77]], k=3)
    options = {"labels": y[::2], "classes": iris.target_names}
    yield "texts", visualization.plot_texts([texts[1], texts[77]], texts[::2], found, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, figure in (*digits(), *flowers()):
        figure.savefig(FOLDER / f"{name}.png", dpi=80)

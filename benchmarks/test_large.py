"""Large training sets: the tables of docs/scale.md.

pytest benchmarks/test_large.py
"""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.measure import benchmarked, measure
from benchmarks.speed_models import EXPLAINERS, MODELS, prepared
from benchmarks.training import train


def trained(task, train_set):
    model = train(task, train_set)
    return replace(model, checkpoints=model.checkpoints[-1:])


@cache
def tenfold():
    task = replace(MODELS["mlp"], size=50_000, epochs=2)
    return trained(task, task.load()[0])


@cache
def million():
    """Rows of 32 random numbers, labelled by the largest of the first ten."""
    x = torch.randn(10**6, 32, generator=torch.Generator().manual_seed(0))

    def model():
        return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))

    task = replace(MODELS["mlp"], model=model, epochs=1, batch_size=1024)
    return trained(task, TensorDataset(x, x[:, :10].argmax(1)))


@pytest.mark.parametrize("explainer", EXPLAINERS)
def test_ten_times_the_data(benchmark, report, explainer):
    (usual, test_set), large = prepared("mlp"), tenfold()
    few = measure(lambda: EXPLAINERS[explainer](usual).influence(test_set[:100], k=10), 0.5)
    many = benchmarked(
        benchmark, lambda: EXPLAINERS[explainer](large).influence(test_set[:100], k=10)
    )
    cells = {"5,000 (s)": f"{few.seconds:.3g}", "50,000 (s)": f"{many.seconds:.3g}"}
    report(explainer, cells | {"Ratio": f"{many.seconds / few.seconds:.1f}", "MiB": many.memory})


@pytest.mark.parametrize(
    "explainer", ["TracInCP", "target × EK-FAC", "surrogate × last layer", "GPEX", "recommended"]
)
def test_a_million_examples(benchmark, report, explainer):
    data = million()
    found = benchmarked(
        benchmark, lambda: EXPLAINERS[explainer](data).influence(data.train_set[:100], 10)
    )
    report(explainer, {"Seconds": f"{found.seconds:.1f}", "MiB": found.memory})

"""GPEX on all 60,000 MNIST images: `pytest benchmarks/test_gpex.py -s`."""

from dataclasses import replace
from time import perf_counter

import pytest
import torch
from captum.influence import TracInCP

import captum_gpex as cg
from benchmarks.fidelity import CLASSIFIERS, train, trained

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


def report(benchmark, **figures):
    figures = {"seconds": benchmark.stats["median"]} | figures
    benchmark.extra_info.update(figures)
    print(f"\n{benchmark.name}:", ", ".join(f"{k} {value:.4g}" for k, value in figures.items()))


@devices
@pytest.mark.parametrize("name", ["mnist", "mnist_mlp"])
def test_fit_against_training(benchmark, name, device):
    model, train_set, test_set = trained(name)
    task, start = replace(CLASSIFIERS[name], epochs=1), perf_counter()
    train(task, task.model().to(device), train_set)
    epoch = perf_counter() - start
    gpex = benchmark.pedantic(lambda: cg.GPEX(model.to(device), train_set).fit(), rounds=2)
    correlation = gpex.fidelity(test_set).correlation.min().item()
    assert correlation > 0.99
    report(benchmark, epoch=epoch, epochs=benchmark.stats["median"] / epoch, worst=correlation)


@pytest.fixture(scope="module")
def fitted():
    model, train_set, test_set = trained("mnist")
    return cg.GPEX(model, train_set).fit(), test_set[:100]


@pytest.mark.parametrize("call", ["neighbors", "attribute", "posterior"])
def test_a_hundred_queries(benchmark, fitted, call):
    gpex, (x, _) = fitted
    benchmark.pedantic(
        getattr(gpex, call), (x,), {} if call == "posterior" else {"k": 10}, rounds=5
    )
    report(benchmark)


def test_a_hundred_similarity_maps(benchmark, fitted):
    gpex, (x, _) = fitted
    benchmark.pedantic(cg.SimilarityMap(gpex).attribute, (x, x.flip(0)), rounds=5)
    report(benchmark)


def test_captums_tracincp_for_scale(benchmark, fitted):
    """Other scores, so no race: what a user of Captum now waits for ten examples a query."""
    gpex, test = fitted
    loss = torch.nn.CrossEntropyLoss(reduction="sum")
    options = {"loss_fn": loss, "batch_size": 256, "sample_wise_grads_per_batch": True}
    peer = TracInCP(trained("mnist")[0], gpex.train_dataset, ["final"], lambda *_: 1.0, **options)
    benchmark.pedantic(peer.influence, (test, 10), rounds=1)
    report(benchmark)

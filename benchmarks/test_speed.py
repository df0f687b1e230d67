"""Every explainer and call on six models, and races with the peers: the tables of docs/speed.md.

pytest benchmarks/test_speed.py [-k "race and mlp"]
"""

import copy
from functools import cache, partial
from time import perf_counter

import pytest
import torch
from torch.utils.data import DataLoader

import captum_gpex as cg
from benchmarks import peers
from benchmarks.measure import benchmarked, measure
from benchmarks.peers import scores
from benchmarks.speed_models import EXPLAINERS, MODELS, last_layer, prepared

# Captum's fastest of 16 to 1,024. kronfluence's time hardly depends on it.
CAPTUM_BATCH = {"mlp": 64, "small_cnn": 512, "deep_cnn": 32}
LIGHT = ("mlp", "small_cnn")
models = pytest.mark.parametrize("name", MODELS)


@cache
def floor(name):
    """Seconds for one plain forward and backward pass over the training set."""
    trained = prepared(name)[0]
    model, (x, y) = copy.deepcopy(trained.model), trained.train_set.tensors

    def one_pass():
        for inputs, labels in zip(x.split(128), y.split(128)):
            trained.task.loss_fn(model(inputs), labels).backward()

    return measure(one_pass).seconds


def captum(name):
    return peers.captum_tracin(prepared(name)[0], CAPTUM_BATCH.get(name, 128))


def captum_fast(name):
    trained = prepared(name)[0]
    return peers.captum_fast(trained, last_layer(trained.model))


def kronfluence(name):
    return peers.kronfluence_ekfac(prepared(name)[0])


def dattri(name):
    return peers.dattri_representers(prepared(name)[0])


CALLS = {
    "1 query": lambda e, test: scores(e, *test[:1]),
    "100 queries": lambda e, test: scores(e, *test[:100]),
    "100 queries, top 10": lambda e, test: e.influence(test[:100], k=10).influence_scores,
    "1,000 queries": lambda e, test: scores(e, *test[:1000]),
    "self-influence": lambda e, test: e.self_influence(),
}
# Our explainer, the peer and the call. Only "1 query" leaves our `fit` out.
RACES = [
    ("TracInCP", captum, "100 queries"),
    ("target × tangent", captum, "100 queries"),
    ("TracInCP", captum, "100 queries, top 10"),
    ("TracInCP", captum, "self-influence"),
    ("TracInCP", captum, "1 query"),
    ("TracInCPFast", captum_fast, "100 queries"),
    ("target × EK-FAC", kronfluence, "100 queries"),
    ("target × EK-FAC", kronfluence, "self-influence"),
    ("surrogate × last layer", dattri, "100 queries"),
]
# The least correlation of the answers. EK-FAC samples its curvature, and dattri's representer
# points have another penalty than the one that the surrogate chooses.
AGREEMENT = {captum: 0.9999, captum_fast: 0.9999, kronfluence: 0.8, dattri: 0.7}


@cache
def peer_result(name, peer, call):
    return measure(lambda: CALLS[call](peer(name), prepared(name)[1]))


@pytest.mark.parametrize(
    ("explainer", "peer", "call"), RACES, ids=lambda value: getattr(value, "__name__", value)
)
@models
def test_race(benchmark, report, name, explainer, peer, call):
    if peer is dattri and name == "transformer":
        pytest.skip("dattri finds no last layer inside a submodule")
    if peer is kronfluence and name == "resnet18":
        pytest.skip("kronfluence's eigendecomposition does not converge")
    (trained, test_set), one_pass = prepared(name), floor(name)
    fitted = EXPLAINERS[explainer](trained).fit() if call == "1 query" else None
    rounds = 9 if name in LIGHT else 1 if peer is kronfluence else 3
    own = benchmarked(
        benchmark, lambda: CALLS[call](fitted or EXPLAINERS[explainer](trained), test_set), rounds
    )
    other = peer_result(name, peer, call)
    agreement = peers.agreement(own.value, other.value)
    cells = {
        "Peer": peer.__name__.partition("_")[0],
        "Ours (s)": f"{own.seconds:.3g}",
        "Peer (s)": f"{other.seconds:.3g}",
        "Ratio": f"**{other.seconds / own.seconds:.1f}×**",
        "Floors": f"{own.seconds / one_pass:.2g}",
        "MiB, ours / peer": f"{own.memory} / {other.memory}",
        "Correlation": f"{agreement:.4f}",
    }
    report(f"{name}: {explainer}, {call}", cells)
    assert agreement > AGREEMENT[peer]


@pytest.mark.parametrize("explainer", EXPLAINERS)
@models
def test_calls(benchmark, report, name, explainer):
    """`fit`, then each call on the fitted explainer. No 1,000 queries where 100 are slow."""
    if explainer == "surrogate × tangent" and name not in (*LIGHT, "text_cnn"):
        pytest.skip("hundreds of passes over a heavy model")
    (trained, test_set), one_pass = prepared(name), floor(name)
    fit = benchmarked(benchmark, lambda: EXPLAINERS[explainer](trained).fit())
    found = {"fit": fit}
    for call, run in CALLS.items():
        if call != "1,000 queries" or found["100 queries"].seconds < 4:
            found[call] = measure(partial(run, fit.value, test_set), patience=0.2)
    cells = {
        call: f"{each.seconds:.2g}" if each.seconds < 10 else f"{each.seconds:.0f}"
        for call, each in found.items()
    }
    cells["Floors"] = f"{(fit.seconds + found['100 queries'].seconds) / one_pass:,.1f}"
    cells["MiB"] = f"{max(each.mib for each in found.values()):,.0f}"
    report(f"{name}: {explainer}", cells)


@pytest.mark.parametrize("name", ["small_cnn", "deep_cnn"])
def test_tracker_overhead(benchmark, report, name):
    """Two loops take steps in turn, so that a slow spell of the machine hits both."""
    task, data = MODELS[name], prepared(name)[0].train_set

    def steps(tracked):
        torch.manual_seed(0)
        model, loader = task.model(), DataLoader(data, 64, shuffle=True, drop_last=True)
        optimizer = task.optimizer(model.parameters())
        loader = cg.Tracker(model, optimizer, loader) if tracked else loader
        while True:
            for x, y in loader:
                optimizer.zero_grad()
                task.loss_fn(model(x), y).backward()
                optimizer.step()
                yield

    def run():
        loops, totals = (steps(False), steps(True)), [0.0, 0.0]
        for step in range(count := 1500 if name in LIGHT else 45):
            for which in (step % 2, 1 - step % 2):
                start = perf_counter()
                next(loops[which])
                totals[which] += (perf_counter() - start) * (step >= 5) / (count - 5)
        return totals

    plain, tracked = benchmark.pedantic(run)
    cells = {"Step (ms)": f"{1e3 * plain:.2f}", "Tracked (ms)": f"{1e3 * tracked:.2f}"}
    report(name, cells | {"Overhead": f"{tracked / plain - 1:.1%}"})

"""Runs the CUDA tests, races the peers at a GPU's sizes, and writes the tables for docs/scale.md.

python -m benchmarks.gpu [--output FILE] [--models mlp ...] [--alone]

It needs no network. The data is synthetic: times depend on shapes, and hardly on values.
"""

import argparse
import copy
import gc
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from torch.utils.data import TensorDataset

import captum_gpex as cg
from benchmarks import peers
from benchmarks.speed_models import EXPLAINERS, DistilBert, last_layer, resnet18
from benchmarks.tables import by_rows
from benchmarks.tasks import Task, adam, deep_cnn, mlp
from benchmarks.training import Trained

QUERIES = 100


def blobs(shape, size):
    """Noise around one of ten patterns."""
    y = torch.randint(10, (size,))
    return torch.randn(size, *shape) + 0.1 * torch.randn(10, *shape)[y], y


def words(length, size):
    """Words with Zipf's frequencies. A tenth of them depend on the label."""
    y, x = torch.randint(2, (size,)), (30_000 ** torch.rand(size, length)).long()
    return x + y[:, None] * (torch.rand(size, length) < 0.1) * 500, y


# `batch_size` is that of the peers.
MODELS = {
    "mlp": Task(partial(blobs, (784,)), 100_000, mlp, adam(1e-3), 1, batch_size=2048),
    "deep_cnn": Task(partial(blobs, (3, 32, 32)), 20_000, deep_cnn, adam(1e-3), 1, batch_size=512),
    "resnet18": Task(partial(blobs, (3, 64, 64)), 4000, resnet18, adam(1e-3), 2, batch_size=256),
    "distilbert": Task(partial(words, 64), 2000, DistilBert, adam(3e-5), 1, batch_size=128),
}
RACES = {
    "TracInCP": ("Captum", lambda t: peers.captum_tracin(t, t.task.batch_size)),
    "TracInCPFast": (
        "Captum",
        lambda t: peers.captum_fast(t, last_layer(t.model), t.task.batch_size),
    ),
    "target × EK-FAC": ("kronfluence", lambda t: peers.kronfluence_ekfac(t, t.task.batch_size)),
    "surrogate × last layer": ("dattri", peers.dattri_representers),
}
ALONE = ("target × influence", "GPEX", "recommended")


def timed(call, patience=1.0):
    """The least seconds of up to three calls, the peak GiB that they add, and the result."""
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before, times = torch.accelerator.memory_allocated(), []
    while not times or (min(times) < patience and len(times) < 3):
        torch.accelerator.synchronize()
        value, start = None, perf_counter()
        value = call()
        torch.accelerator.synchronize()
        times.append(perf_counter() - start)
    return min(times), (torch.accelerator.max_memory_allocated() - before) / 2**30, value


def one_pass(model, task, data, size, optimizer=None):
    for x, y in zip(*(tensor.split(size) for tensor in data.tensors)):
        model.zero_grad()
        task.loss_fn(model(x), y).backward()
        if optimizer is not None:
            optimizer.step()
    model.zero_grad()


def prepared(task):
    """The briefly trained model and its data on the GPU, and the queries."""
    torch.manual_seed(0)
    x, y = (tensor.cuda() for tensor in task.data(task.size + QUERIES))
    model, data = task.model().cuda(), TensorDataset(x[QUERIES:], y[QUERIES:])
    optimizer = task.optimizer(model.parameters())
    for _ in range(task.epochs):
        one_pass(model, task, data, 128, optimizer)
    checkpoints = [copy.deepcopy(model.state_dict())]
    return Trained(task, data, model.eval(), checkpoints, None), (x[:QUERIES], y[:QUERIES])


def rows(name, race):
    trained, queries = prepared(task := MODELS[name])
    floor = timed(partial(one_pass, trained.model, task, trained.train_set, task.batch_size))[0]

    def run(make):
        return timed(lambda: peers.scores(make(trained), *queries))

    for explainer in (*RACES, *ALONE):
        seconds, gib, scores = run(EXPLAINERS[explainer])
        cells = {"Ours (s)": f"{seconds:.3g}", "Passes": f"{seconds / floor:.1f}"}
        cells["GiB"] = f"{gib:.1f}"
        # dattri finds no last layer inside a submodule.
        if race and explainer in RACES and (RACES[explainer][0], name) != ("dattri", "distilbert"):
            other, _, theirs = run(RACES[explainer][1])
            cells |= {"Peer": RACES[explainer][0], "Peer (s)": f"{other:.3g}"}
            cells["Ratio"] = f"**{other / seconds:.1f}×**"
            cells["Correlation"] = f"{peers.agreement(scores, theirs):.4f}"
        print(name, explainer, cells, flush=True)
        yield explainer, cells
    with tempfile.TemporaryDirectory() as folder:
        explainer = EXPLAINERS["target × tangent"](trained)
        seconds, gib, _ = timed(partial(explainer.use_index, folder, 16), 0)
        yield (
            "building an index",
            {"Ours (s)": f"{seconds:.3g}", "Passes": f"{seconds / floor:.1f}"},
        )
        seconds, gib, _ = timed(partial(explainer.influence, [t[:1] for t in queries], 10))
        yield "one query on it", {"Ours (s)": f"{seconds:.3g}", "GiB": f"{gib:.1f}"}


def million_inducing_points():
    features, targets = torch.randn(10**6, 10, 20).cuda(), torch.randn(10**6, 10).cuda()
    return timed(lambda: cg.LowRankPosterior.fit(features, targets).predict(features[:QUERIES]))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu.md")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # so that the peers do the same arithmetic
    tests = ["tests/test_devices.py", "tests/test_gpex.py", "tests/test_posterior.py"]
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", "gpu or cuda"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    text = f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n"
    text += f"The posterior on a million inducing points takes {million_inducing_points():.3g} s.\n"
    for name in options.models:
        text += f"\n### `{name}`\n\n{by_rows(rows(name, not options.alone))}\n"
        options.output.write_text(text, "utf-8")


if __name__ == "__main__":
    main()

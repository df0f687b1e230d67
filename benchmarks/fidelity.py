"""GPEX on small networks. Prints their tables in docs/fidelity.md.

python -m benchmarks.fidelity --data FOLDER [TABLE ...]
"""

import argparse
from dataclasses import replace
from functools import partial
from time import process_time
from timeit import timeit

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from benchmarks.datasets import DOWNLOADS, images
from benchmarks.tables import by_rows
from benchmarks.tasks import TASKS, Task, adam, mlp, mnist, sgd, small_cnn


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()


def pooled_cnn(classes):
    return nn.Sequential(
        *(*block(3, 16), *block(16, 32), *block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)),
    )


class AttentionNet(nn.Module):
    """Features at a quarter of the resolution, weighted by a mask from a separate branch."""

    def __init__(self, channels, classes):
        super().__init__()
        self.features = nn.Sequential(*block(channels, 16), *block(16, 32))
        self.attention = nn.Sequential(
            *(*block(channels, 8), *block(8, 16), nn.Conv2d(16, 1, 3, padding=1), nn.Sigmoid())
        )
        self.head = nn.Sequential(
            *(*block(32, 64), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, classes))
        )

    def forward(self, x):
        return self.head(self.features(x) * self.attention(x))


def modulo_five(size, folder):
    splits = mnist(size, folder)
    return [TensorDataset(x, y % 5) for x, y in (split.tensors for split in splits)]


cifar, kather = partial(images, "cifar10_small"), partial(images, "kather")
CLASSIFIERS = {
    "mnist": Task(mnist, 60_000, small_cnn, sgd(0.02), 5),
    "mnist_mlp": Task(mnist, 60_000, mlp, sgd(0.01), 5),
    "cifar10": Task(cifar, 5000, partial(pooled_cnn, 10), adam(3e-3), 15),
    "kather": Task(kather, 4000, partial(pooled_cnn, 8), adam(1e-3), 10),
    "agnews": replace(TASKS["text_cnn"], size=12_000, epochs=4),
    "friedman": TASKS["friedman"],
    "diabetes": TASKS["diabetes"],
}
ATTENTION = {
    "mnist_attention": Task(mnist, 20_000, partial(AttentionNet, 1, 10), adam(3e-3), 3),
    "cifar10_attention": Task(cifar, 5000, partial(AttentionNet, 3, 10), adam(3e-3), 8),
    "kather_attention": Task(kather, 4000, partial(AttentionNet, 3, 8), adam(1e-3), 6),
}
MODULO = {
    "modulo_cnn": Task(modulo_five, 60_000, partial(small_cnn, 5), sgd(0.02), 5),
    "modulo_mlp": Task(modulo_five, 60_000, partial(mlp, 5), sgd(0.01), 5),
}


def train(task, model, dataset):
    optimizer, device = task.optimizer(model.parameters()), next(model.parameters()).device
    for _ in range(task.epochs):
        for x, y in DataLoader(dataset, task.batch_size, shuffle=True):
            optimizer.zero_grad()
            task.loss_fn(model(x.to(device)), y.to(device)).backward()
            optimizer.step()


def trained(name, folder=None):
    """A task's model, trained once and then read from the cache, with its two data sets."""
    task, path = (CLASSIFIERS | ATTENTION | MODULO)[name], DOWNLOADS / f"fidelity_{name}.pt"
    train_set, test_set = task.load(folder)
    torch.manual_seed(0)
    model = task.model()
    if not path.exists():
        train(task, model, train_set)
        path.parent.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval(), train_set, test_set


def measured(gpex, test_set):
    """A row of a table."""
    start = process_time()
    gpex.fit()
    spent, found = process_time() - start, gpex.fidelity(test_set)
    shares = found.agreement, found.model_accuracy, found.surrogate_accuracy
    return {
        "Heads": str(len(found.correlation)),
        "Worst correlation": f"{found.correlation.min():.4f}",
        **{
            name: "" if share is None else f"{share:.2%}"
            for name, share in zip(("Same decision", "Network's accuracy", "GP's accuracy"), shares)
        },
        "Fit (s)": f"{spent:.1f}",
    }


def defaults(folder):
    for name in CLASSIFIERS | ATTENTION:
        model, train_set, test_set = trained(name, folder)
        layer = "attention" if name in ATTENTION else None
        yield name, measured(cg.GPEX(model, train_set, layer=layer), test_set)


def inducing(folder):
    model, train_set, test_set = trained("cifar10", folder)
    for count in 30, 100, 300, 1000:
        yield f"{count:,}", measured(cg.GPEX(model, train_set, inducing=count), test_set)


def neighbours(folder):
    """Of ten neighbours under a network that knows only `digit % 5`, those with the same digit."""
    train_digits, test_digits = (split.tensors[1] for split in mnist(None, folder))
    for name in MODULO:
        model, train_set, test_set = trained(name, folder)
        x, points = test_set.tensors[0], train_set.tensors[0]
        found = {"GPEX": cg.GPEX(model, train_set).neighbors(x).indices}
        for title, part in (
            ("Cosine of the last features", model[:-1]),
            ("Cosine of the logits", model),
        ):
            with torch.no_grad():
                queries, stored = F.normalize(part(x)), F.normalize(part(points))
            found[title] = torch.cat([(q @ stored.T).topk(10).indices for q in queries.split(100)])
        shares = {
            k: (train_digits[i] == test_digits[:, None]).float().mean() for k, i in found.items()
        }
        yield name, {title: f"{share:.1%}" for title, share in shares.items()}


def awkward(folder):
    """Regressions on 300 rows: the worst error, as a share of the output's deviation."""
    inputs = {
        "Plain": torch.randn(800, 6),
        "Outputs 300 deviations from zero": torch.randn(800, 6),
        "Inputs 100 deviations from zero": torch.randn(800, 6) + 100,
        "Log-normal inputs": (1.5 * torch.randn(800, 6)).exp(),
        "One row of −999": torch.randn(800, 6).index_fill(0, torch.tensor(5), -999),
    }
    kinds = {
        "GPEX": cg.GPEX,
        "with `noise=1`": partial(cg.GPEX, noise=1),
        "Surrogate": cg.SurrogateDerivative,
        "with `l2=0.02`": partial(cg.SurrogateDerivative, l2=0.02),
    }
    for name, x in inputs.items():
        model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2)).requires_grad_(False)
        model[2].bias += 300 * name.startswith("Outputs") * model(x).std(0)
        data = TensorDataset(x[:300], model(x[:300]))
        found = {title: kind(model, data).fidelity(x[300:]) for title, kind in kinds.items()}
        yield name, {k: f"{(f.error / f.outputs.std(0)).max():.1%}" for k, f in found.items()}


def seconds(folder):
    """A fit to all of MNIST, an epoch of the model's own training, and 100 queries."""
    for name in "mnist", "mnist_mlp":
        model, train_set, test_set = trained(name, folder)
        task, x = replace(CLASSIFIERS[name], epochs=1), test_set.tensors[0][:100]
        gpex = cg.GPEX(model, train_set)
        calls = {
            "An epoch": partial(train, task, task.model(), train_set),
            "`fit`": gpex.fit,
            "`neighbors`": partial(gpex.neighbors, x),
            "`attribute`": partial(gpex.attribute, x, k=10),
            "`posterior`": partial(gpex.posterior, x),
            "Maps": partial(cg.SimilarityMap(gpex).attribute, x, x.flip(0)),
            "Fine maps": partial(cg.SimilarityMap(gpex, fine=True).attribute, x, x.flip(0)),
        }
        times = {title: timeit(call, timer=process_time, number=1) for title, call in calls.items()}
        yield name, {title: f"{value:.2g}" for title, value in times.items()}


def paper(folder):
    """The paper's procedure on a small backbone, with 5,000 inducing points."""
    model, train_set, test_set = trained("mnist", folder)
    for mixing in (True, False):
        torch.manual_seed(0)
        settings = cg.Training(steps=2000, mixing=mixing)
        gpex = cg.GPEX(
            model, TensorDataset(*train_set[:5000]), mapping=small_cnn()[:-1], training=settings
        )
        yield f"mixing={mixing}", measured(gpex, test_set)


def million(folder):
    """A million synthetic rows, a small network and a budget of 256 MiB."""
    import resource

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    model, x = (
        nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 10)),
        torch.randn(10**6, 16),
    )
    cg.GPEX(model, TensorDataset(x[:500])).fit()  # loads every library
    before, gpex = peak(), cg.GPEX(model, TensorDataset(x), memory_budget=2**28)
    row, start = measured(gpex, torch.randn(1000, 16)), process_time()
    gpex.neighbors(x[:100])
    row["100 queries (s)"] = f"{process_time() - start:.1f}"
    yield "1,000,000", row | {"Growth of peak memory (MiB)": f"{peak() - before:.0f}"}


def main():
    tables = {
        t.__name__: t for t in (million, defaults, inducing, neighbours, awkward, seconds, paper)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}")
    parser.add_argument("--data", help="the folder that benchmarks/datasets.py describes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.tables or tables:
        torch.manual_seed(0)
        print(f"\n## {name}\n\n{by_rows(tables[name](arguments.data))}", flush=True)


if __name__ == "__main__":
    main()

"""`Recipe` against a plain loop, and retraining that is cached, resumed and sent to workers."""

import logging
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import joblib
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, Subset, TensorDataset

import captum_gpex as cg
from captum_gpex import metrics
from captum_gpex.errors import InputError
from captum_gpex.storage.digest import digest

N = 40
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(N, 2, 6, 6, generator=GENERATOR)
Y = torch.randint(3, (N,), generator=GENERATOR)
DATA = TensorDataset(X, Y)
SUBSETS = torch.stack([torch.randperm(N, generator=GENERATOR)[:25] for _ in range(3)])
SCORES = torch.randn(2, N, generator=GENERATOR)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)


def mlp(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def wide():  # large enough for the oneDNN product, forwards and backwards
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 400), nn.Linear(400, 300), nn.Linear(300, 3))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding="same", groups=2, bias=False), nn.BatchNorm2d(4), nn.Tanh()),
        *(nn.Conv2d(4, 4, 2, stride=(2, 1), dilation=2), nn.Dropout2d(0.3), nn.Flatten(2)),
        *(nn.Conv1d(4, 2, 3, 2, 1, padding_mode="reflect"), nn.Flatten(), nn.Linear(8, 3)),
    )


def frozen_and_tied():
    model = mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[4].weight = model[2].weight
    model[1].requires_grad_(False)
    return model


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Centring(nn.Module):
    """It replaces its buffer, which a stack would lose."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        self.centre = (self.centre + x.detach().mean(0)) / 2
        return x - self.centre


class Items(Dataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return N

    def __getitem__(self, index):
        return X[index] + (self.noise * torch.randn(()) if self.noise else 0), int(Y[index])


def decay_matrices(parameters):
    parameters = list(parameters)
    groups = [{"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0}]
    groups += [{"params": [p for p in parameters if p.ndim > 1]}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=1.0)


def plain_loop(recipe, dataset, seed):
    torch.manual_seed(seed)
    model = recipe.model_fn()
    optimizer = recipe.optimizer_fn(model.parameters())
    scheduler = recipe.scheduler_fn and recipe.scheduler_fn(optimizer)
    order = torch.Generator().manual_seed(seed)
    for _ in range(recipe.epochs):
        for rows in torch.randperm(len(dataset), generator=order).split(recipe.batch_size):
            x, y = (recipe.collate_fn or torch.utils.data.default_collate)(
                [dataset[i] for i in rows.tolist()]
            )
            optimizer.zero_grad()
            recipe.loss_fn(model(x), y).backward()
            optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def centred(items):
    x, y = torch.utils.data.default_collate(items)
    return x - x.mean(0), y


RECIPE = metrics.Recipe(mlp, SGD, cross_entropy, epochs=2, batch_size=10)
CASES = {  # the changes to the recipe, the data, and whether the runs are stacked
    "dropout": ({"model_fn": lambda: mlp(nn.Dropout(0.5))}, DATA, True),
    "wide": ({"model_fn": wide}, DATA, True),
    "cnn": ({"model_fn": cnn}, DATA, True),
    "frozen and tied": ({"model_fn": frozen_and_tied}, DATA, True),
    "groups": ({"optimizer_fn": decay_matrices}, DATA, True),
    "schedule": (
        {"scheduler_fn": partial(torch.optim.lr_scheduler.StepLR, step_size=1)},
        DATA,
        True,
    ),
    "weights": ({"loss_fn": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))}, DATA, True),
    "items": ({}, Items(), True),
    "augmented": ({}, Items(noise=0.5), False),
    "collate": ({"collate_fn": centred}, DATA, False),
    "branching": ({"model_fn": lambda: mlp(Branching())}, DATA, False),
    "buffer": ({"model_fn": lambda: mlp(Centring())}, DATA, False),
    "adafactor": ({"optimizer_fn": torch.optim.Adafactor}, DATA, False),
}


@pytest.mark.parametrize("case", CASES)
def test_recipe_equals_a_plain_loop(case, caplog):
    changes, data, stacked = CASES[case]
    recipe = replace(RECIPE, **changes)
    with caplog.at_level(logging.INFO, "captum_gpex"), torch.no_grad():
        models = list(recipe.train_many(data, SUBSETS, 5))
    assert ("one model at a time" not in caplog.text) == stacked, caplog.text
    assert (recipe.largest_group(data) > 1) == stacked
    for model, rows in zip(models, SUBSETS, strict=True):
        expected = plain_loop(recipe, Subset(data, rows.tolist()), 5).state_dict()
        torch.testing.assert_close(model.state_dict(), expected, atol=1e-4, rtol=1e-4)
        assert not model.training
    alone = recipe(Subset(data, rows.tolist()), 5)
    torch.testing.assert_close(alone.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("model_fn", [cnn, wide])
def test_a_run_that_diverges_leaves_its_group_alone(model_fn):
    poisoned = TensorDataset(X.index_fill(0, torch.tensor([0]), torch.nan), Y)
    subsets = torch.stack([torch.arange(start, start + 20) for start in (0, 1, 2)])
    recipe = replace(RECIPE, model_fn=model_fn)
    broken, *others = recipe.train_many(poisoned, subsets, 0)
    assert broken(X).isnan().all()
    for model, rows in zip(others, subsets[1:]):
        alone = recipe(Subset(DATA, rows.tolist()), 0)
        torch.testing.assert_close(model(X), alone(X), atol=1e-4, rtol=1e-4)


def test_recipe_fine_tunes_a_copy():
    pretrained = mlp()
    before = digest(pretrained.state_dict())
    first, *_ = replace(RECIPE, model_fn=lambda: pretrained).train_many(DATA, SUBSETS, 0)
    assert digest(pretrained.state_dict()) == before != digest(first.state_dict())


@pytest.mark.parametrize(
    "change", [{"model_fn": mlp()}, {"epochs": 0}, {"group_size": 0.5}, {"optimizer_fn": "sgd"}]
)
def test_recipe_refuses_bad_arguments(change):
    with pytest.raises(InputError, match=next(iter(change))):
        replace(RECIPE, **change)


def evaluate(train_fn, data=DATA, inputs=DATA[:2], explainers=None, **options):
    options = {"fractions": (0.1,), "seeds": (0, 1), "show_progress": False} | options
    return metrics.deletion_curves(explainers or {"s": SCORES}, train_fn, data, inputs, **options)


def assert_same(report, expected):
    torch.testing.assert_close(report.changes, expected.changes, atol=1e-4, rtol=0)


def one_step(dataset, seed, rate=1.0):
    """It draws from the global generator, and relies on the evaluator to seed that."""
    model, (x, y) = (
        nn.Sequential(nn.Flatten(), nn.Linear(72, 3)),
        dataset[list(range(len(dataset)))],
    )
    cross_entropy(model(x), y).backward()
    model[1].weight.data -= rate * model[1].weight.grad
    return model


def test_grouping_changes_no_result():
    recipe = replace(RECIPE, model_fn=lambda: mlp(nn.Dropout(0.5)))
    expected = evaluate(partial(plain_loop, recipe))
    for group_size in (None, 1, 4):
        assert_same(evaluate(replace(recipe, group_size=group_size)), expected)


def test_no_run_is_made_twice_and_their_number_is_announced(capsys):
    calls = []

    def train(dataset, seed):
        calls.append((seed, *dataset.indices))
        return one_step(dataset, seed)

    twins = {"s": SCORES, "scaled": 2 * SCORES, "negated": -SCORES}
    report = evaluate(train, explainers=twins, show_progress=True)
    # For each seed: the full run, two sides for each query, and two random ones.
    assert len(calls) == len(set(calls)) == report.runs == 2 * (1 + 4 + 2)
    errors = capsys.readouterr().err
    assert "14 runs to make" in errors and "14/14" in errors


@pytest.mark.parametrize("train_fn", [one_step, RECIPE])
def test_global_generators_are_left_as_found(train_fn, tmp_path):
    def states():
        return digest((torch.get_rng_state(), np.random.get_state(), random.getstate()))

    before = states()
    with torch.inference_mode():
        evaluate(train_fn, Items(0.1) if train_fn is RECIPE else DATA, cache_dir=tmp_path)
    assert states() == before


def test_an_interrupted_evaluation_resumes_though_it_counts_its_calls(tmp_path):
    calls = []

    def train(dataset, seed):
        calls.append(seed)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return one_step(dataset, seed)

    with pytest.raises(KeyboardInterrupt):
        evaluate(train, cache_dir=tmp_path)
    resumed = evaluate(train, cache_dir=tmp_path)
    assert resumed.runs == 14 - 5 and evaluate(train, cache_dir=tmp_path).runs == 0
    assert_same(resumed, evaluate(one_step))


KILLED = """
import os, signal, sys, torch
from captum_gpex import metrics

class Net(torch.nn.Linear):
    kinds = {"a", "b", "c"}

def train(dataset, seed):
    if seed == 1 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return Net(1, 1)

data = torch.utils.data.TensorDataset(torch.arange(20.0)[:, None], torch.arange(20.0))
scores = {"s": torch.arange(40.0).view(2, 20)}
options = {"subsets": 4, "cache_dir": "runs"}
print(metrics.linear_datamodeling_score(scores, train, data, data[:2], **options).runs)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_process_loses_no_finished_run(tmp_path):
    (tmp_path / "job.py").write_text(KILLED)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    assert subprocess.run([sys.executable, "job.py"], **options).returncode == -signal.SIGKILL
    assert subprocess.run([sys.executable, "job.py"], **options).stdout.strip() == str(12 - 4)


def test_damaged_files_are_made_again(tmp_path):
    expected = evaluate(one_step, cache_dir=tmp_path)
    cut, flipped, *_ = tmp_path.rglob("0-*.safetensors")
    cut.write_bytes(cut.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"oops")
    report = evaluate(one_step, cache_dir=tmp_path)
    assert report.runs == 2
    assert_same(report, expected)


def test_results_are_reused_only_for_the_same_data_queries_and_training(tmp_path):
    cached = partial(evaluate, cache_dir=tmp_path)
    cached(one_step)
    assert cached(one_step, TensorDataset(X.clone(), Y.clone())).runs == 0
    assert cached(one_step, seeds=(0, 1, 2)).runs == 7
    one_pixel = X.clone()
    one_pixel[17, 1, 3, 3] += 1e-3
    assert cached(one_step, TensorDataset(one_pixel, Y)).runs == 14
    assert cached(one_step, TensorDataset(X, Y.roll(1))).runs == 14
    assert cached(one_step, inputs=DATA[2:4]).runs == 14
    assert cached(partial(one_step, rate=0.5)).runs == 14
    assert cached(RECIPE).runs == cached(replace(RECIPE, epochs=1)).runs == 14
    assert cached(replace(RECIPE, group_size=2)).runs == 0


def test_a_factory_s_scores_are_cached_until_it_changes(tmp_path):
    def run(sign):
        factory = {"f": lambda model: sign * SCORES}
        return evaluate(one_step, explainers=factory, cache_dir=tmp_path)

    first = run(1)
    assert run(1).runs == 0
    torch.testing.assert_close(run(-1).changes["f"], first.changes["f"].flip(0))


def test_a_change_that_only_training_shows_is_seen(tmp_path):
    def train(dataset, seed):
        return one_step(dataset, seed, float((tmp_path / "rate").read_text()))

    for rate, runs in (("1", 14), ("1.01", 14), ("1", 0), ("1.01", 0)):
        (tmp_path / "rate").write_text(rate)
        report = evaluate(train, cache_dir=tmp_path / "runs")
        assert report.runs == runs
        assert_same(report, evaluate(train))


def test_training_that_does_not_repeat_itself_is_judged_by_its_own_noise(tmp_path):
    noise = torch.Generator().manual_seed(1)

    def train(rate, dataset, seed):
        model = one_step(dataset, seed, rate)
        model[1].weight.data += 1e-3 * torch.randn(3, 72, generator=noise)
        return model

    options = {"subsets": 3, "seeds": (0,), "cache_dir": tmp_path, "show_progress": False}
    runs = [
        metrics.linear_datamodeling_score(
            {"s": SCORES.repeat(5, 1)}, partial(train, rate), DATA, DATA[:10], **options
        ).runs
        for rate in (1, 1, 1.2, 1)
    ]
    assert runs == [3, 0, 3, 0]


def test_a_cache_key_stands_for_the_training(tmp_path):
    runs = [evaluate(one_step, cache_dir=tmp_path, cache_key=key).runs for key in "aab"]
    assert runs == [14, 0, 14]
    assert evaluate(lambda *_: 1 / 0, cache_dir=tmp_path, cache_key="a").runs == 0


def test_examples_that_the_sampler_leaves_out_are_never_trained_on():
    used = list(range(5, 35))
    loader = torch.utils.data.DataLoader(DATA, 4, sampler=used)
    expected = evaluate(one_step, TensorDataset(*DATA[used]), explainers={"s": SCORES[:, used]})
    assert_same(evaluate(one_step, loader), expected)


def test_a_backend_that_cannot_stream_results(tmp_path):
    class Waves(joblib.parallel.ThreadingBackend):
        supports_retrieve_callback = False

    with joblib.parallel_config(Waves(nesting_level=0)):
        assert_same(evaluate(one_step, n_jobs=3), evaluate(one_step))


def test_a_local_dask_cluster_gives_the_same_results(tmp_path):
    distributed = pytest.importorskip("distributed")
    # Defined here, so that they travel by value: workers cannot import this file.
    model_fn = lambda: nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(72, 3))  # noqa: E731
    recipe, here = replace(RECIPE, model_fn=model_fn), os.getpid()

    def elsewhere(dataset, seed):
        assert os.getpid() != here or len(dataset) == N  # the cache checks itself here
        return recipe(dataset, seed)

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config("dask"),
    ):
        reports = [evaluate(f, n_jobs=-1, cache_dir=tmp_path / "runs") for f in (recipe, elsewhere)]
    for report in reports:
        assert_same(report, evaluate(recipe))
    assert evaluate(elsewhere, cache_dir=tmp_path / "runs").runs == 0


def test_an_optimiser_with_a_hook_is_not_stacked():
    def hooked(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        optimizer.register_step_post_hook(lambda *_: None)
        return optimizer

    data = TensorDataset(torch.randn(20, 3), torch.randn(20))
    plain = metrics.Recipe(lambda: nn.Linear(3, 1), torch.optim.SGD, nn.MSELoss(), epochs=1)
    assert plain.largest_group(data) > 1 == replace(plain, optimizer_fn=hooked).largest_group(data)
    column = TensorDataset(data.tensors[0], data.tensors[1][:, None])
    assert torch.equal(plain(data, 0).weight, plain(column, 0).weight)


def test_an_explainer_of_another_order_is_refused():
    x, y = torch.randn(100, 3), torch.arange(100) % 2
    train = metrics.Recipe(
        lambda: nn.Linear(3, 2), torch.optim.SGD, nn.CrossEntropyLoss(), epochs=1
    )
    other = cg.TargetDerivative(nn.Linear(3, 2), TensorDataset(x.flip(0), y.flip(0)))
    with pytest.raises(InputError, match="another label"):
        metrics.deletion_curves({"other": other}, train, TensorDataset(x, y), (x[:1], y[:1]))

"""Seconds for each retraining: `Recipe` against plain loops.

pytest benchmarks/test_retraining.py -s
"""

import time
from dataclasses import replace
from statistics import median

import pytest
import torch
from torch.utils.data import Subset

from benchmarks.tasks import TASKS
from benchmarks.training import recipe, train

MODELS, EPOCHS, REPEATS = 30, 3, 3
TARGETS = {"mlp": 3, "small_cnn": 2}


def indexing_loop(task, x, y, seed):
    """The fastest plain loop: no `DataLoader`, only indexing of tensors."""
    torch.manual_seed(seed)
    model, order = task.model(), torch.Generator().manual_seed(seed)
    optimizer = task.optimizer(model.parameters())
    for _ in range(task.epochs):
        for rows in torch.randperm(len(x), generator=order).split(task.batch_size):
            optimizer.zero_grad()
            task.loss_fn(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("name", TARGETS)
def test_retraining(name):
    task = replace(TASKS[name], epochs=EPOCHS)
    data, generator = task.load()[0], torch.Generator().manual_seed(0)
    orders = torch.stack([torch.randperm(len(data), generator=generator) for _ in range(MODELS)])
    subsets = orders[:, : len(data) * 9 // 10]
    ways = {
        "Recipe": lambda: list(recipe(task).train_many(data, subsets, 0)),
        "DataLoader loop": lambda: [
            train(task, Subset(data, rows.tolist()), 0, track=False).model for rows in subsets[:2]
        ],
        "indexing loop": lambda: [indexing_loop(task, *data[rows], 0) for rows in subsets[:3]],
    }
    seconds, first = {way: [] for way in ways}, {}
    for _ in range(REPEATS):  # interleaved, so that a slow spell of the machine hits all
        for way, run in ways.items():
            start = time.perf_counter()
            models = run()
            seconds[way].append((time.perf_counter() - start) / len(models))
            first[way] = torch.nn.utils.parameters_to_vector(models[0].parameters())

    ours = median(seconds["Recipe"])
    print(f"\n{name}, {torch.get_num_threads()} threads, target {TARGETS[name]}×")
    for way, times in seconds.items():
        # Rounding flips a ReLU now and then, and training amplifies that.
        assert (first[way] - first["Recipe"]).norm() < 0.02 * first[way].norm()
        print(f"  {way}: {median(times):.3f} s a model, {median(times) / ours:.1f}×")

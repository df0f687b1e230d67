"""Trains a task's model: by its `Recipe`, or in the plain loop that the recipe equals."""

import copy
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader

import captum_gpex as cg
from captum_gpex.metrics import Recipe

CHECKPOINTS = 7


def recipe(task):
    return Recipe(
        task.model, task.optimizer, task.loss_fn, epochs=task.epochs, batch_size=task.batch_size
    )


class Shuffled:
    """A batch sampler with the order that `Recipe` uses."""

    def __init__(self, size, batch_size, seed):
        self.size, self.batch_size = size, batch_size
        self.generator = torch.Generator().manual_seed(seed)

    def __len__(self):
        return -(-self.size // self.batch_size)

    def __iter__(self):
        order = torch.randperm(self.size, generator=self.generator)
        return (rows.tolist() for rows in order.split(self.batch_size))


@dataclass
class Trained:
    """A model with all that an explainer may ask for. `checkpoints` are state dictionaries,
    evenly spaced from the initial weights to the final ones."""

    task: object
    train_set: object
    model: torch.nn.Module
    checkpoints: list
    tracker: object


def train(task, train_set, seed=0, track=True):
    """`recipe(task)(train_set, seed)` as a user would write it, with a tracker and checkpoints."""
    torch.manual_seed(seed)
    model = task.model()
    optimizer = task.optimizer(model.parameters())
    batches = Shuffled(len(train_set), task.batch_size, seed)
    # With a generator of its own, the loader leaves the dropout masks as they are in the recipe.
    loader = DataLoader(train_set, batch_sampler=batches, generator=torch.Generator())
    tracker = cg.Tracker(model, optimizer, loader) if track else None
    saved = torch.linspace(0, task.epochs * len(batches), CHECKPOINTS).round().tolist()
    checkpoints, step = [copy.deepcopy(model.state_dict())], 0
    for _ in range(task.epochs):
        for x, y in tracker if track else loader:
            optimizer.zero_grad()
            task.loss_fn(model(x), y).backward()
            optimizer.step()
            if (step := step + 1) in saved:
                checkpoints.append(copy.deepcopy(model.state_dict()))
    return Trained(task, train_set, model.eval(), checkpoints, tracker)

"""Data and a model to try the package on. `python -m captum_gpex.demo` explains the model."""

import inspect
import random
import re
from importlib import import_module, resources
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TOPICS = ["linalg", "optimize", "signal", "stats"]


def digits() -> tuple[TensorDataset, TensorDataset]:
    """5,000 images of MNIST, by LeCun and Cortes: 4,000 to train on and 1,000 to test."""
    with resources.open_binary(__name__, "digits.npz") as file:
        pixels, labels = map(torch.as_tensor, np.load(file).values())
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = pixels[order].float().view(-1, 1, 28, 28) / 255, labels[order].long()
    return TensorDataset(x[:4000], y[:4000]), TensorDataset(x[4000:], y[4000:])


def sentences(tokenizer: Any) -> tuple[list[dict], list[dict]]:
    """Tokenized sentences of SciPy's documentation, each labelled with its place in `TOPICS`:
    100 to test, and several hundred to train on. They are read from the installed package."""
    rows = [
        {**tokenizer(text), "label": label}
        for label, topic in enumerate(TOPICS)
        for text in _sentences_of(f"scipy.{topic}")[:250]
    ]
    random.Random(0).shuffle(rows)
    return rows[100:], rows[:100]


def _sentences_of(package: str) -> list[str]:
    members = inspect.getmembers(import_module(package), callable)
    openings = ((inspect.getdoc(each) or "").split("Parameters")[0] for _, each in members)
    found = (s for text in openings for s in re.split(r"(?<=\.) ", " ".join(text.split())))
    return [s for s in dict.fromkeys(found) if re.fullmatch(r"[A-Z][a-zA-Z ,'()-]{25,120}\.", s)]


def small_cnn(classes: int = 10) -> nn.Module:
    """Two convolutions and two linear layers."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, classes)),
    )


def train(model: nn.Module, dataset: TensorDataset, epochs: int = 10) -> nn.Module:
    """Trains a classifier with Adam, and returns it in evaluation mode."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for x, y in DataLoader(dataset, 64, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.eval()

"""Fitted problems that the GPEX tests share. Tests that change one copy it first."""

from functools import cache

import torch
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex import demo

QUICK = cg.Training(steps=5)
digits = cache(demo.digits)


@cache
def digit_gpex():
    """A default fit to a CNN that knows only `digit % 5`."""
    torch.manual_seed(0)
    x, y = digits()[0].tensors
    train = TensorDataset(x, y % 5)
    return cg.GPEX(demo.train(demo.small_cnn(5), train, epochs=4), train).fit()


def table(n=120, seed=0):
    """A 6-16-3 network, its training set and eight labelled queries."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 3)).eval()
    x = torch.randn(n + 8, 6)
    y = x[:, :3].argmax(1)
    return model, TensorDataset(x[:n], y[:n]), (x[n:], y[n:])


def own_mapping(heads=3, dim=8):
    torch.manual_seed(1)
    layers = nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, heads * dim)
    return nn.Sequential(*layers, nn.Unflatten(1, (heads, dim)))


class Attended(nn.Module):
    """A classifier of square images that looks through a mask of half their side."""

    def __init__(self, side=8):
        super().__init__()
        self.attention = nn.Sequential(
            nn.Conv2d(1, 6, 3, 2, 1), nn.ReLU(), nn.Conv2d(6, 1, 3, padding=1), nn.Sigmoid()
        )
        self.features, self.head = nn.Conv2d(1, 2, 2, 2), nn.Linear(side * side // 2, 3)
        self.attention[2].weight.data *= 8

    def rest(self, x, mask):
        return self.head((self.features(x) * mask).flatten(1))

    def forward(self, x):
        return self.rest(x, self.attention(x))


def attended(n=400, side=8):
    torch.manual_seed(0)
    x, y = torch.randn(n + 100, 1, side, side), torch.randint(3, (n + 100,))
    return Attended(side), TensorDataset(x[:n], y[:n]), (x[n:], y[n:])

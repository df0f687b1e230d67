"""The benchmarks' models, and a table of tasks: data, model and how it is trained.

train_set, test_set = TASKS["mlp"].load()
model = TASKS["mlp"].model()
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.datasets import Splits, flip_labels, images, small_digits, table, texts
from captum_gpex.metrics import Recipe


def mlp(classes=10):
    """784-128-64-10 with dropout 0.1."""
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(128, 64), nn.ReLU()),
        nn.Linear(64, classes),
    )


def small_cnn(classes=10, channels=1, side=28):
    """Two strided convolutions of 8 and 16 channels, then two linear layers."""
    side = ((side - 5) // 2 - 2) // 2 + 1
    return nn.Sequential(
        *(nn.Conv2d(channels, 8, 5, stride=2), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * side * side, 64), nn.ReLU()),
        nn.Linear(64, classes),
    )


def deep_cnn(classes=10):
    """Six 3 × 3 convolutions of 32 to 256 channels, pooled: 575,000 parameters."""

    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()

    return nn.Sequential(
        *(*conv(3, 32), *conv(32, 64), nn.MaxPool2d(2)),
        *(*conv(64, 64), *conv(64, 128), nn.MaxPool2d(2)),
        *(*conv(128, 128), *conv(128, 256), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(256, classes)),
    )


def paper_cnn(channels=1, width=32, classes=2):
    """Three convolutions for 28 or 32 pixels: 97,000 parameters at the default width."""
    return nn.Sequential(
        *(nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(2 * width, 4 * width, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * width, classes)),
    )


def normed_cnn(classes=8):
    """Three strided convolutions of 8 to 32 channels with batch norm, pooled."""

    def conv(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, stride=2), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *(*conv(3, 8), *conv(8, 16), *conv(16, 32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)),
    )


@cache
def _digits_cnn():
    with torch.random.fork_rng():
        return Recipe(small_cnn, sgd(0.02), cross_entropy, epochs=15)(small_digits(), 0)


def pretrained_cnn():
    """`small_cnn` trained on scikit-learn's digits, with the same weights for every seed."""
    return copy.deepcopy(_digits_cnn())


class TextCNN(nn.Module):
    """The paper's text model: an embedding, three convolutions, a maximum and a linear layer.

    The paper's dimensions, the defaults here, make 1.5 million parameters; it reports 1.6.
    """

    def __init__(self, vocabulary=30_522, dim=48, width=50, classes=2):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, dim)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.convolutions = nn.Sequential(
            *(nn.Conv1d(dim, width, 5, padding=2), nn.ReLU()),
            *(nn.Conv1d(width, width, 5, padding=2), nn.ReLU()),
            nn.Conv1d(width, width, 5, padding=2),  # a ReLU here would die for one whole class
        )
        self.head = nn.Linear(width, classes)

    def forward(self, tokens):
        return self.head(self.convolutions(self.embedding(tokens).transpose(1, 2)).amax(2))


class Attender(nn.Module):
    """One transformer block of width 16 with two heads, averaged over the words."""

    def __init__(self, vocabulary=2000, dim=16, classes=2):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, dim)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.project, self.mix = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.block = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )
        self.head = nn.Linear(dim, classes)

    def forward(self, tokens):
        x = self.embedding(tokens)
        query, key, value = self.project(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT / key.shape[3] ** 0.5).softmax(3)
        x = x + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return self.head((x + self.block(x)).mean(1))


def narrow_mlp(inputs, classes):
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()),
        nn.Linear(32, classes),
    )


def regressor(features=10):
    return nn.Sequential(
        nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
    )


@dataclass(frozen=True)
class Task:
    """`data(size, folder)` gives the splits, `model()` a new model, `optimizer(parameters)` its
    optimiser. `noise` is the share of training labels that are flipped."""

    data: Callable[..., Splits]
    size: int
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    epochs: int
    loss_fn: Callable = cross_entropy
    batch_size: int = 64
    noise: float = 0.0

    def load(self, folder=None) -> Splits:
        train, test = self.data(self.size, folder)
        return (flip_labels(train, self.noise)[0] if self.noise else train), test


def sgd(rate, momentum=0.9):
    return partial(torch.optim.SGD, lr=rate, momentum=momentum)


def adam(rate):
    return partial(torch.optim.Adam, lr=rate)


def adamw(rate):
    return partial(torch.optim.AdamW, lr=rate, weight_decay=0.05)


def rmsprop(rate):
    return partial(torch.optim.RMSprop, lr=rate, weight_decay=1e-3)


mnist = partial(images, "mnist")
mnist2 = partial(images, "mnist", classes=(1, 5))
cifar2 = partial(images, "cifar2", classes=(0, 1))
cifar10 = partial(images, "cifar10_small")
short_texts = partial(texts, vocabulary=2000, length=24)
small_text_cnn = partial(TextCNN, 2000, 16, 16)

TASKS = {
    "mlp": Task(mnist, 5000, mlp, sgd(0.01), 50),
    "small_cnn": Task(mnist, 3000, small_cnn, sgd(0.02), 15),
    "deep_cnn": Task(cifar10, 1000, deep_cnn, sgd(0.01), 10),
    "mlp_noisy": Task(mnist, 5000, mlp, sgd(0.01), 50, noise=0.15),
    "mlp_20k": Task(mnist, 20_000, mlp, sgd(0.01), 12),
    "friedman": Task(partial(table, "friedman"), 2000, regressor, sgd(0.01), 40, mse_loss),
    "diabetes": Task(partial(table, "diabetes"), 342, regressor, adam(1e-3), 60, mse_loss),
    "cifar_cnn": Task(cifar2, 2000, partial(small_cnn, 2, 3, 32), sgd(0.02), 15),
    "text_cnn": Task(partial(short_texts, "agnews2"), 2000, small_text_cnn, adam(3e-3), 8),
    "fine_tuned": Task(mnist, 1000, pretrained_cnn, sgd(0.005), 10),
    "kather_norm": Task(partial(images, "kather"), 1500, normed_cnn, adamw(3e-3), 12),
    "attention": Task(partial(short_texts, "toxicity"), 2000, Attender, adamw(3e-3), 6),
    "underfitted": Task(mnist, 2000, partial(narrow_mlp, 784, 10), sgd(0.02, 0), 20),
    "wide_cnn": Task(cifar2, 1000, partial(paper_cnn, 3, 24), adam(1e-3), 10),
    "cifar_mlp": Task(cifar10, 1500, partial(narrow_mlp, 3072, 10), rmsprop(3e-4), 20),
    # The four tasks of the generalized representers paper, at its size and at a small one.
    "mnist2_paper": Task(mnist2, 12_000, paper_cnn, sgd(0.3, 0), 30),
    "cifar2_paper": Task(cifar2, 10_000, partial(paper_cnn, 3), sgd(0.2, 0), 60),
    "toxicity_paper": Task(partial(texts, "toxicity"), 12_000, TextCNN, adam(1e-3), 10),
    "agnews_paper": Task(partial(texts, "agnews2"), 12_000, TextCNN, adam(1e-3), 10),
    "mnist2_small": Task(mnist2, 384, partial(paper_cnn, 1, 8), sgd(0.03), 12),
    "cifar2_small": Task(cifar2, 384, partial(paper_cnn, 3, 8), sgd(0.03), 15),
    "toxicity_small": Task(partial(short_texts, "toxicity"), 640, small_text_cnn, adam(5e-3), 6),
    "agnews_small": Task(partial(short_texts, "agnews2"), 640, small_text_cnn, adam(5e-3), 6),
}

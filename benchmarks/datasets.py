"""The benchmarks' data sets, each as a (train, test) pair of `TensorDataset`s.

`folder` (by default the environment variable `CAPTUM_GPEX_DATA`) holds `<name>.npz` files with
`x_train`, `y_train`, `x_test` and `y_test` (uint8 images, channels last), and `<name>.jsonl.gz`
files with the fields `text`, `label` and `split`. Without it, torchvision downloads MNIST and
CIFAR-10.
"""

import gzip
import json
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torchvision
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from torch.utils.data import TensorDataset

Splits = tuple[TensorDataset, TensorDataset]
SPLITS = ("train", "test")
DOWNLOADS = Path(__file__).parents[1] / ".cache"
TORCHVISION = {"mnist": "MNIST", "cifar2": "CIFAR10", "cifar10_small": "CIFAR10"}


def _find(folder, file):
    folder = folder or os.environ.get("CAPTUM_GPEX_DATA")
    if not folder or not (Path(folder) / file).exists():
        raise FileNotFoundError(
            f"{file} is not in the data folder ({folder}). Name the folder that holds it with "
            "--data or CAPTUM_GPEX_DATA; benchmarks/datasets.py describes the format."
        )
    return Path(folder) / file


def _arrays(name, split, folder):
    if name in TORCHVISION and not (folder or os.environ.get("CAPTUM_GPEX_DATA")):
        source = getattr(torchvision.datasets, TORCHVISION[name])
        data = source(DOWNLOADS, train=split == "train", download=True)
        return np.asarray(data.data), np.asarray(data.targets)
    with np.load(_find(folder, f"{name}.npz")) as arrays:
        return arrays[f"x_{split}"], arrays[f"y_{split}"]


def images(name, size=None, folder=None, *, classes=None) -> Splits:
    """The first `size` training images and all test images, channels first.

    MNIST lies in [0, 1] and colour images in [-1, 1]. `classes` keeps only those labels, and
    renumbers them in the order given.
    """
    splits = []
    for split, limit in zip(SPLITS, (size, None)):
        x, y = map(torch.from_numpy, _arrays(name, split, folder))
        if classes is not None:
            rows, y = (y.reshape(-1, 1) == torch.tensor(classes)).nonzero(as_tuple=True)
            x = x[rows]
        x = x[:limit].reshape(-1, *x.shape[1:3], x[0, 0, 0].numel()).permute(0, 3, 1, 2) / 255
        x = x if x.shape[1] == 1 else 2 * x - 1
        splits.append(TensorDataset(x.flatten().view(x.shape), y[:limit].long().flatten()))
    return splits[0], splits[1]


def small_digits() -> TensorDataset:
    """scikit-learn's 1,797 digits of 8 × 8 pixels, enlarged and framed like MNIST's."""
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x = torch.nn.functional.interpolate(x.float().view(-1, 1, 8, 8) / 16, 20, mode="bilinear")
    return TensorDataset(torch.nn.functional.pad(x, (4, 4, 4, 4)), y)


def text_rows(name, folder=None):
    """The training rows and the test rows, shuffled."""
    with gzip.open(_find(folder, f"{name}.jsonl.gz"), "rt", encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
    return [[row for row in rows if row["split"] == split] for split in SPLITS]


def texts(name, size=None, folder=None, *, vocabulary=30_522, length=64) -> Splits:
    """Word indices, cut or padded to `length`. 0 is padding and 1 an unknown word."""
    train, test = text_rows(name, folder)
    train = train[:size]

    def words(row):
        return re.findall(r"[a-z0-9']+", row["text"].lower())[:length]

    common = Counter(word for row in train for word in words(row)).most_common(vocabulary - 2)
    index = {word: i + 2 for i, (word, _) in enumerate(common)}

    def encode(rows):
        tokens = [[index.get(word, 1) for word in words(row)] for row in rows]
        padded = [row + [0] * (length - len(row)) for row in tokens]
        return TensorDataset(torch.tensor(padded), torch.tensor([row["label"] for row in rows]))

    return encode(train), encode(test)


def table(name, size, folder=None) -> Splits:
    """A standardised regression from scikit-learn: "diabetes", or the synthetic "friedman"."""
    if name == "diabetes":
        x, y = load_diabetes(return_X_y=True)
    else:
        x, y = make_friedman1(size + 500, noise=1.0, random_state=0)
    x, y = (torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in (x, y[:, None]))
    return TensorDataset(x[:size], y[:size]), TensorDataset(x[size:], y[size:])


def flip_labels(dataset, fraction, seed=0) -> tuple[TensorDataset, torch.Tensor]:
    """The data with a random `fraction` of its labels changed, and a mask of those."""
    x, y = dataset.tensors
    generator = torch.Generator().manual_seed(seed)
    wrong = torch.randperm(len(y), generator=generator) < round(fraction * len(y))
    classes = int(y.max()) + 1
    other = (y + torch.randint(1, classes, y.shape, generator=generator)) % classes
    return TensorDataset(x, torch.where(wrong, other, y)), wrong

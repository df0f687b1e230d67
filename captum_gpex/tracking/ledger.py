"""A tracker's per-example totals. Steps are added in bulk, to keep each one cheap."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..problem import LossFunction, PerExample, TrainSet, default_loss
from ..tensors import rows

_BACKLOG = 2**17  # output entries that may wait to be added


class Entry(NamedTuple):
    """One backward pass through one batch's outputs."""

    indices: Tensor | np.ndarray
    outputs: Tensor | None
    labels: Tensor | None
    gradient: Tensor
    scale: Tensor | None


class Ledger:
    """Float64 sums by example, on the CPU.

    They are "importance" and "visits"; and where labels came, "loss", "labels" and
    "squared labels", which tell each example's label and whether it ever changed.
    """

    def __init__(self, size: int, loss_fn: LossFunction | None) -> None:
        self.size, self.loss_fn = size, loss_fn
        self._totals: dict[str, Tensor] = {}
        self._backlog: list[tuple[Entry, Tensor | float]] = []
        self._waiting = 0

    def add(self, entry: Entry, rate: Tensor | float) -> None:
        self._backlog.append((entry, rate))
        self._waiting += max(entry.gradient.numel(), 256)
        if self._waiting > _BACKLOG:
            self.totals()

    @torch.inference_mode(False)
    def totals(self) -> dict[str, Tensor]:
        """The sums, with the backlog added."""
        backlog, self._backlog, self._waiting = self._backlog, [], 0
        for _, run in groupby(backlog, lambda item: _shapes(item[0])):
            self._book(*zip(*run))
        return self._totals

    def read(self, name: str) -> Tensor:
        if name not in self.totals():
            raise InputError(
                f"The tracker has recorded no {name}. Train with `for batch in tracker:` or call "
                "`tracker.record(indices, outputs)`; losses need labels, and may need `loss_fn`."
            )
        return self._totals[name]

    def average(self, totals: Sequence[Mapping[str, Tensor]]) -> None:
        """Replaces the sums by the mean of these."""
        self._backlog = []
        self._totals = {
            name: torch.stack([each[name].cpu() for each in totals if name in each]).sum(0)
            / len(totals)
            for name in dict.fromkeys(name for each in totals for name in each)
        }

    def require_size(self, size: int) -> None:
        if size != self.size:
            raise InputError(
                f"The tracker's record and the training set differ in length ({self.size:,} and "
                f"{size:,}); expected the same examples in the same order. Pass the set that it "
                "tracked, or its twin without augmentation."
            )

    def require_match(self, train: TrainSet) -> None:
        """Refuses a training set of another length, or with other labels than were recorded."""
        self.require_size(len(train.dataset))
        if "labels" not in self.totals():
            return
        visits = self._totals["visits"][:, None]
        known = self._totals["labels"] / visits
        if (self._totals["squared labels"] / visits > known**2 * (1 + 1e-9)).any():
            return  # they were augmented, by mixup say
        for batch in train.batches(torch.arange(len(train)), "Checking labels"):
            labels, expected = rows(batch.require_labels()).cpu().double(), known[batch.indices]
            if labels.shape != expected.shape:
                return
            if (wrong := ((labels - expected).abs() > 1e-5 * expected.abs()).any(1)).any():
                raise InputError(
                    f"Training example {int(batch.indices[wrong][0])} has the label "
                    f"{labels[wrong][0].tolist()}, but the tracker saw "
                    f"{expected[wrong][0].tolist()}. Pass the set that it tracked, in the same "
                    "order, or its twin without augmentation."
                )

    def _book(self, entries: Sequence[Entry], rates: Sequence[Tensor | float]) -> None:
        given: list[Any] = [entry.indices for entry in entries]
        cat: Any = torch.cat if isinstance(given[0], Tensor) else np.concatenate
        indices = torch.as_tensor(cat(given)).cpu().long()
        if indices.min() < 0 or indices.max() >= self.size:
            raise InputError(
                f"Recorded indices span {int(indices.min())} to {int(indices.max())}; expected "
                f"positions in a training set of {self.size:,}."
            )

        def joined(field: str) -> Tensor:
            parts = [getattr(entry, field) for entry in entries]
            batched = parts[0].shape[:1] == (len(given[0]),)
            return (torch.cat if batched else torch.stack)(parts).cpu()

        gradients = rows(joined("gradient")).double()
        rate = torch.tensor([float(each) for each in rates], dtype=torch.float64)
        rate = rate.repeat_interleave(len(entries[0].indices))[:, None]
        if not self._sum("importance", indices, torch.where(rate != 0, -rate * gradients, 0)):
            raise InputError(
                f"An example's outputs changed in number to {gradients.shape[1]}; tracking needs a "
                "fixed shape. Pad all examples to one length."
            )
        self._sum("visits", indices, torch.ones(len(indices)))
        if entries[0].labels is None:
            return
        outputs, labels = joined("outputs").double(), joined("labels")
        self._sum("labels", indices, rows(labels))
        self._sum("squared labels", indices, rows(labels).double() ** 2)
        try:
            self.loss_fn = self.loss_fn or default_loss(outputs, labels, probabilities=False)
            self._sum("loss", indices, PerExample(self.loss_fn)(outputs, labels))
        except InputError:  # `mean_loss` then says so; it is no reason to stop the training
            self._totals.pop("loss", None)

    def _sum(self, name: str, indices: Tensor, values: Tensor) -> bool:
        if name not in self._totals:
            self._totals[name] = torch.zeros(self.size, *values.shape[1:], dtype=torch.float64)
        fits = self._totals[name].shape[1:] == values.shape[1:]
        if fits:
            self._totals[name].index_add_(0, indices, values.double())
        return fits


def _shapes(entry: Entry) -> tuple:
    labels = None if entry.labels is None else entry.labels.shape
    return type(entry.indices), entry.indices.shape, entry.gradient.shape, labels

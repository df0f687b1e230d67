"""A tracker's per-example totals. Steps are added in bulk, to keep each one cheap."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..problem import (
    IGNORED,
    LossFunction,
    PerExample,
    TrainSet,
    default_loss,
    next_token_cross_entropy,
)
from ..tensors import fitted_to, precise, rows

_BACKLOG = 2**17  # output entries that may wait to be added
_VOCABULARY = 1000  # classes at each position, from which only a gradient's size is kept


class Entry(NamedTuple):
    """One backward pass through one batch's outputs."""

    indices: Tensor | np.ndarray
    outputs: Tensor | None
    labels: Tensor | None
    gradient: Tensor
    scale: Tensor | None
    mask: Tensor | None = None
    losses: Tensor | None = None
    name: str = "importance"


class Ledger:
    """Float64 sums by example, on the CPU.

    They are "importance" and "visits"; and where labels came, "loss", "labels" and
    "squared labels", which tell each example's label and whether it ever changed. For outputs
    over a vocabulary, "size" stands for the importance: minus the sum of its entries' magnitudes.
    """

    def __init__(self, size: int, loss_fn: LossFunction | None) -> None:
        self.size, self.loss_fn = size, loss_fn
        self._totals: dict[str, Tensor] = {}
        self._backlog: list[tuple[Entry, Tensor | float]] = []
        self._waiting = 0

    def shortened(self, entry: Entry) -> Entry:
        """An entry with one number for each example, if its outputs are over a vocabulary."""
        if not has_vocabulary(entry.gradient):
            return entry
        size = rows(entry.gradient).abs().sum(1, keepdim=True, dtype=torch.float32)
        losses = None if entry.labels is None else self._losses(*entry[1:4])
        return Entry(entry.indices, None, None, size, entry.scale, None, losses, "size")

    def sizes(self) -> Tensor:
        """The largest magnitude in each example's importance, or for a vocabulary their sum."""
        if "size" in self.totals():
            return -self._totals["size"][:, 0]
        return rows(self.read("importance")).abs().amax(1)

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
        if name == "importance" and "size" in self.totals():
            raise InputError(
                "A tracker keeps no importance over a vocabulary, which would take positions × "
                "vocabulary numbers for each example. Pass it to `TrackingRepresenter`."
            )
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
            name: reduce(_added, (each[name].cpu() for each in totals if name in each))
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
        if "labels" not in self.totals() or train.collate.random:
            return
        visits = self._totals["visits"][:, None]
        known = self._totals["labels"] / visits
        if (self._totals["squared labels"] / visits > known**2 * (1 + 1e-9)).any():
            return  # they were augmented, by mixup say
        for batch in train.batches(torch.arange(len(train)), "Checking labels"):
            if batch.labels is None and batch.labelled:
                return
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

        gradients = joined("gradient").double()
        gradients = gradients if gradients.ndim > 2 else rows(gradients)
        rate = torch.tensor([float(each) for each in rates], dtype=torch.float64)
        rate = rate.repeat_interleave(len(entries[0].indices)).view(-1, *[1] * (gradients.ndim - 1))
        steps = torch.where(rate != 0, -rate * gradients, 0)
        if (
            entries[0].mask is not None
            and steps.ndim > 2
            and entries[0].mask.shape == entries[0].gradient.shape[:2]
        ):
            steps = rolled(steps, joined("mask"), -1)
        self._sum(entries[0].name, indices, steps)
        self._sum("visits", indices, torch.ones(len(indices)))
        losses = None if entries[0].losses is None else joined("losses")
        if entries[0].labels is not None:
            outputs, labels = joined("outputs"), joined("labels")
            losses = self._losses(outputs, labels, gradients)
            if outputs.ndim != 3 or labels.ndim != 2:  # tokens may be padded or masked at random
                self._sum("labels", indices, rows(labels))
                self._sum("squared labels", indices, rows(labels).double() ** 2)
        if losses is not None:
            self._sum("loss", indices, losses)
        elif entries[0].labels is not None:
            self._totals.pop("loss", None)

    def _losses(self, outputs: Any, labels: Any, gradient: Tensor) -> Tensor | None:
        try:
            if self.loss_fn is None and _predicts_next(labels, gradient):
                self.loss_fn = next_token_cross_entropy
            self.loss_fn = self.loss_fn or default_loss(precise(outputs), labels, False)
            with torch.no_grad():
                return PerExample(self.loss_fn)(precise(outputs), labels)
        except InputError:  # `mean_loss` then says so; it is no reason to stop the training
            return None

    def _sum(self, name: str, indices: Tensor, values: Tensor) -> None:
        total = self._totals.get(name)
        if total is None:
            total = torch.zeros(self.size, *values.shape[1:], dtype=torch.float64)
        if total.shape[1:] != values.shape[1:]:
            total = total.view(self.size, *values.shape[1:]) if total.ndim < values.ndim else total
            shape = [*map(max, total.shape[1:], values.shape[1:])]
            total, values = fitted_to(total, shape), fitted_to(values, shape)
        self._totals[name] = total.index_add_(0, indices, values.double())


def has_vocabulary(outputs: Tensor) -> bool:
    """Whether they hold many classes at each of several positions."""
    return outputs.ndim == 3 and outputs.shape[2] >= _VOCABULARY


def rolled(values: Tensor, mask: Tensor, sign: int) -> Tensor:
    """Values by position, moved right by each row's left padding, or for a negative `sign` left."""
    shift = (mask.cumsum(1) == 0).sum(1, keepdim=True).to(values.device)
    places = torch.arange(values.shape[1], device=values.device) - sign * shift
    return values[torch.arange(len(values))[:, None], places % values.shape[1]]


def _predicts_next(labels: Tensor, gradient: Tensor) -> bool:
    """Whether labels are tokens, and the loss leaves out the position of each row's last."""
    if gradient.ndim != 3 or labels.shape != gradient.shape[:2] or labels.is_floating_point():
        return False
    known = (labels != IGNORED).to(gradient.device)
    last = known & (known.flip(1).cumsum(1).flip(1) == 1)
    return bool(gradient.any()) and not gradient[last].any()


def _added(first: Tensor, second: Tensor) -> Tensor:
    shape = [*map(max, first.shape[1:], second.shape[1:])]
    return fitted_to(first, shape) + fitted_to(second, shape)


def _shapes(entry: Entry) -> tuple:
    optional = (entry.labels, entry.mask, entry.losses)
    shapes = [None if each is None else each.shape for each in optional]
    return type(entry.indices), entry.indices.shape, entry.gradient.shape, shapes

"""Records each example's loss gradients while the user's own loop trains the model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from os import PathLike
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..errors import InputError
from ..problem import (
    LossFunction,
    explaining,
    integer,
    labels_of,
    loader_like,
    output_tensor,
    state_of,
)
from ..storage import archive
from ..storage.digest import digest
from ..tensors import rows
from . import lightning
from .ledger import Entry, Ledger, has_vocabulary
from .order import order_of
from .pending import Pending
from .remembered import Remembered


class Tracker:
    """Sums `−rate · ∂(batch loss)/∂f(x_i)` over the steps whose batch held example `i`.

    Iterate over it in place of the loader; it yields the same batches, and changes no result.
    For a Hugging Face or Lightning trainer see `attach`. Where other code owns the loop or reads
    ahead, call `record` in the training step.

    Args:
        model: The model that the loop calls.
        optimizer: Its steps say when gradients take effect, and at what rate. Parameter groups
            count by their size.
        train_loader: The training loader; for `record` alone, the data set will do.
        scaler: The loop's `GradScaler`, if it has one.
        loss_fn: The loss for `mean_loss`. By default chosen from the labels.
        max_snapshots: The most copies of the weights to keep, on the CPU: the initial ones, and
            the latest of a series in which each has √2 times the steps of the one before.

    Attributes:
        steps: The optimiser steps so far.
        snapshots: Trainable parameters and buffers, by step. The values serve as `checkpoints=`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        train_loader: Any,
        *,
        scaler: torch.amp.GradScaler | None = None,
        loss_fn: LossFunction | None = None,
        max_snapshots: int = 8,
    ) -> None:
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise InputError(
                f"optimizer is a {type(optimizer).__name__}; expected a torch optimiser. The order "
                "is Tracker(model, optimizer, train_loader)."
            )
        self.max_snapshots, self.steps = integer("max_snapshots", max_snapshots, 0), 0
        self.snapshots: dict[int, dict[str, Tensor]] = {}
        self._ledger, self._unseen = Ledger(0, loss_fn), 0  # steps that had no entry
        self._current: tuple[Any, Tensor | None, Any] | None = None  # indices, labels and batch
        self._twin: Any = None
        self._stepping: Any = None
        self._follow(model, optimizer, train_loader, scaler)

    @classmethod
    def attach(
        cls, trainer: Any, *, loss_fn: LossFunction | None = None, max_snapshots: int = 4
    ) -> Self:
        """A tracker of a Hugging Face or Lightning trainer. Call it before training.

        The training result stays the same. The record goes into each checkpoint and resumes with
        it, and the records of all ranks are merged.
        """
        tracker = cls(nn.Module(), None, [], loss_fn=loss_fn, max_snapshots=max_snapshots)
        if hasattr(trainer, "get_train_dataloader"):
            import_module(".hugging_face", __package__).Tie(tracker, trainer)
        elif hasattr(trainer, "fit_loop"):
            lightning.tie(tracker, trainer)
        else:
            raise InputError(
                f"trainer is a {type(trainer).__name__}; expected transformers' or Lightning's. "
                "For a loop of your own, iterate over `Tracker(model, optimizer, train_loader)`."
            )
        return tracker

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if getattr(self.loader, "batch_sampler", None) is None:
            raise InputError(
                "Iterating needs a DataLoader with a batch size; pass one as `train_loader`, or "
                "call `tracker.record(indices, outputs)` in the training step."
            )
        if self._twin is None:
            sampler = Remembered(self.loader.batch_sampler)
            self._twin = loader_like(self.loader, sampler, self.loader.generator)
        with self._watching(self.model):
            try:
                for batch in self._twin:
                    self._current = (
                        self._twin.batch_sampler.given.popleft(),
                        labels_of(batch),
                        batch,
                    )
                    yield batch
            finally:
                self._current = None

    def record(self, indices: Any, outputs: Any, labels: Tensor | None = None) -> None:
        """Notes a forward pass. Call it before the backward pass.

        Args:
            indices: The batch's positions in the training set.
            outputs: What the model returned, from which the loss is computed. Outputs that take no
                gradient, as in validation, are ignored.
            labels: Optional. They give `mean_loss`, and an exact check against an explainer's data.
        """
        indices = torch.as_tensor(indices).flatten().clone()
        self._record(indices, outputs, None if labels is None else labels.detach())

    @property
    def importance(self) -> Tensor:
        """The sums so far, (examples, outputs), in float64, padded to the longest outputs."""
        return rows(self._ledger.read("importance")).clone()

    @property
    def mean_loss(self) -> Tensor:
        """Each example's mean loss over its visits. High values point at wrong labels."""
        return self._ledger.read("loss") / self._ledger.read("visits").clamp(min=1e-9)

    def merge(self, *others: Tracker) -> None:
        """Joins the records of data-parallel ranks, whose gradients were averaged.

        Give the other ranks' trackers, or call it with none on every rank of `torch.distributed`.
        """
        totals: list[Any] = [tracker._ledger.totals() for tracker in (self, *others)]
        if not others and dist.is_initialized():
            totals *= dist.get_world_size()
            dist.all_gather_object(totals, totals[0])
        self._ledger.average(totals)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the record, for a training checkpoint: tensors and numbers only."""
        return {
            "examples": self._ledger.size,
            "steps": self.steps,
            "totals": {name: total.clone() for name, total in self._ledger.totals().items()},
            "snapshots": {str(step): weights for step, weights in self.snapshots.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state_dict`."""
        self._ledger.require_size(state["examples"])
        self._ledger.average([state["totals"]])
        self.steps, self._unseen = state["steps"], 0
        self._pending.take()
        self.snapshots = {int(step): weights for step, weights in state["snapshots"].items()}

    def save(self, path: str | PathLike) -> None:
        """Writes the record as safetensors, atomically. `captum_gpex.load` reads it."""
        model = digest([*state_of(self.model).values()])
        content = {"class": "Tracker", "model": model, "max_snapshots": self.max_snapshots}
        archive.write(path, content | {"state": self.state_dict()})

    def _follow(self, model: nn.Module, optimizer: Any, loader: Any, scaler: Any = None) -> None:
        self.model, self.loader, self.scaler = model, loader, scaler
        self.dataset = loader.dataset if isinstance(loader, DataLoader) else loader
        if not isinstance(self.dataset, Sized):
            raise InputError("The training set has no length; expected examples that have indices.")
        if self.steps:
            self._ledger.require_size(len(self.dataset))
        self._ledger.size = len(self.dataset)
        while hasattr(optimizer, "optimizer"):  # Lightning's and Accelerate's wrappers
            optimizer = optimizer.optimizer
        if self._stepping is not None:
            self._stepping.remove()
        self._pending = Pending(optimizer)
        self._stepping = optimizer and optimizer.register_step_post_hook(self._on_step)

    def _watching(self, model: nn.Module) -> AbstractContextManager:
        return model.register_forward_hook(_Hook(self._on_forward), with_kwargs=True)

    def _require_most_of_training(self) -> None:
        if (missed := self._unseen + self._pending.dropped) > self.steps + 2:
            raise InputError(
                f"The tracker recorded {self.steps} steps and missed {missed}; expected the whole "
                "run. Iterate over it anew in each epoch, without `cycle` or `next(iter(...))`. "
                "For a second optimiser, make a new tracker and load this one's `state_dict`."
            )

    def _record(self, indices: Any, outputs: Any, labels: Tensor | None, mask: Any = None) -> None:
        """This runs in every step of training, so it touches few tensors."""
        outputs = output_tensor(outputs)
        if not outputs.requires_grad or explaining.get():
            return
        if not self.snapshots and self.max_snapshots:
            self._snapshot()
        values, count = None, len(indices)
        if labels is not None:
            values, labels = outputs.detach(), labels.clone()
            values = values if has_vocabulary(values) else values.clone()

        def on_gradient(gradient: Tensor) -> None:
            if count > 1 and gradient.shape[:1] != (count,):
                raise InputError(
                    f"Outputs of shape {tuple(gradient.shape)} were trained on for {count} "
                    "examples; expected one row each. If the loop splits or repeats a batch, call "
                    "`tracker.record(indices, outputs)` with each row's index."
                )
            gradient = gradient.detach() if gradient.requires_grad else gradient
            entry = Entry(indices, values, labels, gradient, self._scale(gradient), mask)
            self._pending.add(self._ledger.shortened(entry))

        node: Any = outputs.grad_fn
        if node is not None and node.name() == "ToCopyBackward0":
            # Under mixed precision, a model's own loss has read the outputs before this cast.
            source, place = node.next_functions[0]
            source.register_prehook(
                lambda all: None if all[place] is None else on_gradient(all[place])
            )
        else:
            outputs.register_hook(on_gradient)

    def _on_forward(self, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        if self._current is None or module is not self.model:
            return
        indices, labels, batch = self._current
        if batch is not None and (order := order_of((args, kwargs), batch)) is not None:
            indices = torch.as_tensor(indices).to(order.device)[order]
            labels = labels if labels is None else labels.to(order.device)[order]
        self._record(indices, outputs, labels, kwargs.get("attention_mask"))

    def _on_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        entries = self._pending.take()
        if self._current is not None and not entries and not self.steps:
            raise InputError(
                "The optimiser stepped, but no gradient passed through the model's outputs. Call "
                "`model(x)` in the loop, or `tracker.record(indices, outputs)`."
            )
        if not entries:
            self._unseen += 1
            return
        groups = optimizer.param_groups
        sizes = (
            [sum(p.numel() for p in g["params"] if p.requires_grad) for g in groups]
            if len(groups) > 1
            else [1]
        )
        rate = sum(size * float(group["lr"]) for size, group in zip(sizes, groups)) / sum(sizes)
        scale = self._scale(entries[0].gradient)
        for entry in entries:
            # A step that overflowed is skipped, and then the scale is lowered.
            weight: Any = rate if scale is None else rate * (entry.scale == scale) / scale
            if (overflow := getattr(optimizer, "found_inf", None)) is not None:
                weight = weight * (overflow == 0)
            self._ledger.add(entry, weight)
        self.steps += 1
        if self.max_snapshots > 1 and self.steps >= math.sqrt(2) * max(self.snapshots, default=0):
            self._snapshot()

    def _scale(self, like: Tensor) -> Tensor | None:
        return (
            None
            if self.scaler is None
            else self.scaler.scale(like.new_ones((), dtype=torch.float32))
        )

    def _snapshot(self) -> None:
        if len(self.snapshots) >= self.max_snapshots:
            del self.snapshots[sorted(self.snapshots)[1]]
        self.snapshots[self.steps] = {
            name: value.detach().to("cpu", copy=True)
            for name, value in state_of(self.model).items()
            if value.requires_grad or not isinstance(value, nn.Parameter)
        }


class _Hook(partial):
    """A hook that a copy or a pickle of the model leaves behind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_nothing,)


def _nothing(*args: Any) -> None:
    pass

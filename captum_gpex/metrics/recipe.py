"""A ready-made training function that can train many models at once."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Subset

from ..errors import InputError
from ..problem import Batch, LossFunction, Network, TrainSet, integer, seeded_globally, training
from ..storage.digest import digest
from ..tensors import close, seeded
from ._stack import ELEMENTWISE, Stack

_log = logging.getLogger(__name__)
_TABLE_BYTES = 2**31  # a larger training set is read batch by batch, for one model at a time


@dataclass(frozen=True)
class Recipe:
    """A `train_fn` for the evaluators. `recipe(dataset, seed)` is this loop:

    ```python
    torch.manual_seed(seed)
    model = model_fn()
    optimizer = optimizer_fn(model.parameters())
    order = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        for rows in torch.randperm(len(dataset), generator=order).split(batch_size):
            x, y = dataset[rows]
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()
    return model.eval()
    ```

    Runs that share a seed and a size are stacked and trained together, with the same results up
    to rounding. Where that cannot be done they are trained one at a time, and the logger
    `captum_gpex.metrics.recipe` gives the reason at level INFO.

    Args:
        model_fn: Returns the untrained model. It is copied, so it may return a pretrained one.
        optimizer_fn: Takes the parameters, as `partial(torch.optim.SGD, lr=0.1)` does.
        loss_fn: The loss of a batch, from outputs and labels.
        epochs: Passes over the training set.
        batch_size: Examples in a step.
        scheduler_fn: Takes the optimiser and returns a scheduler, stepped after each epoch.
        collate_fn: As in a `DataLoader`. With one, models are trained one at a time.
        device: Where to train; by default wherever `model_fn` puts the model.
        group_size: The most models to stack; by default chosen from the model's size and device.
            Lower it if memory runs short, or to lose less work when a job is killed.
    """

    model_fn: Callable[[], nn.Module]
    optimizer_fn: Callable[..., Optimizer]
    loss_fn: LossFunction
    _: KW_ONLY
    epochs: int
    batch_size: int = 64
    scheduler_fn: Callable[[Optimizer], Any] | None = None
    collate_fn: Callable[[list], Any] | None = None
    device: torch.device | str | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model_fn, nn.Module) or not callable(self.model_fn):
            raise InputError(
                f"model_fn is a {type(self.model_fn).__name__}; expected a function that builds "
                "the untrained model. Pass the class, or `lambda: MyModel(...)`."
            )
        if not callable(self.optimizer_fn):
            raise InputError(
                f"optimizer_fn is a {type(self.optimizer_fn).__name__}; expected a function of the "
                "parameters. Pass `functools.partial(torch.optim.SGD, lr=0.1)`, say."
            )
        integer("epochs", self.epochs)
        integer("batch_size", self.batch_size)
        if self.group_size is not None:
            integer("group_size", self.group_size)

    def __call__(self, dataset: Dataset, seed: int) -> nn.Module:
        """One trained model, in evaluation mode."""
        return self._alone(dataset, seed).finished()

    def train_many(self, dataset: Dataset, subsets: Tensor, seed: int) -> Iterator[nn.Module]:
        """Yields `self(Subset(dataset, row), seed)` for each row of `subsets`, (models, size)."""
        subsets = torch.as_tensor(subsets, device="cpu")
        if subsets.ndim != 2 or subsets.dtype not in (torch.int32, torch.int64):
            raise InputError(
                f"subsets has shape {tuple(subsets.shape)} and type {subsets.dtype}; expected one "
                "row of integer positions for each model. Call once for each size of subset."
            )
        table, most = self._plan(dataset)
        for group in subsets.tensor_split(-(-len(subsets) // most) or 1):
            stack = None
            if table is not None and len(group) > 1:
                with _or_one_at_a_time():
                    stack = self._together(table, group, seed)
            for index, rows in enumerate(group):
                if stack is None:
                    yield self(Subset(dataset, rows.tolist()), seed)
                else:
                    yield stack.member(index).finished()  # type: ignore[operator]

    def largest_group(self, dataset: Dataset) -> int:
        """How many models are trained at once on subsets of this data; 1 if stacking fails."""
        return self._plan(dataset)[1]

    def _plan(self, dataset: Dataset) -> tuple[Batch | None, int]:
        """The data to stack on, and the group size. A stacked step must equal a plain one."""
        order = torch.randperm(len(self._examples(dataset)), generator=seeded(0), device="cpu")
        pair = torch.stack([order.roll(1), order])[:, : self.batch_size]
        alone = self._alone(Subset(dataset, pair[1].tolist()), 0, steps=1)
        weights = sum(p.numel() for p in alone.parameters() if p.requires_grad)
        most, budget = (32, 2**22) if alone.network.device.type == "cpu" else (256, 2**28)
        if (most := self.group_size or min(most, budget // weights)) > 1:
            with _or_one_at_a_time():
                table = self._table(dataset)
                if not alone.matches(self._together(table, pair, 0, steps=1).member(1)):
                    raise _Unstackable("a stacked step differs from a plain one")
                return table, most
        return None, 1

    def _start(self) -> tuple["_Objective", Optimizer]:
        model = copy.deepcopy(self.model_fn()).to(self.device).train()
        return _Objective(model, self.loss_fn), self.optimizer_fn(model.parameters())

    def _examples(self, dataset: Dataset) -> TrainSet:
        return TrainSet(DataLoader(dataset, collate_fn=self.collate_fn), whole=True)

    def _steps(
        self, optimizer: Optimizer, loss: Callable[[Tensor], Tensor], size: int, seed: int
    ) -> Iterator[None]:
        scheduler = self.scheduler_fn(optimizer) if self.scheduler_fn else None
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise InputError(
                "ReduceLROnPlateau needs a metric; expected a scheduler that steps without one. "
                "Write the loop as a function (dataset, seed), and pass that as `train_fn`."
            )
        order = seeded(seed)
        for _ in range(self.epochs):
            for rows in torch.randperm(size, generator=order, device="cpu").split(self.batch_size):

                def closure(rows: Tensor = rows) -> Any:
                    optimizer.zero_grad()
                    (value := loss(rows)).backward()
                    return value

                optimizer.step(closure)
                yield
            if scheduler is not None:
                scheduler.step()

    def _alone(self, dataset: Dataset, seed: int, steps: int | None = None) -> "_Objective":
        examples = self._examples(dataset)
        with training(seed):
            objective, optimizer = self._start()

            def loss(rows: Tensor) -> Tensor:
                return objective(objective.place(examples.read(rows)))

            list(islice(self._steps(optimizer, loss, len(examples), seed), steps))
        return objective

    def _together(self, table: Batch, group: Tensor, seed: int, steps: int | None = None) -> Stack:
        with training(seed), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # from vmap
            objective, optimizer = self._start()
            hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
            if hooked or type(optimizer) not in ELEMENTWISE:
                raise _Unstackable(f"{type(optimizer).__name__} or its hook may couple the weights")
            stack, table = Stack(objective, optimizer, len(group)), objective.place(table)

            def loss(rows: Tensor) -> Tensor:
                return stack(table, group[:, rows])

            list(islice(self._steps(optimizer, loss, group.shape[1], seed), steps))
        return stack

    def _table(self, dataset: Dataset) -> Batch:
        """The whole training set as one batch."""
        if self.collate_fn is not None:
            raise _Unstackable("a collate_fn may treat each batch differently")
        examples = self._examples(dataset)
        with seeded_globally(0):
            first = examples.read(examples.shard[:1])
            if sum(t.nbytes for t in first.tensors()) * len(examples) > _TABLE_BYTES:
                raise _Unstackable("the training set is too large to hold")
            table = examples.read(examples.shard)
            if digest(table.contents()) != digest(examples.read(examples.shard).contents()):
                raise _Unstackable("the training set is augmented at random")
        return table


class _Unstackable(Exception):
    """Why these runs must be made one at a time."""


@contextmanager
def _or_one_at_a_time() -> Iterator[None]:
    try:
        yield
    except Exception as reason:  # a fault of the user's comes up again in the plain loop
        _log.info("Training one model at a time: %s", reason)


class _Objective(nn.Module):
    """A model and its loss, as a function of a batch."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        super().__init__()
        self.model, self.network, self.loss_fn = model, Network(model, live=True), loss_fn
        if isinstance(loss_fn, nn.Module):
            self.loss_fn = copy.deepcopy(loss_fn).to(self.network.device)

    def forward(self, batch: Batch) -> Tensor:
        outputs, labels = self.network.forward(batch, place=False), batch.require_labels()
        if labels.is_floating_point() and labels.numel() == outputs.numel():
            labels = labels.reshape(outputs.shape)  # (n,) would broadcast against (n, 1)
        return self.loss_fn(outputs, labels).mean()

    def place(self, batch: Batch) -> Batch:
        labels = batch.require_labels().to(self.network.device)
        return replace(self.network.place(batch), labels=labels)

    def matches(self, other: nn.Module) -> bool:
        """Whether the last gradients and the buffers are the other's, up to rounding."""
        gradients = [[p.grad for p in m.parameters() if p.grad is not None] for m in (self, other)]
        # A gradient that should be zero, such as a bias's before a norm, holds only rounding.
        floor = 1e-5 * max(gradient.abs().max() for gradient in gradients[0])
        return all(
            (a - b).abs().max() <= 1e-2 * a.abs().max() + floor
            for a, b in zip(*gradients, strict=True)
        ) and all(
            close(a.double(), b.double(), 1e-2) for a, b in zip(self.buffers(), other.buffers())
        )

    def finished(self) -> nn.Module:
        self.model.zero_grad()
        return self.model.eval()

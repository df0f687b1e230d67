"""Turns the arguments of a call into batches of queries and directions in output space."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from ..problem import Batch, Problem, read_batch

type Target = int | tuple[int, ...] | list[Any] | Tensor | np.ndarray | None


class Queries:
    """A batch, `DataLoader` or `Dataset` of queries, numbered in the order they come.

    Args:
        labelled: Whether labels are needed; None if they are welcome but optional.

    Attributes:
        count: How many there are; for a loader, as far as its sampler says.
    """

    def __init__(
        self, problem: Problem, inputs: Any, labelled: bool | None, extra: Any = None
    ) -> None:
        self.problem, self.labelled, self.extra = problem, labelled, extra
        if isinstance(inputs, Dataset):
            inputs = DataLoader(inputs, problem.train.batch_size, collate_fn=problem.train.collate)
        self.loader = inputs if isinstance(inputs, DataLoader) else None
        if self.loader is None:
            self.batch = self._read(inputs)
            self.count = len(self.batch)
        else:
            self.count = len(self.loader.sampler) if hasattr(self.loader.sampler, "__len__") else 0  # type: ignore[arg-type]

    def batches(self, size: int) -> Iterator[Batch]:
        """The queries in batches of at most this size."""
        start = 0
        for batch in [self.batch] if self.loader is None else map(self._read, self.loader):
            batch = replace(batch, indices=batch.indices + start)
            start += len(batch)
            yield from batch.split(size) if self.problem.probe.sliceable else [batch]
        if not start:
            raise InputError("The loader gave no queries; expected at least one.")

    def _read(self, raw: Any) -> Batch:
        batch = read_batch(raw, labelled=self.labelled or self._has_labels(raw), extra=self.extra)
        if not len(batch):
            raise InputError(
                f"No queries in the {type(raw).__name__} given; expected tensors with a batch axis."
            )
        if self.labelled:
            batch.require_labels()
        probe = self.problem.probe.batch
        for given, known in zip(batch.inputs, probe.inputs):
            if torch.is_tensor(given) and torch.is_tensor(known) and given.ndim == known.ndim - 1:
                raise InputError(
                    f"A query input has shape {tuple(given.shape)}; expected {known.ndim} axes, as "
                    "a batch of training examples has. For one query, pass `x[None]`."
                )
        if batch.labels is None and not self.problem.probe.sliceable:  # no axis tells their number
            outputs = self.problem.network(replace(batch, indices=torch.arange(0)))
            batch = replace(
                batch,
                indices=torch.arange(outputs.numel() // self.problem.width),
            )
        return batch

    def _has_labels(self, raw: Any) -> bool:
        """Whether a call that needs no labels was given them all the same."""
        if not isinstance(raw, tuple | list) or self.extra is not None:
            return False
        spare = len(raw) == len(self.problem.probe.batch.inputs) + 1
        likely = self.loader is not None or self.labelled is None
        return spare and (likely or not self.problem.network.accepts(*raw))


class Targets:
    """Captum's `target` argument: one output for all queries, or one each."""

    def __init__(self, target: Target, count: int, name: str = "target") -> None:
        self.name = name
        self.index = None if target is None else torch.as_tensor(target).cpu()
        if self.index is None:
            return
        if self.index.is_floating_point():
            raise InputError(f"{name} has the type {self.index.dtype}; expected integers.")
        self.index = self.index.long().reshape(
            1 if isinstance(target, tuple) else len(torch.atleast_1d(self.index)), -1
        )
        if count and len(self.index) not in (1, count):
            raise InputError(
                f"{name} has {len(self.index)} entries for {count} queries; expected one, or "
                "one each."
            )

    def positions(self, batch: Batch, outputs: Tensor) -> Tensor:
        """Each query's position among its flattened outputs; by default that of the largest."""
        flat = outputs.reshape(len(outputs), -1)
        if self.index is None:
            return flat.argmax(1)
        index = (
            self.index.expand(len(flat), -1) if len(self.index) == 1 else self.index[batch.indices]
        )
        shape = flat.shape[1:] if index.shape[1] == 1 else outputs.shape[1:]
        try:
            found = np.ravel_multi_index(tuple(index.T.numpy()), tuple(shape))
        except ValueError as error:
            raise InputError(
                f"{self.name} is out of range: it spans {int(index.min())} to {int(index.max())}; "
                f"expected indices from 0 into outputs of shape {tuple(shape)}."
            ) from error
        return torch.as_tensor(found, device=outputs.device)

    def one_hot(self, batch: Batch, outputs: Tensor) -> Tensor:
        """The direction of those outputs, (queries, outputs)."""
        return torch.nn.functional.one_hot(self.positions(batch, outputs), outputs[0].numel())

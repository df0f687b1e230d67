"""Turns the arguments of a call into batches of queries and directions in output space."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from ..problem import Batch, Network, Problem, output_ends, read_batch, require_room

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
        if _is_data_set(inputs):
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
            for part in batch.split(size) if self.problem.probe.sliceable else [batch]:
                yield from self._fitting(part)
        if not start:
            raise InputError("The loader gave no queries; expected at least one.")

    def _fitting(self, batch: Batch) -> Iterator[Batch]:
        """The batch without needless padding, in pieces that the budget holds."""
        problem, tidy = self.problem, self.problem.probe.tidy or (lambda same: same)
        train: Any = problem.train
        for part in train.within(tidy(batch), tidy) if problem.probe.sliceable else [batch]:
            if (cost := train.cost(part)) > 1:
                require_room(problem.budget, part, 3 * problem.probe.activation_bytes * cost)
            yield part

    def _read(self, raw: Any) -> Batch:
        batch = read_batch(raw, labelled=self.labelled or self._has_labels(raw), extra=self.extra)
        if not len(batch):
            raise InputError(
                f"No queries in the {type(raw).__name__} given; expected tensors with a batch axis."
            )
        if self.labelled and not batch.labelled and self.problem.reads_labels:
            batch.require_labels()
        probe = self.problem.probe.batch
        decoded = batch.labelled or "decoder_input_ids" in batch.keywords or len(batch.inputs) > 1
        if self.problem.network.lacks_decoder_input(probe) and not decoded:
            raise InputError(
                'An encoder-decoder needs the answer too; expected "labels" or "decoder_input_ids" '
                "in each query. Add what `model.generate` gave."
            )
        for given, known in zip(batch.inputs, probe.inputs):
            if torch.is_tensor(given) and torch.is_tensor(known) and given.ndim == known.ndim - 1:
                raise InputError(
                    f"A query input has shape {tuple(given.shape)}; expected {known.ndim} axes, as "
                    "a batch of training examples has. For one query, pass `x[None]`."
                )
        if not batch.labelled and not self.problem.probe.sliceable:  # no axis tells their number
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


def _is_data_set(inputs: Any) -> bool:
    rows = isinstance(inputs, list) and inputs and all(isinstance(x, Mapping) for x in inputs)
    return bool(rows) or isinstance(inputs, Dataset) or hasattr(inputs, "__getitems__")


class Targets:
    """Captum's `target` argument: one output for all queries, or one each.

    A negative position counts from a row's last real token. For a language model, a target
    without a position is a token at that one.
    """

    def __init__(self, network: Network, target: Target, count: int, name: str = "target") -> None:
        self.network, self.name = network, name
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
        outputs, index = self.network.prediction(outputs), self.index
        if index is not None:
            index = index.expand(len(outputs), -1) if len(index) == 1 else index[batch.indices]
        if self.by_token(outputs) and (index is None or index.shape[1] == 1):
            last = output_ends(batch, outputs, self.network.decodes) - 1
            top = outputs[torch.arange(len(outputs)), last].argmax(1, keepdim=True).cpu()
            index = F.pad(top if index is None else index, (1, 0), value=-1)
        if index is not None and self.network.next_only and (index[:, 0] != -1).any():
            raise InputError(
                f"{self.name} names a position other than −1; expected a token, since GPEX "
                "explains the next one. Cut the text after that position."
            )
        if index is None:
            return outputs.reshape(len(outputs), -1).argmax(1)
        shape = (outputs[0].numel(),) if index.shape[1] == 1 else outputs.shape[1:]
        if index.shape[1] > 1 and outputs.ndim > 2:
            ends, place = output_ends(batch, outputs, self.network.decodes), index[:, 0]
            moved = 0 if batch.shift is None or self.network.decodes else batch.shift
            index = torch.column_stack([place + torch.where(place < 0, ends, -moved), index[:, 1:]])
        try:
            found = np.ravel_multi_index(tuple(index.T.numpy()), tuple(shape))
        except ValueError as error:
            raise InputError(
                f"{self.name} is out of range: it spans {int(index.min())} to {int(index.max())}; "
                f"expected indices from 0 into outputs of shape {tuple(shape)}."
            ) from error
        return torch.as_tensor(found, device=outputs.device)

    def by_token(self, prediction: Tensor) -> bool:
        """Whether these are a language model's logits."""
        return self.network.generates and prediction.ndim == 3

    def one_hot(self, batch: Batch, outputs: Tensor) -> Tensor:
        """The direction of those outputs, (queries, outputs)."""
        zeros = outputs.new_zeros(len(outputs), outputs[0].numel(), dtype=torch.float32)
        return zeros.scatter_(1, self.positions(batch, outputs)[:, None], 1.0)

"""The one place that reads what users pass as a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class Batch:
    """Examples as the model takes them: `model(*batch.inputs, **batch.kwargs)`.

    Attributes:
        inputs: The positional arguments.
        kwargs: The keyword arguments.
        labels: One row per example, or None.
        indices: The examples' positions in the training set, or among the queries.
        role: What error messages call one of these examples.
    """

    inputs: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Tensor | None = None
    indices: Tensor = field(default_factory=lambda: torch.arange(0))
    role: str = "query"

    def __len__(self) -> int:
        return self.indices.shape[0]

    def __getitem__(self, index: slice | Tensor) -> Batch:
        """Some examples. Tensors whose first axis is not the batch's are passed on whole."""
        size = len(self)
        part = self.map(lambda tensor: tensor[index] if tensor.shape[:1] == (size,) else tensor)
        labels = None if self.labels is None else self.labels[index]
        return replace(part, labels=labels, indices=self.indices[index])

    def map(self, function: Callable[[Tensor], Any]) -> Batch:
        """The batch with `function` applied to every tensor that goes to the model."""
        return replace(self, inputs=_map(function, self.inputs), kwargs=_map(function, self.kwargs))

    def tensors(self) -> list[Tensor]:
        """Every tensor that goes to the model."""
        found: list[Tensor] = []
        self.map(lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
        return found

    def contents(self) -> list[Tensor]:
        """`tensors`, and the labels if there are any."""
        return self.tensors() + ([] if self.labels is None else [self.labels])

    def split(self, size: int) -> list[Batch]:
        """Consecutive parts of at most `size` examples."""
        if len(self) <= size:
            return [self]
        return [self[start : start + size] for start in range(0, len(self), size)]

    def require_labels(self) -> Tensor:
        """The labels, which must be there."""
        if self.labels is None:
            raise InputError(
                f"A {self.role} came without a label; expected (*features, labels), or a mapping "
                'with "labels" or "label". Add the labels, or call `attribute`, which needs none.'
            )
        return self.labels


def read_batch(raw: Any, *, labelled: bool = True, extra: Any = None) -> Batch:
    """Reads a tensor, array, sequence or mapping.

    Args:
        raw: What the user or a loader gave.
        labelled: Whether the last of several items in a sequence is the labels.
        extra: Captum's `additional_forward_args`.
    """
    inputs: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    labels = None
    if isinstance(raw, Batch):
        inputs, kwargs = raw.inputs, raw.kwargs
    elif isinstance(raw, Mapping):
        kwargs = {key: value for key, value in raw.items() if key not in LABEL_KEYS}
        labels = next((raw[key] for key in LABEL_KEYS if key in raw), None)
    elif not isinstance(raw, tuple | list) or isinstance(raw, torch.nn.utils.rnn.PackedSequence):
        inputs = (raw,)
    elif labelled and len(raw) > 1:
        inputs, labels = tuple(raw[:-1]), raw[-1]
    else:
        inputs = tuple(raw)
    if extra is not None:
        inputs += extra if isinstance(extra, tuple) else (extra,)
    batch = Batch(inputs, kwargs, _read_labels(labels)).map(lambda tensor: tensor)
    counted = [batch.labels] if batch.labels is not None else batch.tensors()
    size = next((len(tensor) for tensor in counted if tensor.ndim), 0)
    return replace(batch, indices=torch.arange(size))


def labels_of(raw: Any) -> Tensor | None:
    """The labels alone, or None. The usual case costs next to nothing."""
    if isinstance(raw, list) and len(raw) > 1 and isinstance(raw[-1], Tensor) and raw[-1].ndim:
        return raw[-1]
    try:
        return read_batch(raw).labels
    except InputError:
        return None


def _read_labels(labels: Any) -> Tensor | None:
    if labels is None:
        return None
    try:
        if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
            labels = torch.stack(list(labels), dim=-1)  # the default collation transposes lists
        tensor = labels if isinstance(labels, Tensor) else torch.from_numpy(np.array(labels))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot read the labels {str(labels)[:60]}; expected numbers, one row per example. "
            "Encode class names as integers."
        ) from error
    return torch.atleast_1d(tensor.detach().clone() if tensor.is_inference() else tensor.detach())


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value

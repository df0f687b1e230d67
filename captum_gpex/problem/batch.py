"""The one place that reads what users pass as a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

LABEL_KEYS = ("labels", "label", "label_ids")
SPAN_KEYS = ("start_positions", "end_positions")  # the labels of question answering
MASK, IGNORED = "attention_mask", -100


@dataclass(frozen=True)
class Batch:
    """Examples as the model takes them: `model(*batch.inputs, **batch.kwargs)`.

    Attributes:
        inputs: The positional arguments.
        kwargs: The keyword arguments.
        labels: One row per example. None if there are none, or they make no single tensor.
        indices: The examples' positions in the training set, or among the queries.
        role: What error messages call one of these examples.
        parts: The labels as the loader gave them, if that is a tuple, list or mapping of tensors.
        shift: How much padding was moved from each row's left to its right, if any.
    """

    inputs: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Tensor | None = None
    indices: Tensor = field(default_factory=lambda: torch.arange(0))
    role: str = "query"
    parts: Any = None
    shift: Tensor | None = None

    @property
    def labelled(self) -> bool:
        """Whether it has labels, in any form."""
        return self.labels is not None or self.parts is not None

    @property
    def keywords(self) -> dict[str, Any]:
        """The inputs by name: `kwargs`, or a mapping that is the only positional input."""
        only = self.inputs[0] if len(self.inputs) == 1 and not self.kwargs else None
        return only if isinstance(only, dict) else self.kwargs

    def __len__(self) -> int:
        return self.indices.shape[0]

    def __getitem__(self, index: slice | Tensor) -> Batch:
        """Some examples. Tensors whose first axis is not the batch's are passed on whole."""
        size = len(self)

        def cut(tensor: Tensor) -> Tensor:
            return tensor[index] if tensor.shape[:1] == (size,) else tensor

        labels, parts, shift = map_tensors(cut, (self.labels, self.parts, self.shift))
        if _by_example(self.parts):
            parts = [self.parts[i] for i in torch.arange(size)[index]]
        own = {"labels": labels, "parts": parts, "shift": shift, "indices": self.indices[index]}
        return replace(self.map(cut), **own)

    def map(self, function: Callable[[Tensor], Any]) -> Batch:
        """The batch with `function` applied to every tensor that goes to the model."""
        inputs, kwargs = map_tensors(function, (self.inputs, self.kwargs))
        return replace(self, inputs=inputs, kwargs=kwargs)

    def tensors(self) -> list[Tensor]:
        """Every tensor that goes to the model."""
        return _tensors((self.inputs, self.kwargs))

    def contents(self) -> list[Tensor]:
        """`tensors`, and the labels if there are any."""
        return self.tensors() + _tensors(self.parts if self.labels is None else self.labels)

    def split(self, size: int) -> list[Batch]:
        """Consecutive parts of at most `size` examples."""
        if len(self) <= size:
            return [self]
        return [self[start : start + size] for start in range(0, len(self), size)]

    def require_labels(self) -> Tensor:
        """The labels, which must be there."""
        if self.labels is None and self.parts is not None:
            raise InputError(
                "The labels are several tensors of different shapes; expected one here. Pass a "
                "`loss_fn` that takes them as the loader gives them."
            )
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
        if labels is None and all(key in raw for key in SPAN_KEYS):
            labels = {key: torch.as_tensor(kwargs.pop(key)) for key in SPAN_KEYS}
        kwargs = {key: _table(value) for key, value in kwargs.items()}
    elif not isinstance(raw, tuple | list) or isinstance(raw, torch.nn.utils.rnn.PackedSequence):
        inputs = (raw,)
    elif labelled and len(raw) > 1:
        inputs, labels = tuple(raw[:-1]), raw[-1]
    else:
        inputs = tuple(raw)
    if extra is not None:
        inputs += extra if isinstance(extra, tuple) else (extra,)
    parts = map_tensors(_detached, labels) if isinstance(labels, Mapping | list | tuple) else None
    parts = parts if _tensors(parts) else None
    batch = Batch(inputs, kwargs, _read_labels(labels, parts), parts=parts).map(lambda x: x)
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


def _read_labels(labels: Any, parts: Any) -> Tensor | None:
    if parts is not None:  # the default collation transposes a list of numbers
        alike = not isinstance(parts, dict) and all(isinstance(part, Tensor) for part in parts)
        alike = alike and len({part.shape for part in parts}) == 1
        return torch.stack(list(parts), dim=-1) if alike else None
    if labels is None:
        return None
    try:
        tensor = labels if isinstance(labels, Tensor) else torch.from_numpy(np.array(labels))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot read the labels {str(labels)[:60]}; expected numbers, one row per example. "
            "Encode class names as integers."
        ) from error
    return torch.atleast_1d(_detached(tensor))


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


def _table(value: Any) -> Any:
    """Lists of numbers, as a tokenizer or a slice of a data set gives them, as a tensor."""
    if isinstance(value, list) and value and isinstance(value[0], list):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(value))
    return value


def _by_example(parts: Any) -> bool:
    """Whether labels are a mapping for each example, as in object detection."""
    return isinstance(parts, list) and isinstance(parts[0], Mapping)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The value with `function` applied to every tensor or array in it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value

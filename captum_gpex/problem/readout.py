"""Makes one tensor of all that the losses read in a model's result, and takes it apart again."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..errors import InputError
from ..tensors import at_least_single
from .batch import Batch

type Channel = Callable[[Any, Tensor, Any, Batch], Tensor]  # of network, outputs, result and batch


class _Layout(NamedTuple):
    """A result's leaves without its tensors, and the place, shape and type of those that count."""

    leaves: list[Any]
    rebuild: Callable[[list[Any]], Any]
    parts: list[tuple[int, torch.Size, torch.dtype]]


class Readout:
    """Each example's row holds its prediction, flat, then other tensors, then the channels.

    With nothing but a prediction, that keeps its shape. Rows of one width have one layout.

    Attributes:
        places: Those of the other tensors, among the result's leaves.
        channels: Each gives one more output, for what a loss does with parameters.
        opaque: Whether a channel is the model's own loss, whose form is unknown.
    """

    def __init__(self) -> None:
        self.places: list[int] = []
        self.channels: list[Channel] = []
        self.opaque = False
        self._layouts: dict[int, _Layout] = {}

    @property
    def packs(self) -> bool:
        """Whether rows hold more than a prediction."""
        return bool(self.places or self.channels)

    def __call__(self, network: Any, result: Any, batch: Batch) -> Tensor:
        leaves, rebuild = opened(result)
        first = place_of_prediction(result, leaves)
        places = [*first, *(place for place in self.places if batch.labelled or not self.opaque)]
        parts = [leaves[place] for place in places]
        shapes = [(1, *part.shape[1:]) if len(batch) > 1 else part.shape for part in parts]
        layout = _Layout(
            [leaf if isinstance(leaf, int | float | str) else None for leaf in leaves],
            rebuild,
            [(i, torch.Size(shape), part.dtype) for i, shape, part in zip(places, shapes, parts)],
        )
        if not self.packs:
            self._layouts[0] = layout
            return parts[0]
        width = used = sum(map(math.prod, shapes))
        while self._layouts.setdefault(width + len(self.channels), layout).parts != layout.parts:
            width += 1
        rows = [at_least_single(part).reshape(len(batch), -1) for part in parts]
        spare = torch.zeros(len(batch), width - used + len(self.channels), device=network.device)
        plain = torch.cat([*rows, spare], 1).detach()
        extra = [channel(network, plain, result, batch)[:, None] for channel in self.channels]
        return torch.cat([*rows, spare[:, : width - used], *extra], 1)

    def prediction(self, outputs: Tensor) -> Tensor:
        """That part of the outputs, in its own shape."""
        if not self.packs:
            return outputs
        if not (parts := self._layouts[outputs.shape[1]].parts):
            raise InputError("The model returns only its loss; call `influence` to explain that.")
        shape = parts[0][1]
        batched = shape[:1] == (1,)  # a model may squeeze that axis away
        return outputs[:, : shape.numel()].reshape(len(outputs), *shape[batched:])

    def result(self, outputs: Tensor) -> Any:
        """What the model returned for one example, with None for what no loss reads."""
        leaves, rebuild, parts = self._layouts[outputs.shape[1] if self.packs else 0]
        leaves, start = list(leaves), 0
        for place, shape, dtype in parts:
            part = outputs
            if self.packs:
                part = outputs[:, start : (start := start + shape.numel())].reshape(shape)
            leaves[place] = part if dtype.is_floating_point else part.to(dtype)
        return rebuild(leaves)


def opened(result: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """A result's leaves, and the function that makes one like it from others."""
    record = is_dataclass(result) or isinstance(result, SimpleNamespace)
    if record and not isinstance(result, Mapping):
        leaves, spec = tree_flatten(vars(result))
        blank = copy.copy(result)
        vars(blank).clear()
        return leaves, partial(_record, blank, spec)
    leaves, spec = tree_flatten(result)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):  # of a class that cannot be opened
        leaves, spec = tree_flatten(output_tensor(result))
    return leaves, partial(tree_unflatten, treespec=spec)


def place_of_prediction(result: Any, leaves: list[Any]) -> list[int]:
    """Its place among the leaves, as a list that is empty if there is only a loss."""
    found = _prediction(result)
    return [i for i, leaf in enumerate(leaves) if leaf is found and torch.is_tensor(leaf)][:1]


def output_tensor(result: Any) -> Tensor:
    """The prediction in what a module returned: a tensor, its `logits`, or its first tensor."""
    if (found := _prediction(result)) is None:
        raise InputError(
            f"The model returned a {type(result).__name__}; expected a tensor, or an object, "
            "mapping or tuple with logits. Wrap the model in a module that returns the prediction."
        )
    return found


def _prediction(result: Any) -> Tensor | None:
    if isinstance(result, Tensor):
        return result
    if (logits := getattr(result, "logits", None)) is not None:
        return logits
    if isinstance(result, Mapping):
        result = [result["logits"]] if "logits" in result else list(result.values())
    elif is_dataclass(result) or isinstance(result, SimpleNamespace):
        result = list(vars(result).values())
    if not isinstance(result, tuple | list):
        return None
    tensors = (item for item in result if isinstance(item, Tensor))
    return next((t for t in tensors if t.ndim or len(result) == 1), None)  # not a leading loss


def _record(blank: Any, spec: Any, leaves: list[Any]) -> Any:
    record = copy.copy(blank)
    vars(record).update(tree_unflatten(leaves, spec))
    return record

"""How much memory an example takes in a pass, and how that grows with its length."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .batch import Batch


class Footprint(NamedTuple):
    """The bytes that a pass makes for an example of `size` numbers.

    `linear` grows in proportion to the size, and `square` with its square, as attention does.
    """

    size: float
    linear: float
    square: float

    def of(self, batch: Batch) -> float:
        """The bytes for each example of this batch."""
        ratio = size_of(batch) / self.size
        return self.linear * ratio + self.square * ratio**2


class Meter(TorchFunctionMode):
    """Adds up the new tensors that are computed from a batch."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch, tensors = batch, batch.contents()
        self.derived = WeakIdKeyDictionary(dict.fromkeys(tensors))
        self.lengths = {tensor.shape[1] for tensor in tensors if tensor.ndim in (2, 3)}
        self.sums = [sum(tensor.nbytes for tensor in tensors), 0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = _tensors([result])
        given = _tensors([*args, *(kwargs or {}).values()]) if made else []
        if any(tensor in self.derived for tensor in given):
            for tensor in (tensor for tensor in made if tensor not in self.derived):
                self.derived[tensor] = None
                if (
                    tensor._base is None
                    and tensor.layout is given[0].layout
                    and not tensor.is_sparse
                ):
                    pairs = tensor.ndim > 2 and {*tensor.shape[-2:]} <= self.lengths
                    self.sums[pairs] += tensor.nbytes
        return result

    def footprint(self, more: int) -> Footprint:
        """What it has seen, and `more` bytes for the whole batch."""
        count = len(self.batch)
        return Footprint(size_of(self.batch), (self.sums[0] + more) / count, self.sums[1] / count)


def size_of(batch: Batch) -> float:
    """How many numbers each of its examples has."""
    return max(1.0, sum(tensor.numel() for tensor in batch.contents()) / max(1, len(batch)))


def _tensors(values: Any) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in nested for item in items if isinstance(item, Tensor)]

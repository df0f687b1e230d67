"""Captum's progress bars, which count a loader's batches, whatever passes the engine makes."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

from captum._utils.progress import progress
from torch import Tensor
from torch.utils.data import DataLoader

from ..engine import Engine
from ..gradients import Chunk
from ..problem import Batch


class Bar:
    """Is told of examples, and shows the batches of `inputs`: a loader, or a single batch."""

    def __init__(self, title: str, inputs: Any) -> None:
        loader = isinstance(inputs, DataLoader)
        self.size = (inputs.batch_size or math.inf) if loader else math.inf
        self.shown: Any = progress(desc=title, total=batch_count(inputs) if loader else 1)
        self.examples = 0

    def add(self, examples: int) -> None:
        """Counts these as done."""
        self.examples += examples
        done = min(math.ceil(self.examples / self.size), self.shown.total or math.inf)
        self.shown.update(done - self.shown.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None and self.shown.total:
            self.shown.n = self.shown.total
        self.shown.close()


def batch_count(loader: DataLoader) -> int | None:
    """None for a stream of unknown length."""
    with suppress(TypeError):
        return len(loader)
    return None


def passes(title: str, loader: DataLoader, size: int, items: Iterable) -> Iterator:
    """Yields the items, each of which stands for `size` of the loader's examples, under a bar."""
    with Bar(title, loader) as bar:
        for item in items:
            yield item
            bar.add(size)


def watched(engine: Engine, bar: Bar, terms: slice, queries: bool) -> Engine:
    """The engine with these `terms`, telling the bar of its `queries` or its training examples."""
    other = copy.copy(engine)
    other.terms = engine.terms[terms]

    def batches(*arguments: Any) -> Iterator[Batch]:
        for batch in engine.batches(*arguments):
            yield batch
            bar.add(len(batch))

    def own(batch: Batch, *arguments: Any) -> Tensor:
        values = Engine.own(other, batch, *arguments)
        bar.add(len(batch))
        return values

    counted = {"own": own, "source": _Counted(engine.source, bar)}
    vars(other).update({"batches": batches} if queries else counted)
    return other


class _Counted:
    """A `FeatureSource` whose every pass runs the bar anew."""

    def __init__(self, source: Any, bar: Bar) -> None:
        self.source, self.bar = source, bar

    def __iter__(self) -> Iterator[Chunk]:
        self.bar.examples = 0
        for chunk in self.source:
            yield chunk
            self.bar.add(len(chunk[0]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

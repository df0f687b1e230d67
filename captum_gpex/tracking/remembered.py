"""Learns the indices of a loader's batches without changing them."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


class Remembered:
    """A batch sampler that remembers what it gave. A loader yields batches in that order."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches
        self.given: deque[np.ndarray] = deque()

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Iterable[int]]:
        self.given.clear()
        return self._remember(iter(self._batches))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def _remember(self, batches: Iterator[Any]) -> Iterator[Iterable[int]]:
        for indices in batches:
            self.given.append(np.array(indices))
            yield indices

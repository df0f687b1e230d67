"""The examples that a curvature reads whenever it solves, kept apart from the training set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import StaleError
from ..problem import Batch, Problem, map_tensors


class Held:
    """Copies of the examples at some positions, as far as the budget goes. A `Store` can read it.

    Args:
        saved: What `whole` gave, if the training set is no longer the one that had them.
    """

    def __init__(self, problem: Problem, positions: Tensor, saved: list | None = None) -> None:
        self.train, self.wanted = problem.train, positions
        self.kept = [Batch(**each | {"inputs": tuple(each["inputs"])}) for each in saved or ()]
        for batch in () if saved else self.train.batches(positions):
            if not problem.budget.reserve(sum(tensor.nbytes for tensor in batch.contents())):
                break
            self.kept.append(Batch(**map_tensors(torch.clone, vars(batch))))

    def batches(self, positions: Tensor, task: str) -> Iterator[Batch]:
        """The examples at the last of the wanted positions."""
        ahead = len(self.wanted) - len(positions)
        for batch in self.kept:
            if (ahead := ahead - len(batch)) < 0:
                yield batch
        yield from self.train.batches(positions[max(0, -ahead) :], task)

    def positions(self, indices: Tensor) -> Tensor:
        """A curvature has no use for them."""
        return indices

    def whole(self) -> list[dict[str, Any]]:
        """All of the examples, in a form that can be saved."""
        if sum(map(len, self.kept)) < len(self.wanted) and not self.train.is_unchanged(True):
            raise StaleError(
                "The curvature needs examples that were edited in place, and the memory budget had "
                "no room for copies. Undo the edit and pass an edited copy, or call `fit()`."
            )
        return [vars(batch) for batch in self.batches(self.wanted, "Reading")]

"""The backward passes since the last optimiser step that still count towards the next."""

import torch
from torch import Tensor

from .ledger import Entry


class Pending:
    """Keeps a pass only if it reached the parameters, and `zero_grad` has not undone it.

    So a saliency map or an adversarial example in the loop, SAM's first pass and a skipped batch
    all stay out of the record.

    Attributes:
        dropped: The entries that were undone since the last step.
    """

    def __init__(self, optimizer: torch.optim.Optimizer | None) -> None:
        self._optimizer, self.dropped = optimizer, 0
        self._entries: list[Entry] = []
        self._pass, self._first = -1, 0  # the latest pass, and the place of its first entry
        self._before: list[tuple[int, int]] = []

    def add(self, entry: Entry) -> None:
        """Takes an entry, at the start of its backward pass."""
        if (current := torch._C._current_graph_task_id()) != self._pass:
            gradients = self._gradients()
            if self._entries and not any(gradient.any() for gradient in gradients):
                self.dropped, self._entries = self.dropped + len(self._entries), []
            self._settle(gradients)
            self._pass, self._first, self._before = current, len(self._entries), _stamp(gradients)
        self._entries.append(entry)

    def take(self) -> list[Entry]:
        """The entries behind the step that was just made."""
        self._settle(self._gradients())
        entries, self._entries, self.dropped = self._entries, [], 0
        return entries

    def _settle(self, gradients: list[Tensor]) -> None:
        if gradients and _stamp(gradients) == self._before:  # the latest pass changed none
            del self._entries[self._first :]

    def _gradients(self) -> list[Tensor]:
        groups = [] if self._optimizer is None else self._optimizer.param_groups
        return [p.grad for group in groups for p in group["params"] if p.grad is not None]


def _stamp(gradients: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(gradient), gradient._version) for gradient in gradients]

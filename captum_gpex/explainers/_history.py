"""Judges other weights of a model by how like the final ones' their outputs are."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._context import Context
from .._network import Weights
from .._tensors import wide

Item = TypeVar("Item")


class History:
    """Compares outputs on some training examples."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.batches = list(context.train.batches(context.train.spread(128)))
        self.final, self.final_loss = self._measure({})

    def usable(self, candidates: list[Weights], most: int) -> list[Weights]:
        """Up to `most` of them, without the untrained and without copies of the final weights."""
        cosines = (self._cosine(self._measure(each)[0]) for each in candidates)
        return spaced(
            [w for w, cosine in zip(candidates, cosines) if 0.3 < cosine < 1 - 1e-9], most
        )

    def has_learnt(self, weights: Weights) -> bool:
        """Whether they give outputs like the model's, or a loss about as low."""
        outputs, loss = self._measure(weights)
        return self._cosine(outputs) > 0.5 or loss < 1.1 * self.final_loss

    def _cosine(self, outputs: Tensor) -> float:
        centre = self.final.mean()
        return float(F.cosine_similarity(outputs - centre, self.final - centre, 0, eps=1e-300))

    def _measure(self, weights: Weights) -> tuple[Tensor, float]:
        network, loss = self.context.network.at(weights), self.context.loss
        parts = [wide(network(batch)) for batch in self.batches]
        total = sum(loss.values(f, b.require_labels()).sum() for f, b in zip(parts, self.batches))
        if loss.link == "softmax":
            parts = [part - part.mean(loss.axis, keepdim=True) for part in parts]
        return torch.cat([part.flatten() for part in parts]), float(total)


def spaced(items: list[Item], most: int) -> list[Item]:
    """At most that many of the items, evenly spaced."""
    count = min(most, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]

"""Earlier weights of a model: picked from saved ones, or imitated from the final ones."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._context import Context
from .._data import seeded
from .._network import Weights
from .._tensors import at_least_single, wide

Item = TypeVar("Item")

_EXPONENTS = (0.5, 1.2, 0.25, 0.8)
_NOISE = 0.4


class History:
    """Judges weights by how like the final model's their outputs are on some training examples."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.batches = list(context.train.batches(context.train.spread(128)))
        self.final = self._outputs({})

    def usable(self, candidates: list[Weights], most: int) -> list[Weights]:
        """Up to `most` of them, without the untrained and without copies of the final weights."""
        return spaced([each for each in candidates if 0.3 < self._cosine(each) < 1 - 1e-9], most)

    def rewound(self, names: list[str], count: int) -> list[Weights]:
        """Up to `count` noisy copies of the matrices among `names`, with weak directions shrunk.

        Training learns a matrix's strong singular directions first and memorises single examples
        in the weak ones, so `σ ← σ (σ / σ_max)^exponent` resembles going back in time. The noise
        stands for what another seed would have changed. Both are halved until the outputs keep a
        cosine of 0.9 with the model's, since deep networks bear less.
        """
        named, generator = self.context.network.named, seeded(self.context.seed)
        matrices = {
            n: at_least_single(named[n]).flatten(1) for n in names if count and named[n].ndim > 1
        }
        svd = {
            name: torch.linalg.svd(matrix, full_matrices=False) for name, matrix in matrices.items()
        }

        def changed(name: str, exponent: float, noise: Tensor) -> Tensor:
            left, values, right = svd[name]
            shrunk = (left * values * (values / values[0].clamp(min=1e-30)) ** exponent) @ right
            return (shrunk + shrunk.std(correction=0) * noise.to(shrunk)).view(named[name].shape)

        found: list[Weights] = []
        for exponent in _EXPONENTS[:count] if matrices else ():
            noise = {
                n: _NOISE * torch.randn(m.shape, generator=generator) for n, m in matrices.items()
            }
            for strength in (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16):
                weights = {
                    n: changed(n, strength * exponent, strength * noise[n]) for n in matrices
                }
                if self._cosine(weights) >= 0.9:
                    found.append(weights)
                    break
        return found

    def _cosine(self, weights: Weights) -> float:
        return float(F.cosine_similarity(self._outputs(weights), self.final, 0, eps=1e-300))

    def _outputs(self, weights: Weights) -> Tensor:
        network, loss = self.context.network.at(weights), self.context.loss
        parts = [wide(network(batch)) for batch in self.batches]
        if loss.link == "softmax":
            parts = [part - part.mean(loss.axis, keepdim=True) for part in parts]
        return torch.cat([part.flatten() for part in parts])


def spaced(items: list[Item], most: int) -> list[Item]:
    """At most that many of the items, evenly spaced."""
    count = min(most, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]

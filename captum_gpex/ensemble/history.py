"""Earlier weights of a model: picked from saved ones, or imitated from the final ones."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import NumericalError
from ..problem import Problem, Weights
from ..tensors import seeded, size_of, wide


class History:
    """Judges weights by how like the final model's their outputs are on some training examples."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        count = 128 if problem.width <= 2**14 else 8  # with a vocabulary, a row says much
        self.batches = list(problem.train.batches(problem.train.spread(count)))
        self.final, self.final_loss = self._measure({})

    def usable(self, candidates: Sequence[Weights], most: int) -> list[Weights]:
        """Up to `most` of them, without the untrained and without copies of the final weights."""
        cosines = (self._cosine(self._measure(each)[0]) for each in candidates)
        return spaced(
            [w for w, cosine in zip(candidates, cosines) if 0.3 < cosine < 1 - 1e-9], most
        )

    def imitated(self, names: list[str], count: int) -> list[Weights]:
        """Up to `count` copies of the matrices among `names`, shrunk and blurred.

        That undoes some of the late training. The change is halved until the outputs keep a
        cosine of 0.9 with the model's, since deep networks bear less.
        """
        named, generator = self.problem.network.named, seeded(self.problem.seed, -1)
        matrices = {name: named[name].detach() for name in names if named[name].ndim > 1}
        found: list[Weights] = []
        for _ in range(count if matrices else 0):
            change = {n: 0.3 * noise_like(m, generator) - 0.2 * m for n, m in matrices.items()}
            for share in (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16):
                weights = {name: matrix + share * change[name] for name, matrix in matrices.items()}
                with suppress(NumericalError):
                    if self._cosine(self._measure(weights)[0]) >= 0.9:
                        found.append(weights)
                        break
        return found

    def is_early(self, weights: Weights) -> bool:
        """Whether much of the learning came after them."""
        return bool(weights) and self._cosine(self._measure(weights)[0]) < 0.95

    def has_learnt(self, weights: Weights) -> bool:
        """Whether they give outputs like the model's, or a loss about as low."""
        outputs, loss = self._measure(weights)
        return self._cosine(outputs) > 0.5 or loss < 1.1 * self.final_loss

    def _cosine(self, outputs: Tensor) -> float:
        own, final = ((each - self.final.mean(0)).flatten() for each in (outputs, self.final))
        return float(F.cosine_similarity(own, final, 0, eps=1e-300))

    def _measure(self, weights: Weights) -> tuple[Tensor, float]:
        network, loss = self.problem.at(weights).network, self.problem.objective
        parts = [wide(network(batch)) for batch in self.batches]
        total = sum(loss.values(f, loss.labels(b)).sum() for f, b in zip(parts, self.batches))
        if loss.link == "softmax":
            parts = [loss.unpadded(f, loss.labels(b)) for f, b in zip(parts, self.batches)]
            parts = [part - part.mean(-1, keepdim=True) for part in parts]
        # A regression's outputs may each have an offset, and so a column, of their own.
        width = parts[0].shape[1] if loss.link is None and parts[0].ndim == 2 else 1
        width = width if all(part.shape[1:] == (width,) for part in parts) else 1
        return torch.cat([part.reshape(-1, width) for part in parts]), float(total)


def noise_like(matrix: Tensor, generator: torch.Generator) -> Tensor:
    """Noise of the matrix's size. It spares zeros, such as an embedding's row for padding."""
    noise = torch.randn(matrix.shape, generator=generator).to(matrix)
    return noise * size_of(matrix) * (matrix != 0)


def is_pretrained(tensors: Iterable[Tensor]) -> bool:
    """Whether a matrix has a much stronger direction than its entries have when shuffled."""

    def strongest(matrix: Tensor) -> Tensor:
        vector = torch.randn(matrix.shape[1], generator=seeded(0)).to(matrix)
        for _ in range(20):
            vector = F.normalize(matrix @ vector @ matrix, dim=0, eps=1e-30)
        return (matrix @ vector).norm()

    def shuffled(matrix: Tensor) -> Tensor:
        return matrix.flatten()[torch.randperm(matrix.numel(), generator=seeded(0))].view_as(matrix)

    matrices = (w.flatten(1).float().cpu() for w in tensors if w.ndim > 1)
    return any(strongest(m) > 1.3 * strongest(shuffled(m)) for m in matrices if min(m.shape) >= 16)


def spaced[Item](items: Sequence[Item], most: int) -> list[Item]:
    """At most that many of the items, evenly spaced."""
    count = min(most, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]

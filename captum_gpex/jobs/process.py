"""A Gaussian process on layers' inputs, which predicts each label from all the others."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.layer_inputs import standardisation
from ..posterior import LowRankPosterior
from ..problem import Budget
from ..tensors import product, wide

RIDGES = 0.1, 0.3, 1.0, 3.0, 10.0
_JITTER = 1e-3
_TRIAL = 512  # units that choose the ridge
CHUNK = 2048  # units whose features are worked on together


class Embedding:
    """Features whose inner products are `exp(2 (cos − 1))`, exactly at the inducing units.

    The cosine is taken after each layer is centred and brought to the same size.

    Args:
        inducing: Their layers' inputs end to end. They are overwritten.
        widths: Of the layers.
        bags: For each, whether it says which tokens occur.

    Attributes:
        root: The inducing units' features: the Cholesky factor of their kernel matrix.
    """

    def __init__(self, inducing: Tensor, widths: list[int], bags: list[bool]) -> None:
        self.mean, self.scale = standardisation(inducing, widths, bags)
        self.inducing = self._directions(inducing)
        gram = wide(self._kernel(self.inducing)).fill_diagonal_(1 + _JITTER)
        self.root = torch.linalg.cholesky(gram).to(inducing)

    def __call__(self, inputs: Tensor) -> Tensor:
        """The features of other units, whose inputs are overwritten."""
        kernel = self._kernel(self._directions(inputs))
        return torch.linalg.solve_triangular(self.root.T, kernel, upper=True, left=False)

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Those of many units, in chunks that are worth a matrix product."""
        waiting: list[Tensor] = []
        for part in inputs:
            waiting.append(part)
            if sum(map(len, waiting)) >= CHUNK // 2:
                yield from map(self, torch.cat(waiting).split(CHUNK))
                waiting = []
        if sum(map(len, waiting)):
            yield self(torch.cat(waiting))

    def _directions(self, inputs: Tensor) -> Tensor:
        return F.normalize(inputs.sub_(self.mean).mul_(self.scale), out=inputs)

    def _kernel(self, directions: Tensor) -> Tensor:
        return product(directions, self.inducing).sub_(1).mul_(2).exp_()


class Shelf:
    """Tensors in order: in memory as far as the budget goes, and in a temporary file beyond."""

    def __init__(self, chunks: Iterable[Tensor], budget: Budget) -> None:
        self.kept: list[Tensor] = []
        self.spilled: list[torch.Size] = []
        for chunk in chunks:
            if not self.spilled and budget.reserve(chunk.nbytes):
                self.kept.append(chunk)
                continue
            if not self.spilled:
                self.file, self.device = tempfile.TemporaryFile(), chunk.device  # noqa: SIM115
                weakref.finalize(self, self.file.close)
            self.file.write(chunk.cpu().contiguous().numpy().data)
            self.spilled.append(chunk.shape)

    def __iter__(self) -> Iterator[Tensor]:
        yield from self.kept
        if self.spilled:
            self.file.seek(0)
        for shape in self.spilled:
            chunk = torch.empty(shape, dtype=torch.float32, device="cpu")
            self.file.readinto(chunk.numpy().data)
            yield chunk.to(self.device)


class LeaveOneOut:
    """Ridge regression on these features, in closed form, at the ridge that best predicts
    `targets`. Its time is linear in the units.

    Attributes:
        ridge: That ridge.
    """

    def __init__(self, features: Shelf, targets: Tensor) -> None:
        self.features = features
        first = wide(next(iter(features)))
        outer = first.new_zeros(1, first.shape[1], first.shape[1])
        for chunk in map(wide, features):
            outer[0].addmm_(chunk.T, chunk)
        centred = targets.flatten(1) - targets.flatten(1).mean(0)
        moments, step = self._moments(centred), -(-len(first) // _TRIAL)
        trial, wanted = first[::step], centred[: len(first) : step].to(first)
        least = torch.inf
        for ridge in RIDGES:  # the error falls, then rises
            posterior = LowRankPosterior(outer, torch.zeros_like(outer[:, 0]), ridge)
            fit = trial @ posterior.solve(moments)[:, 0].T
            error = float(((wanted - fit) / (1 - _leverage(posterior, trial))).square().mean())
            if error > least:
                break
            least, self.posterior, self.ridge = error, posterior, ridge
        self.leverage = torch.cat([_leverage(self.posterior, wide(u)).cpu() for u in features])

    def __call__(self, targets: Tensor) -> Tensor:
        """Each unit's targets, as all other units' predict them."""
        flat = targets.flatten(1)
        centred = flat - flat.mean(0)
        weights = self.posterior.solve(self._moments(centred))[:, 0].T
        fit = torch.cat([(wide(chunk) @ weights).to(flat) for chunk in self.features])
        return (flat - (centred - fit) / (1 - self.leverage.to(flat))).view_as(targets)

    def _moments(self, targets: Tensor) -> Tensor:
        """`Uᵀv` for each column, as the posterior's queries: they share its one head."""
        total: Tensor | int = 0
        start = 0
        for chunk in map(wide, self.features):
            total = total + targets[start : (start := start + len(chunk))].T.to(chunk) @ chunk
        return torch.as_tensor(total)[:, None]


def _leverage(posterior: LowRankPosterior, features: Tensor) -> Tensor:
    return posterior.predict(features[:, None]).variance / posterior.noise

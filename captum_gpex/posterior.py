"""Gaussian-process posteriors of linear kernels, batched over heads. Tensors only."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import InputError, NumericalError
from .tensors import wide

_CHUNK = 2**19  # entries widened to float64 at a time


class Prediction(NamedTuple):
    """The posterior mean and variance, each (queries, heads)."""

    mean: Tensor
    variance: Tensor


class _RidgeSystem:
    """The equations ``(matrix + noise·I) weights = values``, one system a head, factored once."""

    def __init__(self, matrix: Tensor, values: Tensor, noise: float) -> None:
        if not 0 < noise < math.inf:
            raise InputError(f"noise is {noise}; it is a variance, so pass a positive number.")
        self.matrix, self.values, self.noise = wide(matrix), wide(values), noise

    @cached_property
    def factor(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():  # later calls may differentiate
            eye = torch.eye(self.matrix.shape[-1], dtype=torch.float64, device=self.matrix.device)
            factor, failed = torch.linalg.cholesky_ex(self.matrix + self.noise * eye)
        totals = factor.detach().sum((1, 2)) + self.values.detach().sum(1)
        if failed.any() or not math.isfinite(totals.sum()):
            failed = failed.bool() | ~totals.isfinite()
            raise NumericalError(
                f"The statistics of head {int(failed.nonzero()[0])} are not finite and positive "
                f"definite at noise={self.noise:g}. Check the rows for NaN, replace only rows "
                "that were added, or raise the noise."
            )
        return factor

    def solve(self, vectors: Tensor) -> Tensor:
        return torch.cholesky_solve(self._columns(vectors), self.factor).permute(2, 0, 1)

    def forms(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """``xᵀA⁻¹values`` and ``xᵀA⁻¹x``, the latter as a sum of squares: never negative."""
        both = torch.cat([self.values[..., None], self._columns(vectors)], -1)
        white = torch.linalg.solve_triangular(self.factor, both, upper=False)
        values, columns = white.split([1, len(vectors)], -1)
        return (values * columns).sum(1).T, (columns * columns).sum(1).T

    def _columns(self, vectors: Tensor) -> Tensor:
        _check_shape("vectors", vectors, None, *self.values.shape)
        return wide(vectors).to(self.matrix.device).permute(1, 2, 0)


class LowRankPosterior:
    """One Gaussian process a head, with the kernel ``u(x)·u(z)``.

    With features ``U`` (M, D), targets ``v`` and ``A = UᵀU + noise·I``::

        mean(u) = uᵀA⁻¹Uᵀv        variance(u) = noise · uᵀA⁻¹u

    Only ``UᵀU`` and ``Uᵀv`` are kept, in float64 on the device of the features, so no call costs
    more with more rows. While there are fewer rows than dimensions, the rows are kept instead and
    the M × M system is solved. A posterior never changes: ``add``, ``replace`` and ``merge``
    return a new one. Everything is differentiable.

    Start from ``fit``, ``empty`` or ``from_gram``, or from statistics that are already summed:

    Args:
        outer: ``UᵀU``, (heads, D, D).
        moment: ``Uᵀv``, (heads, D).
        noise: The variance of the observation noise.
    """

    def __init__(self, outer: Tensor, moment: Tensor, noise: float = 1.0) -> None:
        _check_shape("moment", moment, None, None)
        _check_shape("outer", outer, *moment.shape, moment.shape[1])
        self._system = _RidgeSystem(outer, moment, noise)
        self.noise = noise

    @staticmethod
    def fit(
        features: Tensor, targets: Tensor, noise: float = 1.0, weights: Tensor | None = None
    ) -> LowRankPosterior:
        """The posterior given features (M, heads, D) and targets (M, heads).

        A row with weight ``w`` counts as ``w`` copies of it; ``weights`` is (M,) or (M, heads).
        """
        weights = _checked(features, targets, weights)
        if features.shape[2] <= len(features):
            return LowRankPosterior(*_statistics(features, targets, weights), noise)
        root = weights.sqrt()
        return _FewRowsPosterior(wide(features) * root[..., None], wide(targets) * root, noise)

    @staticmethod
    def empty(
        heads: int, dim: int, noise: float = 1.0, device: torch.device | str | None = None
    ) -> LowRankPosterior:
        """The prior, from which to stream: ``posterior = posterior.add(features, targets)``."""
        features = torch.zeros(0, heads, dim, device=device)
        return LowRankPosterior.fit(features, features.sum(2), noise)

    @staticmethod
    def from_gram(gram: Tensor, targets: Tensor, noise: float = 1.0) -> GramPosterior:
        """The posterior given ``UUᵀ`` (heads, M, M) and targets (M, heads), with no features."""
        return GramPosterior(gram, targets, noise)

    @property
    def outer(self) -> Tensor:
        """``UᵀU``, (heads, D, D)."""
        return self._system.matrix

    @property
    def moment(self) -> Tensor:
        """``Uᵀv``, (heads, D)."""
        return self._system.values

    def add(
        self, features: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> LowRankPosterior:
        """The posterior with these rows too; arguments as in ``fit``."""
        return self.merge(self.fit(features, targets, self.noise, weights))

    def merge(self, other: LowRankPosterior) -> LowRankPosterior:
        """The posterior given the rows of both."""
        self._check_like(other)
        return LowRankPosterior(self.outer + other.outer, self.moment + other.moment, self.noise)

    def replace(
        self, old: Tensor, new: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> LowRankPosterior:
        """The posterior in which the rows ``old`` (B, heads, D) have the features ``new``.

        They keep their ``targets`` and ``weights``. The cost does not depend on M, and gradients
        flow into ``new`` (line 6 of the paper's Algorithm S1).
        """
        _check_shape("new", new, None, *self.moment.shape)
        _check_shape("old", old, *new.shape)
        weights = _checked(new, targets, weights)
        outer, moment = _statistics(
            torch.cat([new, old]), torch.cat([targets, targets]), torch.cat([weights, -weights])
        )
        return LowRankPosterior(self.outer + outer, self.moment + moment, self.noise)

    def solve(self, vectors: Tensor) -> Tensor:
        """``A⁻¹ vectors`` in float64; both are (queries, heads, D)."""
        return self._system.solve(vectors)

    def predict(self, features: Tensor) -> Prediction:
        """The mean and variance at features (queries, heads, D), in float32 or better."""
        mean, form = self._system.forms(features)
        return _prediction(mean, self.noise * form, like=features)

    def dual_weights(self, features: Tensor, targets: Tensor) -> Tensor:
        """``(v − mean(u)) / noise`` for rows of weight one: ``mean(x) = Σᵢ dualᵢ · u(x)·uᵢ``."""
        return (wide(targets) - self.predict(wide(features)).mean) / self.noise

    def _check_like(self, other: LowRankPosterior) -> None:
        mine, theirs = ((*each.moment.shape, each.noise) for each in (self, other))
        if mine != theirs:
            raise InputError(
                f"Cannot join rows whose (heads, D, noise) are {theirs} to a posterior with "
                f"{mine}. Use the same features and noise for both."
            )


class GramPosterior:
    """The posterior in its M × M form, from the kernel matrix ``G`` of the inducing points.

    With ``k`` the kernel between a query and those points::

        mean = kᵀ(G + noise·I)⁻¹v        variance = k(x, x) − kᵀ(G + noise·I)⁻¹k
    """

    def __init__(self, gram: Tensor, targets: Tensor, noise: float = 1.0) -> None:
        _check_shape("targets", targets, None, None)
        _check_shape("gram", gram, targets.shape[1], len(targets), len(targets))
        self._system = _RidgeSystem(gram, targets.T, noise)

    def solve(self, vectors: Tensor) -> Tensor:
        """``(G + noise·I)⁻¹ vectors`` in float64; both are (queries, heads, M)."""
        return self._system.solve(vectors)

    def predict(self, cross: Tensor, diagonal: Tensor) -> Prediction:
        """The mean and variance from ``k`` (queries, heads, M) and ``k(x, x)`` (queries, heads)."""
        mean, form = self._system.forms(cross)
        _check_shape("diagonal", diagonal, *mean.shape)
        return _prediction(mean, (wide(diagonal) - form).clamp_min(0), like=cross)


class SharedPosterior:
    """Many processes whose features ``u_h = (own_h, shared)`` differ in a few entries only.

    The shared block of ``A`` is factored once. A head is its Schur complement, which is as small
    as its own part, and is formed only when a call names that head.

    Args:
        sums: Over the rows: "outer" and "moment" of the own parts, as in ``LowRankPosterior``;
            "shared", (S, S); and "cross", the own parts and the target by the shared part,
            (heads, own + 1, S).
    """

    def __init__(self, sums: Mapping[str, Tensor], noise: float) -> None:
        self.sums, self.noise, shared = sums, noise, sums["shared"]
        factor = _RidgeSystem(shared[None], shared.sum(1)[None], noise).factor[0]
        self._white = torch.linalg.inv(factor).T

    @staticmethod
    def zeros(heads: int, own: int, shared: int, like: Tensor) -> dict[str, Tensor]:
        """The sums of no rows."""
        shapes = {"outer": (heads, own, own), "moment": (heads, own), "shared": (shared, shared)}
        shapes["cross"] = heads, own + 1, shared
        return {name: wide(like.new_zeros(shape)) for name, shape in shapes.items()}

    @staticmethod
    def add(
        sums: Mapping[str, Tensor], heads: slice, own: Tensor, shared: Tensor, targets: Tensor
    ) -> None:
        """Adds rows to some heads' sums, in place. The first head brings the shared block."""
        both, shared = wide(torch.cat([own, targets[..., None]], 2)), wide(shared)
        square = both.permute(1, 2, 0) @ both.transpose(0, 1)
        sums["outer"][heads] += square[:, :-1, :-1]
        sums["moment"][heads] += square[:, -1, :-1]
        sums["cross"][heads].flatten(0, 1).addmm_(both.flatten(1).T, shared)
        if not heads.start:
            sums["shared"].addmm_(shared.T, shared)

    def predict(self, heads: Tensor | slice, own: Tensor, shared: Tensor) -> Prediction:
        """At features (queries, heads, own) and (queries, S)."""
        rest, cross, mean = self._reduced(heads)
        z = wide(shared) @ self._white
        found = rest.predict(wide(own) - torch.einsum("hks,qs->qhk", cross, z))
        variance = found.variance + self.noise * z.square().sum(1, keepdim=True)
        return _prediction(found.mean + z @ mean.T, variance, like=own)

    def solve(self, heads: Tensor | slice, vectors: Tensor) -> Tensor:
        """``A⁻¹ vectors`` in float64; both are (queries, heads, own + S)."""
        rest, cross, _ = self._reduced(heads)
        own, z = wide(vectors).split(list(cross.shape[1:]), 2)
        z = z @ self._white
        own = rest.solve(own - torch.einsum("hks,qhs->qhk", cross, z))
        return torch.cat([own, (z - torch.einsum("hks,qhk->qhs", cross, own)) @ self._white.T], 2)

    def _reduced(self, heads: Tensor | slice) -> tuple[LowRankPosterior, Tensor, Tensor]:
        both = self.sums["cross"][heads] @ self._white
        cross, mean = both[:, :-1], both[:, -1]
        taken = both @ cross.mT
        outer, moment = self.sums["outer"][heads], self.sums["moment"][heads]
        rest = LowRankPosterior(outer - taken[:, :-1], moment - taken[:, -1], self.noise)
        return rest, cross, mean


class _FewRowsPosterior(LowRankPosterior):
    """Fewer rows than dimensions: keeps the weighted rows and works through their Gram matrix."""

    def __init__(self, rows: Tensor, targets: Tensor, noise: float) -> None:
        self.rows, self.targets, self.noise = rows, targets, noise
        self._gram = GramPosterior(torch.einsum("mhd,nhd->hmn", rows, rows), targets, noise)

    @property
    def outer(self) -> Tensor:
        return torch.einsum("mhd,mhe->hde", self.rows, self.rows)

    @property
    def moment(self) -> Tensor:
        return torch.einsum("mhd,mh->hd", self.rows, self.targets)

    def merge(self, other: LowRankPosterior) -> LowRankPosterior:
        if not isinstance(other, _FewRowsPosterior):
            return super().merge(other)
        self._check_like(other)
        rows, targets = torch.cat([self.rows, other.rows]), torch.cat([self.targets, other.targets])
        return self.fit(rows, targets, self.noise)

    def solve(self, vectors: Tensor) -> Tensor:
        # Woodbury: A⁻¹ = (I − Uᵀ(UUᵀ + noise·I)⁻¹U) / noise
        dual = self._gram.solve(self._cross(vectors))
        return (wide(vectors) - torch.einsum("qhm,mhd->qhd", dual, self.rows)) / self.noise

    def predict(self, features: Tensor) -> Prediction:
        exact = self._gram.predict(self._cross(features), wide(features).square().sum(2))
        return _prediction(*exact, like=features)

    def _cross(self, vectors: Tensor) -> Tensor:
        _check_shape("vectors", vectors, None, *self.rows.shape[1:])
        return torch.einsum("qhd,mhd->qhm", wide(vectors), self.rows)


def _statistics(features: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """``UᵀWU`` and ``UᵀWv``, a chunk at a time."""
    count, heads, dim = features.shape
    size = max(dim, _CHUNK // max(1, heads * dim))
    if count > size:
        outer, moment = _statistics(features[:size], targets[:size], weights[:size])
        for chunk in zip(*(each[size:].split(size) for each in (features, targets, weights))):
            more = _statistics(*chunk)
            outer, moment = outer + more[0], moment + more[1]
        return outer, moment
    u = wide(features).transpose(0, 1)
    weighted = u * weights.T[..., None]
    return weighted.mT.bmm(u), wide(targets).T[:, None].bmm(weighted).squeeze(1)


def _checked(features: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """Validates rows, and returns their weights in float64, (M, 1) or (M, heads)."""
    _check_shape("features", features, None, None, None)
    _check_shape("targets", targets, *features.shape[:2])
    if not math.isfinite(features.detach().sum() + targets.detach().sum()):  # or a sum overflowed
        broken = ~(features.isfinite().all((1, 2)) & targets.isfinite().all(1))
        if broken.any():
            raise NumericalError(
                f"Row {int(broken.nonzero()[0])} holds NaN or infinity; remove it."
            )
    if weights is None:
        return wide(features.new_ones(len(features), 1))
    _check_shape("weights", weights, *features.shape[: min(max(weights.ndim, 1), 2)])
    if not (weights.isfinite() & (weights >= 0)).all():
        raise InputError(
            f"weights range from {weights.min():g} to {weights.max():g}; they count copies of a "
            "row, so pass finite numbers of at least 0."
        )
    return wide(weights[:, None] if weights.ndim == 1 else weights)


def _check_shape(name: str, tensor: Tensor, *shape: int | None) -> None:
    if tensor.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape)):
        expected = ", ".join("any" if n is None else str(n) for n in shape)
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)}, but ({expected}) is expected. Features are "
            "(rows, heads, D) and targets (rows, heads), also with a single head."
        )


def _prediction(mean: Tensor, variance: Tensor, like: Tensor) -> Prediction:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return Prediction(mean.to(dtype).to(like.device), variance.to(dtype).to(like.device))

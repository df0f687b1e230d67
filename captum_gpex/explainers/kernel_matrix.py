"""Products with the kernel matrix of the training set, by the cheapest route that fits."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ..engine import Engine, Term, along
from ..errors import InputError
from ..gradients import Features, Store
from ..kernels import Kernel
from ..posterior import LowRankPosterior
from ..problem import Batch, Problem
from ..tensors import rows, wide
from .surrogate_solver import Operator, SoftLoss

_GRAM_SIDE, _NEWTON_SIDE = 4096, 1500
_NEGLIGIBLE = 2**24  # bytes, less than any process takes anyway
_ARRAYS = 24  # of the size of all outputs, that the solver holds beside its history


class KernelMatrix:
    """`a ↦ K a`, for `a` (training examples, outputs) in float64, the same on every rank.

    It keeps the features if the kernel has a short vector per output, or else the matrix itself if
    that is small. Otherwise each product is two passes over the data, and nothing is kept.

    Attributes:
        targets: The model's outputs on the training set.
        loss: The task's plain loss.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.problem, self.train = engine, engine.problem, engine.train
        outputs = [self.problem.network(batch) for batch in self.train.batches()]
        shape, loss = tuple(self.problem.probe.outputs.shape[1:]), self.problem.objective
        if other := {tuple(each.shape[1:]) for each in outputs} - {shape}:
            raise InputError(
                f"Outputs come in the shapes {shape} and {other.pop()}; a surrogate needs one. Pad "
                "all examples to one length, or use TargetDerivative."
            )
        self.targets = self.train.gather(rows(wide(torch.cat(outputs))))
        self.loss = SoftLoss(loss.link, shape, loss.axis)

    def __call__(self, a: Tensor) -> Tensor:
        if self._features is not None:
            return self._expand(self._project(a))
        if self._gram is not None:
            return (self._gram @ a.flatten()).view_as(a)
        return self._outputs(self.weights(a))

    @property
    def is_held(self) -> bool:
        """Whether a product takes no pass over the data."""
        return self._features is not None or self._gram is not None

    def weights(self, a: Tensor) -> list[Tensor]:
        """For each term, the flat `w = P Σ_i ψ(x_i, a_i)` for which `K(x, ·) a = ψ(x, ·) · w`."""
        found = []
        for term in self.engine.terms:
            kernel, train = term.kernel, self.train
            sums = (kernel.combine(b, a[train.positions(b.indices)]) for b in train.batches())
            total = train.total(sum(each.flatten(kernel.shapes) for each in sums))  # type: ignore[arg-type]
            solved = kernel.precondition(as_row(kernel, total))
            found.append(solved.flatten(kernel.shapes) * term.scale)
        return found

    def refined(self, weights: list[Tensor], a: Tensor, ridge: float) -> list[Tensor]:
        """The `weights` of `a`, without the rounding of a sum whose large terms cancel."""
        if self._features is None:  # then no product is more exact than they are
            return weights
        lost = self.resolvent(ridge)((self(a) - self._outputs(weights))[None])[0] / ridge
        return [own + more for own, more in zip(weights, self.weights(lost))]

    def resolvent(self, ridge: float) -> Operator:
        """`(I + K / ridge)⁻¹` on stacked operands where that is cheap, else the identity."""
        if (u := self._features) is not None:
            outer = self.train.total(torch.einsum("nhd,nhe->hde", u, u))
            posterior = LowRankPosterior(outer, 0 * outer[:, 0], ridge)

            def solve(a: Tensor) -> Tensor:
                return a - self._expand(posterior.solve(self._project(a)))

            return lambda stack: torch.stack([solve(a) for a in stack])
        if (gram := self._gram) is not None:
            system = LowRankPosterior.from_gram(gram[None], 0 * gram[:, :1], ridge)
            return lambda stack: (
                ridge * system.solve(stack.flatten(1)[:, None]).reshape(stack.shape)
            )
        return lambda stack: stack

    def newton(self, l2: float) -> Callable[[Tensor, Tensor], Tensor] | None:
        """`(g, a) ↦ (l2 · I + W(g) K / n)⁻¹ a` for a softmax, if its Hessian is small to form."""
        (n, width), u = self.targets.shape, self._features
        if u is None or self.loss.link != "softmax" or len(self.loss.shape) > 1:
            return None
        if (side := width * u.shape[2]) > _NEWTON_SIDE:
            return None

        def solve(values: Tensor, a: Tensor) -> Tensor:
            p, hessian = values.softmax(1), u.new_zeros(side, side)
            for own, part in zip(p[self.train.shard].split(1024), u.split(1024)):
                weighted = own[..., None] * part  # W = diag(p) − p pᵀ
                hessian += torch.block_diag(*weighted.permute(1, 2, 0) @ part.transpose(0, 1))
                hessian.addmm_(weighted.flatten(1).T, weighted.flatten(1), alpha=-1)
            hessian = self.train.total(hessian)[None]
            weights = self._project(a)
            system = LowRankPosterior(hessian, 0 * hessian[:, 0], n * l2)
            solved = system.solve(weights.transpose(0, 1).reshape(1, 1, side))
            moved = self._expand(solved.view(u.shape[1], -1, u.shape[2]).transpose(0, 1))
            return (a - p * (moved - (p * moved).sum(1, keepdim=True))) / l2

        return solve

    def _outputs(self, weights: list[Tensor]) -> Tensor:
        own = [as_row(term.kernel, w) for term, w in zip(self.engine.terms, weights)]
        parts = [evaluate(self.engine.terms, own, batch) for batch in self.train.batches()]
        return self.train.gather(torch.cat(parts))

    def _project(self, a: Tensor) -> Tensor:
        """`Uᵀa`, (outputs that share a head, heads, D)."""
        u: Tensor = self._features  # type: ignore[assignment]
        own = a[self.train.shard].view(len(u), u.shape[1], -1)
        return self.train.total(torch.einsum("nhd,nhs->shd", u, own))

    def _expand(self, weights: Tensor) -> Tensor:
        return self.train.gather(torch.einsum("nhd,shd->nhs", self._features, weights).flatten(1))

    @cached_property
    def _features(self) -> Tensor | None:
        def joined(batch: Batch) -> Tensor | None:
            found = [(term.kernel.head_features(batch), term.scale) for term in self.engine.terms]
            parts = [wide(u) * weight**0.5 for u, weight in found if u is not None]
            if len(parts) < len(found):
                return None
            return torch.cat([u.expand(-1, max(p.shape[1] for p in parts), -1) for u in parts], 2)

        if (sample := joined(self.problem.probe.batch)) is None:
            return None
        size = sample[0].nbytes * (2 * len(self.train) + 3 * sample.shape[2])
        if size > self.problem.budget.queries:
            return None
        return torch.cat([joined(batch) for batch in self.train.batches()])  # type: ignore[misc]

    @cached_property
    def _gram(self) -> Tensor | None:
        (n, width), scratch = self.targets.shape, self.problem.budget.scratch()
        if (
            n * width > _GRAM_SIDE
            or width > 16
            or 32 * (n * width) ** 2 > self.problem.budget.queries
        ):
            return None

        def batches(limit: int) -> Iterator[Batch]:
            return map(self.train.read, torch.arange(n).split(min(limit, self.train.batch_size)))

        embeds = [self.engine.embedding(partial(along, j)) for j in range(width)]
        stores = [Store(self.train, embed, scratch, "Kernel matrix") for embed in embeds]
        gram = self.targets.new_empty(n, width, n, width)
        for i, embed in enumerate(embeds):
            start = 0
            for block in map(self.engine.prepared, self.engine.blocks(batches, embed, n)):
                for j, store in enumerate(stores):
                    gram[start : start + len(block[0]), i, :, j] = self.engine.score(block, store)
                start += len(block[0])
        gram = gram.view(n * width, -1)
        return (gram + gram.T) / 2


def require_surrogate(problem: Problem) -> None:
    """Refuses outputs that are too many to fit a machine to, before any work."""
    problem.network.by_outputs(rows(problem.probe.outputs))
    size = _ARRAYS * 8 * len(problem.train) * problem.width
    what = f"A surrogate of {problem.width:,} outputs for {len(problem.train):,} examples"
    if size > _NEGLIGIBLE:
        problem.budget.require(size, what, "Use TargetDerivative or `recommended`")


def as_row(kernel: Kernel, flat: Tensor) -> Features:
    """A flat vector in a kernel's feature space, as features."""
    like = next(iter(kernel.sample.factors.values())).tensors[-1]
    return Features.unflatten(flat, kernel.shapes, like)


def evaluate(terms: Sequence[Term], weights: list[Features], batch: Batch) -> Tensor:
    """The kernel machine with these weights, (examples, outputs)."""
    return sum(term.kernel.evaluate(batch, row) for term, row in zip(terms, weights))  # type: ignore[return-value]

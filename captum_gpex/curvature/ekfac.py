"""Eigenvalue-corrected Kronecker factors (George et al., 2018), one block per layer."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gradients import Dense, Factor, Features, Lookup, Outer, Rotated, Tied
from ..gradients.factors import concatenate, is_smaller
from ..tensors import close, product, turned, turned_both, wide
from .base import Curvature, State

BLOCK_DAMPING = 0.1
EXACT_WORK = 1e8  # examples × outputs × parameters, up to which no row is sampled
WIDEST = 8192  # a wider side of a block, such as a vocabulary, keeps its own axes as its basis


class EKFAC(Curvature):
    """Each block is `(L ⊗ R) diag(Λ + damping) (L ⊗ R)ᵀ`.

    `L` and `R` are the eigenvectors of the covariances of a layer's output gradients and inputs,
    and `Λ` is the mean square of the rows in that basis. A bias is one more input column. The
    default damping is `relative` times the block's mean of `Λ`.
    """

    def __init__(self, *arguments: Any, relative: float = BLOCK_DAMPING) -> None:
        super().__init__(*arguments)
        self.relative = relative

    def fit(self, damping: float | None) -> State:
        size = self.jacobian.size
        self.problem.budget.require(
            self._bytes(), f"The EK-FAC curvature of {size:,} parameters", "Pass fewer `layers=`"
        )
        self.state = self._bases()
        sums = {
            name: wide(self.jacobian.like).new_zeros(self._shape(name)) for name in self._blocks
        }
        for name, factor, bias, weight, _ in self._pass("Eigenvalues"):
            for start, part in self._rotated(name, factor, bias):
                _add_squares(sums[name], part, weight[start : start + len(part)] ** 2)
        means = {name: self.train.total(total) / len(self.sample) for name, total in sums.items()}
        if damping is None:  # a block that no row touches is damped like the model as a whole
            overall = self.checked(sum(m.sum() for m in means.values())) / size  # type: ignore[arg-type]
        for name, mean in means.items():
            shift = damping or self.relative * torch.where(mean.any(), mean.mean(), overall)
            self.state[f"{name}:inverse"] = (mean + shift).reciprocal().to(self.jacobian.like)
        return self.state

    def solve(self, features: Features) -> Features:
        solved: dict[str, Factor] = {}
        for name, factor, bias in self._joined(features):
            solved |= self._solve_block(name, factor, bias)
        return Features(solved, features.scale)

    def quadratic(self, features: Features) -> Tensor:
        total = torch.zeros_like(features.scale)
        for name, factor, bias in self._joined(features):
            inverse = self.state[f"{name}:inverse"]
            parts = [_weighted_squares(p, inverse) for _, p in self._rotated(name, factor, bias)]
            total += wide(torch.cat(parts))
        return total * features.scale**2

    def query_bytes(self, features: Features) -> int:
        size = self.jacobian.size
        for name, factor in features.factors.items():
            if isinstance(factor, Lookup):
                size -= math.prod(factor.shape)
            elif self._stays_rotated(name, factor):
                size -= math.prod(factor.shape) - factor.query_elements()
        return int(1.25 * size * self.jacobian.like.element_size())

    @cached_property
    def _blocks(self) -> dict[str, str | None]:
        """Each block's parameter, with the bias that joins it."""
        parameters, blocks = self.jacobian.parameters, {}
        for name, parameter in parameters.items():
            bias = "bias".join(name.rsplit("weight", 1))
            paired = parameter.ndim > 1 and bias in parameters
            blocks[name] = (
                bias if paired and parameters[bias].shape == parameter.shape[:1] else None
            )
        return {name: bias for name, bias in blocks.items() if name not in blocks.values()}

    def _shape(self, name: str) -> tuple[int, int]:
        height, width = self.jacobian.shapes[name]
        return height, width + (self._blocks[name] is not None)

    def _bytes(self) -> int:
        sides = [side for name in self._blocks for side in self._shape(name) if side <= WIDEST]
        return 8 * sum(side**2 for side in sides) + 12 * self.jacobian.size

    def _joined(self, features: Features) -> Iterator[tuple[str, Factor, Factor | None]]:
        for name, bias in self._blocks.items():
            if name in features.factors:
                yield name, features.factors[name], features.factors.get(bias or "")

    def _solve_block(self, name: str, factor: Factor, bias: Factor | None) -> dict[str, Factor]:
        inverse = self.state[f"{name}:inverse"]
        if self._stays_rotated(name, factor):
            parts = [part for _, part in self._rotated(name, factor, bias)]
            if all(isinstance(part, Outer) for part in parts):
                return self._rotated_block(name, concatenate(parts, thin=True))  # type: ignore[arg-type]
        left, right = (None if b is None else b.T.contiguous() for b in self._basis(name))
        if self._stays_sparse(factor, name):
            _, table = next(self._rotated(name, factor, bias))
            rows = turned(table.merged() * inverse[table.index], right)
            return {name: Lookup(table.index, rows, table.shape[0])}
        height, width = factor.shape
        values = inverse.new_empty(len(factor), height, width)
        offsets = inverse.new_empty(len(factor), height, inverse.shape[1] - width)
        for start, part in self._rotated(name, factor, bias):
            for piece in part.parts(inverse.numel()):
                solved = turned_both(piece.dense() * inverse, left, right)
                at = slice(start, start := start + len(piece))
                values[at], offsets[at] = solved.tensor_split([width], 2)
        joined = self._blocks[name]
        return {name: Dense(values)} | ({} if joined is None else {joined: Dense(offsets)})

    def _stays_rotated(self, name: str, factor: Factor) -> bool:
        return is_smaller(factor) and self._basis(name)[1] is not None

    def _rotated_block(self, name: str, core: Outer) -> dict[str, Factor]:
        """The solution in the eigenbasis, without the axes on which all these queries are zero."""
        (left, right), inverse = self._basis(name), self.state[f"{name}:inverse"]
        assert right is not None
        if not (used := core.right.flatten(0, 1).any(0)).all() and used.any():
            core, inverse, right = (
                Outer(core.left, core.right[..., used]),
                inverse[:, used],
                right[used],
            )
        width, joined = self.jacobian.shapes[name][1], self._blocks[name]
        solved: dict[str, Factor] = {
            name: Rotated(core, inverse, (left, right[:, :width]), core.positions)
        }
        if joined is not None:
            offsets = (core.left * turned(core.right * right[:, width], inverse)).sum(1)
            solved[joined] = Dense(offsets if left is None else offsets @ left)
        return solved

    def _basis(self, name: str) -> tuple[Tensor | None, Tensor | None]:
        return self.state.get(f"{name}:left"), self.state.get(f"{name}:right")

    def _stays_sparse(self, factor: Factor, name: str) -> TypeGuard[Lookup]:
        plain = self._basis(name)[0] is None and self._blocks[name] is None
        return plain and isinstance(factor, Lookup)

    def _pass(self, task: str) -> Iterator[tuple[str, Factor, Factor | None, Tensor, Tensor]]:
        # One random row an example serves, unless all of them cost next to nothing.
        work = len(self.sample) * self.problem.width * self.jacobian.size
        sampled = work > EXACT_WORK or self.problem.width > 512
        for batch in self.batches(task, sampled):
            for rows in self.rows(batch, sampled):
                weight = self.narrow_scale(rows)
                for block in self._joined(rows):
                    yield *block, weight, batch.indices

    def _bases(self) -> State:
        sums: dict[str, Any] = defaultdict(int)
        for name, factor, bias, weight, indices in self._pass("Covariances"):
            for side, vectors in self._vectors(name, factor, bias, weight[:, None, None], indices):
                if 1 < vectors.shape[2] <= WIDEST:
                    columns = vectors.permute(2, 0, 1).flatten(1).contiguous()
                    sums[f"{name}:{side}"] += wide(product(columns, columns))
        keys = sorted(sums)
        return {
            key: _eigenvectors(self.train.total(sums.pop(key)), self.jacobian.like) for key in keys
        }

    def _vectors(
        self, name: str, factor: Factor, bias: Factor | None, weight: Tensor, indices: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        """Vectors (examples, positions, width) whose covariance gives each side's basis."""
        factor = factor.head if isinstance(factor, Tied) else factor
        if isinstance(factor, Lookup):
            yield "right", factor.values * weight
        elif isinstance(factor, Outer):
            yield "left", factor.left * weight
            # Many positions give a good basis from few examples: 128, and 16 vectors a dimension.
            needed = max(128, 16 * factor.shape[1] // factor.positions)
            chosen = indices * 2654435761 % 2**32 / 2**32 < needed / len(self.sample)
            factor = factor if chosen.all() else factor[chosen]
            for part in factor.parts(factor.positions * factor.shape[1]) if len(factor) else ():
                yield "right", self._inputs(name, part)
        else:
            values = self._dense(name, factor, bias) * weight
            yield from (("left", values.mT), ("right", values))

    def _inputs(self, name: str, factor: Outer) -> Tensor:
        return factor.right if self._blocks[name] is None else F.pad(factor.right, (0, 1), value=1)

    def _dense(self, name: str, factor: Factor, bias: Factor | None) -> Tensor:
        values = factor.dense()
        if self._blocks[name] is None:
            return values
        return F.pad(values, (0, 1)) if bias is None else torch.cat([values, bias.dense()], 2)

    def _rotated(self, name: str, factor: Factor, bias: Factor | None) -> Iterator[tuple[int, Any]]:
        """Runs of the block's gradients in its eigenbasis, each with its first position."""
        left, right = self._basis(name)
        if self._stays_sparse(factor, name):
            yield 0, Lookup(factor.index, turned(factor.values, right), factor.shape[0])
            return
        if isinstance(factor, Tied) and left is None and self._blocks[name] is None:
            head, table = factor.terms
            table = Lookup(table.index, turned(table.values, right), table.shape[0])
            turn = Tied(Outer(head.left, turned(head.right, right)), table)
            yield from ((start, turn[start : start + 1]) for start in range(len(factor)))
            return
        # Turning the factors is cheaper for few positions. It needs the bias to be the sum of the
        # output gradients, which it is unless weight and bias were used apart.
        thin = isinstance(factor, Outer) and factor.positions <= min(factor.shape)
        if isinstance(factor, Outer) and thin and self._blocks[name] is not None:
            thin = bias is not None and close(bias.dense()[..., 0], factor.left.sum(1), 1e-4)
        single = thin and factor.positions == 1  # type: ignore[attr-defined]
        start = 0
        for part in factor.parts(sum(factor.shape) if single else 2 * math.prod(factor.shape)):
            if thin:
                yield start, Outer(turned(part.left, left), turned(self._inputs(name, part), right))
            else:
                own = None if bias is None else bias[start : start + len(part)]
                yield start, Dense(turned_both(self._dense(name, part, own), left, right))
            start += len(part)


def _eigenvectors(covariance: Tensor, like: Tensor) -> Tensor:
    """One eigenvector a row. An axis that is always zero is one already."""
    live = covariance.diagonal().nonzero()[:, 0]
    block = covariance[live[:, None], live] / covariance.trace()
    try:  # any orthonormal basis is valid, so single precision will do where it saves time
        vectors = torch.linalg.eigh(block.to(like.dtype) if len(live) > 256 else block).eigenvectors
    except torch.linalg.LinAlgError:
        vectors = torch.linalg.eigh(block).eigenvectors
    basis = torch.eye(len(covariance), dtype=like.dtype, device=like.device)
    basis[live[:, None], live] = vectors.T.to(like)
    return basis


def _add_squares(total: Tensor, factor: Factor, weights: Tensor) -> None:
    """Adds `Σ_i weights_i G_i²`, entry by entry."""
    if isinstance(factor, Lookup):
        squares = wide(factor.merged().square() * weights[:, None, None])
        total.index_add_(0, factor.index.flatten().to(total.device), squares.flatten(0, 1))
    elif isinstance(factor, Outer) and factor.positions == 1:
        left, right = factor.left[:, 0].square() * weights[:, None], factor.right[:, 0].square()
        total += wide(product(left.T, right.T))
    else:
        total += wide(weights @ factor.dense().square().flatten(1)).view_as(total)


def _weighted_squares(factor: Factor, weights: Tensor) -> Tensor:
    """`Σ_jk weights_jk G_jk²` for each example."""
    if isinstance(factor, Lookup):
        return (factor.merged().square() * weights[factor.index]).sum((1, 2))
    if isinstance(factor, Outer) and factor.positions == 1:
        return (product(factor.right[:, 0].square(), weights) * factor.left[:, 0].square()).sum(1)
    return factor.dense().square().flatten(1) @ weights.flatten()

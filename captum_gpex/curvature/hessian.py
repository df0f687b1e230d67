"""The true Hessian of the summed training loss, and its leading eigenvectors."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..errors import InputError, NumericalError
from ..problem import Batch, Problem
from ..tensors import at_least_single, require_finite, seeded, wide

type Eigen = tuple[Tensor, Tensor]  # ascending float64 eigenvalues, and eigenvectors as columns
type Shown = Callable[[Iterable], Iterable]  # may draw a progress bar

_ATTENTION = threading.Lock()  # the choice of its kernel holds for the whole process
_ROWS_BYTES = 2**24  # of graph for the rows that share a backward pass, so that they stay in cache


class Hessian:
    """`H = Σ_i ∇²L(x_i)` over the problem's training set, by these parameters, flattened.

    It is used inside `network.tracking(names)`.
    """

    def __init__(self, problem: Problem, names: Sequence[str], shown: Shown = iter) -> None:
        self.problem, self.shown = problem, shown
        self.parameters = [problem.network.named[name] for name in names]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.like = at_least_single(self.parameters[0].detach().new_empty(0))
        self._kept: list[list[Tensor]] = []
        self._checked = False
        self._rest, self._room = problem.train.shard, problem.budget.total - problem.budget.batch

    def times(self, vector: Tensor) -> Tensor:
        """`H v`. A batch whose graph the budget keeps costs one backward pass."""
        vectors = [v.view_as(p).to(p) for v, p in zip(vector.split(self.sizes), self.parameters)]
        total = self.like.new_zeros(len(vector))
        for gradients in self.shown(self._graphs()):
            pairs = [(g, v) for g, v in zip(gradients, vectors) if g.requires_grad]
            found = _backward(pairs, self.parameters) if pairs else ()
            for target, part in zip(total.split(self.sizes), found):
                if part is not None:
                    target += part.to_dense().flatten()
        return self.problem.train.total(total)

    def dense(self) -> Tensor:
        """`H`. Of two blocks that mirror each other, the one with fewer rows is computed."""
        matrix = self.like.new_zeros(sum(self.sizes), sum(self.sizes))
        blocks = [band.split(self.sizes, 1) for band in matrix.split(self.sizes)]
        order = sorted(range(len(blocks)), key=self.sizes.__getitem__)
        for batch in self.shown(self.problem.train.batches()):
            gradients, size = self._gradients(batch)
            for place, row in enumerate(order):
                if gradients[row].requires_grad:
                    targets = {self.parameters[c]: blocks[row][c] for c in order[place:]}
                    _add_rows(gradients[row], targets, max(1, _ROWS_BYTES // size))
        for place, row in enumerate(order):
            for column in order[place + 1 :]:
                blocks[column][row].copy_(blocks[row][column].T)
        return self.problem.train.total(matrix)

    def _graphs(self) -> Iterator[list[Tensor]]:
        yield from self._kept
        for batch in self.problem.train.batches(self._rest):
            gradients, size = self._gradients(batch)
            self._room -= size
            if self._room >= 0:
                self._kept.append(gradients)
                self._rest = self._rest[len(batch) :]
            yield gradients

    def _gradients(self, batch: Batch) -> tuple[list[Tensor], int]:
        """The batch's loss gradients with their graph, and the bytes that those hold."""
        network, objective, held = self.problem.network, self.problem.objective, {}

        def count(tensor: Tensor) -> Tensor:
            if not tensor.is_sparse and not (tensor.is_leaf and tensor.requires_grad):
                held[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with saved_tensors_hooks(count, lambda tensor: tensor):
            with _ATTENTION, sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
                outputs = network.forward(batch, mode=lambda _: _PlainWeightNorm())
            losses = objective.values(outputs, objective.labels(batch))
            if objective.loss.channel and objective.loss.function:
                # Here the loss reaches the parameters that it reads without the channel's help.
                losses = losses - outputs[:, objective.loss.channel]
            require_finite(losses.detach(), batch.indices, f"the loss of {batch.role} {{}}")
            options: Any = {"create_graph": True, "materialize_grads": True}
            found = torch.autograd.grad(losses.sum(), self.parameters, **options)
        if not self._checked:
            self._checked = _twice_differentiable(found)
        return [g.to_dense() for g in found], sum(held.values()) + sum(g.nbytes for g in found)


class _PlainWeightNorm(TorchFunctionMode):
    """Writes weight normalisation out. Torch's second derivative takes the norm as a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._weight_norm:
            direction, length, axis = args
            return direction * (length / torch.norm_except_dim(direction, 2, axis))
        return func(*args, **(kwargs or {}))


def leading(matrix: Tensor, count: int | None, damping: float, least: float) -> Eigen:
    """Up to `count` of the largest eigenpairs of `matrix + damping · I` that exceed `least`.

    As in Captum, each vector has the sign that makes its sum positive.
    """
    if not matrix.isfinite().all():
        raise NumericalError(
            "NaN or infinity in the Hessian; expected a twice differentiable loss."
        )
    values, vectors = torch.linalg.eigh(wide(matrix))
    kept = (values + damping > least).nonzero()[-(count or len(values)) :, 0]
    if not len(kept):
        raise NumericalError(
            "The Hessian has no positive eigenvalues, so it has no inverse square root. Raise "
            "`hessian_reg`, or explain a checkpoint that is nearer to a minimum."
        )
    vectors = vectors[:, kept]
    return values[kept] + damping, vectors * torch.where(vectors.sum(0) > 0, 1, -1)


def krylov(
    hessian: Hessian, steps: int, tolerance: float, seed: int, like: Tensor, shown: Shown = iter
) -> tuple[Tensor, Tensor]:
    """An orthonormal basis `Q` (vectors, parameters) by Arnoldi's iteration, and `Q H Qᵀ`.

    The start and the stop are Captum's: it ends after `steps` products, or when the new direction
    is shorter than `tolerance`, and leaves out the last vector.
    """
    generator, size = seeded(seed), sum(hessian.sizes)
    basis = like.new_empty(min(steps, size + 1), size)
    matrix = wide(like.new_zeros(len(basis), len(basis)))

    def drawn() -> Tensor:
        options: Any = {"generator": generator, "dtype": like.dtype, "device": "cpu"}
        return torch.cat([torch.randn(count, **options) for count in hessian.sizes]).to(like)

    vector, count = drawn(), max(1, len(basis) - 1)
    for step in shown(range(count)):
        basis[step], known = vector / vector.norm(), basis[: step + 1]
        vector = hessian.times(basis[step]).to(like)
        noise = torch.finfo(like.dtype).eps * float(vector.norm())
        matrix[step, : step + 1] = along = known @ vector
        vector = vector - along @ known
        if max(length := float(vector.norm()), noise) < tolerance:
            count = max(1, step)
            break
        if length <= 8 * noise:  # nothing but rounding is left, so any new direction will do
            vector = drawn()
            vector -= known @ vector @ known
        vector -= known @ vector @ known  # a second time, which keeps the basis orthogonal
    matrix = matrix[:count, :count]
    return basis[:count], matrix + matrix.tril(-1).T


def _twice_differentiable(gradients: Sequence[Tensor]) -> bool:
    """Raises for a `once_differentiable` function, whose terms autograd would drop in silence."""
    fresh, seen = {g.grad_fn for g in gradients}, set[Any]([None])
    while fresh := fresh - seen:
        seen |= fresh
        fresh = {child for node in fresh for child, _ in node.next_functions}  # type: ignore[union-attr]
    if any(type(node).__name__ == "Error" for node in seen):
        raise InputError(
            "The model has an operation with no second derivative, so it has no Hessian. Choose "
            '`layers` that come after it, or use `TargetDerivative(kernel="influence")`.'
        )
    return True


def _backward(pairs: list[tuple[Tensor, Tensor]], by: Sequence[Tensor], **options: Any) -> Any:
    outputs, vectors = zip(*pairs)
    return torch.autograd.grad(
        outputs, by, vectors, retain_graph=True, allow_unused=True, **options
    )


def _add_rows(gradient: Tensor, targets: dict[Any, Tensor], count: int) -> None:
    """Adds the derivative of each entry of `gradient` by each parameter to a row of its target."""
    for start in range(0, gradient.numel(), count):
        units = gradient.new_zeros(min(count, gradient.numel() - start), gradient.numel())
        units.diagonal(start).fill_(1)
        units = units.view(-1, *gradient.shape).squeeze(0)
        found = _backward(
            [(gradient, units)], [*targets], is_grads_batched=units.ndim > gradient.ndim
        )
        for target, part in zip(targets.values(), found):
            if part is not None:
                target[start : start + count] += part.to_dense().reshape(-1, target.shape[1])

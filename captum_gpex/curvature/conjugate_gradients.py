"""Matrix-free solves by conjugate gradients."""

from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError, NumericalError
from ..gradients import Features, Store, Weak
from ..tensors import wide
from .base import Curvature, State

TOLERANCE = 1e-6
ITERATIONS = 1000


class ConjugateGradients(Curvature):
    """Iterates until each residual is at most `TOLERANCE` of its right-hand side."""

    def fit(self, damping: float | None) -> State:
        trace, store = wide(self.jacobian.like).new_zeros(()), self._store
        if damping is None:
            for _, chunk in store:
                trace += sum(rows.squared_norms().sum() for rows in chunk)
        return {"damping": self.scaled_damping(damping, self.train.total(trace))}

    def detached(self) -> State:
        raise InputError(
            'With curvature="cg" each solve reads the training set, so the curvature cannot stay '
            'while that changes. Pass curvature="auto", or make a new explainer.'
        )

    def solve(self, features: Features) -> Features:
        residual = features.flatten(self.jacobian.shapes)
        residual = self.train.first(residual).to(residual)  # or rounding could part the ranks
        scale = residual.abs().amax(1, keepdim=True).clamp(min=1e-300)
        residual /= scale
        solution, direction = torch.zeros_like(residual), residual.clone()
        start = squares = residual.square().sum(1)
        for _ in range(ITERATIONS):
            # Each row stops by itself, so that no score depends on the other queries.
            active = (squares > TOLERANCE**2 * start).nonzero()[:, 0]
            if not len(active):
                return Features.unflatten(
                    solution * scale, self.jacobian.shapes, self.jacobian.like
                )
            along, before = direction[active], squares[active]
            image = self._times(along)
            step = (before / (along * image).sum(1))[:, None]
            solution[active] += step * along
            residual[active] -= step * image
            squares = residual.square().sum(1)
            direction[active] = residual[active] + (squares[active] / before)[:, None] * along
        raise NumericalError(
            f"Conjugate gradients left a relative residual of {(squares / start).sqrt().max():.1e} "
            f"after {ITERATIONS} iterations; expected {TOLERANCE:g}. Raise `damping` (now "
            f'{float(self.state["damping"]):.1e}), or pass curvature="auto".'
        )

    def quadratic(self, features: Features) -> Tensor:
        raise InputError(
            'With curvature="cg", self-influence and neighbours would take a solve per training '
            'example. Pass curvature="auto".'
        )

    def query_bytes(self, features: Features) -> int:
        return 8 * 8 * self.jacobian.size

    @cached_property
    def _store(self) -> Store:
        problem, train = self.problem, self.unsampled
        size = problem.width * problem.probe.activation_bytes  # a batch holds a row for each output
        problem.budget.require(size, "An example's Jacobian", 'Pass curvature="auto"')
        room = problem.budget.batch // size
        return Store(train.sized(room, room), Weak(self.rows), problem.budget, "Curvature")

    def _times(self, vectors: Tensor) -> Tensor:
        shapes = self.jacobian.shapes
        queries, total = Features.unflatten(vectors, shapes, self.jacobian.like), None
        for _, chunk in self._store:
            for rows in chunk:
                total = rows.combine(queries.inner(rows)).plus(total)
        image = self.train.total(total.flatten(shapes))  # type: ignore[union-attr]
        return image / len(self.train) + self.state["damping"] * vectors

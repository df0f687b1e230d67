"""Captum's TracIn classes on this package's engine."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Queries, Site, Term, alpha, fitted, summed
from ..kernels import NTK, Features
from ..kernels.base import AtCheckpoints, Sum
from ..kernels.last_layer import Activations
from ..problem import (
    Checkpoints,
    Layer,
    LoadFunction,
    LossFunction,
    Network,
    Problem,
    integer,
    load_checkpoint,
    natural_order,
)
from ..tensors import wide
from .base import Explainer


@dataclass(frozen=True, eq=False)
class Gradient(Importance):
    """Minus the loss gradient at the term's own weights, for queries too."""

    def alpha(self, at: Site) -> Tensor:
        return at.descent()

    def slope(self, at: Site) -> Tensor:
        return at.slope()

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return (both := at.descent()), both


class _TracIn(Explainer):
    """`Σ_c η_c ∇L(x) · ∇L(x_i)` over checkpoints `c`."""

    checkpoints_load_func: LoadFunction = staticmethod(load_checkpoint)
    _checkpoints: list[Any] = []  # a loaded explainer has their weights in its kernel  # noqa: RUF012

    @property
    def checkpoints(self) -> list[Any]:
        """The checkpoints; file names are in natural order. Setting them discards the fit."""
        return self._checkpoints

    @checkpoints.setter
    def checkpoints(self, checkpoints: Checkpoints) -> None:
        with self._lock:
            self._checkpoints, self._engine = natural_order(checkpoints), None

    def self_influence(
        self,
        inputs: Any = None,
        show_progress: bool = False,
        outer_loop_by_checkpoints: bool = False,
    ) -> Tensor:
        """`Σ_c η_c ‖∇L(x_i)‖²`. The order of the loops changes neither values nor speed here."""
        return super().self_influence(inputs, show_progress)

    def _take(self, checkpoints: Checkpoints, load: LoadFunction, batch_size: int | None) -> None:
        self.checkpoints, self.checkpoints_load_func = checkpoints, load
        # The batch size changes no score, so Captum's default of one need not be slow.
        self.batch_size = None if batch_size in (1, None) else integer("batch_size", batch_size)

    def _session(
        self, show_progress: bool = False, thorough: bool = False, renew: bool = False
    ) -> Any:
        """As in Captum, the model's own weights and the data may change between calls."""
        return super()._session(show_progress, thorough, renew=True)

    def _build(self, problem: Problem) -> Engine:
        kernel = self.kernel
        if self._checkpoints:
            while isinstance(kernel, Sum):
                kernel = kernel.kernels[0]
            kernel = AtCheckpoints(kernel, self._checkpoints, self.checkpoints_load_func)
        return Engine(problem, fitted(problem, kernel, Gradient()))


class TracInCP(_TracIn):
    """Captum's `TracInCP`, with its arguments and the scores of its per-example loop.

    Args:
        checkpoints: A folder, or a list of files or state dicts.
        checkpoints_load_func: Loads one into the model and returns its learning rate.
        layers: Names of the submodules whose parameters count.
        loss_fn: With any reduction. As in Captum, None means that the outputs are the loss.
        batch_size: The most examples in one pass; 1 or None leave it to the memory budget.
        test_loss_fn: The loss for queries, if it differs.
        sample_wise_grads_per_batch: Accepted from Captum. The fastest right route is always taken.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        checkpoints: Checkpoints,
        checkpoints_load_func: LoadFunction = load_checkpoint,
        layers: list[str] | None = None,
        loss_fn: LossFunction | None = None,
        batch_size: int | None = 1,
        test_loss_fn: LossFunction | None = None,
        sample_wise_grads_per_batch: bool = False,
    ) -> None:
        kernel = NTK(layers, frozen=layers is not None)
        super().__init__(model, train_dataset, kernel, loss_fn=loss_fn, test_loss_fn=test_loss_fn)
        self._take(checkpoints, checkpoints_load_func, batch_size)

    def compute_intermediate_quantities(self, inputs: Any, aggregate: bool = False) -> Tensor:
        """Each example's loss gradients at all checkpoints, times the rates, end to end."""
        with self._session() as problem:
            queries, engine = Queries(problem, inputs, labelled=True), self._fitted(problem)
            width = sum(math.prod(s) for term in engine.terms for s in term.kernel.shapes.values())
            size = (1 if aggregate else queries.count) * width * engine.dtype.itemsize
            problem.budget.require(size, "The gradients", "Pass fewer inputs")
            blocks = map(engine.embedding(alpha), engine.batches(queries))
            parts = [
                torch.cat([g.to(engine.dtype) for g in map(_gradients, engine.terms, block)], 1)
                for block in ([summed(blocks)] if aggregate else blocks)
            ]
            return torch.cat(parts)

    def _pose(self, layer: Layer | None = None, **fields: Any) -> Problem:
        return super()._pose(loss_fn=self.loss_fn or _outputs)


class TracInCPFast(_TracIn):
    """Captum's `TracInCPFast`: `TracInCP` by the last layer's weight, without its bias.

    Args:
        final_fc_layer: The last linear layer, or its name.
        vectorize: Accepted from Captum; the work is always vectorised. For the other arguments
            see `TracInCP`.
    """

    def __init__(
        self,
        model: nn.Module,
        final_fc_layer: nn.Module | str,
        train_dataset: Dataset | DataLoader,
        checkpoints: Checkpoints,
        checkpoints_load_func: LoadFunction = load_checkpoint,
        loss_fn: LossFunction | None = None,
        batch_size: int | None = 1,
        test_loss_fn: LossFunction | None = None,
        vectorize: bool = False,
    ) -> None:
        kernel = Activations(final_fc_layer, inputs=True)
        super().__init__(model, train_dataset, kernel, loss_fn=loss_fn, test_loss_fn=test_loss_fn)
        self._take(checkpoints, checkpoints_load_func, batch_size)
        self.final_fc_layer = Network(model, live=True).module(final_fc_layer)

    def _pose(self, layer: Layer | None = None, **fields: Any) -> Problem:
        return super()._pose(literal=True)


def _outputs(outputs: Tensor, labels: Tensor) -> Tensor:
    return outputs


def _gradients(term: Term, descent: Features) -> Tensor:
    """The loss gradients times the term's rate, flattened as the parameters are."""
    parts = [
        descent.factors[name].shaped(parameter.shape).reshape(len(descent), -1)
        if name in descent.factors
        else parameter.new_zeros(len(descent), parameter.numel())
        for name, parameter in term.kernel.jacobian.parameters.items()  # type: ignore[attr-defined]
    ]
    return wide(torch.cat(parts, 1)) * (-term.scale * descent.scale[:, None])

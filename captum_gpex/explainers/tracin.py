"""Captum's TracIn classes on this package's engine."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine.engine import summed
from ..engine.queries import Queries
from ..kernels import NTK, Features, Kernel
from ..kernels.base import AtCheckpoints
from ..kernels.last_layer import Activations
from ..problem.batch import Batch
from ..problem.checkpoints import Checkpoints, LoadFunction, load_checkpoint, natural_order
from ..problem.objective import Loss
from ..problem.per_example import LossFunction
from ..tensors import wide
from .base import Explainer


class _TracIn(Explainer):
    """`Σ_c η_c ∇L(x) · ∇L(x_i)` over checkpoints `c`: a sum of target-derivative explainers."""

    _local = _local_queries = True
    _literal = False  # see `Loss`
    test_loss_fn: LossFunction | None = None

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        kernel: AtCheckpoints,
        loss_fn: LossFunction | None,
        batch_size: int | None,
        test_loss_fn: LossFunction | None,
    ) -> None:
        # The batch size changes no score, so Captum's default of one need not be slow.
        size = None if batch_size == 1 else batch_size
        super().__init__(model, train_dataset, kernel, loss_fn=loss_fn, batch_size=size)
        self.test_loss_fn, self.checkpoints_load_func = test_loss_fn, kernel.load
        self.checkpoints = kernel.checkpoints

    @property
    def checkpoints(self) -> list[Any]:
        """The checkpoints; file names are in natural order. Setting them discards the fit."""
        return self._checkpoints

    @checkpoints.setter
    def checkpoints(self, checkpoints: Checkpoints) -> None:
        self._checkpoints, self._fitted = natural_order(checkpoints), None

    def self_influence(
        self,
        inputs: Any = None,
        show_progress: bool = False,
        outer_loop_by_checkpoints: bool = False,
    ) -> Tensor:
        """`Σ_c η_c ‖∇L(x_i)‖²`. The order of the loops changes neither values nor speed here."""
        return super().self_influence(inputs, show_progress)

    def _bind(self) -> list[Kernel]:
        if isinstance(self.kernel, AtCheckpoints):  # a loaded explainer holds the weights instead
            inner, load = self.kernel.kernel, self.checkpoints_load_func
            self.kernel = AtCheckpoints(inner, self._checkpoints, load)
        return super()._bind()

    def _stamp(self) -> tuple:
        stamp = super()._stamp()
        if stamp != self._fitted:  # as in Captum, the model's own weights may change between calls
            self._fitted = None
        return stamp

    def _check(self) -> None:
        context = self._context
        build = partial(
            Loss,
            outputs=context.outputs,
            labels=context.probe.require_labels(),
            literal=self._literal,
        )
        self._loss = self._default_loss(build) if self.loss_fn is None else build(self.loss_fn)
        self._test_loss = self._loss if self.test_loss_fn is None else build(self.test_loss_fn)

    def _default_loss(self, build: Any) -> Loss:
        return self._context.loss

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        return self._context.descent(batch, outputs, loss=self._loss)

    def _test_descent(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        return self._context.descent(batch, outputs, loss=self._test_loss)

    def _self_influence(self, batch: Batch) -> Tensor:
        return self._scorer.quadratic(batch, self._importance, local=True)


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
        kernel = AtCheckpoints(
            NTK(layers, frozen=layers is not None), checkpoints, checkpoints_load_func
        )
        super().__init__(model, train_dataset, kernel, loss_fn, batch_size, test_loss_fn)

    def compute_intermediate_quantities(self, inputs: Any, aggregate: bool = False) -> Tensor:
        """Each example's loss gradients at all checkpoints, times the rates, end to end."""
        with self._session():
            queries = Queries(self._context, inputs, labelled=True)
            self._prepare()
            size = (1 if aggregate else queries.count) * sum(t.jacobian.size for t in self._terms)  # type: ignore[attr-defined]
            self._context.budget.require(
                size * self._dtype.itemsize, "The gradients", "Pass fewer inputs"
            )
            blocks = (
                self._scorer.embed(b, self._importance, local=True) for b in queries.batches()
            )
            parts = [
                torch.cat(
                    [_gradients(*pair).to(self._dtype) for pair in zip(self._terms, block)], 1
                )
                for block in ([summed(blocks)] if aggregate else blocks)
            ]
            return torch.cat(parts)

    def _default_loss(self, build: Any) -> Loss:
        return build(lambda outputs, labels: outputs)


class TracInCPFast(_TracIn):
    """Captum's `TracInCPFast`: `TracInCP` by the last layer's weight, without its bias.

    Args:
        final_fc_layer: The last linear layer, or its name.
        vectorize: Accepted from Captum; the work is always vectorised. For the other arguments
            see `TracInCP`.
    """

    _literal = True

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
        kernel = AtCheckpoints(
            Activations(final_fc_layer, inputs=True), checkpoints, checkpoints_load_func
        )
        super().__init__(model, train_dataset, kernel, loss_fn, batch_size, test_loss_fn)
        self.final_fc_layer = self._network.module(final_fc_layer)


def _gradients(term: Any, descent: Features) -> Tensor:
    """The loss gradients times the term's rate, flattened as the parameters are."""
    parts = [
        descent.factors[name].shaped(parameter.shape).reshape(len(descent), -1)
        if name in descent.factors
        else parameter.new_zeros(len(descent), parameter.numel())
        for name, parameter in term.jacobian.parameters.items()
    ]
    return wide(torch.cat(parts, 1)) * (-term.weight * descent.scale[:, None])

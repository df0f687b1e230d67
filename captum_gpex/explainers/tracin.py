"""Captum's `TracInCP` and `TracInCPFast` on this package's engine."""

import copy
import os
from contextlib import suppress
from typing import Any, Self

import torch
from captum._utils.progress import progress
from captum.influence import TracInCPBase
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Term, alpha, fitted
from ..errors import InputError
from ..kernels import NTK, Features, Kernel
from ..kernels.base import AtCheckpoints, Sum
from ..kernels.last_layer import Activations
from ..problem import (
    Checkpoints,
    Layer,
    LoadFunction,
    LossFunction,
    Network,
    Problem,
    TrainSet,
    load_checkpoint,
    natural_order,
    read_batch,
    unbatched,
)
from ..tensors import wide
from .drop_in import DropIn, Gradient, modules_of, required


class _TracIn(DropIn, TracInCPBase):
    """`Σ_c η_c ∇L(x) · ∇L(x_i)` over checkpoints `c`."""

    checkpoints_load_func: LoadFunction = staticmethod(load_checkpoint)
    _checkpoints: list[Any] = []  # a loaded explainer has their weights in its kernel  # noqa: RUF012

    @property
    def checkpoints(self) -> list[Any]:
        """The checkpoints; file names are in natural order. Setting them discards the fit."""
        return self._checkpoints

    @checkpoints.setter
    def checkpoints(self, checkpoints: Checkpoints) -> None:
        try:
            entries = natural_order(checkpoints)
        except InputError as error:
            raise InputError(
                f"Invalid checkpoints provided for TracIn class: {checkpoints}! {error}"
            ) from None
        with self._lock:
            self._checkpoints, self._engine = entries, None
            self._versions: dict[str, str] = {}

    def self_influence(
        self,
        inputs: Any = None,
        show_progress: bool | None = False,
        outer_loop_by_checkpoints: bool = False,
    ) -> Tensor:
        """`Σ_c η_c ‖∇L(x_i)‖²`. The order of the loops shows only in the progress bars."""
        if not (show_progress and outer_loop_by_checkpoints and self._checkpoints):
            return self._self_influence(inputs, show_progress, "self influence")
        title = f"Using {self.get_name()} to compute self influence. Processing checkpoint"
        parts = [
            self._self_influence(inputs, True, "self influence", slice(place, place + 1))
            for place in progress(range(len(self._checkpoints)), title, mininterval=0)
        ]
        return torch.stack(parts).sum(0)

    def _sources(self) -> tuple:
        """A file counts with its size and time, so one that is written anew is read anew."""
        paths = [os.fspath(c) for c in self._checkpoints if isinstance(c, str | os.PathLike)]
        for path in paths:
            with suppress(OSError, ValueError):  # it is gone, or a name that only the loader knows
                self._versions[path] = f"{(stat := os.stat(path)).st_size} {stat.st_mtime_ns}"
        own = self.kernel, self.checkpoints_load_func, *self._checkpoints
        return *super()._sources(), *own, *(self._versions.get(path) for path in paths)

    def _build(self, problem: Problem) -> Engine:
        return Engine(problem, self._terms(problem))

    def _terms(self, problem: Problem) -> tuple[Term, ...]:
        kernel = self.kernel
        if self._checkpoints:
            kernel = AtCheckpoints(self._plain, self._checkpoints, self.checkpoints_load_func)
        return fitted(problem, kernel, Gradient())

    @classmethod
    def _blank(cls, *arguments: Any, **options: Any) -> Self:
        """`load` may be given other `checkpoints`, and their `checkpoints_load_func`."""
        own = {name: options.pop(name) for name in [*options] if name.startswith("checkpoints")}
        explainer = super()._blank(*arguments, **options)
        for name, value in own.items():
            setattr(explainer, name, value)
        return explainer


class TracInCP(_TracIn):
    """Captum's `TracInCP`, with its arguments and the scores of its per-example loop.

    Args:
        checkpoints: A folder, or a list of files or state dicts.
        checkpoints_load_func: Loads one into the model and returns its learning rate.
        layers: Names of the submodules whose parameters count.
        loss_fn: With any reduction. As in Captum, None means that the outputs are the loss. For
            batches that are mappings, it means the default loss.
        batch_size: The most examples in one pass; by default a loader's own. A pass of under
            16 MiB may hold more, and 1 or None leave it to the memory budget.
        test_loss_fn: The loss for queries, if it differs.
        sample_wise_grads_per_batch: Accepted from Captum. The fastest right route is always taken.
    """

    layer_modules: list[nn.Module] | None = None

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
        options: Any = {"loss_fn": loss_fn, "test_loss_fn": test_loss_fn, "batch_size": batch_size}
        super().__init__(model, train_dataset, kernel, **options)
        self.checkpoints, self.checkpoints_load_func = checkpoints, checkpoints_load_func
        self.layer_modules = modules_of(model, layers)
        self.sample_wise_grads_per_batch = sample_wise_grads_per_batch

    def compute_intermediate_quantities(self, inputs: Any, aggregate: bool = False) -> Tensor:
        """Each example's loss gradients at all checkpoints, times the rates, end to end."""
        return self._embeddings(required(inputs), alpha, _gradients, aggregate)

    def _given(self, inputs: Any) -> Any:
        """Where the outputs are the loss, the labels may be None."""
        if (
            self.test_loss_fn is None
            and isinstance(inputs, tuple)
            and inputs
            and inputs[-1] is None
        ):
            return *inputs[:-1], torch.zeros(len(read_batch(inputs)))
        return required(inputs)

    def _pose(self, layer: Layer | None = None, data: Any = None, **fields: Any) -> Problem:
        if self.loss_fn is None:
            first = TrainSet(unbatched(self.train_dataset)).read(torch.arange(1))
            fields |= {"loss_fn": _outputs} if first.inputs or self._format_1 else {}
        return super()._pose(**fields)


class TracInCPFast(_TracIn):
    """Captum's `TracInCPFast`: `TracInCP` by the last layer's weight, without its bias.

    Args:
        final_fc_layer: The last linear layer, or its name.
        vectorize: Accepted from Captum; the work is always vectorised. For the other arguments
            see `TracInCP`.
    """

    sample_wise_grads_per_batch, vectorize = True, False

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
        options: Any = {"loss_fn": loss_fn, "test_loss_fn": test_loss_fn, "batch_size": batch_size}
        super().__init__(model, train_dataset, kernel, **options)
        self.checkpoints, self.checkpoints_load_func = checkpoints, checkpoints_load_func
        self.final_fc_layer, self.vectorize = final_fc_layer, vectorize

    @property
    def final_fc_layer(self) -> nn.Module:
        """The layer whose weight counts. It may be set by name."""
        return Network(self.model, live=True).module(self._plain.layer)

    @final_fc_layer.setter
    def final_fc_layer(self, layer: Layer) -> None:
        try:
            name = Network(self.model, live=True).name(layer)
        except InputError as error:
            given = f'{type(layer).__name__}: "{layer}"'
            raise InputError(f"Invalid final_fc_layer {given} provided! {error}") from None
        self.kernel = _at_layer(self.kernel, name)

    def _pose(self, layer: Layer | None = None, data: Any = None, **fields: Any) -> Problem:
        return super()._pose(literal=True)

    def _terms(self, problem: Problem) -> tuple[Term, ...]:
        first, *rest = terms = super()._terms(problem)
        for term in rest:  # sizes are the same at all weights, and each sample takes a pass
            term.kernel.sample = first.kernel.sample
        return terms


def _outputs(outputs: Tensor, labels: Any) -> Tensor:
    return outputs


def _at_layer(kernel: Any, name: str) -> Kernel:
    if isinstance(kernel, Sum):
        return Sum([_at_layer(each, name) for each in kernel.kernels], kernel.factor, kernel.values)
    other = copy.copy(kernel)
    other.layer = name
    return other


def _gradients(term: Term, descent: Features) -> Tensor:
    """The loss gradients times the term's rate, flattened as the parameters are."""
    parts = [
        descent.factors[name].shaped(parameter.shape).reshape(len(descent), -1)
        if name in descent.factors
        else parameter.new_zeros(len(descent), parameter.numel())
        for name, parameter in term.kernel.jacobian.parameters.items()  # type: ignore[attr-defined]
    ]
    return wide(torch.cat(parts, 1)) * (-term.scale * descent.scale[:, None])

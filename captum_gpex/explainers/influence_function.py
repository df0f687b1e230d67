"""Captum's influence functions: gradients in the leading eigenspace of the true Hessian."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from captum.influence._core.influence_function import IntermediateQuantitiesInfluenceFunction
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from ..curvature.hessian import Hessian, krylov, leading
from ..engine import Engine, TopK, alpha, fitted, slope
from ..gradients import Dense, Features, Shapes, Trace
from ..kernels import NTK, Kernel
from ..kernels.base import Sum
from ..problem import (
    Batch,
    Layer,
    LoadFunction,
    LossFunction,
    Network,
    Problem,
    device_of,
    integer,
    load_checkpoint,
    read_checkpoint,
)
from ..tensors import wide
from .drop_in import DropIn, Gradient, gradient_rows, modules_of, required
from .progress import passes

_OVER_HESSIAN = "processing `hessian_dataset` batch"
_OVER_INPUTS = "compute inputs_dataset. Processing batch"


class Subspace(NTK):
    """`K(x, z) = J(x) Bᵀ B J(z)ᵀ` for a `basis` `B` (vectors, flattened parameters)."""

    def __init__(self, layers: Sequence[Layer] | None, basis: Tensor, frozen: bool = False) -> None:
        super().__init__(layers, frozen=frozen)
        self.basis = basis

    def bind(self, problem: Problem) -> Kernel:
        bound: Any = super().bind(problem)
        named = bound.jacobian.parameters
        parts = self.basis.to(bound.jacobian.like).split([p.numel() for p in named.values()], 1)
        shaped = (part.reshape(len(part), *p.shape) for part, p in zip(parts, named.values()))
        factors = {name: Dense(Dense(v).values.contiguous()) for name, v in zip(named, shaped)}
        bound._rows = Features(factors, wide(bound.jacobian.like.new_ones(len(self.basis))))
        return bound

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        def features(v: Tensor) -> Features:
            found = trace.features(v)
            unit = Features(found.factors, torch.ones_like(found.scale))
            values = self._rows.inner(unit).T.to(self.jacobian.like)  # type: ignore[attr-defined]
            return Features({"coordinates": Dense(values)}, found.scale)

        with self.jacobian.trace(batch) as trace:
            yield Trace(trace.outputs, features)

    @property
    def shapes(self) -> Shapes:
        return {"coordinates": (len(self.basis), 1)}

    combine, evaluate = Kernel.combine, Kernel.evaluate

    def example_bytes(self) -> int:
        with self.jacobian.trace(batch := self.context.probe.batch) as trace:
            return 2 * trace.features(torch.ones_like(trace.outputs)).nbytes // len(batch)

    def query_bytes(self) -> int:
        return 2 * len(self.basis) * self.basis.element_size()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"basis": self.basis}


class _InfluenceFunction(DropIn, IntermediateQuantitiesInfluenceFunction):
    """`∇L(x)ᵀ R Rᵀ ∇L(x_i)`, where `R Rᵀ` inverts the Hessian on its leading eigenspace."""

    _settings: tuple[str, ...] = ("projection_dim", "hessian_reg", "hessian_inverse_tol")
    _dense_title = "train_dataset. Processing batch"
    projection_dim: int | None
    hessian_reg: float
    hessian_inverse_tol: float

    def _begin(self, model: nn.Module, data: Dataset | DataLoader, given: dict[str, Any]) -> None:
        """The constructor, from its arguments by name. As in Captum, it settles `R` for good."""
        layers, load, shown = (
            given["layers"],
            given["checkpoints_load_func"],
            given["show_progress"],
        )
        common = {name: given[name] for name in ("loss_fn", "test_loss_fn", "batch_size", "seed")}
        tangent = NTK(layers, frozen=layers is not None)
        DropIn.__init__(self, model, data, tangent, **common)
        kept = *self._settings, "checkpoint", "checkpoints_load_func", "sample_wise_grads_per_batch"
        for name in kept:
            setattr(self, name, given[name])
        if self.projection_dim is not None:
            integer("projection_dim", self.projection_dim)
        self.layer_modules, self.model_device = modules_of(model, layers), device_of(model)
        self._home = torch.device("cpu") if given["projection_on_cpu"] else self.model_device
        other = given["hessian_dataset"]
        self.hessian_dataloader = self._loader(data if other is None else other)
        with self._session() as problem:
            rated = load if load is load_checkpoint else lambda *both: (load(*both), 1.0)[1]
            weights, _ = read_checkpoint(model, given["checkpoint"], rated)
            weights = {name: value.clone() for name, value in weights.items()}
            at = (problem if other is None else self._pose(data=other)).at(weights)
            # The graph of a gradient is about twice that of the outputs.
            at = at.limited(6 * at.probe.activation_bytes)
            names = at.network.parameter_names(tangent.layers, tangent.frozen)
            bar = partial(passes, _OVER_HESSIAN, self.hessian_dataloader, at.train.batch_size)
            with at.network.tracking(names):
                basis = self._basis(Hessian(at, names, bar if shown else iter), shown)
            kernel = Subspace(tangent.layers, basis.to(self._home), tangent.frozen)
            self.kernel = Sum([kernel], 1.0, weights)
            self._fitted(problem)
            at.train.workers.release()

    def influence(
        self,
        inputs: Any,
        k: int | None = None,
        proponents: bool = True,
        show_progress: bool | None = False,
        aggregate: bool = False,
        **options: Any,
    ) -> Tensor | TopK:
        """As `Explainer.influence`, with Captum's progress bars."""
        with self._progress(show_progress and k is None, _OVER_INPUTS, required(inputs)):
            return super().influence(inputs, k, proponents, show_progress, aggregate, **options)

    def self_influence(
        self, inputs_dataset: Any = None, show_progress: bool | None = False
    ) -> Tensor:
        """`‖Rᵀ∇L(x_i)‖²` for these examples, by default the training set."""
        return self._self_influence(inputs_dataset, show_progress, "inputs_dataset")

    def compute_intermediate_quantities(
        self,
        inputs_dataset: Any,
        aggregate: bool = False,
        show_progress: bool = False,
        return_on_cpu: bool = True,
        test: bool = False,
    ) -> Tensor:
        """`Rᵀ∇L(x)` for each example or their sum; with `test`, under `test_loss_fn`."""
        direction = slope if test else alpha
        with self._progress(show_progress, _OVER_INPUTS, required(inputs_dataset)):
            found = self._embeddings(inputs_dataset, direction, gradient_rows, aggregate)
        return found.cpu() if return_on_cpu else found

    @abstractmethod
    def _basis(self, hessian: Hessian, shown: bool) -> Tensor:
        """`Rᵀ`."""

    def _roots(self, matrix: Tensor) -> Tensor:
        """The leading eigenvectors as rows, each over the root of its eigenvalue."""
        limits = self.projection_dim, self.hessian_reg, self.hessian_inverse_tol
        values, vectors = leading(matrix, *limits)
        return (vectors * values.rsqrt()).T

    def _build(self, problem: Problem) -> Engine:
        return Engine(problem, fitted(problem, self.kernel, Gradient()))


class NaiveInfluenceFunction(_InfluenceFunction):
    """Captum's `NaiveInfluenceFunction`, which forms the Hessian of the summed loss.

    Args:
        checkpoint: The weights to explain: a file or a state dict.
        hessian_dataset: The examples whose Hessian it is; by default the training set.
        projection_dim: How many of the largest eigenvalues are kept; None keeps all.
        seed: Accepted from Captum; nothing is drawn.
        hessian_reg: Is added to each eigenvalue.
        hessian_inverse_tol: Eigenvalues that then do not exceed this are left out.
        projection_on_cpu: Whether `R` is on the CPU.
        show_progress: Draw a bar for the Hessian. For the other arguments see `TracInCP`.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        checkpoint: Any,
        checkpoints_load_func: LoadFunction = load_checkpoint,
        layers: list[str] | None = None,
        loss_fn: LossFunction | None = None,
        batch_size: int | None = 1,
        hessian_dataset: Dataset | DataLoader | None = None,
        test_loss_fn: LossFunction | None = None,
        sample_wise_grads_per_batch: bool = False,
        projection_dim: int | None = 50,
        seed: int = 42,
        hessian_reg: float = 1e-6,
        hessian_inverse_tol: float = 1e-5,
        projection_on_cpu: bool = True,
        show_progress: bool = False,
    ) -> None:
        self._begin(model, train_dataset, locals())

    @property
    def R(self) -> Tensor:
        """(parameters, at most `projection_dim`)."""
        return self._plain.basis.T

    def _basis(self, hessian: Hessian, shown: bool) -> Tensor:
        return self._roots(hessian.dense()).to(hessian.like)


class ArnoldiInfluenceFunction(_InfluenceFunction):
    """Captum's `ArnoldiInfluenceFunction`, which finds the eigenspace from products alone.

    Args:
        seed: Gives the start that Captum draws from the same seed on a CPU.
        arnoldi_dim: The most steps. Each holds one more vector of the parameters' size.
        arnoldi_tol: It stops at a new direction that is shorter than this.
        projection_on_cpu: Whether those vectors, and `R`, are on the CPU. For the other arguments
            see `NaiveInfluenceFunction`.
    """

    _settings = (*_InfluenceFunction._settings, "arnoldi_dim", "arnoldi_tol")
    arnoldi_dim: int
    arnoldi_tol: float

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        checkpoint: Any,
        checkpoints_load_func: LoadFunction = load_checkpoint,
        layers: list[str] | None = None,
        loss_fn: LossFunction | None = None,
        batch_size: int | None = 1,
        hessian_dataset: Dataset | DataLoader | None = None,
        test_loss_fn: LossFunction | None = None,
        sample_wise_grads_per_batch: bool = False,
        projection_dim: int | None = 50,
        seed: int = 0,
        arnoldi_dim: int = 200,
        arnoldi_tol: float = 0.1,
        hessian_reg: float = 1e-3,
        hessian_inverse_tol: float = 1e-4,
        projection_on_cpu: bool = True,
        show_progress: bool = False,
    ) -> None:
        integer("arnoldi_dim", arnoldi_dim)
        self._begin(model, train_dataset, locals())

    @property
    def R(self) -> list[tuple[Tensor, ...]]:
        """Its columns, each as one tensor for every parameter."""
        kernel, network = self._plain, Network(self.model, live=True)
        shapes = [
            network.named[n].shape for n in network.parameter_names(kernel.layers, kernel.frozen)
        ]
        sizes = [shape.numel() for shape in shapes]
        return [tuple(map(Tensor.reshape, row.split(sizes), shapes)) for row in kernel.basis]

    def _basis(self, hessian: Hessian, shown: bool) -> Tensor:
        bar = partial(tqdm, desc="Running Arnoldi Iteration for step") if shown else iter
        limits = self.arnoldi_dim, self.arnoldi_tol, self.seed
        basis, matrix = krylov(hessian, *limits, hessian.like.to(self._home), bar)
        return self._roots(matrix).to(basis) @ basis

"""What Captum's gradient classes share here: its attributes, its errors and its progress bars."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Queries, Site, Term, TopK, summed
from ..engine.term import Direction
from ..errors import InputError
from ..gradients import Features
from ..kernels.base import Kernel, Sum
from ..problem import Layer, LossFunction, Network, Problem, broadcasting, integer, unbatched
from .base import Explainer
from .progress import Bar, batch_count, watched

_SMALL_PASS_BYTES = 2**24


class AssertedError(InputError, AssertionError):
    """Bad input, where Captum's classes fail an assertion."""


@dataclass(frozen=True, eq=False)
class Gradient(Importance):
    """Minus the loss gradient at the term's own weights, for queries too."""

    is_mean = False

    def alpha(self, at: Site) -> Tensor:
        return at.descent()

    def slope(self, at: Site) -> Tensor:
        return at.slope()

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return (both := at.descent()), both


class DropIn(Explainer):
    """An explainer that, like Captum's, follows its attributes, its model and its data."""

    sample_wise_grads_per_batch = False
    _dense_title = "influence for training batches"
    _bars: tuple[tuple[Bar, slice, bool], ...] = ()  # those that the present call shows
    _fitted_to: tuple = ()

    def __init__(self, model: nn.Module, data: Any, kernel: Kernel, **options: Any) -> None:
        super().__init__(model, unbatched(data), kernel, **options)
        self.train_dataset = data

    @property
    def test_loss_fn(self) -> LossFunction | None:
        """The loss of a query; by default `loss_fn`."""
        return self.loss_fn if self._test_loss_fn is None else self._test_loss_fn

    @test_loss_fn.setter
    def test_loss_fn(self, loss_fn: LossFunction | None) -> None:
        self._test_loss_fn = loss_fn

    @property
    def train_dataloader(self) -> DataLoader:
        """The training set, as a loader."""
        return self._loader(self.train_dataset)

    @train_dataloader.setter
    def train_dataloader(self, loader: DataLoader) -> None:
        self.train_dataset = loader

    @property
    def train_dataloader_len(self) -> int | None:
        """Its number of batches, if it has one."""
        return batch_count(self.train_dataloader)

    @property
    def reduction_type(self) -> str:
        """The reduction that Captum takes `loss_fn` to have. No score depends on it."""
        return self._reduction(self.loss_fn)

    @property
    def test_reduction_type(self) -> str:
        """The same for `test_loss_fn`."""
        return self._reduction(self.test_loss_fn)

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
        title = f"compute {self._dense_title}"
        if k is not None:
            kind = "proponents" if proponents else "opponents"
            title = f"perform computation for getting {kind}. Processing training batches"
        with self._progress(show_progress, title):
            return super().influence(
                self._given(inputs), k, proponents, False, aggregate, **options
            )

    def update(self, *arguments: Any, **options: Any) -> Self:
        """As `Explainer.update`."""
        with self._lock:
            super().update(*arguments, **options)
            self._fitted_to = self._sources()
        return self

    def _influence(self, inputs: Any, show_progress: bool = False) -> Any:
        return self.influence(inputs, None, True, show_progress)

    def _get_k_most_influential(
        self, inputs: Any, k: int = 5, proponents: bool = True, show_progress: bool = False
    ) -> Any:
        return self.influence(inputs, k, proponents, show_progress)

    def _given(self, inputs: Any) -> Any:
        return required(inputs)

    def _self_influence(
        self, inputs: Any, shown: bool | None, title: str, terms: slice = slice(None)
    ) -> Tensor:
        with self._progress(shown, f"compute {title}. Processing batch", inputs, terms):
            return super().self_influence(None if inputs is None else self._given(inputs), False)

    def _embeddings(
        self,
        inputs: Any,
        direction: Direction,
        rows: Callable[[Term, Features], Tensor],
        aggregate: bool = False,
    ) -> Tensor:
        """`rows` of the inputs' features under each term, end to end. None is the training set."""
        with self._session() as problem:
            engine = self._fitted(problem)
            if inputs is None:
                positions: list[Tensor] = []
                blocks: Any = (positions.append(at) or block for at, block in engine.store)  # type: ignore[func-returns-value]
            else:
                queries = Queries(problem, self._given(inputs), labelled=True)
                width = sum(math.prod(s) for t in engine.terms for s in t.kernel.shapes.values())
                size = (1 if aggregate else queries.count) * width * engine.dtype.itemsize
                problem.budget.require(size, "The gradients", "Pass fewer inputs")
                blocks = map(engine.embedding(direction), engine.batches(queries))
            parts = [
                torch.cat([each.to(engine.dtype) for each in map(rows, engine.terms, block)], 1)
                for block in ([summed(blocks)] if aggregate else blocks)
            ]
            if inputs is None:
                ordered = torch.cat(parts)[torch.cat(positions).argsort()]
                return engine.train.indexed(engine.train.gather(ordered).T).T
            return torch.cat(parts)

    @contextmanager
    def _progress(
        self, shown: bool | None, title: str, inputs: Any = None, terms: slice = slice(None)
    ) -> Iterator[None]:
        """A bar over `inputs` or the training set, for a call that uses these `terms`."""
        if not shown:
            yield
            return
        counted = self.train_dataloader if inputs is None else inputs
        with self._lock, Bar(f"Using {self.get_name()} to {title}", counted) as bar:
            self._bars += ((bar, terms, inputs is not None),)
            try:
                yield
            finally:
                self._bars = self._bars[:-1]

    def _sources(self) -> tuple:
        """The attributes that a fit depends on."""
        losses = self.loss_fn, self._test_loss_fn
        return self.model, self.train_dataset, *losses, self.memory_budget, self.distributed

    @contextmanager
    def _session(
        self, show_progress: bool | None = False, thorough: bool = False, renew: bool = False
    ) -> Iterator[Problem]:
        with self._lock, ExitStack() as stack:
            stack.callback(broadcasting.reset, broadcasting.set(True))
            now = self._sources()
            if len(now) != len(self._fitted_to) or not all(map(_same, now, self._fitted_to)):
                self._engine = None
            with super()._session(bool(show_progress), thorough, renew=True) as problem:
                yield problem

    def _fitted(self, problem: Problem, *_: Any) -> Engine:
        """With no trial of the queries, which come before any pass over the training set."""
        if self._engine is None:
            self._fitted_to = self._sources()
        engine = super()._fitted(problem)
        for shown in self._bars:
            engine = watched(engine, *shown)
        return engine

    def _pose(self, layer: Layer | None = None, data: Any = None, **fields: Any) -> Problem:
        """The problem, on other `data` if there is any."""
        data, plain = self.train_dataset if data is None else data, copy.copy(self)
        plain.train_dataset, plain.batch_size = unbatched(data), None
        problem = Explainer._pose(plain, test_loss_fn=self._test_loss_fn, **fields)
        size = pass_size(data, self.batch_size, 3 * problem.probe.activation_bytes)
        return replace(problem, train=problem.train.sized(size))

    @property
    def _plain(self) -> Any:
        """The kernel, without the weights that it is taken at."""
        kernel = self.kernel
        while isinstance(kernel, Sum):
            kernel = kernel.kernels[0]
        return kernel

    @classmethod
    def _blank(cls, model: nn.Module, data: Any, *rest: Any, **options: Any) -> Self:
        explainer = super()._blank(model, unbatched(data), *rest, **options)
        explainer.train_dataset = data
        explainer._fitted_to = explainer._sources()
        return explainer

    def _loader(self, data: Dataset | DataLoader) -> DataLoader:
        return data if isinstance(data, DataLoader) else DataLoader(data, self.batch_size or 1)

    def _reduction(self, loss_fn: LossFunction | None) -> str:
        summing = loss_fn is None or self.sample_wise_grads_per_batch
        return getattr(loss_fn, "reduction", "sum" if summing else "none")


def required(inputs: Any) -> Any:
    """The inputs of a call, which must be there."""
    if inputs is None:
        raise AssertedError(
            "`inputs` argument is required. Pass a labelled batch, or call `self_influence` to "
            "score the training set on itself."
        )
    return inputs


def pass_size(data: Dataset | DataLoader, batch_size: int | None, example_bytes: int) -> int:
    """The most examples in a pass, from Captum's `batch_size` or a loader's.

    That size is there to save memory and changes no score. So Captum's default of one sets no
    limit, and no pass is kept so small that the calls would cost more than the work.
    """
    if batch_size in (1, None):
        batch_size = data.batch_size if isinstance(data, DataLoader) else None
    if batch_size in (1, None):
        return 2**62
    return max(integer("batch_size", batch_size), _SMALL_PASS_BYTES // max(1, example_bytes))


def modules_of(model: nn.Module, layers: list[str] | None) -> list[nn.Module] | None:
    """Captum's `layer_modules`."""
    if layers is None:
        return None
    if not layers:
        raise AssertedError("`layers` cannot be empty! Name some submodules, or pass None for all.")
    network = Network(model, live=True)
    names = [layers] if isinstance(layers, str | nn.Module) else layers
    return [network.module(name) for name in names if name not in network.named]


def gradient_rows(term: Term, descent: Features) -> Tensor:
    """The loss gradients, where the features are a single factor of their negatives."""
    return descent.flatten(descent.shapes) * -math.sqrt(term.scale)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is str and a == b)

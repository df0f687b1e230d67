"""The base of every explainer: `score(x, i) = s(x)ᵀ K(x, x_i) α_i`, at any size."""

import copy
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from captum.influence import DataInfluence
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import (
    Engine,
    Groups,
    Index,
    Queries,
    Target,
    Targets,
    TopK,
    breakdown,
    described,
    drop_large_fits,
    index_folder,
    kept_in,
    nearest,
    ranking,
    slope,
)
from ..errors import InputError, StaleError
from ..kernels import Kernel, as_kernel
from ..problem import (
    Batch,
    Budget,
    Layer,
    LossFunction,
    Network,
    Problem,
    TrainSet,
    device_of,
    integer,
    isolated,
    keys_of,
    pose,
    require_whole,
    state_of,
    unwrap,
)
from ..storage import archive
from ..storage.digest import digest
from ..tensors import close, precise
from .memory import halving
from .updating import carried, moved


class Explainer(DataInfluence):
    """A global importance `α` times a kernel `K`. Threads may share one; their calls take turns.

    Args:
        model: Explained as in evaluation mode, through a private twin; it is never changed.
        train_dataset: A `Dataset`, or a `DataLoader` whose collation and workers are then used.
            Index `i` always means `dataset[i]`. Examples that its sampler never gives score zero.
        kernel: "last_layer", "ntk", "influence" or a `Kernel`.
        loss_fn: The training loss, `loss_fn(outputs, labels)`, with any reduction. By default
            the model's own, or else cross-entropy, binary cross-entropy or mean squared error, as
            the labels say.
        test_loss_fn: The loss of a query in `influence`, if it differs.
        batch_size: The most examples in one pass; by default 256, or 2,048 of a `TensorDataset`.
            The memory budget may lower it. It changes no score.
        seed: Seeds whatever fitting samples.
        memory_budget: Bytes for batches, queries and kept features. By default 4 GiB, or
            half of the free memory of a GPU.
        distributed: Shard the training set over the ranks of `torch.distributed`. Every rank
            must then make the same calls, and gets the whole result.
    """

    _settings: tuple[str, ...] = ()  # the subclass's attributes that `save` keeps and `repr` shows
    _engine: Engine | None = None
    _whole = False  # whether examples count that the loader's sampler leaves out
    _channels, _format_1 = True, False  # as in `Problem`

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        kernel: Kernel | str,
        *,
        loss_fn: LossFunction | None = None,
        test_loss_fn: LossFunction | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        memory_budget: float | None = None,
        distributed: bool = False,
    ) -> None:
        self.model, self.train_dataset, self.kernel = model, train_dataset, as_kernel(kernel)
        self.loss_fn, self.test_loss_fn = loss_fn, test_loss_fn
        self.batch_size, self.seed, self.distributed = batch_size, seed, distributed
        self.memory_budget, self._lock, self._halvings = memory_budget, threading.RLock(), [0]
        require_whole(unwrap(model))
        TrainSet(train_dataset, batch_size, distributed, whole=True)  # these check their arguments
        Budget(memory_budget, device_of(unwrap(model)))

    @halving
    def fit(self, show_progress: bool | None = None) -> Self:
        """Does the work that needs no query, and keeps the training features that fit the budget.

        The first query calls this by itself. Call it again after the model or the data change.
        """
        with self._session(show_progress, thorough=True, renew=True) as problem:
            self._fitted(problem).store.fill()
        return self

    @halving
    def influence(
        self,
        inputs: Any,
        k: int | None = None,
        proponents: bool = True,
        show_progress: bool | None = None,
        aggregate: bool = False,
        *,
        groups: Any = None,
    ) -> Tensor | TopK:
        """How much each training example lowers each query's loss.

        Args:
            inputs: A labelled batch, `(*features, labels)` or a mapping, or a `DataLoader`.
            k: Return only each query's top `k`, in memory that does not grow with the data.
            proponents: With `k`: the most positive scores, or if False the most negative.
            show_progress: Draw a bar for each pass. By default once the call takes a few seconds.
            aggregate: Sum over the queries, as if they were one.
            groups: An id for each training example. Scores are summed over those that share one,
                and the result's columns and indices follow the distinct ids in sorted order.

        Returns:
            Scores (queries, training examples), or `(indices, influence_scores)` (queries, k).
        """
        with self._session(show_progress) as problem:
            queries = Queries(problem, inputs, labelled=True)
            groups = None if groups is None else Groups.of(groups, problem.train)
            ranking.require_room(problem, 1 if aggregate else queries.count, k, groups)
            engine = self._fitted(
                problem, queries, None if problem.network.layer else problem.slope
            )
            return engine.answer(queries, slope, k, proponents, aggregate, groups)

    @halving
    def attribute(
        self,
        inputs: Any,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        contrast: Target = None,
        k: int | None = None,
        proponents: bool = True,
        show_progress: bool | None = None,
    ) -> Tensor | TopK:
        """How much each training example raises one output for each query.

        Args:
            inputs: A tensor, a tuple of them or a mapping, without labels; or a `DataLoader`.
            target: The output, for all queries or for each. By default the largest. For a language
                model `(position, token)`, where −1 is each row's last real token and the default.
            additional_forward_args: Passed to the model after `inputs`.
            contrast: Explain `target` minus this output: why cat rather than dog.
            k, proponents, show_progress: As in `influence`, and so is the result.
        """
        with self._session(show_progress) as problem:
            queries = Queries(problem, inputs, False, additional_forward_args)
            ranking.require_room(problem, queries.count, k)
            wanted = Targets(problem.network, target, queries.count)
            rival = Targets(problem.network, contrast, queries.count, "contrast")

            def direction(batch: Batch, outputs: Tensor) -> Tensor:
                s = wanted.one_hot(batch, outputs)
                return s if contrast is None else s - rival.one_hot(batch, outputs)

            return self._fitted(problem, queries, direction).answer(
                queries, lambda at: direction(at.batch, at.final.outputs), k, proponents
            )

    @halving
    def self_influence(self, inputs: Any = None, show_progress: bool | None = None) -> Tensor:
        """Each training example's `influence` on itself. High values point at wrong labels.

        Args:
            inputs: Labelled examples to score in place of the training set. Where an explainer's
                importance is not defined for them, or reads no labels, `−L′ / n` stands in.
            show_progress: Draw a bar for the pass.
        """
        with self._session(show_progress) as problem:
            given = None if inputs is None else Queries(problem, inputs, labelled=True)
            if problem.reads_labels and not problem.probe.batch.labelled:
                problem.probe.batch.require_labels()
            engine, train = self._fitted(problem), problem.train
            batches = engine.batches(given) if given else engine.train.batches(task="Scoring")
            values = torch.cat([engine.own(batch) for batch in batches])
            return values if given else train.indexed(train.gather(values))

    @halving
    def breakdown(self, inputs: Any, indices: Any, by: str = "token") -> Tensor | dict[str, Tensor]:
        """Where in the training examples `indices` (queries, k) their `influence` arises.

        Args:
            inputs: As in `influence`.
            by: "token" gives (queries, k, positions): the part of each example's gradient that
                arises at each position of its input, an encoder's before a decoder's, and zeros
                after its end. "layer" gives (queries, k) for each layer's name. Either sums to the
                scores, as they are without an index.
        """
        if by not in ("token", "layer"):
            raise InputError(f'by is {by!r}; expected "token" or "layer".')
        with self._session() as problem:
            queries = Queries(problem, inputs, labelled=True)
            indices = breakdown.read_indices(indices, queries.count, len(problem.train.dataset))
            if by == "token":
                breakdown.require_positions(problem.network, problem.probe.batch)
            split = breakdown.by_token if by == "token" else breakdown.by_layer
            return split(self._fitted(problem), queries, indices)

    @halving
    def neighbors(self, inputs: Any, k: int = 10, target: Target = None) -> TopK:
        """The training examples most like each query under the kernel alone.

        The similarity is `K(x, z) / √(K(x, x) K(z, z))` for one output: 1 at most.

        Args:
            inputs: As in `attribute`.
            k: How many to return.
            target: As in `attribute`.
        """
        with self._session() as problem:
            queries = Queries(problem, inputs, labelled=False)
            wanted = Targets(problem.network, target, queries.count)
            ranking.require_room(problem, queries.count, k)
            engine = self._fitted(problem, queries, wanted.one_hot)
            found = self._neighbors(engine, queries, wanted, k or len(problem.train))
            return ranking.indexed(found, problem.train)

    @halving
    def use_index(
        self,
        path: str | PathLike,
        rank: int = 64,
        show_progress: bool | None = None,
        *,
        autocast: torch.dtype | None = None,
    ) -> Self:
        """Answers `influence` and `attribute` from projected features on disk.

        Queries then run no pass over the training set. With `k`, the index's best candidates are
        scored again exactly. Other scores are unbiased estimates, better at a higher `rank`.

        Args:
            path: A folder. What it holds for this explainer is reused, and the rest is computed.
            rank: Each parameter's gradient is projected to at most `rank` × `rank` numbers.
            show_progress: As in `influence`.
            autocast: Such as `torch.bfloat16`, for a quicker build on a GPU. Queries and their
                candidates still run in full precision.
        """
        rank = integer("rank", rank)
        with self._session(show_progress, thorough=True) as problem:
            folder = index_folder(path)
            if self._engine is None:
                own = self._stamp[0], self.seed, self.memory_budget, self._loss_samples(problem)
                with kept_in(folder, [*own, keys := keys_of(problem.train)]):
                    self._fitted(problem).keys = keys
            engine: Any = self._engine
            engine.source = engine.index = Index(folder, rank, self._stamp[0], autocast, engine)
            drop_large_fits(folder)
        return self

    @halving
    def update(
        self, train_dataset: Dataset | DataLoader, show_progress: bool | None = None
    ) -> Self:
        """Moves to a training set with examples added, removed, reordered or relabelled.

        The kernel's fit stays, and only the changed examples' features are computed. A data set
        without a loader gets the collator that the old one had.
        """
        with self._lock, isolated(device_of(self.model), show_progress):
            if self._engine is None:
                with self._session(show_progress) as problem:
                    self._fitted(problem)
            old: Any = self._engine
            if self._model_stamp() != self._stamp:
                raise StaleError(
                    "The model changed after `fit`, so nothing can stay. Call `fit()`."
                )
            other = copy.copy(self)  # an error leaves this explainer as it was
            other.train_dataset = old.train.like(train_dataset)
            problem = other._pose()
            try:
                other._engine = moved(old, problem, other._updated)
            finally:
                problem.train.workers.release()
            self.__dict__.update(vars(other), _lock=self._lock)
        return self

    def save(self, path: str | PathLike) -> None:
        """Writes the fitted state as safetensors, atomically. `captum_gpex.load` reads it."""
        with self._session(thorough=True) as problem:
            archive.write(path, self._description(self._fitted(problem)))

    def __repr__(self) -> str:
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in self._settings)
        return f"{type(self).__name__}(kernel={self.kernel!r}{settings}{self._loss_name()})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    @abstractmethod
    def _build(self, problem: Problem) -> Engine:
        """Fits the terms, and raises for what a few examples show before any long work."""

    def _pose(self, layer: Layer | None = None, **fields: Any) -> Problem:
        """The problem, from the attributes as they are now."""
        kind = fields.pop("network", Network)
        train = TrainSet(self.train_dataset, self.batch_size, self.distributed, self._whole)
        train.halvings = self._halvings
        fields = {"loss_fn": self.loss_fn, "test_loss_fn": self.test_loss_fn} | fields
        fields |= {"channels": self._channels, "format_1": self._format_1}
        budget = Budget(self.memory_budget, device_of(self.model))
        posed: Any = partial(pose, train=train, budget=budget, seed=self.seed, **fields)
        if (network := kind(self.model, layer)).singles:
            with suppress(RuntimeError):  # the model casts to half precision by itself
                return posed(network)
            network = kind(self.model, layer, singles={})
        return posed(network)

    def _updated(self, old: Engine, new: Engine, places: Tensor) -> Engine:
        """This explainer's `updating.Carry`."""
        return carried(old, new, places)

    def _model_stamp(self) -> tuple:
        return digest([*state_of(self.model).values()]), device_of(self.model)

    def _loss_name(self) -> str:
        """For `repr`: the training loss, once a fit has settled it."""
        problem = self._engine and self._engine.problem
        while problem and problem.origin:
            problem = problem.origin
        objective = problem and vars(problem).get("objective")
        return f", loss={objective.loss.name}" if objective else ""

    def _neighbors(self, engine: Engine, queries: Queries, targets: Targets, k: int) -> TopK:
        return nearest(engine, queries, targets, k)

    @contextmanager
    def _session(
        self, show_progress: bool | None = None, thorough: bool = False, renew: bool = False
    ) -> Iterator[Problem]:
        """Every public call runs inside this. It checks at once; `_fitted` does the long work.

        Args:
            thorough: Read all of the data again to see whether it changed, not just some.
            renew: After a change, fit anew rather than refuse.
        """
        with self._lock, isolated(device_of(self.model), show_progress):
            stamp = self._model_stamp()
            if self._engine is not None and not self._is_current(self._engine, stamp, thorough):
                if not renew:
                    raise StaleError(
                        "The model or the training data changed after `fit`; expected them as "
                        "they were. Call `fit()` again, `update` with the data, or put them back."
                    )
                self._engine = None
            problem = self._pose() if self._engine is None else self._engine.problem
            self._stamp: tuple = stamp
            try:
                yield problem
            finally:
                problem.train.workers.release()

    def _is_current(self, engine: Engine, stamp: tuple, thorough: bool) -> bool:
        network, probe = engine.problem.network, engine.problem.probe
        same = stamp == self._stamp and engine.train.is_unchanged(thorough)
        if not (same and thorough):
            return same
        now = network.at({})  # an adapter may have been switched off, or a layer frozen
        return now.trainable == network.trainable and close(now(probe.batch), probe.outputs)

    def _fitted(
        self,
        problem: Problem,
        queries: Queries | None = None,
        trial: Callable[[Batch, Tensor], Any] | None = None,
    ) -> Engine:
        """Fits once. Faults that `trial` finds in the first queries surface before that."""
        if self._engine is None:
            if queries is not None and trial is not None and queries.loader is None:
                first = next(queries.batches(min(8, problem.train.batch_size)))
                trial(first, problem.network(first))
            self._engine = self._build(problem)
        return self._engine

    def _description(self, engine: Engine) -> dict[str, Any]:
        """Everything that `load` needs, as JSON values and tensors."""
        return {
            "class": archive.class_name(self),
            "common": {key: getattr(self, key) for key in ("batch_size", "seed", "memory_budget")},
            "settings": {name: getattr(self, name) for name in self._settings},
            "terms": [described(term) for term in engine.terms],
            "losses": self._loss_samples(engine.problem),
            "model": self._stamp[0],
            "data": digest(engine.train.contents()),
            "whole": self._whole,
            "format_1": self._format_1,
        }

    def _loss_samples(self, problem: Problem) -> dict[str, Tensor]:
        """For each loss that the user gave, values by which to know it again."""
        batch, outputs = problem.probe.batch, precise(problem.probe.outputs) / 2
        if not batch.labelled or problem.network.layer is not None:
            return {}
        return {
            name: loss.per_example()(outputs, loss.labels(batch)).double()
            for name, loss in zip(("loss_fn", "test_loss_fn"), problem.probe.losses)
            if loss is not None and getattr(self, name) is not None
        }

    @classmethod
    def _blank(
        cls, model: nn.Module, data: Any, kernel: Any, settings: dict[str, Any], **options: Any
    ) -> Self:
        """An unfitted explainer from its `settings` and the base class's arguments."""
        explainer = cls.__new__(cls)
        Explainer.__init__(explainer, model, data, kernel, **options)
        explainer.__dict__.update({name: settings[name] for name in cls._settings})
        return explainer

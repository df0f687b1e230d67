"""The base of every explainer: `score(x, i) = s(x)ᵀ K(x, x_i) α_i`, at any size."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from captum.influence import DataInfluence
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import ranking
from ..engine.engine import Direction, Scorer, summed
from ..engine.index import ProjectedIndex
from ..engine.queries import Queries, Target, Targets
from ..engine.ranking import TopK
from ..errors import StaleError
from ..gradients.store import Store, Weak
from ..kernels import Kernel, as_kernel
from ..kernels.base import State
from ..problem.batch import Batch
from ..problem.budget import Budget
from ..problem.data import TrainSet
from ..problem.isolation import isolated
from ..problem.network import Layer, Network
from ..problem.per_example import LossFunction, PerExample
from ..problem.problem import Problem
from ..storage import archive
from ..tensors import at_least_single, require_finite, wide


class Explainer(DataInfluence):
    """A global importance `α` times a kernel `K`.

    Args:
        model: Explained as in evaluation mode, and left as it was.
        train_dataset: A `Dataset`, or a `DataLoader` whose collation and workers are then used.
            Index `i` always means `dataset[i]`.
        kernel: "last_layer", "ntk", "influence" or a `Kernel`.
        loss_fn: The training loss, `loss_fn(outputs, labels)`, with any reduction. By default
            cross-entropy, binary cross-entropy or mean squared error, as the labels say.
        batch_size: The most examples in one pass; by default 256, or 2,048 of a `TensorDataset`.
            The memory budget may lower it. It changes no score.
        seed: Seeds whatever fitting samples.
        memory_budget: Bytes for batches, queries and kept features. By default 4 GiB.
        distributed: Shard the training set over the ranks of `torch.distributed`. Every rank
            must then make the same calls, and gets the whole result.
    """

    _layer: Layer | None = None  # a submodule whose output is explained in place of the model's
    _local = False  # whether `α` comes from the outputs at each term's own weights
    _local_queries = False  # and `s` in `influence`
    _index: ProjectedIndex | None = None
    _saved: tuple[str, ...] = ()  # the subclass's attributes that `save` keeps and `repr` shows

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        kernel: Kernel | str,
        *,
        loss_fn: LossFunction | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        memory_budget: float | None = None,
        distributed: bool = False,
    ) -> None:
        self.model, self.train_dataset, self.kernel = model, train_dataset, as_kernel(kernel)
        self.loss_fn, self.batch_size, self.seed = loss_fn, batch_size, seed
        self.memory_budget, self.distributed = Budget(memory_budget).total, distributed
        self._train = TrainSet(train_dataset, batch_size, distributed)
        self._network = Network(model)
        self._fitted: tuple | None = None

    def fit(self, show_progress: bool = False) -> Self:
        """Does the work that needs no query, and keeps the training features that fit the budget.

        The first query calls this by itself. Call it again after the model's weights change.
        """
        if self._fitted != self._stamp():
            self._fitted = None
        with self._session(show_progress):
            self._prepare()
            self._store.fill()
        return self

    def influence(
        self,
        inputs: Any,
        k: int | None = None,
        proponents: bool = True,
        show_progress: bool = False,
        aggregate: bool = False,
    ) -> Tensor | TopK:
        """How much each training example lowers each query's loss.

        Args:
            inputs: A labelled batch, `(*features, labels)` or a mapping, or a `DataLoader`.
            k: Return only each query's top `k`, in memory that does not grow with the data.
            proponents: With `k`: the most positive scores, or if False the most negative.
            show_progress: Draw a bar for each pass.
            aggregate: Sum over the queries, as if they were one.

        Returns:
            Scores (queries, training examples), or `(indices, influence_scores)` (queries, k).
        """
        ranking.check_k(k)
        with self._session(show_progress):
            queries = Queries(self._context, inputs, labelled=True)
            return self._score(
                queries, self._test_descent, self._local_queries, k, proponents, aggregate
            )

    def attribute(
        self,
        inputs: Any,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        contrast: Target = None,
        k: int | None = None,
        proponents: bool = True,
        show_progress: bool = False,
    ) -> Tensor | TopK:
        """How much each training example raises one output for each query.

        Args:
            inputs: A tensor, a tuple of them or a mapping, without labels; or a `DataLoader`.
            target: The output, for all queries or for each. By default the largest.
            additional_forward_args: Passed to the model after `inputs`.
            contrast: Explain `target` minus this output: why cat rather than dog.
            k, proponents, show_progress: As in `influence`, and so is the result.
        """
        ranking.check_k(k)
        with self._session(show_progress):
            queries = Queries(self._context, inputs, False, additional_forward_args)
            wanted = Targets(target, queries.count)
            rival = Targets(contrast, queries.count, "contrast")

            def direction(term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
                s = wanted.one_hot(batch, outputs)
                return s if contrast is None else s - rival.one_hot(batch, outputs)

            return self._score(queries, direction, False, k, proponents)

    def self_influence(self, inputs: Any = None, show_progress: bool = False) -> Tensor:
        """Each training example's `influence` on itself. High values point at wrong labels.

        Args:
            inputs: Labelled examples to score in place of the training set. Where an explainer's
                importance is not defined for them, or reads no labels, `−L′ / n` stands in.
            show_progress: Draw a bar for the pass.
        """
        with self._session(show_progress):
            given = None if inputs is None else Queries(self._context, inputs, labelled=True)
            self._context.probe.require_labels()
            self._prepare()
            batches = self._train.batches(task="Scoring") if given is None else given.batches()
            what = f"the self-influence of {'query' if given else 'training example'} {{}}"
            values = torch.cat(
                [require_finite(self._self_influence(b), b.indices, what) for b in batches]
            )
            return (values if given else self._train.gather(values)).to(self._dtype)

    def neighbors(self, inputs: Any, k: int = 10, target: Target = None) -> TopK:
        """The training examples most like each query under the kernel alone.

        The similarity is `K(x, z) / √(K(x, x) K(z, z))` for one output: 1 at most.

        Args:
            inputs: As in `attribute`.
            k: How many to return.
            target: As in `attribute`.
        """
        ranking.check_k(k)
        with self._session():
            queries = Queries(self._context, inputs, labelled=False)
            wanted = Targets(target, queries.count)
            self._prepare(queries, lambda term, batch, outputs: wanted.one_hot(batch, outputs))
            return self._scorer.neighbors(queries, wanted, k or len(self._train))

    def use_index(self, path: str | PathLike, rank: int = 64, show_progress: bool = False) -> Self:
        """Answers `influence` and `attribute` from randomly projected features on disk.

        Queries then run no pass over a training set whose features exceed the budget. Scores
        become estimates: unbiased, with an error that falls as `rank` rises.

        Args:
            path: The index file. One that was written for this very fit is reused.
            rank: Each parameter's gradient is projected to at most `rank` × `rank` numbers.
            show_progress: Draw a bar while writing.
        """
        with self._session(show_progress):
            self._prepare()
            identity = archive.digest(self._description())
            self._index = ProjectedIndex(path, rank, identity, self._terms, self._store)
        return self

    def save(self, path: str | PathLike) -> None:
        """Writes the fitted state as safetensors, atomically. `captum_gpex.load` reads it."""
        with self._session():
            self._prepare()
            archive.write(path, self._description())

    def __repr__(self) -> str:
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in self._saved)
        return f"{type(self).__name__}(kernel={self.kernel!r}{settings})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the data counts its edits anew, so a copy of a valid fit takes a new stamp."""
        return vars(self) | {"_fitted": self._fitted == self._stamp()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._fitted = self._stamp() if state["_fitted"] else None

    # What a subclass defines.

    @abstractmethod
    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        """`α` for a batch of training examples."""

    def _check(self) -> None:
        """Raises for whatever a few examples show to be wrong, before any long work."""

    def _bind(self) -> list[Kernel]:
        """The kernel's terms."""
        return self.kernel.bind(self._context)

    def _complete(self) -> None:
        """May replace `self._terms` by ones that take long work to choose."""

    def _fit(self) -> State:
        """Returns what `_importance` needs, as `self._state`. The kernel is fitted by now."""
        return {}

    def _test_descent(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        """`s` in `influence`."""
        return self._context.descent(batch, outputs)

    def _self_influence(self, batch: Batch) -> Tensor:
        """`sᵀ K s / n` for a labelled batch."""
        return self._scorer.quadratic(batch, self._test_descent, self._local_queries) / len(
            self._train
        )

    # Fitting.

    @contextmanager
    def _session(self, show_progress: bool = False) -> Iterator[None]:
        """Every public call runs inside this. It checks at once; `_prepare` does the long work."""
        stamp = self._stamp()
        if self._fitted not in (None, stamp):
            raise StaleError(
                "The model's weights or device, or the training data, changed after `fit`; "
                "expected them as they were. Call `fit()` again, or put them back."
            )
        with isolated(self.model):
            if self._fitted is None:
                self._network = Network(self.model, self._layer)
                self._train = TrainSet(self.train_dataset, self.batch_size, self.distributed)
                budget = Budget(self.memory_budget)
                self._context = Problem(self._network, self._train, self.loss_fn, budget, self.seed)
                self._dtype, self._probed = at_least_single(self._context.outputs).dtype, stamp
                self._check()
                self._terms = self._bind()
            self._train.show_progress = show_progress
            yield

    def _stamp(self) -> tuple:
        device = next((parameter.device for parameter in self.model.parameters()), None)
        return self._network.fingerprint(), device, self._train.stamp()

    def _prepare(
        self,
        queries: Queries | None = None,
        direction: Direction | None = None,
        states: list[State] | None = None,
    ) -> None:
        """Fits once, or takes `states` from a file. Faults in the first queries surface first."""
        if self._fitted is not None:
            return
        if queries is not None and direction is not None and queries.loader is None:
            first = next(queries.batches(limit=8))
            direction(self._terms[0], first, self._network(first))
        if states is None:
            self._complete()
        for place, term in enumerate(self._terms):
            term.restore(term.fit() if states is None else states[place])
        self._context.limit_batch(sum(term.example_bytes() for term in self._terms))
        self._scorer = Scorer(self._context, self._terms, self._dtype)
        compute = partial(self._scorer.embed, direction=Weak(self._importance), local=self._local)
        self._store = Store(self._train, compute, self._context.budget, "Scoring")
        self._state = self._fit() if states is None else states[-1]
        self._index = None
        self._fitted = self._probed

    def _score(
        self,
        queries: Queries,
        direction: Direction,
        local: bool,
        k: int | None,
        proponents: bool,
        aggregate: bool = False,
    ) -> Tensor | TopK:
        self._require_room(1 if aggregate else queries.count, k)
        self._prepare(queries, direction)
        blocks = self._scorer.blocks(
            queries.batches, partial(self._scorer.embed, direction=direction, local=local), k
        )
        results, count = [], 0
        for block in [summed(blocks)] if aggregate else blocks:
            self._require_room(count := count + len(block[0]), k)
            block = self._scorer.prepared(block)
            if self._index is not None:
                block = [self._index.project(block)]
            results.append(self._scorer.score(block, self._index or self._store, k, proponents))
        return ranking.join(results)

    def _require_room(self, queries: int, k: int | None) -> None:
        columns = min(k or len(self._train), len(self._train))
        size = queries * columns * (self._dtype.itemsize + (0 if k is None else 8))
        remedy = "Pass `k=` for the top few only, or fewer queries at a time"
        self._context.budget.require(size, f"{queries:,} × {columns:,} scores", remedy)

    # Storage.

    def _description(self) -> dict[str, Any]:
        """Everything that `load` needs, as JSON values and tensors."""
        terms = [
            {
                "class": archive.class_name(t),
                "settings": t.settings(),
                "weight": t.weight,
                "checkpoint": dict(t.context.network.weights),
                "state": t.state,
            }
            for t in self._terms
        ]
        return {
            "class": archive.class_name(self),
            "common": {
                name: getattr(self, name) for name in ("batch_size", "seed", "memory_budget")
            },
            "settings": {name: getattr(self, name) for name in self._saved},
            "kernel": terms,
            "state": self._state,
            "losses": self._loss_samples(),
            "model": self._network.fingerprint(),
            "data": self._train.fingerprint(),
        }

    def _loss_samples(self) -> dict[str, Tensor]:
        """For each loss that the user gave, values by which to know it again."""
        probe, given = self._context.probe, {"loss_fn": self.loss_fn}
        given["test_loss_fn"] = getattr(self, "test_loss_fn", None)
        if probe.labels is None or self._layer is not None:
            return {}
        outputs = wide(self._context.outputs) / 2
        return {
            name: PerExample(loss_fn)(outputs, probe.labels.to(outputs.device))
            for name, loss_fn in given.items()
            if loss_fn is not None
        }

    @classmethod
    def _rebuild(
        cls, model: nn.Module, data: Dataset | DataLoader, settings: dict[str, Any], **options: Any
    ) -> Self:
        """An unfitted explainer from its saved `settings` and the base class's arguments."""
        explainer = cls.__new__(cls)
        Explainer.__init__(explainer, model, data, **options)
        for name in cls._saved:
            setattr(explainer, name, settings[name])
        return explainer

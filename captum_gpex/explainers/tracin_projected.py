"""Captum's `TracInCPFastRandProj`, and a nearest-neighbour search that needs no Annoy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from captum.influence._utils.nearest_neighbors import NearestNeighbors
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import TopK, alpha, slope
from ..gradients import Features, Outer, Trace
from ..kernels.last_layer import Activations
from ..problem import (
    Batch,
    Checkpoints,
    Layer,
    LoadFunction,
    LossFunction,
    integer,
    load_checkpoint,
)
from ..tensors import product, rows, seeded
from .drop_in import gradient_rows, required
from .tracin import TracInCPFast


class ExactNeighbors(NearestNeighbors):
    """The stored rows with the largest inner products, by trying them all."""

    def setup(self, data: Tensor) -> None:
        self.data = rows(data)

    def get_nearest_neighbors(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        best = product(rows(query), self.data).topk(min(k, len(self.data)))
        return best.indices, best.values


class ProjectedActivations(Activations):
    """`Activations`, with the output direction and `φ` each multiplied by a matrix."""

    def __init__(self, layer: Layer, inputs: bool, sides: list[Tensor]) -> None:
        super().__init__(layer, inputs)
        self.sides = sides

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        def projected(outer: Any) -> Outer:
            return Outer(*(t @ side.to(t) for t, side in zip(outer.tensors, self.sides)))

        def features(v: Tensor) -> Features:
            return trace.features(v).map(projected)

        with super().trace(batch) as trace:
            yield Trace(trace.outputs, features)

    def head_features(self, batch: Batch) -> Any:
        return None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"sides": self.sides}


class TracInCPFastRandProj(TracInCPFast):
    """Captum's `TracInCPFastRandProj`: `TracInCPFast`, fitted at once and optionally projected.

    Args:
        nearest_neighbors: Is set up with every training example's embedding, and finds the top
            `k`. By default they are found exactly, and the embeddings are never written out.
        projection_dim: The most numbers in an embedding for each checkpoint. None keeps them all.
        seed: Gives the projections that Captum draws from the same seed. For the other arguments
            see `TracInCPFast`.
    """

    _settings = ("projection_dim",)
    _search: NearestNeighbors | None = None
    _searched: Any = None  # the engine whose embeddings the search holds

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
        nearest_neighbors: NearestNeighbors | None = None,
        projection_dim: int | None = None,
        seed: int = 0,
    ) -> None:
        given = checkpoints, checkpoints_load_func, loss_fn, batch_size, test_loss_fn, vectorize
        super().__init__(model, final_fc_layer, train_dataset, *given)
        self.projection_dim, self.seed, self._search = projection_dim, seed, nearest_neighbors
        with self._session() as problem:
            if projection_dim is not None:
                (shape,) = self.kernel.bind(problem).shapes.values()
                if math.prod(shape) > integer("projection_dim", projection_dim):
                    sides = _projections(shape, projection_dim, seed, self.train_dataloader)
                    self.kernel = ProjectedActivations(self._plain.layer, True, sides)
            self._fitted(problem).store.fill()
        self._set_up()

    @property
    def projection_quantities(self) -> tuple[Tensor, ...] | None:
        """The matrices for the output gradients and for the layer's inputs, if there are any."""
        like = next(self.model.parameters())
        return tuple(side.to(like) for side in getattr(self._plain, "sides", ())) or None

    @property
    def src_intermediate_quantities(self) -> Tensor:
        """The training examples' embeddings."""
        return self._embeddings(None, alpha, gradient_rows)

    @property
    def nearest_neighbors(self) -> NearestNeighbors:
        """The search over those embeddings. Asking for the default one writes them out."""
        if self._search is None:
            self._search = ExactNeighbors()
        self._set_up()
        return self._search

    @nearest_neighbors.setter
    def nearest_neighbors(self, search: NearestNeighbors | None) -> None:
        self._search, self._searched = search, None

    def influence(
        self,
        inputs: Any = None,
        k: int | None = 5,
        proponents: bool = True,
        *more: Any,
        **options: Any,
    ) -> Tensor | TopK:
        """As `Explainer.influence`, but for the top five unless `k` is None."""
        if k is None or self._search is None or any(more) or any(options.values()):
            return super().influence(inputs, k, proponents, *more, **options)
        sign = 1 if proponents else -1
        with self._lock:
            queries = sign * self.compute_intermediate_quantities(inputs)
            indices, scores = self.nearest_neighbors.get_nearest_neighbors(queries, k)
        return TopK(indices, sign * scores)

    def self_influence(self, *_: Any, **__: Any) -> Tensor:
        """Not implemented, as in Captum."""
        raise NotImplementedError("Use `TracInCPFast`, whose self-influence is exact and as fast.")

    def compute_intermediate_quantities(self, inputs: Any) -> Tensor:
        """Embeddings under `test_loss_fn`, whose products with the training set's are scores."""
        return self._embeddings(required(inputs), slope, gradient_rows)

    def _set_up(self) -> None:
        if self._search is not None:
            with self._session() as problem:
                engine = self._fitted(problem)
            if self._searched is not engine:
                self._search.setup(self.src_intermediate_quantities)
                self._searched = engine


def _projections(shape: tuple[int, int], size: int, seed: int, loader: DataLoader) -> list[Tensor]:
    generator = seeded(seed)
    if loader.generator is None:  # Captum first starts the loader, which draws its workers' seed
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    widths = [min(math.isqrt(size), height) for height in shape]
    return [
        torch.normal(torch.zeros(height, width, device="cpu"), width**-0.5, generator=generator)
        for height, width in zip(shape, widths)
    ]

"""The combination that measures best, chosen for what the user has."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..curvature.spread import relative_scales
from ..errors import InputError
from ..explainers.base import Explainer
from ..explainers.tracking import check_tracker, require_tracker
from ..gradients.features import normalised
from ..kernels import Kernel
from ..kernels.base import State
from ..problem.batch import Batch
from ..problem.checkpoints import Checkpoints, list_checkpoints
from ..problem.problem import integer
from ..tensors import rows
from ..tracking.tracker import Tracker
from .members import Ensemble, Sources


def recommended(
    model: nn.Module,
    train_dataset: Dataset | DataLoader,
    tracker: Tracker | None = None,
    checkpoints: Checkpoints | None = None,
    *,
    replicas: int | None = None,
    **options: Any,
) -> Recommended:
    """The package's most accurate explainer, with nothing to tune. Its `repr` says what it chose.

    It sums tempered influence functions over the final weights, earlier ones from `tracker` or
    `checkpoints`, and replicas: copies of the model that it trains briefly on half of the data.

    Args:
        tracker: The `Tracker` that followed training.
        checkpoints: State dicts, files or a folder from training, earliest first.
        replicas: How many; by default from 12 for a small model down to 2 for a large one. Fewer
            are faster and less accurate.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """
    if tracker is not None and checkpoints is not None:
        raise InputError("Both `tracker` and `checkpoints` were given; pass one, best the tracker.")
    explainer = Recommended(model, train_dataset, "influence", **options)
    explainer._sources = Sources(
        None if tracker is None else require_tracker(tracker, len(explainer._train)),
        [] if checkpoints is None else list_checkpoints(checkpoints),
        None if replicas is None else integer("replicas", replicas, least=0),
    )
    return explainer


class Recommended(Explainer):
    """`Σ_c w_c s_cᵀ J_c(x) H_c⁻¹ J_c(x_i)ᵀ α_ci` over weights `c`, which `Ensemble` chooses.

    `w_c` is the term's share over the spread of its scores. `α_ci` is the tempered residual
    `r_ci = −L′(f_c(x_i) / T_c, y_i)` over `n`. For a classifier only its direction is kept, and its
    size is the same at all weights.

    `self_influence` is `Σ_c w_c r_ciᵀ K_c r_ci / n`. The final loss gradient, which is near zero
    for a memorised wrong label, does not enter it.
    """

    _saved = ("history", "_local")
    _local = True
    _sources: Sources | None = None  # None while a file is being loaded
    history: str

    def __repr__(self) -> str:
        with self._session():
            first: Any = self._terms[0]
        return (
            f"recommended(tempered target derivative × Influence({first.curvature!r}), summed over "
            f"the final weights and {self.history}; layers={first.layers or 'all'})"
        )

    def _check(self) -> None:
        self._context.descent(self._context.probe, self._context.outputs)
        if self._sources is not None and self._sources.tracker is not None:
            check_tracker(self._sources.tracker, self._context)

    def _bind(self) -> list[Kernel]:
        if self._sources is None:  # from a file; fitting it again starts from the model alone
            self._sources = Sources(None, [], None)
            return super()._bind()
        self._ensemble = Ensemble(self._context, self._sources)
        self.history = self._ensemble.summary
        return self._ensemble.term().bind(self._context)

    def _complete(self) -> None:
        self.kernel, sizes = self._ensemble.build()
        self._terms, self.history = super()._bind(), self._ensemble.summary
        del self._ensemble
        self._state = {} if self._context.loss.link is None else {"sizes": sizes}

    def _fit(self) -> State:
        def unit(term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
            return normalised(self._test_descent(term, batch, outputs))[0]

        queries = partial(self._scorer.embed, direction=unit)
        examples = partial(self._scorer.embed, direction=self._importance, local=self._local)
        solvers = [term.precondition for term in self._terms]
        for term, scale in zip(
            self._terms, relative_scales(self._train, queries, examples, solvers)
        ):
            term.weight *= scale
        return self._state

    def _residual(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        return rows(self._context.descent(batch, outputs, float(term.state["temperature"])))

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        residual = self._residual(term, batch, outputs)
        if not self._state:
            return residual / len(self._train)
        direction, own = normalised(residual)
        if "sizes" in self._state:
            size = self._state["sizes"][batch.indices]
        else:  # a file that holds no replicas
            size = own.sqrt() * self._state["difficulty"][batch.indices] ** 0.75
        return direction * size[:, None] / len(self._train)

    def _test_descent(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        """The final loss gradient; for a softmax, turned towards the classes that rivalled then."""
        final = self._context.descent(batch, outputs)
        if self._context.loss.link != "softmax" or not term.context.network.weights:
            return final
        then = self._context.descent(batch, term.context.network(batch))
        return normalised(then)[0] * normalised(final)[1][:, None]

    def _self_influence(self, batch: Batch) -> Tensor:
        return self._scorer.quadratic(batch, self._residual, self._local) / len(self._train)

"""The combination that measures best, chosen for what the user has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._batch import Batch
from .._checkpoints import Checkpoints, list_checkpoints, read_checkpoint
from .._context import integer
from .._network import Weights
from .._spread import relative_scales
from .._tensors import rows
from ..errors import InputError
from ..gradients.features import normalised
from ..kernels import NTK, Kernel
from ..kernels.base import State, Sum
from ..kernels.half import HalfInfluence, affordable_rows
from ._history import History, is_pretrained, spaced
from ._layers import affordable_layers
from ._replicas import Replicas
from .base import Explainer
from .tracker import Tracker
from .tracking import check_tracker, require_tracker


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
    explainer._sources = _Sources(
        None if tracker is None else require_tracker(tracker, len(explainer._train)),
        [] if checkpoints is None else list_checkpoints(checkpoints),
        None if replicas is None else integer("replicas", replicas, least=0),
    )
    return explainer


class _Sources(NamedTuple):
    tracker: Tracker | None
    checkpoints: list[Any]
    replicas: int | None


class Recommended(Explainer):
    """`Σ_c w_c s_cᵀ J_c(x) H_c⁻¹ J_c(x_i)ᵀ α_ci` over weights `c`, with `w_c` equalising spreads.

    `α_ci` is the tempered residual `r_ci = −L′(f_c(x_i) / T_c, y_i)` over `n`. For a classifier
    only its direction is kept; its size comes from `_sizes`, and is the same at all weights.

    `self_influence` is `Σ_c w_c r_ciᵀ K_c r_ci / n`. The final loss gradient, which is near zero
    for a memorised wrong label, does not enter it.
    """

    _saved = ("history", "_local")
    _local = True
    _sources: _Sources | None = None  # None once saved and loaded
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
        if self._sources is None:
            return super()._bind()
        context, (tracker, _, count) = self._context, self._sources
        layers, history = affordable_layers(context), History(context)
        names = self._network.parameter_names(layers)
        inducing = affordable_rows(NTK(layers).bind(context)[0].sample)
        usual = 2 if layers else 12 if inducing >= 1000 else 6 if inducing else 4
        count = usual if count is None else count

        origin, candidates = self._earlier(self._sources)
        saved = history.usable(candidates, most=min(3, usual // 2))
        # An imitated regression model's residuals are its own damage, not the examples' difficulty.
        missing = min(2, usual // 2, count) - len(saved) if context.loss.link else 0
        imitated = history.imitated(names, missing)
        self.history = f"{len(saved)} saved, {len(imitated)} imitated and {count} replicas"
        pretrained = tracker is not None and is_pretrained(origin[n] for n in names if n in origin)
        train = Replicas(history, names, origin, pretrained).train

        inducing = min(inducing, max(1, math.isqrt(context.budget.total // 1024)))
        kernel = partial(HalfInfluence, stiffness=self._stiffness(), rows=inducing, layers=layers)
        own = [Sum([kernel(half)], values=w) for half, w in enumerate([{}, *saved, *imitated])]
        first = len(own) + len(own) % 2  # replicas come in complementary pairs
        replicas = [kernel(first + each, train=partial(train, each)) for each in range(count)]
        self.kernel = Sum([*own, *replicas])
        return super()._bind()

    def _stiffness(self) -> float:
        """About 1 after long training. After few steps, less is fitted and all examples count."""
        tracker = self._sources and self._sources.tracker
        steps = max(len(self._train) / 4, 160) if tracker is None else max(tracker.steps, 50)
        return 0.9 + (220 / steps) ** 2

    def _earlier(self, sources: _Sources) -> tuple[Weights, Sequence[Weights]]:
        """The earliest saved weights, and those from the middle of training."""
        if (tracker := sources.tracker) is not None:
            shares = {step / (tracker.steps or 1): each for step, each in tracker.snapshots.items()}
            middle = [weights for share, weights in shares.items() if 0.05 < share < 0.75]
            return shares.get(0, {}), middle
        chosen = sources.checkpoints[:1] + spaced(sources.checkpoints, 6)
        origin, *others = [read_checkpoint(self.model, each)[0] for each in chosen] or [{}]
        return origin, others

    def _fit(self) -> State:
        if failed := sum(not term.context.network.weights for term in self._terms[1:]):
            self.history += f" ({failed} failed to learn, and stand at the final weights)"
        self._state = {} if self._context.loss.link is None else {"sizes": self._sizes()}

        def unit(term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
            return normalised(self._test_descent(term, batch, outputs))[0]

        queries = partial(self._scorer.embed, direction=unit)
        examples = partial(self._scorer.embed, direction=self._importance, local=self._local)
        solvers = [term.precondition for term in self._terms]
        for term, scale in zip(
            self._terms, relative_scales(self._train, queries, examples, solvers)
        ):
            term.weight = scale / len(self._terms)
        return self._state

    def _sizes(self) -> Tensor:
        """How hard each example is: its residual over all weights and, if tracked, in training."""
        parts = [
            sum(self._residual(t, b, t.context.network(b)).abs().amax(1) for t in self._terms)
            for b in self._train.batches(task="Residuals")
        ]
        sizes = self._train.gather(torch.cat(parts)) / len(self._terms)  # type: ignore[arg-type]
        if self._sources is not None and self._sources.tracker is not None:
            tracked = self._sources.tracker.importance.abs().amax(1).to(sizes)
            sizes = sizes**0.6 * (tracked * sizes.mean() / tracked.mean().clamp(min=1e-300)) ** 0.4
        return sizes ** (1.1 / self._stiffness() ** 0.35)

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

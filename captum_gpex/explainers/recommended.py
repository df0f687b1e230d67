"""The combination that measures best, chosen for what the user has."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._batch import Batch
from .._checkpoints import Checkpoints, list_checkpoints, read_checkpoint
from .._context import Context
from .._network import Weights
from .._spread import relative_scales
from .._tensors import rows, wide
from ..curvature.ekfac import WIDEST
from ..errors import InputError
from ..gradients.features import normalised
from ..gradients.jacobian import Jacobian
from ..kernels import Influence, Kernel
from ..kernels.base import State, Sum
from ._history import History, spaced
from .base import Explainer
from .tracker import Tracker
from .tracking import check_tracker, require_tracker

_PARAMETERS = 4_000_000  # beyond this, or a 32nd of the budget, only the last layers count


def recommended(
    model: nn.Module,
    train_dataset: Dataset | DataLoader,
    tracker: Tracker | None = None,
    checkpoints: Checkpoints | None = None,
    **options: Any,
) -> Recommended:
    """The package's most accurate explainer, with nothing to tune. Its `repr` says what it chose.

    It sums tempered influence functions over the final weights and several earlier ones. Those
    come from `tracker`, or from `checkpoints`, or else are imitated from the final weights.

    Args:
        tracker: The `Tracker` that followed training.
        checkpoints: State dicts, files or a folder from training, earliest first.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """
    if tracker is not None and checkpoints is not None:
        raise InputError("Both `tracker` and `checkpoints` were given; pass one, best the tracker.")
    explainer = Recommended(model, train_dataset, "influence", **options)
    explainer._sources = (
        None if tracker is None else require_tracker(tracker, len(explainer._train)),
        [] if checkpoints is None else list_checkpoints(checkpoints),
    )
    return explainer


class Recommended(Explainer):
    """`Σ_c w_c s_cᵀ J_c(x) H_c⁻¹ J_c(x_i)ᵀ α_ci` over weights `c`, with `w_c` equalising spreads.

    `α_ci` is the tempered residual `r_ci = −L′(f_c(x_i) / T_c, y_i)` over `n`. For a classifier its
    size becomes `|r_ci|^½ d_i^¾`, with `d_i` the example's tracked importance or mean residual.

    `self_influence` is `Σ_c w_c r_ciᵀ K_c r_ci / n`. The final loss gradient, which is near zero
    for a memorised wrong label, does not enter it.
    """

    _saved = ("history", "_local")
    _sources: tuple[Tracker | None, list[Any]] | None = None  # None once saved and loaded
    history: str

    def __repr__(self) -> str:
        with self._session():
            layers = self._terms[0].layers or "all"  # type: ignore[attr-defined]
        return (
            f"recommended(tempered target derivative × Influence('blend', temperature='auto'), "
            f"summed over the final weights and {self.history}; layers={layers})"
        )

    def _check(self) -> None:
        self._context.descent(self._context.probe, self._context.outputs)
        if self._sources is not None and self._sources[0] is not None:
            check_tracker(self._sources[0], self._context)

    def _bind(self) -> list[Kernel]:
        if self._sources is None:
            return super()._bind()
        layers, classifier = _layers(self._context), self._context.loss.link is not None
        history = History(self._context)
        real = history.usable(self._candidates(*self._sources), most=2 if layers else 6)
        missing = (2 if layers else 4) - len(real) if classifier or not real else 0
        imitated = history.rewound(self._network.parameter_names(layers), max(missing, 0))
        # An imitated regression model's residuals are its own damage, not the examples' difficulty.
        self._local = classifier or not imitated
        self.history = f"{len(real)} saved and {len(imitated)} imitated earlier ones"
        kernel = Influence("blend", temperature="auto", layers=layers)
        self.kernel = Sum([Sum([kernel], values=weights) for weights in [{}, *real, *imitated]])
        return super()._bind()

    def _candidates(self, tracker: Tracker | None, checkpoints: list[Any]) -> list[Weights]:
        if tracker is not None:
            shares = {step / tracker.steps: weights for step, weights in tracker.snapshots.items()}
            return [weights for share, weights in shares.items() if 0.05 < share < 0.75]
        return [read_checkpoint(self.model, each)[0] for each in spaced(checkpoints, 8)]

    def _fit(self) -> State:
        self._state = {} if self._context.loss.link is None else {"difficulty": self._difficulty()}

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

    def _difficulty(self) -> Tensor:
        """The size of each example's residual over training, with a mean of 1."""
        if self._sources is not None and (tracker := self._sources[0]) is not None:
            sizes = tracker.importance.abs().amax(1).to(wide(self._context.outputs))
        else:
            parts = [
                sum(
                    self._residual(t, batch, t.context.network(batch)).abs().amax(1)
                    for t in self._terms
                )
                for batch in self._train.batches(task="Residuals")
            ]
            sizes = self._train.gather(torch.cat(parts))  # type: ignore[arg-type]
        return sizes / sizes.mean().clamp(min=1e-300)

    def _residual(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        return rows(self._context.descent(batch, outputs, float(term.state["temperature"])))

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        residual = self._residual(term, batch, outputs)
        if "difficulty" not in self._state:
            return residual / len(self._train)
        direction, size = normalised(residual)
        size = size.sqrt() * self._state["difficulty"][batch.indices] ** 0.75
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


def _layers(context: Context) -> list[str] | None:
    """None if all parameters are affordable; else as many of the last layers to run as are."""
    network = context.network
    jacobian = Jacobian(network, network.parameter_names())
    with jacobian.graph(context.probe) as graph:
        names = graph.execution_order()
    chosen: list[str] = []
    size = memory = 0
    for name in reversed(names):
        height, width = jacobian.shapes[name]
        size += height * width
        memory += 4 * (height * width + sum(side**2 for side in (height, width) if side <= WIDEST))
        if (size > _PARAMETERS or memory > context.budget.total // 32) and any(
            network.named[n].ndim > 1 for n in chosen
        ):
            return _as_layers(network.model, chosen[::-1])
        chosen.append(name)
    return None


def _as_layers(model: nn.Module, names: list[str]) -> list[str]:
    """Parameter names, with a module's name for all of its own."""
    layers = []
    for name in names:
        owner = name.rpartition(".")[0]
        inside = {f"{owner}.{each}" for each, _ in model.get_submodule(owner).named_parameters()}
        layers.append(owner if inside <= set(names) else name)
    return list(dict.fromkeys(layers))

"""The combination that measures best, chosen for what the user has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..curvature.spread import relative_scales
from ..engine import Engine, Importance, Site, Term, alpha, fitted
from ..errors import InputError
from ..explainers.base import Explainer
from ..gradients import normalised
from ..problem import Checkpoints, Problem, integer, list_checkpoints
from ..tensors import rows
from ..tracking.checks import check_tracker, require_tracker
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
        None if tracker is None else require_tracker(tracker, train_dataset),
        [] if checkpoints is None else list_checkpoints(checkpoints),
        None if replicas is None else integer("replicas", replicas, least=0),
    )
    return explainer


@dataclass(frozen=True, eq=False)
class Residual(Importance):
    """The tempered residual `r_i = −L′(f(x_i) / T, y_i)`, over `n`.

    Attributes:
        sizes: By position. With them, `α_i = sizes_i · ‖r_i‖^power · r_i / ‖r_i‖ / n`.
        local: Whether `f` is at the term's weights, or at the model's own.
    """

    temperature: float
    sizes: Tensor | None
    power: float = 0.0
    local: bool = True

    def alpha(self, at: Site) -> Tensor:
        residual = self._residual(at)
        if self.sizes is not None:
            direction, own = normalised(residual)
            residual = direction * (self.sizes[at.positions] * own**self.power)[:, None]
        return residual / len(at.problem.train)

    def slope(self, at: Site) -> Tensor:
        """The final loss gradient; for a softmax, turned towards the classes that rivalled then."""
        final = at.final.slope()
        if at.problem.measure.link != "softmax" or not at.problem.network.weights:
            return final
        return normalised(at.slope())[0] * normalised(final)[1][:, None]

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return (both := self._residual(at) / len(at.problem.train) ** 0.5), both

    def _residual(self, at: Site) -> Tensor:
        return rows((at if self.local else at.final).descent(self.temperature))


class Recommended(Explainer):
    """`Σ_c w_c s_cᵀ J_c(x) H_c⁻¹ J_c(x_i)ᵀ α_ci` over weights `c`, which `Ensemble` chooses.

    `w_c` is the term's share over the spread of its scores. `α_ci` is the tempered residual
    `r_ci = −L′(f_c(x_i) / T_c, y_i)` over `n`. For a classifier only its direction is kept, and its
    size is the same at all weights.

    `self_influence` is `Σ_c w_c r_ciᵀ K_c r_ci / n`. The final loss gradient, which is near zero
    for a memorised wrong label, does not enter it.
    """

    _settings = ("history",)
    _sources = Sources(None, [], None)  # a loaded one is fitted again from the model alone
    history: str

    def __repr__(self) -> str:
        with self._session() as problem:
            if self._engine is None:
                ensemble = Ensemble(problem, self._sources)
                self.history = ensemble.summary
            first: Any = self._engine.terms[0].kernel if self._engine else ensemble.term()
        return (
            f"recommended(tempered target derivative × Influence({first.curvature!r}), summed over "
            f"the final weights and {self.history}; layers={first.layers or 'all'})"
        )

    def _build(self, problem: Problem) -> Engine:
        problem.descent(problem.probe.batch, problem.probe.outputs)
        if self._sources.tracker is not None:
            check_tracker(self._sources.tracker, problem)
        ensemble = Ensemble(problem, self._sources)
        kernel, sizes = ensemble.build()
        self.history, link = ensemble.summary, problem.objective.link

        def tempered(term: Term) -> Term:
            temperature = float(term.kernel.state["temperature"])
            return replace(term, importance=Residual(temperature, sizes if link else None))

        engine = Engine(problem, [*map(tempered, fitted(problem, kernel, Residual(1, None)))])
        queries = engine.embedding(lambda at: normalised(at.term.importance.slope(at))[0])
        solvers = [term.kernel.precondition for term in engine.terms]
        scales = relative_scales(engine.train, queries, engine.embedding(alpha), solvers)
        return Engine(
            problem, [replace(t, scale=t.scale * s) for t, s in zip(engine.terms, scales)]
        )

"""The combination that measures best, chosen for what the user has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, alpha
from ..errors import InputError
from ..explainers.base import Explainer
from ..kernels import Influence
from ..problem import Base, Checkpoints, Problem, integer, list_checkpoints
from ..tracking.checks import check_tracker, require_tracker
from ..tracking.tracker import Tracker
from .members import influence_functions
from .plan import Sources, is_small
from .sizes import extended
from .sketches import sketches


def recommended(
    model: nn.Module,
    train_dataset: Dataset | DataLoader,
    tracker: Tracker | None = None,
    checkpoints: Checkpoints | None = None,
    *,
    base: Base | None = None,
    replicas: int | None = None,
    **options: Any,
) -> Recommended:
    """The package's most accurate explainer, with nothing to tune. After `fit`, its `repr` says
    what it chose.

    A fine-tuned or large model gets sketched gradients along the line from its base. A small one
    gets tempered influence functions at its final weights, at earlier ones, and at replicas: copies
    of the model that are trained briefly on half of the data.

    Args:
        tracker: The `Tracker` that followed training.
        checkpoints: State dicts, files or a folder from training, earliest first.
        base: The model before fine-tuning: a module, state dict, file, folder or hub name. It may
            lack the new head. By default a tracker's first snapshot, the zero adapter of a PEFT
            model, or the local files that the model was loaded from.
        replicas: How many; by default 4 to 12 for a small model, and none for a large one. More
            are slower and more accurate.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.
    """
    if tracker is not None and checkpoints is not None:
        raise InputError("Both `tracker` and `checkpoints` were given; pass one, best the tracker.")
    explainer = Recommended(model, train_dataset, "influence", **options)
    explainer._sources = Sources(
        None if tracker is None else require_tracker(tracker, train_dataset),
        [] if checkpoints is None else list_checkpoints(checkpoints),
        base,
        None if replicas is None else integer("replicas", replicas, least=0),
    )
    return explainer


class Recommended(Explainer):
    """A sum of terms at several sets of weights, which one of two recipes chooses.

    `self_influence` takes each term's tempered residual on both sides. The final loss gradient,
    which is near zero for a memorised wrong label, does not enter it.
    """

    _settings = ("history",)
    _sources = Sources()  # a loaded one is fitted again from the model alone
    history: str

    def __repr__(self) -> str:
        if self._engine is None:
            return "recommended(not fitted yet)"
        plan = self.history
        if isinstance(first := self._engine.terms[0].kernel, Influence):
            plan = (
                f"tempered target derivative × Influence({first.curvature!r}), summed over the "
                f"final weights and {plan}; layers={first.layers or 'all'}"
            )
        return f"recommended({plan}{self._loss_name()})"

    def _build(self, problem: Problem) -> Engine:
        problem.descent(problem.probe.batch, problem.probe.outputs)
        if self._sources.tracker is not None:
            check_tracker(self._sources.tracker, problem)
        origin = self._sources.origin(problem)
        recipe = influence_functions if is_small(problem, origin) else sketches
        terms, self.history = recipe(problem, self._sources, origin)
        engine = Engine(problem, terms)
        engine.store = engine.source = engine.stored(
            engine.embedding(alpha), f"Scoring by {self.history}"
        )
        return engine.knowing_rows()

    def _updated(self, old: Engine, new: Engine, places: Tensor) -> Engine:
        if old.terms[0].importance.by_position(old.train) is None:
            return super()._updated(old, new, places)
        sizes = extended(old, new, places)
        terms = [replace(t, importance=replace(t.importance, sizes=sizes)) for t in new.terms]  # type: ignore[call-arg]
        return Engine(new.problem, terms).adopting(old, places)

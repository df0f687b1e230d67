"""The combination that measures best, chosen for what the user has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine
from ..errors import InputError
from ..explainers.base import Explainer
from ..problem import Base, Checkpoints, Problem, integer, list_checkpoints
from ..tracking.checks import check_tracker, require_tracker
from ..tracking.tracker import Tracker
from .members import converged, influence_functions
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
        replicas: How many; by default 4 or 6 for a small model, and none for a large one. More
            are slower, and mostly more accurate.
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
        return f"recommended({self.history}{self._loss_name()})"

    def _build(self, problem: Problem) -> Engine:
        problem.descent(problem.probe.batch, problem.probe.outputs)
        if (sources := self._sources).tracker is not None:
            check_tracker(sources.tracker, problem)
        origin = sources.origin(problem)
        if is_small(problem, origin):
            recipe = converged(problem, sources) or influence_functions(problem, sources, origin)
        else:
            recipe = sketches(problem, sources, origin)
        cost = f"about {recipe.passes:.0f} passes"
        self.history, engine = f"{recipe.words}; {cost}", Engine(problem, recipe.terms)
        task = f"Scoring ({cost} in all)"
        engine.store = engine.source = engine.stored(engine.examples, task)
        return engine.knowing_rows()

    def _updated(self, old: Engine, new: Engine, places: Tensor) -> Engine:
        if old.terms[0].importance.by_position(old.train) is None:
            return super()._updated(old, new, places)
        sizes = extended(old, new, places)
        terms = [
            t
            if t.importance.by_position(old.train) is None
            else replace(t, importance=replace(t.importance, sizes=sizes))  # type: ignore[call-arg]
            for t in new.terms
        ]
        return Engine(new.problem, terms).adopting(old, places)

"""The recipe for a fine-tuned or large model: sketched gradients at a few sets of weights."""

from __future__ import annotations

from dataclasses import replace

from .. import tuned
from ..engine import Importance, fitted
from ..kernels import Sketch
from ..kernels.base import Sum
from ..kernels.path import SHORTCUT, between, trained_names
from ..problem import Origin, Problem, Weights, state_of
from .history import History, spaced
from .plan import Recipe, Sources, size
from .replicas import Replicas
from .residuals import Even, PerToken, Remaining, averages_tokens, token_counts


def sketches(problem: Problem, sources: Sources, origin: Origin) -> Recipe:
    """A `Sketch` at each set of weights. They count alike."""
    names = trained_names(problem, origin)
    importance = _importance(problem)
    if origin.changed:
        own = state_of(problem.network.model)
        adapter = size(problem, names) < tuned.ADAPTER * size(problem, problem.network.named)
        points = tuned.MIDDLE if adapter and isinstance(importance, Remaining) else tuned.POINTS
        members = [between(origin.changed, own, point) for point in points]
        part = "the middle" if len(points) == 1 else f"{len(points)} points"
        start, where = origin.changed, f"{part} of the path from the base"
    else:
        start, saved = sources.earlier(problem)
        members = [{}, *spaced(saved, len(tuned.POINTS) - 1)]
        where = f"the final and {len(members) - 1} saved weights, since no base was found"
    replicas, passes = _replicas(problem, names, start, bool(origin.changed), sources.replicas or 0)
    whole, count = names == problem.network.parameter_names(), len(members) + len(replicas)
    sketch = Sketch(None if whole else names)
    kernel = Sum([Sum([sketch], 1 / count, weights) for weights in members + replicas])
    terms = list(fitted(problem, kernel, importance))
    if SHORTCUT in terms[0].kernel.state:
        terms = [replace(t, importance=Even()) for t in terms]
    elif isinstance(importance, Remaining):
        mixed = replace(importance, share=tuned.REPLICA_RESIDUAL)
        terms[len(members) :] = [replace(t, importance=mixed) for t in terms[len(members) :]]
    layers = "all" if whole else f"the {len(names)} tensors that fine-tuning changed"
    words = f"{terms[0].kernel!r} at {where}; {len(replicas)} replicas; layers={layers}"
    return Recipe(terms, words, passes + count + 1)


def _importance(problem: Problem) -> Importance:
    if token_counts(problem, problem.probe.batch) is not None:
        return PerToken(averages_tokens(problem))
    temperature = problem.temperature("auto", problem.train.spread(128))
    return Remaining(max(temperature, tuned.WARM if problem.objective.link else 1), None)


def _replicas(
    problem: Problem, names: list[str], start: Weights, pretrained: bool, count: int
) -> tuple[list[Weights], float]:
    """The weights of each, and the passes that training them took."""
    if not count:
        return [], 0
    # Adam's two moments, a batch's gradient and a step's.
    problem.budget.require(16 * size(problem, names), "Training a replica", "Pass `replicas=0`")
    trainer, found = Replicas(History(problem), names, start, pretrained, count), list[Weights]()
    for number in range(count):
        half = problem.train.half(number, problem.seed)
        weights = trainer.train(number, half, tuned.FINE_TUNING if pretrained else None)
        known = {name: start[name] for name in weights if pretrained and name in start}
        found.append({**weights, **between(known, weights, tuned.REPLICA_POINT)})
    return found, trainer.passes

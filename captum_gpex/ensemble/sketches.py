"""The recipe for a fine-tuned or large model: sketched gradients at a few sets of weights."""

from __future__ import annotations

from ..engine import Importance, Term, fitted
from ..kernels import Sketch
from ..kernels.base import Sum
from ..kernels.path import POINTS, between, trained_names
from ..problem import Origin, Problem, Weights, state_of
from .history import History, spaced
from .plan import Sources, size
from .replicas import FINE_TUNING, Replicas
from .residuals import PerToken, Remaining, averages_tokens, token_counts

LOCAL_SHARE = 0.1  # of a classifier's importance, which is its residual at a term's weights
REPLICA_POINT = 0.75  # of the way from the base to a replica


def sketches(problem: Problem, sources: Sources, origin: Origin) -> tuple[tuple[Term, ...], str]:
    """The terms, which count alike, and what they are in words."""
    names = trained_names(problem, origin)
    if origin.changed:
        own = state_of(problem.network.model)
        members = [between(origin.changed, own, point) for point in POINTS]
        start, where = origin.changed, f"{len(members)} points of the path from the base"
    else:
        start, saved = sources.earlier(problem)
        members = [{}, *spaced(saved, len(POINTS) - 1)]
        where = f"the final and {len(members) - 1} saved weights, since no base was found"
    replicas, passes = _replicas(problem, names, start, bool(origin.changed), sources.replicas or 0)
    members += replicas
    whole = names == problem.network.parameter_names()
    sketch = Sketch(None if whole else names)
    kernel = Sum([Sum([sketch], 1 / len(members), weights) for weights in members])
    terms = fitted(problem, kernel, _importance(problem))
    layers = "all" if whole else f"the {len(names)} tensors that fine-tuning changed"
    return terms, (
        f"{terms[0].kernel!r} at {where}; {len(replicas)} replicas; "
        f"about {passes + len(members) + 1:.0f} passes; layers={layers}"
    )


def _importance(problem: Problem) -> Importance:
    if token_counts(problem, problem.probe.batch) is not None:
        return PerToken(averages_tokens(problem))
    return Remaining(
        problem.temperature("auto", problem.train.spread(128)), None, share=LOCAL_SHARE
    )


def _replicas(
    problem: Problem, names: list[str], start: Weights, pretrained: bool, count: int
) -> tuple[list[Weights], float]:
    """The weights of each, and the passes that training them took."""
    if not count:
        return [], 0
    # Adam's two moments, a batch's gradient and a step's.
    problem.budget.require(16 * size(problem, names), "Training a replica", "Pass `replicas=0`")
    trainer, found = Replicas(History(problem), names, start, pretrained), list[Weights]()
    for number in range(count):
        half = problem.train.half(number, problem.seed)
        weights = trainer.train(number, half, FINE_TUNING if pretrained else None)
        known = {name: start[name] for name in weights if pretrained and name in start}
        found.append({**weights, **between(known, weights, REPLICA_POINT)})
    return found, trainer.passes

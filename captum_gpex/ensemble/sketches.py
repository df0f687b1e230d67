"""The recipe for a fine-tuned or large model: sketched gradients at a few sets of weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import tuned
from ..engine import Importance, Term, fitted
from ..errors import InputError
from ..kernels import Sketch
from ..kernels.base import Sum
from ..kernels.layer_inputs import LayerInputs
from ..kernels.linear_probe import LinearProbe
from ..kernels.path import between, trained_names
from ..kernels.shortcut import token_ids
from ..kernels.sketch import SCALES, SHORTCUT
from ..problem import Origin, Problem, Weights, state_of
from .history import History, spaced
from .plan import Recipe, Sources, size
from .replicas import Replicas
from .residuals import Even, PerToken, Remaining, Residual, averages_tokens, token_counts


def sketches(problem: Problem, sources: Sources, origin: Origin) -> Recipe:
    """A term for the path from the base to the model, and to each replica.

    Without a base, a term at each set of weights. A classifier gets a linear probe too.
    """
    names = trained_names(problem, origin)
    layers = None if names == problem.network.parameter_names() else names
    adapter = size(problem, names) < tuned.ADAPTER * size(problem, problem.network.named)
    importance = _importance(problem, adapter and bool(origin.changed))
    start, saved = (origin.changed, ()) if origin.changed else sources.earlier(problem)
    replicas, passes = _replicas(problem, names, start, bool(origin.changed), sources.replicas or 0)
    if origin.changed:
        terms = [_path(problem, layers, importance, start, end) for end in ({}, *replicas)]
        shares = [len(replicas) or 1] + [1] * len(replicas)  # the model counts as they all do
        terms = [replace(t, scale=share / sum(shares)) for t, share in zip(terms, shares)]
        where = "along the path from the base"
    else:
        members = [{}, *(earlier := spaced(saved, tuned.SAVED - 1)), *replicas]
        kernel = Sum([Sum([Sketch(layers)], 1 / len(members), weights) for weights in members])
        terms = list(fitted(problem, kernel, importance))
        where = f"at the final and {len(earlier)} saved weights, since no base was found"
    if SHORTCUT in terms[0].kernel.state:
        terms = [replace(t, importance=Even()) for t in terms]
    passes += sum(len(t.sides(asking=False)) for t in terms) + 1
    if SCALES in terms[0].kernel.state and (probe := _probe(problem, origin.changed)):
        terms, where = [*terms, *probe], f"{where}, and a linear probe"
    which = f"the {len(names)} tensors that fine-tuning changed" if layers else "all"
    words = f"{terms[0].kernel!r} {where}; {len(replicas)} replicas; layers={which}"
    return Recipe(terms, words, passes)


def _path(
    problem: Problem, layers: list[str] | None, importance: Importance, base: Weights, end: Weights
) -> Term:
    """Examples are read while they still teach, and queries once much is learnt."""
    early = tuned.TEXTS if isinstance(importance, PerToken) else tuned.EXAMPLES
    late, last = tuned.QUERIES, {**state_of(problem.network.model), **end}
    used = sorted({*early, *late})
    line = {t: {**end, **(between(base, last, t) if t < 1 else {})} for t in used}
    first, *others = (problem.at(line[t]) for t in sorted(used, key=lambda t: t != late[0]))
    kernel: Any = Sketch(layers).bind(first)
    kernel.restore(kernel.fit(*others))
    points = [(line[t], (t in early) / len(early), (t in late) / len(late)) for t in used]
    return Term(kernel.rebound(problem), importance).along(problem, points)


def _probe(problem: Problem, base: Weights) -> Sequence[Term]:
    """A classifier's linear probe, unless its layers' inputs cannot be told apart by example."""
    try:
        inputs, logits = LayerInputs(problem), problem.network.prediction(problem.probe.outputs)
    except InputError:  # the model has no layers
        return ()
    if not inputs.together or logits.shape != problem.probe.outputs.shape:
        return ()
    tokens = token_ids(problem.probe.batch) is not None
    share = tuned.TOKEN_PROBE_SHARE if tokens else tuned.PROBE_SHARES[not base]
    return fitted(problem, Sum([LinearProbe(inputs.layout)], share, base), Residual(1, None))


def _importance(problem: Problem, adapter: bool) -> Importance:
    """An adapter memorises little, so its residuals at the middle do, and save a forward pass."""
    if token_counts(problem, problem.probe.batch) is not None:
        return PerToken(averages_tokens(problem))
    if not problem.objective.link:
        return Residual(1, None) if adapter else Remaining(1, None)
    warm = max(problem.temperature("auto", problem.train.spread(32)), tuned.WARM)
    return Residual(tuned.MIDDLE_WARMTH * warm, None) if adapter else Remaining(warm, None)


def _replicas(
    problem: Problem, names: list[str], start: Weights, pretrained: bool, count: int
) -> tuple[list[Weights], float]:
    """The weights of each, and the passes that training them took."""
    if not count:
        return [], 0
    # Adam's two moments, a batch's gradient and a step's.
    problem.budget.require(16 * size(problem, names), "Training a replica", "Pass `replicas=0`")
    trainer = Replicas(History(problem), names, start, pretrained, count)
    plan = tuned.FINE_TUNING if pretrained else None
    halves = (problem.train.half(number, problem.seed) for number in range(count))
    return [trainer.train(*half, plan) for half in enumerate(halves)], trainer.passes

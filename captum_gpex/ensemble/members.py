"""The recipe for a small model: the sets of weights that it sums, and how much each counts."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import tuned
from ..curvature.decay import weight_decay
from ..curvature.spread import relative_scales
from ..engine import Engine, Term, fitted
from ..gradients import normalised
from ..kernels import NTK, Influence, Kernel
from ..kernels.base import Sum
from ..kernels.half import HalfInfluence, affordable_rows
from ..kernels.path import between
from ..problem import Origin, Problem, Weights, state_of
from ..tensors import seeded, size_of
from .history import History
from .norms import Norms
from .plan import Recipe, Sources, size
from .replicas import Replicas
from .residuals import Residual, averages_tokens, token_counts

_FLAT = 1e6  # a temperature at which all residuals have one size
_PASSES = 2.5  # that a set of weights takes: its residuals, a half's curvature, and the scores


def influence_functions(problem: Problem, sources: Sources, origin: Origin) -> Recipe:
    """The terms `w_c s_cᵀ J_c(x) H_c⁻¹ J_c(x_i)ᵀ α_ci` at each member `c`.

    `w_c` is the member's share over the spread of its scores. `α_ci` is the tempered residual over
    `n`. For a classifier only its direction is kept, and its size is the same at all weights.
    """
    ensemble = Ensemble(problem, sources, origin)
    kernel, sizes = ensemble.build()

    def tempered(term: Term) -> Term:
        temperature = float(term.kernel.state["temperature"])
        importance = Residual(temperature, sizes if problem.objective.link else None)
        return replace(term, importance=importance)

    terms = [*map(tempered, fitted(problem, kernel, Residual(1, None)))]
    if problem.objective.link and tuned.PLAIN_SHARE:  # what counts if training on a half is short
        terms += fitted(problem, tuned.PLAIN_SHARE * NTK(), Residual(_FLAT, None))
    engine = Engine(problem, terms)
    queries = engine.embedding(lambda at: normalised(at.term.importance.slope(at))[0])
    solvers = [term.kernel.precondition for term in terms]
    scales = relative_scales(engine.train, queries, engine.examples, solvers)
    terms = [replace(t, scale=t.scale * s) for t, s in zip(terms, scales)]
    return Recipe(terms, ensemble.summary, ensemble.passes)


class _Member(NamedTuple):
    """Weights, the number of their half, and the size of each residual, plain and tempered."""

    weights: Weights
    half: int
    temperature: float
    residuals: Tensor
    tempered: Tensor


class Ensemble:
    """Chooses the members. `build` does the long work.

    Attributes:
        summary: After `build`, what is summed, in words.
        passes: After `build`, the cost of that and of scoring.
    """

    def __init__(self, problem: Problem, sources: Sources, origin: Origin) -> None:
        self.problem, self.tracker, self.history = problem, sources.tracker, History(problem)
        self.names = problem.network.parameter_names()
        self.rows = affordable_rows(NTK().bind(problem).sample)
        cheap = self.rows >= tuned.CHEAP_ROWS and size(problem, self.names) <= tuned.PARAMETERS
        usual = tuned.REPLICAS if cheap else tuned.DEAR_REPLICAS
        self.count = usual if sources.replicas is None else sources.replicas
        earliest, candidates = sources.earlier(problem)
        self.pretrained = bool(origin.changed)
        own = state_of(problem.network.model)
        self.origin = {**{name: own[name] for name in origin.fixed}, **origin.changed} or earliest
        candidates = candidates or [between(origin.changed, own, point) for point in tuned.POINTS]
        self.saved = self.history.usable([*filter(None, candidates)], tuned.SAVED)

    def term(self, half: int = 0, stiffness: float = 1, temperature: Any = "auto") -> Kernel:
        """The kernel that is taken at each set of weights."""
        return HalfInfluence(half, stiffness, self.rows, None, True, temperature)

    def build(self) -> tuple[Kernel, Tensor]:
        """The terms, weighted by their shares, and the size of each example's importance."""
        problem, names = self.problem, self.names
        trainer = Replicas(self.history, names, self.origin, self.pretrained, self.count)
        weights = dict(enumerate([{}, *self.saved]))
        for number in range(self.count):  # after at most four of the model's own, in pairs
            half = problem.train.half(4 + number, problem.seed)
            weights[4 + number] = trainer.train(number, half)
        members = self._members(weights)
        own, replicas = members[: 1 + len(self.saved)], members[1 + len(self.saved) :]

        stiffness = self._stiffness(own, replicas)
        # An imitated regression model's residuals are its own damage, not the examples' difficulty.
        if problem.objective.link and stiffness > tuned.USUAL_STIFFNESS:
            imitated = self.history.imitated(names, tuned.IMITATED - len(self.saved))
            own += self._members(dict(enumerate(imitated, len(own))))
        self.summary = (
            f"tempered influence functions at the final weights, {len(self.saved)} earlier, "
            f"{len(own) - 1 - len(self.saved)} imitated and "
            f"{self.count} replicas; stiffness={stiffness:.2g}"
        )
        if failed := sum(not replica.weights for replica in replicas):
            self.summary += f" ({failed} failed to learn, and stand at the final weights)"
        self.summary += "; layers=all"
        self.passes = trainer.passes + _PASSES * (len(own) + self.count) + 1

        # Replicas learn all that they can, so the less the model did, the less they are like it.
        shares = [1 + (stiffness / tuned.UNLIKE) ** 2] * len(own) + [1] * len(replicas)
        members, shares = own + replicas, [share / sum(shares) for share in shares]
        dampings = [stiffness] * len(own) + [min(stiffness, tuned.UNLIKE)] * len(replicas)
        terms: list[Kernel] = [
            Sum([self.term(member.half, damping, member.temperature)], share, member.weights)
            for member, damping, share in zip(members, dampings, shares)
        ]
        difficulty: Any = sum(share * member.tempered for member, share in zip(members, shares))
        return Sum(terms), self._sizes(difficulty, stiffness)

    def _members(self, weights: dict[int, Weights]) -> list[_Member]:
        """Measures the weights of these halves, in one reading of the training set."""
        problems = [self.problem.at(each) for each in weights.values()]
        halves = (self.problem.train.half(number, self.problem.seed) for number in weights)
        temperatures = [each.temperature("auto", half) for each, half in zip(problems, halves)]
        parts: list[list[Tensor]] = [[] for _ in problems]
        counted = averages_tokens(self.problem)
        for batch in self.problem.train.batches(task="Residuals") if weights else ():
            for problem, temperature, found in zip(problems, temperatures, parts):
                outputs = problem.network(batch)
                both = [normalised(problem.descent(batch, outputs, t))[1] for t in (1, temperature)]
                counts = token_counts(problem, batch) if counted else None
                found.append((torch.stack(both) * (1 if counts is None else counts.to(both[0]))).T)
        return [
            _Member(
                weights[half], half, temperature, *self.problem.train.gather(torch.cat(found)).T
            )
            for half, temperature, found in zip(weights, temperatures, parts)
        ]

    def _stiffness(self, own: list[_Member], replicas: list[_Member]) -> float:
        """How early training stopped, from the model's residuals against the replicas' held out.

        A model that fits its own examples no better than replicas fit new ones has learnt none of
        them in particular. Its influence is then that of a strongly damped fit.
        """
        train, seed = self.problem.train, self.problem.seed
        unseen = [r.residuals[train.half(r.half ^ 1, seed)] for r in replicas if r.weights]
        if not unseen or not (held_out := size_of(torch.cat(unseen))):
            return tuned.USUAL_STIFFNESS
        fit = min(size_of(own[0].residuals), self._residual_under_fresh_norms())
        if len(own) > 1:  # half of the data takes the steps of half of the run
            earlier = size_of(torch.cat([m.residuals for m in own[1:]])) / tuned.SAVED_GAIN
            fit = fit ** (1 - tuned.SAVED_SHARE) * earlier**tuned.SAVED_SHARE
        ratio = min(fit / held_out / tuned.FITTED, tuned.STEEPEST)
        stiffness = tuned.SOFTEST + ratio**tuned.STEEPNESS
        return stiffness if self.problem.objective.link else stiffness * tuned.REGRESSION

    def _residual_under_fresh_norms(self) -> float:
        """Batch norm's running statistics lag behind training, and hide how well it has fitted."""
        problem, train = self.problem, self.problem.train
        norms = Norms(problem, self.names)
        if not norms.modules:
            return math.inf
        chosen, network = train.spread(512), norms.training({})
        parts = norms.split(chosen[torch.randperm(len(chosen), generator=seeded(0))])
        found = [
            normalised(problem.descent(b, network(b)))[1] for b in train.stream(parts, "Norms")
        ]
        return size_of(torch.cat(found))

    def _sizes(self, difficulty: Tensor, stiffness: float) -> Tensor:
        """After little training all examples count alike, and after much only the hard ones."""
        power = 1 / (1 + stiffness / tuned.EVEN)
        if self.tracker is None:
            return difficulty ** (tuned.SIZE_POWER * power)
        tracked = self.tracker._ledger.sizes()[self.problem.train.rows].to(difficulty)
        first, second = tuned.TRACKED_POWERS
        return (
            difficulty ** (first * power) * (tracked / tracked.mean().clamp(min=1e-300)) ** second
        )


def converged(problem: Problem, sources: Sources) -> Recipe | None:
    """The plain influence function, which is right to first order at a minimum under decay."""
    if sources.replicas or not (decay := weight_decay(problem, NTK().bind(problem).jacobian)):  # type: ignore[attr-defined]
        return None
    terms = fitted(problem, Influence(damping=decay), Residual(1, None))
    words = f"the influence function, since training converged at a weight decay of {decay:.2g}"
    return Recipe(terms, f"{words}; layers=all", _PASSES + 1)

"""The sets of weights over which `recommended` sums, and how much each one counts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gradients import normalised
from ..kernels import NTK, Kernel
from ..kernels.base import Sum
from ..kernels.half import HalfInfluence, affordable_rows
from ..problem import Problem, Weights, read_checkpoint
from ..tensors import seeded, size_of
from ..tracking.tracker import Tracker
from .history import History, is_pretrained, spaced
from .layers import PARAMETERS, affordable_layers
from .norms import Norms
from .replicas import Replicas

_USUAL_STIFFNESS = 2.0  # where no replica can tell


class Sources(NamedTuple):
    """What the user gave."""

    tracker: Tracker | None
    checkpoints: list[Any]
    replicas: int | None


class _Member(NamedTuple):
    """Weights, the number of their half, and the size of each residual, plain and tempered."""

    weights: Weights
    half: int
    temperature: float
    residuals: Tensor
    tempered: Tensor


class Ensemble:
    """Chooses at once what the model's size allows. `build` does the long work.

    Attributes:
        summary: What is summed besides the final weights, in words.
    """

    def __init__(self, problem: Problem, sources: Sources) -> None:
        self.problem, self.tracker, self.history = problem, sources.tracker, History(problem)
        self.layers = affordable_layers(problem)
        self.names = problem.network.parameter_names(self.layers)
        inducing = affordable_rows(NTK(self.layers).bind(problem).sample)
        self.rows = min(inducing, max(1, math.isqrt(problem.budget.nominal.total // 1024)))
        self.usual = 2 if self.layers else 12 if inducing >= 1000 else 6 if inducing > 200 else 4
        if sum(problem.network.named[name].numel() for name in self.names) > PARAMETERS:
            self.usual = min(self.usual, 4)  # cheap gradients, but every step writes all weights
        self.count = self.usual if sources.replicas is None else sources.replicas
        self.origin, candidates = self._earlier(sources)
        self.saved = self.history.usable(candidates, most=min(3, self.usual // 2))
        self.summary = f"{len(self.saved)} saved and {self.count} replicas"

    def term(self, half: int = 0, stiffness: float = 1, temperature: Any = "auto") -> Kernel:
        """The kernel that is taken at each set of weights."""
        return HalfInfluence(half, stiffness, self.rows, self.layers, True, temperature)

    def build(self) -> tuple[Kernel, Tensor]:
        """The terms, weighted by their shares, and the size of each example's importance."""
        problem, names = self.problem, self.names
        pretrained = self.tracker is not None and is_pretrained(
            self.origin[name] for name in names if name in self.origin
        )
        train = Replicas(self.history, names, self.origin, pretrained).train
        weights = dict(enumerate([{}, *self.saved]))
        for number in range(self.count):  # after at most four of the model's own, in pairs
            weights[4 + number] = train(number, problem.train.half(4 + number, problem.seed))
        members = self._members(weights)
        own, replicas = members[: 1 + len(self.saved)], members[1 + len(self.saved) :]

        stiffness = self._stiffness(own, replicas)
        # An imitated regression model's residuals are its own damage, not the examples' difficulty.
        if problem.objective.link and stiffness > _USUAL_STIFFNESS:
            imitated = self.history.imitated(names, min(2, self.usual // 2) - len(self.saved))
            own += self._members(dict(enumerate(imitated, len(own))))
        self.summary = (
            f"{len(self.saved)} saved, {len(own) - 1 - len(self.saved)} imitated and "
            f"{self.count} replicas at a stiffness of {stiffness:.2g}"
        )
        if failed := sum(not replica.weights for replica in replicas):
            self.summary += f" ({failed} failed to learn, and stand at the final weights)"

        # Replicas learn all that they can, so the less the model did, the less they are like it.
        shares = [1 + (stiffness / 5) ** 2] * len(own) + [1] * len(replicas)
        members, shares = own + replicas, [share / sum(shares) for share in shares]
        dampings = [stiffness] * len(own) + [min(stiffness, 5)] * len(replicas)
        terms: list[Kernel] = [
            Sum([self.term(member.half, damping, member.temperature)], share, member.weights)
            for member, damping, share in zip(members, dampings, shares)
        ]
        difficulty: Any = sum(share * member.tempered for member, share in zip(members, shares))
        return Sum(terms), self._sizes(difficulty, stiffness)

    def _earlier(self, sources: Sources) -> tuple[Weights, Sequence[Weights]]:
        """The earliest saved weights, and those from the middle of training."""
        if (tracker := sources.tracker) is not None:
            shares = {step / (tracker.steps or 1): each for step, each in tracker.snapshots.items()}
            middle = [weights for share, weights in shares.items() if 0.05 < share < 0.75]
            return shares.get(0, {}), middle
        chosen = sources.checkpoints[:1] + spaced(sources.checkpoints[1:], 6)
        read = [read_checkpoint(self.problem.network.given, each)[0] for each in chosen]
        return read[0] if read else {}, read

    def _members(self, weights: dict[int, Weights]) -> list[_Member]:
        """Measures the weights of these halves, in one reading of the training set."""
        problems = [self.problem.at(each) for each in weights.values()]
        halves = (self.problem.train.half(number, self.problem.seed) for number in weights)
        temperatures = [each.temperature("auto", half) for each, half in zip(problems, halves)]
        parts: list[list[Tensor]] = [[] for _ in problems]
        for batch in self.problem.train.batches(task="Residuals") if weights else ():
            for problem, temperature, found in zip(problems, temperatures, parts):
                outputs = problem.network(batch)
                both = [normalised(problem.descent(batch, outputs, t))[1] for t in (1, temperature)]
                found.append(torch.stack(both, 1))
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
            return _USUAL_STIFFNESS
        fit = min(size_of(own[0].residuals), self._residual_under_fresh_norms())
        if len(own) > 1:  # half of the data takes the steps of half of the run
            fit = fit**0.4 * (size_of(torch.cat([m.residuals for m in own[1:]])) / 1.55) ** 0.6
        stiffness = 0.6 + min(fit / held_out / 0.6, 3) ** 6
        return stiffness if self.problem.objective.link else stiffness / 3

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
        power = 1 / (1 + stiffness / 15)
        if self.tracker is None:
            return difficulty ** (1.15 * power)
        tracked = self.tracker._ledger.sizes()[self.problem.train.rows].to(difficulty)
        return difficulty ** (0.85 * power) * (tracked / tracked.mean().clamp(min=1e-300)) ** 0.38

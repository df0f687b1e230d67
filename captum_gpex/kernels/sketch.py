"""The kernel of a large model: sketched gradients, and a few imagined layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from .. import tuned
from ..gradients import Dense, Features, Trace, normalised
from ..gradients.sketch import Moments, sketched
from ..problem import Batch, Layer, Problem, integer
from ..tensors import at_least_single, product, rows, spread_of
from .base import Kernel, State, Traced
from .shortcut import Shortcut, tokens_of
from .tangent import NTK
from .untied import Untied

SCALES, SHORTCUT = "(scales)", "(shortcut)"  # the imagined layers
_UNIT = "unit"  # the factor on all features
_TASK = "Fitting the sketch"


class Sketch(Traced):
    """A tangent kernel of whitened gradients, each cut to its strongest directions.

    Position tables and a vocabulary head have weight zero, and so have the biases and norms of a
    large model. A LoRA adapter counts its frozen matrix too, for its other random starts. A
    classifier gets an imagined layer that scales each logit, and the few directions that many of
    its examples share are damped. A language model gets a `Shortcut`, and its gradients are brought
    to the length of their directions, so that its features scale with a direction but do not add.

    Args:
        layers: As in `NTK`.
        rank: Each matrix keeps about `rank` × `rank` numbers. By default from 128 down to 32, so
            that an example takes about 2¹⁸.
    """

    jacobian: Untied
    fits_data = True

    def __init__(
        self, layers: Layer | Sequence[Layer] | None = None, rank: int | None = None
    ) -> None:
        self.tangent = NTK(layers)
        self.rank = None if rank is None else integer("rank", rank, least=2)

    def bind(self, problem: Problem) -> Kernel:
        bound: Any = super().bind(problem)
        bound.tangent = self.tangent.bind(problem)
        bound.jacobian = Untied(problem, list(bound.tangent.jacobian.parameters))
        usual, (least, most) = math.isqrt(tuned.WIDTH // len(bound.jacobian.shapes)), tuned.RANKS
        bound.rank = self.rank or min(max(usual, least), most)
        return bound

    def rebound(self, problem: Problem) -> Kernel:
        other: Any = super().rebound(problem)
        other.jacobian.plans = self.jacobian.plans  # each takes two backward passes to prove
        other._dense = self._dense
        return other

    def fit(self, *among: Problem) -> State:
        """With `among`, the sample is dealt out to their weights too: one space serves them all."""
        problem, jacobian, self.state = self.context, self.jacobian, {}
        train, probe = problem.limited(self._gradient_bytes).train, problem.probe
        moments = Moments(jacobian.shapes, jacobian.tables, set(self._dense), jacobian.like)
        reads = tokens_of(problem.network, probe.batch) is not None and jacobian.width > 0
        counts = jacobian.like.new_zeros(2, jacobian.width if reads else 0)
        sample, samplers = train.spread(tuned.SAMPLE), list[Any]([self, *map(self.rebound, among)])
        for place, each in enumerate(samplers):
            for batch in train.batches(train.own(sample[place :: len(samplers)]), _TASK):
                with each.jacobian.trace(batch) as trace:
                    moments.add(trace.features(v := each.context.descent(batch, trace.outputs)))
                    counts += self._shortcut(batch, trace, v).counts() if reads else 0
        self.state = moments.sides(self.rank or 0, train.total, jacobian.redrawn)
        if problem.objective.link and probe.outputs.ndim <= 2:
            self.state[SCALES] = jacobian.like.new_ones(1)
        if not reads:
            batches = train.batches(train.spread(tuned.SAMPLE // 2), _TASK)
            margins = Features.concatenate([*map(self._margins, batches)])
            self.state = self._balanced(margins)
        return self.state | ({SHORTCUT: (1 + train.total(counts).amax(0)).rsqrt()} if reads else {})

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        with self.jacobian.trace(batch) as trace:
            split: Any = trace.by_position

            def features(v: Tensor) -> Features:
                found = self._sketched(trace.features(v))
                if SCALES not in self.state:
                    return found
                logits = rows(at_least_single(trace.outputs))
                if self.context.objective.link == "softmax":
                    logits = logits - logits.mean(1, keepdim=True)
                slopes = normalised(v)[0].to(logits) * logits * self.state[SCALES]
                return Features({**found.factors, SCALES: Dense(slopes)}, found.scale)

            def by_position(v: Tensor, lengths: Sequence[int]) -> list[Features]:
                return [*map(self._sketched, split(v, lengths))]

            plain = Trace(trace.outputs, features, by_position)
            yield self._with_shortcut(batch, plain) if SHORTCUT in self.state else plain

    def precondition(self, features: Features) -> Features:
        """`ψ − Dᵀ D ψ`, a ridge solve in the directions that many examples have in common."""
        common = {n: self.state[k] for n in self.shapes if (k := f"{n}:common") in self.state}
        own = {name: f.dense() for name, f in features.factors.items() if name in common}
        if not own:
            return features
        along: Any = sum(product(rows(own[name]), rows(common[name])) for name in own)
        solved = {n: Dense(own.get(n, 0) - torch.tensordot(along, d, 1)) for n, d in common.items()}
        return Features({**features.factors, **solved}, features.scale)

    def example_bytes(self) -> int:
        return super().example_bytes() + self._gradient_bytes

    def settings(self) -> dict[str, Any]:
        return {"layers": self.tangent.settings()["layers"], "rank": self.rank}

    def _sketched(self, gradients: Features) -> Features:
        return sketched(gradients, self.state) * self.state.get(_UNIT, 1)

    @cached_property
    def _dense(self) -> dict[str, int]:
        """One example's bytes for each dense gradient; the factored ones are its activations."""
        with self.jacobian.trace(self.context.probe.batch) as trace:
            found = trace.features(torch.ones_like(trace.outputs))
        return {n: f.nbytes // len(f) for n, f in found.factors.items() if isinstance(f, Dense)}

    @property
    def _gradient_bytes(self) -> int:
        return 2 * sum(self._dense.values())

    def _shortcut(self, batch: Batch, trace: Trace, v: Tensor) -> Shortcut:
        network = self.context.network
        return Shortcut(network, batch, network.prediction(v.reshape(trace.outputs.shape)))

    def _with_shortcut(self, batch: Batch, plain: Trace) -> Trace:
        rarity, split = self.state[SHORTCUT], cast(Any, plain.by_position)

        @lru_cache(1)  # a breakdown asks twice
        def resized(v: Tensor) -> tuple[Features, Shortcut]:
            found, shortcut = plain.features(v).compact(), self._shortcut(batch, plain, v)
            lengths = Features(found.factors, torch.ones_like(found.scale)).squared_norms().sqrt()
            return Features(found.factors, shortcut.size / lengths.where(lengths > 0, 1)), shortcut

        def features(v: Tensor) -> Features:
            found, shortcut = resized(v)
            own = shortcut.gradient(rarity, found.scale)
            return Features({**found.factors, SHORTCUT: own}, found.scale)

        def by_position(v: Tensor, lengths: Sequence[int]) -> list[Features]:
            found, shortcut = resized(v)
            pairs = zip(split(v, lengths), shortcut.by_position(rarity, found.scale, lengths))
            return [
                Features({**part.factors, SHORTCUT: own}, found.scale.expand(len(part)))
                for part, own in pairs
            ]

        return Trace(plain.outputs, features, by_position)

    def _margins(self, batch: Batch) -> Features:
        """The features in the direction in which the loss falls, at unit size."""
        with self.trace(batch) as trace:
            return trace.features(normalised(self.context.descent(batch, trace.outputs))[0])

    def _balanced(self, sample: Features) -> State:
        """The state with a classifier's damping and scales, and products of unit spread."""

        def part(names: set[str]) -> Features:
            return Features({n: f for n, f in sample.factors.items() if n in names}, sample.scale)

        tables = self.jacobian.tables
        others = set(self.jacobian.shapes) - tables
        looked_up, rest, scale = (f.inner(f) for f in map(part, (tables, others, {SCALES})))
        state, gram, size = dict(self.state), rest + looked_up, len(self.context.train)
        # The more examples there are, the sooner training settles what they share.
        if SCALES in state:
            weights = _common(rest, size)
            gram -= rest @ weights.T @ weights @ rest
            common = part(others).combine(weights)
            lengths = common.scale[:, None, None].to(state[SCALES])
            state |= {f"{name}:common": f.dense() * lengths for name, f in common.factors.items()}
            gain = min(1, tuned.SCALED / size) * spread_of(gram) / spread_of(scale)
            state[SCALES] = state[SCALES] * gain**0.5
        return state | {_UNIT: sample.scale.new_tensor(spread_of(gram) ** -0.5)}

    def __repr__(self) -> str:
        return f"Sketch(rank={self.rank})"


def _common(gram: Tensor, examples: int) -> Tensor:
    """The weights on a sample's rows that make the `D` of `Sketch.precondition`."""
    values, vectors = torch.linalg.eigh(gram)
    ridge = tuned.RIDGE * values.sum() / examples
    return (vectors / (values + ridge).clamp(min=1e-300).sqrt()).T[-tuned.COMMON :]

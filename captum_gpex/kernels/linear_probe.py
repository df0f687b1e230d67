"""The kernel of a new head that is trained on what enters every layer of a frozen network.

An inner layer's gradient passes through a head that began as noise, and another run would draw
another. What every run learns is to give examples with like features like outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import tuned
from ..gradients import Features, Outer, Trace, normalised
from ..problem import Batch, Problem
from ..tensors import product, rows, spread_of, wide
from .base import Kernel, State, Traced
from .layer_inputs import LayerInputs, Layout, standardisation

_NAME, _TASK = "(linear probe)", "Linear probe"
_STEPS = 30  # of the head, on a training set of the usual size


class LinearProbe(Traced):
    """`φ(x)·φ(z)` for each output. A trace has the head's logits in place of the network's.

    Args:
        layout: That of the network's `LayerInputs`.
    """

    inputs: LayerInputs
    known: dict[int, Tensor]
    fits_data = True
    shows_network = False

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def bind(self, problem: Problem) -> Kernel:
        bound: Any = super().bind(problem)
        bound.inputs, bound.known = LayerInputs(problem, layout=self.layout), {}
        return bound

    def fit(self) -> State:
        problem, train = self.context, self.context.train
        sample, indices, read, residuals = train.spread(tuned.PROBED), [], [], []
        self.state = self._span(train.spread(tuned.PROBE_SPAN, sample))
        for batch in train.batches(sample, _TASK):
            indices += batch.indices.tolist()
            read.append(self._coordinates(batch))
            zeros = problem.probe.outputs.new_zeros(len(batch), *problem.probe.outputs.shape[1:])
            residuals.append(wide(rows(problem.descent(batch, zeros))))
        x, targets = wide(torch.cat(read)), torch.cat(residuals)
        length = (len(x) / tuned.PROBE_SIZE) ** tuned.PROBE_GROWTH  # of the head's training
        values, vectors = torch.linalg.eigh(x.T @ x / len(x))
        damping = 1 + values * length / tuned.PROBE_RIDGE
        features, unit = x @ (mixing := vectors * damping.rsqrt()), normalised(targets)[0]
        gain = spread_of(features @ features.T * (unit @ unit.T)) ** -0.5
        head = damping[:, None] * mixing.T @ self._head(x, targets, length) / gain
        basis = self.state["basis"]
        self.known = dict(zip(indices, (gain * features).to(basis)))
        return self.state | {"basis": (gain * mixing.T).to(basis) @ basis, "head": head.to(basis)}

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        x, like = self._coordinates(batch), self.context.probe.outputs

        def features(v: Tensor) -> Features:
            v, scale = normalised(v)
            return Features({_NAME: Outer(v.to(x)[:, None], x[:, None])}, scale)

        def by_position(v: Tensor, lengths: Sequence[int]) -> list[Features]:
            return [Features({}, wide(x.new_zeros(length))) for length in lengths]

        yield Trace(
            (x @ self.state["head"]).view(-1, *like.shape[1:]).to(like), features, by_position
        )

    def settings(self) -> dict[str, Any]:
        return {"layout": self.layout}

    def _span(self, sample: Tensor) -> State:
        """How to standardise the inputs, and an orthonormal basis of those of these examples."""
        batches = self.context.train.batches(sample, _TASK)
        indices, read = zip(*((batch.indices, self.inputs(batch)) for batch in batches))
        mean, scale = standardisation(x := torch.cat(read), self.inputs.widths, self.inputs.bags)
        double = wide(x := _directions(x, mean, scale))
        values, vectors = torch.linalg.eigh(gram := double @ double.T)
        mixing = vectors * values.clamp(min=1e-4).rsqrt()
        self.known = dict(zip(torch.cat(indices).tolist(), (gram @ mixing).to(x)))
        return {"mean": mean, "scale": scale, "basis": mixing.T.to(x) @ x}

    def _head(self, x: Tensor, residuals: Tensor, length: float) -> Tensor:
        """Its weights after a brief descent, from the examples' residuals at zero."""
        softmax = self.context.objective.link == "softmax"
        link = (lambda logits: logits.softmax(1)) if softmax else torch.sigmoid
        head, steps = x.new_zeros(x.shape[1], residuals.shape[1]), math.ceil(_STEPS * length)
        chance = link(head)[0, 0]
        weights = residuals.abs().amax(1, keepdim=True) / (1 - chance)
        rate = tuned.PROBE_RATE * length / steps * chance**-0.5 / weights.sum().clamp(min=1e-300)
        for _ in range(steps):
            head += x.T @ (residuals - weights * (link(x @ head) - chance)) * rate
        return head

    def _coordinates(self, batch: Batch) -> Tensor:
        """`φ`. The examples that the fit has read need no second pass."""
        state, known = self.state, {} if batch.role == "query" else self.known
        found = [known.get(index) for index in batch.indices.tolist()]
        if new := [place for place, row in enumerate(found) if row is None]:
            x = _directions(self.inputs(batch[torch.tensor(new)]), state["mean"], state["scale"])
            for place, row in zip(new, product(x, state["basis"])):
                found[place] = row
        return torch.stack(found)  # type: ignore[arg-type]


def _directions(inputs: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Unit vectors, and a constant for the head's bias."""
    return F.pad(F.normalize((inputs - mean) * scale), (0, 1), value=tuned.PROBE_BIAS)

"""The kernel of a new head that is trained on what enters every layer of a frozen network.

An inner layer's gradient passes through a head that began as noise, and another run would draw
another. What every run learns is to give examples with like features like outputs.
"""

from __future__ import annotations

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

_NAME = "(linear probe)"
_STEPS = 30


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
        problem, indices, read, residuals = self.context, [], [], []
        for batch in problem.train.batches(problem.train.spread(tuned.PROBED), "Linear probe"):
            indices += batch.indices.tolist()
            read.append(self.inputs(batch))
            zeros = problem.probe.outputs.new_zeros(len(batch), *problem.probe.outputs.shape[1:])
            residuals.append(wide(rows(problem.descent(batch, zeros))))
        mean, scale = standardisation(x := torch.cat(read), self.inputs.widths, self.inputs.bags)
        x, targets = _directions(x, mean, scale), torch.cat(residuals)
        gram = (double := wide(x)) @ double.T
        values, vectors = torch.linalg.eigh(gram)
        damping = 1 + values / len(x) / tuned.PROBE_RIDGE
        mixing = vectors * (values.clamp(min=1e-4) * damping).rsqrt()
        features, unit = gram @ mixing, normalised(targets)[0]
        gain = spread_of(features @ features.T * (unit @ unit.T)) ** -0.5
        head = damping[:, None] * features.T @ self._dual(gram, targets) / gain
        self.known = dict(zip(indices, (gain * features).to(mean)))
        state = {"mean": mean, "scale": scale, "basis": (gain * mixing.T).to(x) @ x, "head": head}
        return {name: value.to(mean) for name, value in state.items()}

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

    def _dual(self, gram: Tensor, residuals: Tensor) -> Tensor:
        """Each example's weight in the head after a brief descent, from its residual at zero."""
        softmax = self.context.objective.link == "softmax"
        link = (lambda logits: logits.softmax(1)) if softmax else torch.sigmoid
        chance = link(dual := torch.zeros_like(residuals))[0, 0]
        weights = residuals.abs().amax(1, keepdim=True) / (1 - chance)
        rate = tuned.PROBE_RATE * chance**-0.5 / _STEPS / weights.sum().clamp(min=1e-300)
        for _ in range(_STEPS):
            dual += rate * (residuals - weights * (link(gram @ dual) - chance))
        return dual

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

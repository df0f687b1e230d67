"""An imagined layer of a classifier: a linear map from every layer's mean input to the logits.

An inner layer's gradient passes through a head that began as noise, and another run would draw
another. What every run learns is to give examples with like features like outputs.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gradients import Features, Outer, Trace
from ..tensors import close, product, spread_of, wide
from .base import State

BYPASS = "(bypass)"
_INPUT, _GAIN = ":input", f"{BYPASS}:gain"  # the first follows a layer's name and a side's number
_ROUNDING = 1e-5  # of a gradient, at padding; of an input's square, where it never varies


def unfitted(trace: Trace) -> State:
    """For each layer that shows its input, a mean of zero above a gain of one.

    Which side of a matrix is the input depends on how it is stored: the one that `v` leaves alone.
    """
    v = torch.ones_like(trace.outputs).view(len(trace.outputs), -1).cumsum(1)
    first, second = (trace.features(sign * v).factors for sign in (1, -1))
    return {
        f"{name}:{side}{_INPUT}": x.new_tensor([[0], [1]]).repeat(1, x.shape[2])
        for name, factor in first.items()
        if isinstance(factor, Outer)
        for side, (x, again) in enumerate(zip(factor.tensors, second[name].tensors))
        if x.any() and close(x, again)
    }


def fitted(sample: Outer, state: State, spread: float) -> State:
    """From gradients under the `unfitted` state: each layer is standardised, and all are whitened.

    Args:
        spread: What the products between two examples are brought to.
    """
    keys, raw = _inputs(state), wide(sample.right[:, 0, :-1])
    found, parts = {}, []
    for key, x in zip(keys, raw.split([state[key].shape[1] for key in keys], 1)):
        variance, mean = torch.var_mean(x, 0, correction=0)
        varies = variance.mean() > _ROUNDING * x.square().mean()
        gain = (variance.mean() * raw.shape[1]).rsqrt().where(varies, 0)
        found[key] = torch.stack([mean, gain.expand_as(mean)])
        parts.append((x - mean) * gain)
    inputs, v = F.pad(torch.cat(parts, 1), (0, 1), value=1), wide(sample.left[:, 0])
    _, roots, directions = torch.linalg.svd(inputs, full_matrices=False)
    kept = (1 + roots**2 / roots.square().mean()).rsqrt()
    found[BYPASS], inputs = (1 - kept).sqrt()[:, None] * directions, inputs @ directions.T * kept
    found[_GAIN] = v.new_tensor(spread / spread_of(inputs @ inputs.T * (v @ v.T))).sqrt()
    return {key: value.to(sample.right) for key, value in found.items()}


def added(sketch: Features, v: Tensor, state: State, by_position: bool) -> Features:
    """The sketch with the gradient `v ⊗ φ`, if the state has a bypass.

    Args:
        v: The direction that made the sketch, at unit size.
        by_position: The rows are the positions of one example, and get their parts of `φ`.
    """
    if not (parts := [_mean(sketch, key, state, by_position) for key in _inputs(state)]):
        return sketch
    inputs = F.pad(torch.cat(parts, 1), (0, 1), value=not by_position)
    if BYPASS in state:
        inputs = state[_GAIN] * (inputs - product(inputs, state[BYPASS]) @ state[BYPASS])
    own = Outer(v.to(inputs).expand(len(inputs), -1)[:, None], inputs[:, None])
    return Features({**sketch.factors, BYPASS: own}, sketch.scale)


def _mean(sketch: Features, key: str, state: State, by_position: bool) -> Tensor:
    """A layer's standardised input, averaged over the positions that reach the output."""
    name, side = key.removesuffix(_INPUT).rsplit(":", 1)
    (mean, gain), factor = state[key], sketch.factors.get(name)
    if not isinstance(factor, Outer):  # the layer did not run
        return mean.new_zeros(len(sketch), len(mean))
    inputs, sizes = factor.tensors[int(side)], factor.tensors[1 - int(side)].norm(dim=2)
    axes = (0, 1) if by_position else 1
    real = (sizes > _ROUNDING * sizes.amax(axes, keepdim=True)).to(mean)
    shares = real / real.sum(axes, keepdim=True).clamp(min=1)
    return ((shares[:, None] @ inputs)[:, 0] - shares.sum(1, keepdim=True) * mean) * gain


def _inputs(state: State) -> list[str]:
    return sorted(key for key in state if key.endswith(_INPUT))

"""The default mapping's heads: from the model's frozen features to unit vectors."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..posterior import LowRankPosterior

CONSTANT = 0.15  # the part of every similarity that lets a zero-mean process fit an offset
_RANK, _UNIT_RANK, _WIDTH = 64, 128, 128
_TRAINED = ("place.", "value.")


def unit(vectors: Tensor, linear: bool = False) -> Tensor:
    """Vectors of length one. With `linear`, gradients treat the norm as fixed (equation S30)."""
    norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(1e-12)
    return vectors / (norm.detach() if linear else norm)


class Heads:
    """`u_h = (√c, √(1 − c) · unit(value_h, unit(place, novelty)))`, with these parts:

    - `value_h` is head `h`'s own coordinate, learned from what leaves the model's last layers.
    - `place` is learned from the hidden features so that it keeps their nearest neighbours.
      Each head shifts it along its value: where the two overlap, the noise would blur the mean.
    - `novelty` is zero where those features are typical of the training set, so that the
      posterior variance grows where they are not.

    Args:
        state: What `initial_state` gave, or the `state` of trained heads.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.state = {
            name: value.detach().clone().requires_grad_(name.startswith(_TRAINED))
            for name, value in state.items()
        }

    def __call__(self, hidden: list[Tensor], units: Tensor, linear: bool = False) -> Tensor:
        """(examples, heads, dim) from a reading of the model."""
        direction, *others = self.encode(hidden, units, linear)
        return self.finish(
            self.raw(self.place(direction, linear), *others, linear=linear), linear=linear
        )

    def encode(self, hidden: list[Tensor], units: Tensor, linear: bool = False) -> list[Tensor]:
        """What training leaves alone: the input of `place`, and the other three of `raw`."""
        return _encode(self.state, torch.cat(hidden, 1), units, linear)

    def place(self, direction: Tensor, linear: bool = False) -> Tensor:
        """The hidden features' direction, folded into a few dimensions."""
        s = self.state
        bend = F.linear(8 * direction, s["place.in"], s["place.bias"]).relu() @ s["place.out"]
        return unit(direction @ s["place.linear"] + bend / 4 + 1e-6, linear)  # never of length 0

    def raw(
        self,
        place: Tensor,
        novelty: Tensor,
        summary: Tensor,
        readouts: Tensor,
        *,
        heads: Tensor | slice = slice(None),
        linear: bool = False,
    ) -> Tensor:
        """`(value_h, unit(place, novelty))` for some heads, given their readouts."""
        s = self.state
        value = (_hinges(readouts) * s["value.curve"][heads]).sum(2)
        shared = F.linear(summary, s["value.in"], s["value.bias"]).relu()
        value = value + shared @ s["value.out"][heads].T / 32
        place = place[:, None] + 2 * value[..., None] * s["value.shift"][heads]
        rest = unit(torch.cat([place, novelty[:, None].expand(*value.shape, -1)], 2), linear)
        return torch.cat([value[..., None], rest], 2)

    def finish(
        self, raw: Tensor, heads: Tensor | slice = slice(None), linear: bool = False
    ) -> Tensor:
        """`u` from `raw`."""
        learned = unit(raw - self.state["centre"][heads], linear)
        return F.pad((1 - CONSTANT) ** 0.5 * learned, (1, 0), value=CONSTANT**0.5)

    def recentre(self, raw: Tensor, heads: Tensor) -> None:
        """Makes the learned part of `u` average zero over these examples.

        Otherwise the posterior would use it to fit a large offset, and add its variation as error.
        """
        centre = raw.mean(0)
        for _ in range(6):
            centre = centre + unit(raw - centre).mean(0)
        self.state["centre"][heads] = centre


def initial_state(hidden: list[Tensor], units: Tensor, targets: Tensor, dim: int) -> dict:
    """Heads that are already close, by least squares. `targets` are standardised."""
    places = max(dim - 3, 1)
    spreads = [_spread(block).norm().expand(block.shape[1]) for block in hidden]
    joined, scale = torch.cat(hidden, 1), 1 / _nonzero(torch.cat(spreads))
    s = {"hidden.mean": joined.mean(0), "hidden.scale": scale}
    rank = min(_RANK, max(8, len(units) // 8))  # more would fit these examples and no others
    s["hidden.axes"], s["hidden.spread"] = _principal((joined - s["hidden.mean"]) * scale, rank)
    s["units.mean"], s["units.scale"] = units.mean(0), 1 / _nonzero(_spread(units))
    standard = (units - s["units.mean"]) * s["units.scale"]
    axes, spread = _principal(standard, _UNIT_RANK)
    s["units.axes"] = axes / spread
    # Each head has two readouts: the one unit most like it, and a regression on all of them.
    few = slice(1024)
    likeness = ((standard[few].T @ part).abs().argmax(0) for part in targets[few].split(512, 1))
    s["units.best"] = torch.cat(list(likeness))
    half = slice(0, None, 2)  # the other half then shows how far to trust the regression
    s["units.probe"] = (standard[half] @ s["units.axes"]).pinverse(1e-4) @ targets[half]
    energies = _components(s, joined)[1]
    s["novelty.mean"], s["novelty.spread"] = energies.mean(0), _spread(energies).clamp_min(0.05)
    s["novelty.gain"] = units.new_full((dim - 2 - places,), 0.2)  # empty if there is no room

    _, _, summary, readouts = _encode(s, joined, units, False)
    size = (0.9 / targets.abs().amax(0)).clamp(0.05, 0.35)
    wanted = (size * targets).clamp(-0.9, 0.9)
    wanted = wanted / (1 - wanted**2).sqrt()  # what the normalisation turns back into `wanted`
    curves = []
    for inputs, values in zip(readouts.split(16, 1), wanted.split(16, 1)):
        fit = LowRankPosterior.fit(_hinges(inputs), values, noise=1e-3)
        curves.append(fit.solve(fit.moment[None])[0])
    s["value.curve"] = torch.cat(curves).to(units)

    rank, heads = len(s["hidden.spread"]), targets.shape[1]
    for name, width in (("place", rank), ("value", summary.shape[1])):
        layer = nn.Linear(width, _WIDTH, device=units.device, dtype=units.dtype)
        s[f"{name}.in"], s[f"{name}.bias"] = layer.weight, layer.bias
    s["centre"] = units.new_zeros(heads, dim - 1)
    s["value.shift"] = units.new_zeros(heads, places)
    s["place.linear"] = torch.eye(rank, places).to(units)
    s["place.out"], s["value.out"] = units.new_zeros(_WIDTH, places), units.new_zeros(heads, _WIDTH)
    return s


def _encode(s: dict[str, Tensor], hidden: Tensor, units: Tensor, linear: bool) -> list[Tensor]:
    scores, energies = _components(s, hidden)
    unusual = ((energies - s["novelty.mean"]) / s["novelty.spread"]).abs().amax(1, keepdim=True)
    novelty = s["novelty.gain"] * (unusual - 2).clamp(0, 10)
    standard = (units - s["units.mean"]) * s["units.scale"]
    summary = standard @ s["units.axes"]
    readouts = torch.stack([standard[:, s["units.best"]], summary @ s["units.probe"]], 2)
    direction = unit(scores / s["hidden.spread"].sqrt(), linear)  # half whitened
    return [direction, novelty.detach() if linear else novelty, summary, readouts]


def _components(s: dict[str, Tensor], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Principal components; and the logs of the energy in them, outside them, and of the ratio."""
    centred = (hidden - s["hidden.mean"]) * s["hidden.scale"]
    scores = centred @ s["hidden.axes"]
    within = (scores / s["hidden.spread"]).square().mean(1)
    outside = (centred - scores @ s["hidden.axes"].T).square().sum(1)
    energies = (torch.stack([within, outside], 1) + 1e-3).log()
    return scores, torch.cat([energies, energies.diff()], 1)


def _hinges(readouts: Tensor) -> Tensor:
    """A basis of piecewise linear functions of each readout: (..., 2) gives (..., 22)."""
    knots = torch.linspace(-2.4, 2.4, 9, device=readouts.device, dtype=readouts.dtype)
    x = readouts[..., None]
    bends = 0.1 * ((x - knots) * (knots + 0.1).sign()).relu()  # small, so a line is preferred
    return torch.cat([x, torch.ones_like(x), bends], -1).flatten(-2)


def _principal(centred: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The leading axes of the rows and the standard deviation along each, floored."""
    _, values, axes = torch.svd_lowrank(centred, min(rank, *centred.shape), niter=3)
    values = _nonzero(values / len(centred) ** 0.5)
    return axes, values.clamp_min(1e-2 * values[0])


def _spread(values: Tensor) -> Tensor:
    return values.std(0, correction=0)


def _nonzero(values: Tensor) -> Tensor:
    return values.where(values > 1e-20, 1)

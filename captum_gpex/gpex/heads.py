"""The default mapping's heads: from the model's frozen features to unit vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..posterior import LowRankPosterior

_CONSTANT = 0.15  # the least part of a similarity that lets a zero-mean process fit an offset
_RANK = _WIDTH = 128  # principal components that are kept, and hidden units
_KNOTS = 9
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
        return self.features(self.place(direction, linear), *others, linear=linear)

    def encode(self, hidden: list[Tensor], units: Tensor, linear: bool = False) -> list[Tensor]:
        """What training leaves alone: the input of `place`, and the other three of `features`."""
        return _encode(self.state, torch.cat(hidden, 1), units, linear)

    def place(self, direction: Tensor, linear: bool = False) -> Tensor:
        """The hidden features' direction, folded into a few dimensions."""
        s = self.state
        bend = F.linear(8 * direction, s["place.in"], s["place.bias"]).relu() @ s["place.out"]
        return unit(direction @ s["place.linear"] + bend / 4 + 1e-6, linear)  # never of length 0

    def features(
        self,
        place: Tensor,
        novelty: Tensor,
        summary: Tensor,
        readouts: Tensor,
        *,
        heads: Tensor | slice = slice(None),
        linear: bool = False,
    ) -> Tensor:
        """`u` for some heads, given their readouts."""
        parts = self._parts(place, novelty, summary, readouts, heads=heads)
        learned = _folded(parts - self.state["centre"][heads], linear)
        share = self.state["constant"][heads, None]
        return torch.cat([share.sqrt().expand(len(parts), -1, 1), (1 - share).sqrt() * learned], 2)

    def recentre(self, *codes: Tensor, heads: Tensor) -> None:
        """Makes the learned part of `u` average zero over the examples with these codes.

        Otherwise the posterior would use it to fit a large offset, and add its variation as error.
        """
        parts = self._parts(*codes, heads=heads)
        centre = parts.mean(0)
        for _ in range(6):
            centre = centre + _folded(parts - centre).mean(0)
        self.state["centre"][heads] = centre

    def _parts(
        self,
        place: Tensor,
        novelty: Tensor,
        summary: Tensor,
        readouts: Tensor,
        *,
        heads: Tensor | slice,
    ) -> Tensor:
        s = self.state
        value = (_hinges(readouts, s["knots"][heads]) * s["value.curve"][heads]).sum(2)
        shared = F.linear(summary, s["value.in"], s["value.bias"]).relu()
        value = (s["size"][heads] * (value + shared @ s["value.out"][heads].T / 12))[..., None]
        place = place[:, None] + 2 * value * s["value.shift"][heads]
        return torch.cat([value, place, novelty[:, None].expand(*value.shape[:2], -1)], 2)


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
    axes, spread = _principal(standard, _RANK)
    s["units.axes"] = axes / spread
    # Each head has two readouts: the one unit most like it, and a regression on all of them,
    # scaled down so that the unit is preferred.
    few = slice(max(1024, 2**32 // (units.shape[1] * targets.shape[1])))
    ranks = _ranks(standard[few])
    likeness = ((_ranks(part) @ ranks.T).abs().argmax(1) for part in targets[few].split(512, 1))
    s["units.best"] = torch.cat(list(likeness))
    half = slice(0, None, 2)  # the other half then shows how far to trust the regression
    s["units.probe"] = 0.03 * (standard[half] @ s["units.axes"]).pinverse(1e-4) @ targets[half]
    energies = _components(s, joined)[1]
    s["novelty.mean"], s["novelty.spread"] = energies.mean(0), _spread(energies).clamp_min(0.05)
    s["novelty.gain"] = units.new_full((dim - 2 - places,), 0.2)  # empty if there is no room

    _, _, summary, readouts = _encode(s, joined, units, False)
    s["size"] = size = (0.9 / targets.abs().amax(0)).clamp(0.02, 0.35)
    wanted = (size * targets).clamp(-0.9, 0.9)
    wanted = wanted / (1 - wanted**2).sqrt() / size  # the normalisation turns this back
    knots, curves = [], []
    for inputs, values in zip(readouts.split(16, 1), wanted.split(16, 1)):
        knots.append(_knots(inputs, values))
        fit = LowRankPosterior.fit(_hinges(inputs, knots[-1]), values, noise=1e-4)
        curves.append(fit.solve(fit.moment[None])[0])
    s["knots"] = torch.cat(knots)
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


def constant_share(outputs: Tensor, size: Tensor, shrinkage: float) -> Tensor:
    """Each head's `c`. It is raised where the prior would visibly pull a large offset to zero.

    With `shrinkage` the noise over the number of inducing points, the posterior misses the offset
    by `shrinkage / c` of it and the variation by `shrinkage / ((1 − c) size²)`; this balances them.
    """
    offset = outputs.mean(0).abs() / _spread(outputs).clamp_min(1e-20)
    odds = (offset.clamp(max=1e9) * size**2) ** (2 / 3)
    visible = offset * shrinkage / _CONSTANT > 0.2
    return (visible * odds / (1 + odds)).clamp(_CONSTANT, 0.95)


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


def _folded(parts: Tensor, linear: bool = False) -> Tensor:
    """`unit(value, unit(rest))`."""
    value, rest = parts.split([1, parts.shape[2] - 1], 2)
    return unit(torch.cat([value, unit(rest, linear)], 2), linear)


def _hinges(readouts: Tensor, knots: Tensor) -> Tensor:
    """A basis of piecewise linear functions of each head's readouts, (examples, heads, any)."""
    x = readouts[..., None]
    bends = 0.1 * ((x - knots) * knots.sign()).relu()  # small, so that a line is preferred
    return torch.cat([x, torch.ones_like(x), bends], -1).flatten(-2)


def _knots(readouts: Tensor, values: Tensor) -> Tensor:
    """(heads, 2, knots), with density √slope: crowded where a sigmoid leaves its saturation."""
    x = readouts.permute(1, 2, 0)
    y = values.T[:, None]
    y = (y * (x * y).sum(2, keepdim=True).sign()).sort().values
    x = x.sort().values
    length = F.pad((x.diff() * y.diff()).sqrt().cumsum(2), (1, 0))
    marks = length[..., -1:] * torch.linspace(0, 1, _KNOTS + 2)[1:-1].to(length)
    return x.gather(2, torch.searchsorted(length.contiguous(), marks.contiguous()))


def _ranks(values: Tensor) -> Tensor:
    """Each column's ranks as a unit row, so that products are Spearman's correlations."""
    rows = values.T.contiguous()
    ordered = rows.sort().values
    ranks = sum(torch.searchsorted(ordered, rows, right=right) for right in (False, True))
    return unit((ranks - len(values)).to(values))  # type: ignore[union-attr]


def _principal(centred: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The leading axes of the rows and the standard deviation along each, floored."""
    _, values, axes = torch.svd_lowrank(centred, min(rank, *centred.shape), niter=3)
    values = _nonzero(values / len(centred) ** 0.5)
    return axes, values.clamp_min(1e-2 * values[0])


def _spread(values: Tensor) -> Tensor:
    return values.std(0, correction=0)


def _nonzero(values: Tensor) -> Tensor:
    return values.where(values > 1e-20, 1)

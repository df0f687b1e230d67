"""Evaluates the trained default mapping that files of release 0.1 hold. It never changes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.base import State
from ..problem import Batch, Network
from ..tensors import at_least_single, rows
from .taps import Tap, read
from .vectors import Vectors, unit


class EarlierMapping:
    """Two small networks on the model's features: one gives a place, and one each head's value."""

    def __init__(self, state: State, network: Network) -> None:
        self.s = {name: value.to(network.device) for name, value in state.items()}
        self.taps = [Tap(*fields) for fields in state["taps"].tolist()]

    def run(self, network: Network, batch: Batch, linear: bool = False) -> tuple[Tensor, Vectors]:
        outputs, hidden, units = read(network, batch, self.taps)
        s, (place, novelty) = self.s, self._place(torch.cat(hidden, 1), linear)
        value = self._value(units)[..., None]
        place = place[:, None] + 2 * value * s["value.shift"]
        parts = torch.cat([value, place, novelty[:, None].expand(*value.shape[:2], -1)], 2)
        value, rest = (parts - s["centre"]).tensor_split([1], 2)
        learned = unit(torch.cat([value, unit(rest, linear)], 2), linear)
        share = s["constant"][:, None]
        u = torch.cat([share.sqrt().expand(len(parts), -1, 1), (1 - share).sqrt() * learned], 2)
        return outputs, Vectors(rows(at_least_single(outputs)), u)

    def reader(self, network: Network) -> nn.Module:
        return network.model

    def state(self) -> State:
        return self.s

    def _place(self, hidden: Tensor, linear: bool) -> tuple[Tensor, Tensor]:
        s = self.s
        centred = (hidden - s["hidden.mean"]) * s["hidden.scale"]
        scores = centred @ s["hidden.axes"]
        within = (scores / s["hidden.spread"]).square().mean(1)
        outside = (centred - scores @ s["hidden.axes"].T).square().sum(1)
        energies = (torch.stack([within, outside], 1) + 1e-3).log()
        energies = torch.cat([energies, energies.diff()], 1)
        unusual = ((energies - s["novelty.mean"]) / s["novelty.spread"]).abs().amax(1, keepdim=True)
        novelty = s["novelty.gain"] * (unusual - 2).clamp(0, 10)
        direction = unit(scores / s["hidden.spread"].sqrt(), linear)
        bend = F.linear(8 * direction, s["place.in"], s["place.bias"]).relu() @ s["place.out"]
        place = unit(direction @ s["place.linear"] + bend / 4 + 1e-6, linear)
        return place, novelty.detach() if linear else novelty

    def _value(self, units: Tensor) -> Tensor:
        s = self.s
        standard = (units - s["units.mean"]) * s["units.scale"]
        summary = standard @ s["units.axes"]
        x = torch.stack([standard[:, s["units.best"]], summary @ s["units.probe"]], 2)[..., None]
        bends = 0.1 * ((x - s["knots"]) * s["knots"].sign()).relu()
        basis = torch.cat([x, torch.ones_like(x), bends], -1).flatten(-2)
        shared = F.linear(summary, s["value.in"], s["value.bias"]).relu()
        return s["size"] * ((basis * s["value.curve"]).sum(2) + shared @ s["value.out"].T / 12)

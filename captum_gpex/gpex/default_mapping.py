"""The default mapping, in closed form: from the model's own features and outputs to `u`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.base import State
from ..problem import Batch, Network, Problem
from ..tensors import at_least_single, close, far_mean, require_finite, rows
from .mappings import require_heads
from .taps import Tap, find_taps, read
from .training import reseed, varying
from .vectors import ALL, Heads, Vectors, spans, unit

# docs/fidelity.md has what each of these earns.
DIM = 64
VALUE, CONSTANT = 0.5, 0.05  # shares of a similarity; the features have the rest
MARGIN = 1.5  # of the range that the value spans, over that of the sample
NOVELTY = 0.05  # for each deviation beyond two
SHRINKAGE = 1e-4  # of an output's variation, that the default noise may cost
_ROUNDING = 0.03  # of noise times inducing points, below which float32 would blur the scores
_SAMPLE = 8192  # examples
_BRANCHES = 3  # last layers, that are read side by side


class Sample(NamedTuple):
    """Training examples that were read once, for both the mapping and the posterior.

    Attributes:
        values: The explained outputs, or the input of a much wider last layer that gives them.
        hidden: The log of the length of the model's last features; then each tapped layer's
            features, at unit length.
    """

    positions: Tensor
    values: Tensor
    hidden: Tensor


class DefaultMapping:
    """`u_h = (√a · (t_h, √(1 − t_h²)), √c, √(1 − a − c) · unit(place, novelty))`, where

    - `t_h` is head `h`'s output, moved and scaled to lie well within ±1 on the training set. The
      posterior mean is then a linear function of `u`. Beyond ±1 it still is, and `u` grows.
    - `place` is the direction of the model's features, in their leading principal components.
    - `novelty` is zero where those features are typical, so the variance grows where they are not.
    """

    def __init__(self, state: State, network: Network) -> None:
        self.s = {name: value.to(network.device) for name, value in state.items()}
        self.taps = [Tap(*fields) for fields in state["taps"].tolist()]
        self.readout = _last_layer(network, self.taps) if state["narrow"] else None

    def run(self, network: Network, batch: Batch, linear: bool = False) -> tuple[Tensor, Vectors]:
        outputs, values, hidden = self.read(network, batch, linear)
        return outputs, self.vectors(values, hidden, linear)

    def read(
        self, network: Network, batch: Batch, linear: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs as they came, and the `values` and `hidden` of a `Sample`."""
        outputs, blocks, _ = read(network, batch, self.taps)
        values = rows(at_least_single(outputs)) if self.readout is None else blocks[0]
        length = (blocks[0].norm(dim=1, keepdim=True) + 1e-12).log()
        return outputs, values, torch.cat([length, *(unit(each, linear) for each in blocks)], 1)

    def vectors(self, values: Tensor, hidden: Tensor, linear: bool = False) -> Vectors:
        """Those of a reading."""
        s, (scores, signs) = self.s, _components(self.s, hidden)
        unusual = ((signs - s["usual"]) / s["leeway"]).amax(1, keepdim=True)
        novelty = s["novelty"] * ((unusual.detach() if linear else unusual) - 2).clamp(0, 10)
        place = unit(torch.cat([unit(scores, linear), novelty], 1), linear)
        _, constant, rest = s["shares"].sqrt()
        shared = torch.cat([constant.expand(len(place), 1), rest * place], 1)
        return _Placed(self, values, shared, scores.detach().norm(dim=1) / s["size"])

    def outputs(self, values: Tensor, heads: Heads) -> Tensor:
        """Some heads' outputs, from `Sample.values`."""
        if self.readout is None:
            return values[:, heads]
        parts = (p if p is None else p.detach()[heads].to(values) for p in self.readout)
        return F.linear(values, *parts)  # type: ignore[arg-type]

    def reader(self, network: Network) -> nn.Module:
        return network.model

    def state(self) -> State:
        return self.s


class _Placed(Vectors):
    """Vectors whose own parts follow from the outputs, when they are asked for.

    The `tensors` are `Sample.values`, the shared part, and the length that `place` had.
    """

    def __init__(self, mapping: DefaultMapping, *tensors: Tensor) -> None:
        self.mapping, self.tensors = mapping, tensors
        self.shape = len(mapping.s["middle"]), 2 + self.shared.shape[1]

    def outputs(self, heads: Heads = ALL) -> Tensor:
        return self.mapping.outputs(self.tensors[0], heads)

    def own(self, heads: Heads = ALL) -> Tensor:
        s = self.mapping.s
        t = (self.outputs(heads) - s["middle"][heads]) / s["reach"][heads]
        return s["shares"][0].sqrt() * torch.stack([t, (1 - t * t).clamp_min(1e-12).sqrt()], 2)

    @property
    def shared(self) -> Tensor:
        return self.tensors[1]

    def evidence(self, head: Tensor) -> Tensor:
        u = super().evidence(head)
        return torch.cat([u[:, :1], 0 * u[:, 1:3], u[:, 3:] * self.tensors[2][:, None]], 1)


def fit_default(problem: Problem, dim: int, inducing: int) -> tuple[State, State, Sample]:
    """The mapping's state; the noise and the prior's mean that suit it; and what was read."""
    network, probe = problem.network, problem.probe
    taps = find_taps(problem)
    if sum(tap.last for tap in taps) > _BRANCHES:  # a residual stream: the outputs are the features
        taps = []
    s = {"taps": torch.tensor(taps).long().view(-1, len(Tap._fields))}
    outputs, blocks, _ = read(network, network.place(probe.batch), taps)
    s["narrow"] = torch.tensor(_is_narrow(_last_layer(network, taps), blocks[0], outputs))
    mapping = DefaultMapping(s, network)
    sample = _sample(problem, mapping)
    values, hidden = _ordinary(sample.values, sample.hidden)
    reseed(problem.seed, 0)  # the model may have drawn numbers, once for each batch
    s |= _feature_state(hidden.cpu(), dim - 3)

    ranges, means, deviations = [], [], []
    for heads in spans(problem.width, len(values)):
        outputs = mapping.outputs(values, heads)
        ranges.append(torch.stack(outputs.aminmax(dim=0)))
        means.append(outputs.mean(0) if network.next_only else far_mean(outputs))
        deviations.append(outputs.std(0, correction=0))
    low, high = extremes = torch.cat(ranges, 1)
    live = varying(extremes)
    s["middle"] = (low + high) / 2
    s["reach"] = torch.where(live, MARGIN * (high - low) / 2, high.abs() + (high == 0))
    s["shares"] = high.new_tensor([VALUE, CONSTANT, 1 - VALUE - CONSTANT])
    energy = torch.where(live, VALUE * (torch.cat(deviations) / s["reach"]) ** 2, 1).min()
    noise = SHRINKAGE * inducing * energy.clamp(max=CONSTANT)
    prior = {"noise": noise.clamp(_ROUNDING / inducing, 1)}
    return s, prior | ({"offset": mean} if (mean := torch.cat(means)).any() else {}), sample


def _feature_state(hidden: Tensor, room: int) -> State:
    """What makes `place` and `novelty`, which share this many dimensions.

    A quarter of the examples take no part in the components, and show what is usual for new ones.
    """
    order = torch.randperm(len(hidden))
    held, seen = order.tensor_split([len(order) // 4]) if len(order) >= 16 else (order, order)
    s = {"mean": hidden[seen, 1:].mean(0)}
    centred = hidden[seen, 1:] - s["mean"]
    rank = min(room - (room > 1), *centred.shape)
    _, values, axes = torch.svd_lowrank(centred, min(rank + 8, *centred.shape), niter=3)
    s["axes"], values = axes[:, :rank].contiguous(), values[:rank] / len(centred) ** 0.5
    s["size"] = values.norm() + 1e-6
    s["spread"] = values + 1e-2 * s["size"]
    signs = _components(s, hidden[held])[1]
    s["usual"], s["leeway"] = signs.mean(0), signs.std(0, correction=0).clamp_min(0.05)
    s["novelty"] = hidden.new_full((int(room > 1),), NOVELTY)
    return s


def _components(s: State, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Principal components; and signs of novelty: the logs of the Mahalanobis distance among them,
    of the distance from them, and of the features' length and its inverse."""
    length, centred = hidden[:, :1], hidden[:, 1:] - s["mean"]
    scores = centred @ s["axes"]
    within = (scores / s["spread"]).square().sum(1, keepdim=True)
    outside = (centred - scores @ s["axes"].T).square().sum(1, keepdim=True)
    outside = outside / s["size"] ** 2
    return scores, torch.cat([(within + 1).log(), (outside + 1e-3).log(), length, -length], 1)


def _last_layer(network: Network, taps: list[Tap]) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of the first tap, if that is a linear layer."""
    layer = [*network.model.modules()][taps[0].module] if taps and taps[0].module >= 0 else None
    return (layer.weight, layer.bias) if isinstance(layer, nn.Linear) else None


def _is_narrow(layer: Any, hidden: Tensor, outputs: Tensor) -> bool:
    """Whether that layer gives the outputs from far fewer numbers, as with a vocabulary."""
    heads, width = outputs[0].numel(), hidden.shape[1]
    if layer is None or layer[0].shape != (heads, width) or heads < 2 * width:
        return False
    return close(F.linear(hidden.to(layer[0]), *layer), rows(outputs), 1e-5)


def _sample(problem: Problem, mapping: DefaultMapping) -> Sample:
    """As many examples as the budget holds."""
    network, train = problem.network, problem.train

    def reading(batch: Batch) -> Sample:
        outputs, values, hidden = mapping.read(network, network.place(batch))
        require_heads(network.checked(outputs, batch), problem.width)
        what = "the hidden features of training example {}"
        hidden = require_finite(hidden, batch.indices, what)
        return Sample(train.positions(batch.indices), values, hidden)

    each = sum(part[0].nbytes for part in reading(problem.probe.batch[:1]))
    count = max(256, min(_SAMPLE, problem.budget.nominal.queries // (6 * each)))
    parts = map(reading, train.batches(train.spread(count), "Reading features"))
    return Sample(*map(torch.cat, zip(*parts)))


def _ordinary(values: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Without gross outliers, such as a row that marks a missing value by −999."""
    lengths = hidden[:, 0].exp()
    usual = lengths.quantile(0.98, interpolation="lower")
    kept = (lengths <= 5 * usual) | (usual < 1e-11)
    return (values, hidden) if kept.all() else (values[kept], hidden[kept])

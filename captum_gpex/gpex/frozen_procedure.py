"""Trains the default mapping on frozen features, which are computed once for a sample."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..posterior import LowRankPosterior
from ..problem import Batch, Problem
from ..tensors import at_least_single, require_finite, rows
from .heads import constant_share, initial_state
from .mappings import FrozenMapping, require_heads
from .taps import Tap, find_taps, read
from .training import Procedure, Training, reseed, split, varying

_SAMPLE = 8192  # examples; the heads are too small to gain from more
_HEADS = 32  # in one step, so that its cost does not grow with their number
_NEIGHBORS, _TEMPERATURE = 10, 0.2


class FrozenProcedure(Procedure):
    """Minimises the squared error of the posterior mean, and keeps the model's neighbours near.

    Each step estimates `UᵀU` and `Uᵀv` from a fresh batch, scaled up to the number of inducing
    points, so no row goes stale. The work is small and serial, so it is done on the CPU.
    """

    learning_rate, interval = 3e-3, 50

    def __init__(
        self, problem: Problem, dim: int, noise: float, inducing: Tensor, settings: Training
    ) -> None:
        taps = find_taps(problem)
        outputs, units, *hidden = _ordinary(_sample(problem, taps))
        reseed(problem.seed, 0)  # the model may have drawn numbers, once for each batch
        spread = torch.where(varying(outputs), outputs.std(0, correction=0), torch.inf)
        self.targets = (outputs - outputs.mean(0)) / spread
        # A batch says nothing of a head that varies on a few examples only: it stays as it starts.
        self.live = (varying(outputs) & (self.targets.abs().amax(0) < 15)).nonzero()[:, 0]
        self.offset = (outputs.mean(0).abs() > 5 * spread).nonzero()[:, 0]
        self.seen, self.held = split(len(outputs))
        seen = self.seen
        state = initial_state(
            [block[seen] for block in hidden], units[seen], self.targets[seen], dim
        )
        shrinkage = noise / len(inducing)
        state["constant"] = constant_share(outputs, state["size"], shrinkage)
        middle = outputs.mean(0)
        reach = 3 * (outputs - middle).abs().max() + 1e-3 * middle.abs()
        state["bounds"] = torch.stack([middle - reach, middle + reach])
        state["taps"] = torch.tensor(taps, dtype=torch.long).view(-1, len(Tap._fields))
        self.mapping = FrozenMapping(state, torch.device("cpu"))
        self.heads = self.mapping.heads
        self.codes = self.heads.encode(hidden, units)
        self.noise, self.size = shrinkage, min(settings.batch_size or 128, len(seen))
        directions, count = self.codes[0][seen], min(_NEIGHBORS + 1, len(seen))
        nearest = [(part @ directions.T).topk(count).indices for part in directions.split(256)]
        self.nearest = seen[torch.cat(nearest)[:, min(1, count - 1) :]]

    def loss(self) -> Tensor:
        picks = torch.randperm(len(self.seen))[: self.size]
        partners = self.nearest[picks, torch.randint(self.nearest.shape[1], picks.shape)]
        both = torch.cat([self.seen[picks], partners])
        place = self.heads.place(self.codes[0][both])
        # Each example must tell one of its nearest neighbours from the others' (InfoNCE).
        logits = place[: self.size] @ place[self.size :].T / _TEMPERATURE
        loss = F.cross_entropy(logits, torch.arange(self.size))
        if not len(self.live):
            return loss
        heads = self.live[torch.randperm(len(self.live))[:_HEADS]]
        u = self._features(both, heads)
        v = self.targets[both[:, None], heads]
        posterior = LowRankPosterior.fit(u[: self.size], v[: self.size], self.noise * self.size)
        return loss + F.mse_loss(posterior.predict(u).mean, v)

    def check(self) -> tuple[Tensor, Tensor]:
        for heads in self.offset.split(4) if len(self.offset) else ():
            self.heads.recentre(*self._codes(torch.arange(len(self.targets)), heads), heads=heads)
        means, seen = [], self.seen[:1024]
        for heads in torch.arange(self.targets.shape[1]).split(_HEADS):
            u, v = self._features(seen, heads), self.targets[seen[:, None], heads]
            posterior = LowRankPosterior.fit(u, v, self.noise * len(seen))
            means.append(posterior.predict(self._features(self.held, heads)).mean)
        return self.targets[self.held], torch.cat(means, 1)

    def _features(self, examples: Tensor, heads: Tensor) -> Tensor:
        return self.heads.features(*self._codes(examples, heads), heads=heads)

    def _codes(self, examples: Tensor, heads: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        direction, novelty, summary = (code[examples] for code in self.codes[:3])
        place = self.heads.place(direction).detach()  # only the neighbours train it
        return place, novelty, summary, self.codes[3][examples[:, None], heads]


def _ordinary(columns: list[Tensor]) -> list[Tensor]:
    """The sample without gross outliers, such as a row that marks a missing value by −999."""
    features = torch.cat(columns[1:], 1)
    distances = (features - features[:256].median(0).values).norm(dim=1)
    usual = distances.quantile(0.98, interpolation="lower")
    return [column[distances <= 5 * usual] for column in columns] if usual > 0 else columns


def _sample(problem: Problem, taps: list[Tap]) -> list[Tensor]:
    """The outputs, units and each hidden block, for as many examples as the budget holds."""
    network, train = problem.network, problem.train

    def columns(batch: Batch) -> list[Tensor]:
        outputs, hidden, units = read(network, network.place(batch), taps)
        require_heads(network.checked(outputs, batch), problem.width)
        what = "the hidden features of training example {}"
        parts = [rows(at_least_single(outputs)), units, *hidden]
        return [require_finite(part, batch.indices, what).cpu() for part in parts]

    each = sum(part[0].nbytes for part in columns(problem.probe.batch))
    count = max(256, min(_SAMPLE, problem.budget.nominal.queries // (6 * each)))
    parts = map(columns, train.batches(train.spread(count), "Reading features"))
    return [torch.cat(column) for column in zip(*parts)]

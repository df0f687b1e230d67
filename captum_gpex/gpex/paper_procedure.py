"""The paper's training of a mapping (Algorithms S2 to S4)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..posterior import LowRankPosterior
from ..problem import Batch, Problem, TrainSet
from ..tensors import at_least_single, require_finite, rows
from .backbone import Branched
from .mappings import ModuleMapping, require_heads
from .training import Training, split


class PaperProcedure:
    """Minimises `(mean − f)² / variance + log variance` on mixed inputs (equation S9).

    Each step maps a batch of inducing points anew and puts them in place of their stored rows, so
    that the gradient passes through the posterior too. Each check refreshes every row.
    It draws from the global random generators.

    Attributes:
        interval: Steps between two checks.
    """

    posterior: LowRankPosterior
    rows: Tensor

    def __init__(
        self, problem: Problem, module: Branched, noise: float, inducing: Tensor, settings: Training
    ) -> None:
        self.network, self.train = problem.network, problem.train
        self.noise, self.settings, self.module = noise, settings, module
        self.mapping = ModuleMapping(module)
        self.size = 1 if self.train.ragged else settings.batch_size or 32
        self.seen, self.held = split(len(self.train))
        kept = torch.isin(inducing, self.seen)
        self.inducing = inducing[kept] if kept.any() else inducing
        self.interval = max(100, len(self.inducing) // self.size)
        self.source = self.train if settings.augmented is None else TrainSet(settings.augmented)
        self.pool = self.seen if settings.augmented is None else self.source.shard
        module.calibrate(self._queries())
        sample = self.mapping.features(self.network.place(problem.probe.batch))[0]
        size = 2 * len(self.inducing) * sample.nbytes
        problem.budget.require(size, "The inducing points' rows", "Pass fewer with `inducing=`")
        self.heads = len(sample)
        self.targets = self._outputs(self.inducing)
        self.held_targets = self._outputs(self.held)

    def loss(self) -> Tensor:
        """The objective on a fresh batch."""
        with self._mixed(self._queries()) as queries:
            outputs, vectors = self.mapping.run(self.network, queries)
        picks = torch.randint(len(self.inducing), (self.size,)).unique()
        points = self.network.place(self.train.read(self.inducing[picks]))
        fresh = self.mapping.features(points)
        posterior = self.posterior.replace(self.rows[picks], fresh, self.targets[picks])
        self.rows[picks] = fresh.detach()
        self.posterior = LowRankPosterior(
            posterior.outer.detach(), posterior.moment.detach(), self.noise
        )
        mean, variance = posterior.predict(vectors.own())
        variance = (variance.detach() if self.settings.detach_variance else variance) + 1e-12
        # A mixture may lie outside the model's domain; it then teaches nothing.
        outputs = rows(outputs).where(rows(outputs).isfinite(), mean.detach())
        return ((mean - outputs) ** 2 / variance + variance.log()).mean()

    def check(self) -> tuple[Tensor, Tensor]:
        """Refreshes every inducing point. Returns held-out outputs, and the posterior mean."""
        self.rows = self._features(self.inducing)
        self.posterior = LowRankPosterior.fit(self.rows, self.targets, self.noise)
        return self.held_targets, self.posterior.predict(self._features(self.held)).mean

    def _queries(self) -> Batch:
        picks = self.pool[torch.randint(len(self.pool), (self.size,))]
        return self.network.place(self.source.read(picks))

    def _outputs(self, indices: Tensor) -> Tensor:
        outputs = (self.network(batch) for batch in self.train.batches(indices, "Reading outputs"))
        return torch.cat([at_least_single(require_heads(each, self.heads)) for each in outputs])

    def _features(self, indices: Tensor) -> Tensor:
        def features(batch: Batch) -> Tensor:
            u = self.mapping.features(self.network.place(batch))
            return require_finite(u, batch.indices, "the mapping's features of training example {}")

        return torch.cat(
            [features(self.train.read(part)) for part in indices.split(self.train.batch_size)]
        )

    @contextmanager
    def _mixed(self, batch: Batch) -> Iterator[Batch]:
        """Each example mixed with the next: numbers as they come, and tokens once embedded."""
        shares = 3 * torch.rand(len(batch)) - 1

        def mix(values: Any) -> Any:
            if not values.is_floating_point() or values.shape[:1] != shares.shape:
                return values
            weights = shares.to(values).view(-1, *[1] * (values.ndim - 1))
            return values.roll(1, 0).lerp(values, weights)

        with ExitStack() as stack:
            if self.settings.mixing:
                masks = {key: value for key, value in batch.kwargs.items() if key.endswith("mask")}
                batch = batch.map(mix)
                batch = replace(batch, kwargs=batch.kwargs | masks)
                for module in [*self.network.model.modules(), *self.module.modules()]:
                    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                        stack.enter_context(module.register_forward_hook(lambda *a: mix(a[2])))
            yield batch

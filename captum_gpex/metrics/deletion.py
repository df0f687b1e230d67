"""Deletion curves: remove what an explainer ranks highest, retrain, and see what changes."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, ClassVar, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError, NumericalError
from ..tensors import seeded
from ..visualization import plot_deletion_curves
from ._checks import share_of
from ._evaluation import RANDOM, Evaluation
from ._retraining import Retrainer, TrainFunction
from ._scores import ranking
from .estimate import Estimate, estimate
from .report import Report


class Curves(NamedTuple):
    """DEL− and DEL+ of one explainer: an estimate for each fraction."""

    minus: list[Estimate]
    plus: list[Estimate]


class DeletionReport(Report):
    """What `deletion_curves` found.

    Attributes:
        auc_del_minus: By name, the mean change on removing the most negative scores.
        auc_del_plus: By name, the mean change on removing the most positive scores.
        fractions: The shares of the training set that were removed.
        curves: By name, the change at each fraction.
        changes: By name, every change: (DEL− and DEL+, fractions, seeds, queries).
    """

    headings: ClassVar = {
        "auc_del_minus": "AUC-DEL- (higher is better)",
        "auc_del_plus": "AUC-DEL+ (lower is better)",
    }

    def __init__(
        self, changes: dict[str, Tensor], fractions: Sequence[float], made: Retrainer | None = None
    ) -> None:
        samples = {
            key: {name: change[side].mean(0) for name, change in changes.items()}
            for side, key in enumerate(self.headings)
        }
        super().__init__(samples, made)
        self.changes, self.fractions = changes, tuple(fractions)
        self.auc_del_minus, self.auc_del_plus = map(self.estimates, self.headings)
        self.curves = {
            name: Curves(*([estimate(table) for table in side] for side in change))
            for name, change in changes.items()
        }

    def plot(self, names: Sequence[str] | None = None) -> Figure:
        """Both curves of each explainer, or of `names` alone, with their intervals."""
        chosen = self.names if names is None else map(self._row, names)
        curves = {name: self.curves[name] for name in chosen}
        return plot_deletion_curves(self.fractions, curves, baseline=RANDOM)

    def _records(self) -> list[tuple[str, str, Estimate]]:
        return super()._records() + [
            (name, f"del_{side}@{fraction:g}", value)
            for name, curves in self.curves.items()
            for side, curve in curves._asdict().items()
            for fraction, value in zip(self.fractions, curve)
        ]


def deletion_curves(
    explainers: Mapping[str, Any],
    train_fn: TrainFunction,
    train_dataset: Dataset | DataLoader,
    inputs: Any,
    *,
    fractions: Sequence[float] = (0.02, 0.04, 0.06, 0.08, 0.10),
    seeds: Sequence[int] = (0, 1, 2),
    n_jobs: int | None = 1,
    cache_dir: str | os.PathLike | None = None,
    cache_key: str | None = None,
    measure: str = "auto",
    target: int | None = None,
    show_progress: bool = True,
) -> DeletionReport:
    """Measures explainers by retraining without the examples that they single out.

    For each query, seed and fraction, DEL− removes the most negative scores and DEL+ the most
    positive. The result is the query's prediction score minus its score under the full-data run of
    the same seed. AUC-DEL is the mean over all three. A good explainer has a large positive
    AUC-DEL− and a large negative AUC-DEL+; the row "random" shows what chance gives.

    This takes up to 2 × explainers × queries × fractions × seeds runs.

    Args:
        explainers: By name: one of our explainers; any Captum `DataInfluence`; a (queries, train)
            or (seeds, queries, train) tensor, positive where an example raises the prediction
            score; or a function that makes one of these from each seed's model. Its further
            required arguments get the training set or, if named `seed`, the seed.
        train_fn: `train_fn(dataset, seed)` returns a model trained on that `Subset`. It runs with
            the global generators seeded. A `Recipe` makes many runs at once.
        train_dataset: The training set, in the order of the scores.
        inputs: The queries, as a labelled batch.
        fractions: The shares of the training set to remove.
        seeds: Intervals cover the noise of training only if there are two or more.
        n_jobs: Passed to joblib, whose `parallel_config` can send the runs to a cluster.
        cache_dir: Keeps each finished run, so that a later call makes only the missing ones.
            That call trains once on all the data, to see that the training is still the same.
        cache_key: Saves that check, and stands for the training. Change it when that changes.
        measure: The prediction score: "margin" (the label's logit minus the log-sum-exp of the
            others), "output", or "auto", which is the output for regression and else the margin.
        target: Which output to follow, in a regression or multi-label task with several.
        show_progress: Whether to announce the number of runs and draw a bar.
    """
    options = n_jobs, cache_dir, cache_key, show_progress
    evaluation = Evaluation(
        explainers, train_fn, train_dataset, inputs, seeds, measure, target, options
    )
    seeds, retrainer = evaluation.seeds, evaluation.retrainer
    fractions = list(fractions) if hasattr(fractions, "__iter__") else []
    if not fractions:
        raise InputError("fractions holds no number; expected a sequence such as (0.05, 0.1).")
    counts = [share_of(evaluation.size, fraction) for fraction in fractions]
    scores = evaluation.scores() | {RANDOM: _random_scores(seeds, *evaluation.shape[1:])}

    full = [retrainer.full(seed) for seed in seeds]
    runs = []  # by explainer, side, fraction, seed and query
    for name, values in scores.items():
        orders = ranking(name, values).expand(evaluation.shape)
        explained = values[:, 0, 0].isfinite().expand(len(seeds))  # or else the full run diverged
        for side, count, s in product(Curves._fields, counts, range(len(seeds))):
            removed = orders[s, :, :count] if side == "minus" else orders[s, :, -count:]
            masks = torch.ones(orders[s].shape, dtype=torch.bool).scatter(1, removed, False)
            runs += [
                retrainer.keeping(mask, seeds[s]) if explained[s] else full[s] for mask in masks
            ]

    measured, queries = retrainer.scores(full + runs), evaluation.shape[1]
    before = torch.stack(measured[: len(full)])
    after = torch.stack([row[i % queries] for i, row in enumerate(measured[len(full) :])])
    if before.isnan().all():
        raise NumericalError(
            "Training on all the data diverged with every seed; expected a run to compare with. "
            "Lower the learning rate."
        )
    changes = after.reshape(len(scores), 2, len(counts), len(seeds), queries) - before
    return DeletionReport(dict(zip(scores, changes)), fractions, retrainer)


def _random_scores(seeds: list[int], queries: int, size: int) -> Tensor:
    """A ranking for each seed, whose runs then serve all queries.

    With one seed, each query has its own: one shared draw would say nothing of its spread.
    """
    shape = 1 if len(seeds) > 1 else queries, size
    # The offset keeps the draw apart from whatever the user has drawn with the same seed.
    return torch.stack([torch.rand(shape, generator=seeded(seed + 2**31 - 2)) for seed in seeds])

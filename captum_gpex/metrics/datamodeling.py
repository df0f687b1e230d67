"""The linear datamodeling score: do summed scores predict retraining on random subsets?"""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, ClassVar

import scipy.stats
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import NumericalError
from ..problem import integer
from ..tensors import seeded
from ._checks import share_of
from ._evaluation import RANDOM, Evaluation
from ._retraining import Retrainer, TrainFunction
from .report import Report


class DatamodelingReport(Report):
    """What `linear_datamodeling_score` found.

    Attributes:
        lds: By name, the score.
        masks: (subsets, train), true for the examples that each subset holds.
        measured: (subsets, queries), the prediction scores after retraining, averaged over seeds.
        ceiling: About the LDS of scores that predict all but the seeds' own noise, going by how
            well the seeds agree with each other. NaN for one seed.
    """

    headings: ClassVar = {"lds": "LDS (higher is better)"}

    def __init__(
        self,
        scores: Mapping[str, Tensor],
        masks: Tensor,
        measured: Tensor,
        made: Retrainer | None = None,
        ceiling: float = math.nan,
    ) -> None:
        self.masks, self.measured, self.ceiling = masks, measured, ceiling
        samples = {}
        for name, by_seed in scores.items():
            # Seeds' scores are judged one by one: their average would be an ensemble's.
            sums = (masks.double() @ s.double().T for s in by_seed if s.isfinite().all())
            tables = [_spearman_terms(predicted, measured) for predicted in sums]
            samples[name] = torch.stack(tables).mean(0) if tables else measured * torch.nan
        super().__init__({"lds": samples}, made)
        self.lds = self.estimates("lds")

    def _caption(self) -> str:
        limit = f" The seeds' noise limits the LDS to about {self.ceiling:.2f}."
        return super()._caption() + limit * math.isfinite(self.ceiling)


def linear_datamodeling_score(
    explainers: Mapping[str, Any],
    train_fn: TrainFunction,
    train_dataset: Dataset | DataLoader,
    inputs: Any,
    *,
    subsets: int = 60,
    fraction: float = 0.5,
    seeds: Sequence[int] = (0, 1, 2),
    n_jobs: int | None = 1,
    cache_dir: str | os.PathLike | None = None,
    cache_key: str | None = None,
    measure: str = "auto",
    target: int | None = None,
    show_progress: bool = True,
) -> DatamodelingReport:
    """Measures explainers by how well their scores predict retraining on random subsets.

    For each query, this is Spearman's correlation over the subsets between the sum of a subset's
    scores and the prediction score of models trained on it, averaged over seeds. The LDS is the
    mean over queries. It takes subsets × seeds runs, whatever the explainers and queries.

    Args:
        subsets: How many random subsets to draw. Raising it keeps the earlier ones.
        fraction: The share of the training set in each.

    The other arguments are those of `deletion_curves`.
    """
    options = n_jobs, cache_dir, cache_key, show_progress
    evaluation = Evaluation(
        explainers, train_fn, train_dataset, inputs, seeds, measure, target, options
    )
    size, retrainer, generator = evaluation.size, evaluation.retrainer, seeded(2**31 - 1)
    count, subsets = share_of(size, fraction), integer("subsets", subsets, least=3)
    masks = torch.stack([torch.randperm(size, generator=generator) < count for _ in range(subsets)])
    scores = evaluation.scores()
    scores[RANDOM] = torch.randn(1, *evaluation.shape[1:], generator=generator)

    runs = [retrainer.keeping(mask, seed) for seed in evaluation.seeds for mask in masks]
    by_seed = torch.stack(retrainer.scores(runs)).unflatten(0, (-1, subsets))
    # Each seed shifts all its runs alike. Without this, a missing run would shift a subset's mean.
    shifts = by_seed.nanmean(1, keepdim=True)
    measured = (by_seed - shifts).nanmean(0) + shifts.nanmean(0)
    sound = measured.isfinite().all(1)
    if sound.sum() < 3:
        raise NumericalError(
            f"Training diverged on all but {int(sound.sum())} subsets; expected 3 or more. "
            "Lower the learning rate."
        )
    scores = {name: evaluation.train.indexed(each) for name, each in scores.items()}
    masks = evaluation.train.indexed(masks)
    return DatamodelingReport(scores, masks[sound], measured[sound], retrainer, _ceiling(by_seed))


def _ceiling(by_seed: Tensor) -> float:
    """The root of the reliability of a mean over seeds, by the Spearman-Brown formula."""
    pairs = map(torch.stack, combinations(by_seed, 2))
    sound = [pair[:, pair.isfinite().all((0, 2))] for pair in pairs]
    found = [float(_spearman_terms(*pair).mean()) for pair in sound if pair.shape[1] >= 3]
    if not found:
        return math.nan
    agreement, seeds = max(0, sum(found) / len(found)), len(by_seed)
    return math.sqrt(seeds * agreement / (1 + (seeds - 1) * agreement))


def _spearman_terms(predicted: Tensor, measured: Tensor) -> Tensor:
    """Terms whose mean down a column is its correlation, and whose spread gives its error."""

    def standard_ranks(values: Tensor) -> Tensor:
        ranks = torch.from_numpy(scipy.stats.rankdata(values.numpy(), axis=0)).double()
        return ((ranks - ranks.mean(0)) / ranks.std(0, correction=0)).nan_to_num()

    u, v = standard_ranks(predicted), standard_ranks(measured)
    correlation = (u * v).mean(0)
    return correlation + u * v - correlation * (u**2 + v**2) / 2  # its influence function

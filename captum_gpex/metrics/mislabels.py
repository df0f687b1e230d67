"""How well self-influence points at wrong labels."""

from collections.abc import Mapping
from typing import Any, ClassVar

import scipy.stats
import torch
from torch import Tensor

from ..errors import InputError
from ._checks import named
from ._scores import ask, dense, ranking
from .report import Report


class MislabelReport(Report):
    """What `mislabel_detection` found.

    Attributes:
        auroc: By name, the chance that a wrong label scores above a right one.
        found: By name, the share of the wrong labels among as many top-scoring examples.
    """

    headings: ClassVar = {"auroc": "AUROC", "found": "found among the top"}

    def __init__(self, scores: Mapping[str, Tensor], wrong: Tensor) -> None:
        samples: dict[str, dict[str, Tensor]] = {key: {} for key in self.headings}
        for name, values in scores.items():
            places = ranking(name, values).flip(0).argsort()
            samples["found"][name] = (places[wrong] < wrong.sum()).double()[None]
            samples["auroc"][name] = _auroc_terms(values, wrong)[None]
        super().__init__(samples)
        self.auroc, self.found = map(self.estimates, self.headings)


def mislabel_detection(explainers: Mapping[str, Any], mislabeled: Any) -> MislabelReport:
    """Measures how well each explainer's `self_influence()` singles out known wrong labels.

    Args:
        explainers: By name: one of our explainers, a Captum class with `self_influence`, or a
            tensor with a value for each training example, high where the label is suspect.
        mislabeled: A mask over the training set, true where the label is wrong.
    """
    wrong = torch.as_tensor(mislabeled).cpu()
    if wrong.ndim != 1 or wrong.unique().tolist() != [0, 1]:
        raise InputError(
            f"mislabeled has shape {tuple(wrong.shape)} and values {wrong.unique()[:5].tolist()}; "
            "expected a mask over the training set with both true and false. Pass "
            "`labels != true_labels`, not indices."
        )
    scores = {
        name: dense(name, ask(name, source, "self_influence"), (len(wrong),))
        for name, source in named(explainers).items()
    }
    return MislabelReport(scores, wrong.bool())


def _auroc_terms(values: Tensor, wrong: Tensor) -> Tensor:
    """One term for each example, with the AUROC as their mean and DeLong's variance."""

    def ranks(part: Tensor) -> Tensor:
        return torch.from_numpy(scipy.stats.rankdata(part.numpy())).double()

    overall, terms = ranks(values), torch.empty(len(values), dtype=torch.float64)
    for group in (wrong, ~wrong):
        others_below = (overall[group] - ranks(values[group])) / (~group).sum()
        wins = others_below if group is wrong else 1 - others_below
        terms[group] = wins.mean() + (wins - wins.mean()) * len(values) / group.sum()
    return terms

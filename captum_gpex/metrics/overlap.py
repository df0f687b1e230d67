"""How much the top examples of different queries coincide."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import InputError
from ..problem import integer, read_batch
from ._checks import named
from ._scores import ask, dense, ranking
from .report import Report


class OverlapReport(Report):
    """What `top_overlap` found.

    Attributes:
        overlap: By name, the mean share of their top examples that two queries have in common.
        same_label: The same for pairs with equal labels. NaN if there is no such pair.
    """

    headings: ClassVar = {"overlap": "overlap, any two queries", "same_label": "with one label"}

    def __init__(self, tops: Mapping[str, Tensor], labels: Tensor) -> None:
        classes = labels.unique(dim=0, return_inverse=True)[1]
        samples = {
            key: {name: _overlap_terms(top, groups)[None] for name, top in tops.items()}
            for key, groups in zip(self.headings, (torch.zeros_like(classes), classes))
        }
        super().__init__(samples)
        self.overlap, self.same_label = map(self.estimates, self.headings)


def top_overlap(explainers: Mapping[str, Any], inputs: Any, *, k: int = 10) -> OverlapReport:
    """Measures whether a few training examples top every list. Chance gives `k / len(train)`.

    Args:
        explainers: By name, an explainer or a (queries, train) tensor of scores.
        inputs: Two or more unrelated queries, as a labelled batch.
        k: How many of the strongest proponents to compare.
    """
    labels, k = read_batch(inputs).require_labels().cpu(), integer("k", k)
    if len(labels) < 2:
        raise InputError(f"inputs holds {len(labels)} queries; expected two or more to compare.")
    tops = {}
    for name, source in named(explainers).items():
        scores = dense(name, ask(name, source, "influence", inputs), (len(labels), None))
        tops[name] = ranking(name, scores)[:, -k:]
    return OverlapReport(tops, labels)


def _overlap_terms(top: Tensor, groups: Tensor) -> Tensor:
    """Each query's mean overlap with the others of its group, spread out to give the error."""
    _, inverse, counts = (top * len(top) + groups[:, None]).unique(
        return_inverse=True, return_counts=True
    )
    shares = (counts[inverse] - 1).double().mean(1) / (groups.bincount()[groups] - 1)
    return 2 * shares - shares.nanmean()  # each pair counts for two queries

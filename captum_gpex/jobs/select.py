"""Which examples to train on."""

from __future__ import annotations

__lazy_modules__ = ["captum_gpex.metrics.subsets"]

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Queries
from ..ensemble.plan import Sources
from ..ensemble.recommended import recommended
from ..errors import InputError
from ..metrics.subsets import SubsetReport, compare_subset
from ..problem import Base, Problem
from ..tensors import seeded
from ..tracking.tracker import Tracker
from .audit import UNLABELLED, suspicion
from .coverage import classes_of, turns
from .evidence import Evidence
from .examples import Classes, Examples
from .labels import is_language
from .page import Group, Page, Result

DISTRUST = -1.5  # the log-odds of a wrong label from which an example comes last


@dataclass(frozen=True, repr=False, eq=False)
class Selection(Result):
    """What `select` chose. Its tensors are on the CPU.

    Attributes:
        indices: The examples to train on, best first.
        dropped: The others, worst first.
    """

    indices: Tensor
    dropped: Tensor
    _examples: Examples
    _data: Any

    def confirm(self, train_fn: Callable, inputs: Any, **options: Any) -> SubsetReport:
        """Retrains on the selection, on as many random examples and on all.

        Args:
            train_fn: As in the evaluators.
            inputs: Labelled examples to test on, other than the validation set.
            **options: Those of `metrics.compare_subset`.
        """
        options.setdefault("loss_fn", self._examples.problem.loss_fn)
        return compare_subset(self.indices, train_fn, self._data, inputs, **options)

    def _page(self, limit: int) -> Page:
        kept, total = len(self.indices), len(self.indices) + len(self.dropped)
        lists = {"Kept, best first": self.indices, "Dropped, worst first": self.dropped}
        groups = [
            Group(t, self._examples.cards(own[:limit])) for t, own in lists.items() if len(own)
        ]
        return Page("Selection", f"{kept:,} of {total:,} examples are kept.", groups)


def select(
    model: nn.Module,
    train_dataset: Dataset | DataLoader,
    validation: Any,
    keep: float,
    *,
    tracker: Tracker | None = None,
    base: Base | None = None,
    tokenizer: Any = None,
    classes: Classes = None,
    show_progress: bool | None = None,
    **options: Any,
) -> Selection:
    """Chooses the training examples to keep.

    Those whose label `audit` doubts come last, and the others in the order that best teaches its
    Gaussian process, with the classes' shares kept. A language model's examples come in the order
    of their influence on the validation texts.

    Args:
        model: Trained on all of `train_dataset`.
        validation: A labelled batch, data set or loader, with labels that can be trusted.
        keep: A share, as a float, or a number of examples. For the other arguments see `audit`.
    """
    explainer = recommended(model, train_dataset, tracker, base=base, **options)
    with explainer._session(show_progress) as problem:
        examples, rows = Examples(problem, tokenizer, classes), problem.train.rows
        count, queries = _count(keep, len(rows)), Queries(problem, validation, labelled=True)
        if is_language(problem):
            scores: Any = explainer.influence(validation, None, True, show_progress, aggregate=True)
            order = scores[0].cpu()[rows].argsort(descending=True, stable=True)
        else:
            order = _order(problem, explainer._sources, queries, count)
    return Selection(rows[order[:count]], rows[order[count:]].flip(0), examples, train_dataset)


def _order(problem: Problem, sources: Sources, validation: Queries, count: int) -> Tensor:
    evidence = Evidence(problem, sources)
    scores, classes = (
        suspicion(evidence, evidence.verdict(), sources.tracker)[0],
        classes_of(evidence),
    )
    labelled = scores > UNLABELLED
    trusted = labelled & (scores < DISTRUST)
    for each in classes[labelled].unique():  # a class that is hard to predict keeps its best half
        own = labelled & (classes == each)
        trusted |= own & (scores <= scores[own].median())
    turn = turns(evidence, trusted, validation, count / int(trusted.sum()))
    ranks = torch.where(labelled, scores, torch.inf).argsort(stable=True).argsort()
    # Every block starts with one example of each class. Only the first of those goes ahead.
    turn = turn + 1e-6 * torch.rand(len(turn), generator=seeded(problem.seed), device="cpu")
    for each in classes[trusted].unique():
        turn[torch.where(classes == each, turn, torch.inf).argmin()] = -1
    return torch.where(trusted, turn, 2 + ranks).argsort(stable=True)


def _count(keep: Any, size: int) -> int:
    count = 0
    if isinstance(keep, Integral):
        count = 0 if isinstance(keep, bool) else int(keep)
    elif isinstance(keep, Real) and 0 < float(keep) <= 1:
        count = max(1, round(float(keep) * size))
    if not 0 < count <= size:
        raise InputError(
            f"keep is {keep!r}; expected a share above 0 and up to 1.0, or a whole number from 1 "
            f"to {size}."
        )
    return count

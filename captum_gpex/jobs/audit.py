"""Which labels are wrong, what they should be, and how many there are."""

from __future__ import annotations

__lazy_modules__ = ["captum_gpex.metrics.report"]

import csv
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..ensemble.recommended import recommended
from ..metrics.report import csv_text
from ..problem import IGNORED, Base
from ..storage.archive import atomic
from ..tracking.tracker import Tracker
from .evidence import Evidence, Verdict
from .examples import Classes, Examples
from .page import Card, Group, Page, Result

TRACKED = 0.25  # the weight of a tracker's mean loss, beside 1 for the other evidence
UNLABELLED = -1000.0  # the score of an example that has no label, or that training never gets


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Result):
    """What `audit` found. Its tensors are on the CPU.

    Attributes:
        scores: For each example, roughly the log-odds that its label is wrong.
        indices: All examples, most suspect first.
        given: Each example's label. Token tags are padded with −100.
        suggested: What each label is if the given one is wrong. Of flags and tags it changes the
            most suspect, and any other that is more likely wrong than right.
        count: How many examples are believed to have a wrong label.
    """

    scores: Tensor
    indices: Tensor
    given: Tensor
    suggested: Tensor
    count: int
    _examples: Examples
    _kind: str
    _blind: bool

    @property
    def corrected(self) -> Tensor:
        """The given labels, with the suggested ones for the `count` most suspect examples."""
        suspects = self.indices[: self.count]
        return self.given.index_copy(0, suspects, self.suggested[suspects])

    def to_csv(self, path: str | PathLike) -> None:
        """Writes a line for each example, most suspect first; with a tokenizer, its text too."""
        texts = self._examples.tokenizer is not None
        with (
            atomic(Path(path).expanduser()) as temporary,
            open(temporary, "w", newline="", encoding="utf-8", errors="replace") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["index", "score", "given", "suggested", *["text"] * texts])
            for index in self.indices[self.scores[self.indices] > UNLABELLED].tolist():
                labels = (
                    self._examples.label(each[index]) for each in (self.given, self.suggested)
                )
                cells = [*labels] if self._kind == "values" else [*map(csv_text, labels)]
                if texts:
                    card = self._examples.card(self._examples.read(index), pictures=False)
                    cells.append(csv_text(card.text))
                writer.writerow([index, f"{self.scores[index]:.4g}", *cells])

    def _page(self, limit: int) -> Page:
        total = int((self.scores > UNLABELLED).sum())
        shown = self.indices[: min(limit, total, max(self.count, 10))]
        summary = (
            f"About {self.count:,} of {total:,} examples have a wrong label. These are the "
            f"{len(shown)} most suspect; a score above zero means more likely wrong than right."
        )
        if not self._blind:
            summary += " No base was found, so memorised labels may be missed: pass `base=`."
        cards = self._examples.cards(shown, self.scores[shown])
        return Page("Label audit", summary, [Group("", list(map(self._with_labels, cards)))])

    def _with_labels(self, card: Card) -> Card:
        given, suggested = self.given[card.index], self.suggested[card.index]
        batch = self._examples.read(card.index)  # type: ignore[arg-type]
        if self._kind == "tags" and (ids := self._examples.ids(batch)) is not None:
            changed = given != suggested
            card.pieces = list(zip(self._examples.pieces(ids), changed.float().tolist()))
            given, suggested = given[changed], suggested[changed]
        card.facts = {
            "given": self._examples.label(given),
            "suggested": self._examples.label(suggested),
        }
        return card


def audit(
    model: nn.Module,
    train_dataset: Dataset | DataLoader,
    *,
    tracker: Tracker | None = None,
    base: Base | None = None,
    tokenizer: Any = None,
    classes: Classes = None,
    show_progress: bool | None = None,
    **options: Any,
) -> Audit:
    """Finds wrong labels, even those that the model has memorised.

    A Gaussian process on features that never saw the labels predicts each one from all the
    others. Labels may be classes, flags, token tags or values.

    Args:
        tracker: The `Tracker` that followed training. Its mean loss counts too.
        base: The model before fine-tuning, given or found as in `recommended`.
        tokenizer: Shows texts.
        classes: The name of each label.
        **options: `loss_fn`, `batch_size`, `seed` and `memory_budget`; see `Explainer`.
    """
    explainer = recommended(model, train_dataset, tracker, base=base, **options)
    with explainer._session(show_progress) as problem:
        examples, train = Examples(problem, tokenizer, classes), problem.train
        evidence = Evidence(problem, explainer._sources)
        verdict, units, kind = evidence.verdict(), evidence.units, evidence.kind.name
        scores, count = suspicion(evidence, verdict, tracker)

    top = _by_example(evidence, verdict.odds.amax(1), "amax")
    changed = (verdict.odds > 0) | (verdict.odds == top[units.owners, None]) | (kind == "values")
    suggested = units.table.clone()
    suggested[units.owners, units.tokens] = torch.where(changed, verdict.other, units.labels)

    def indexed(values: Tensor, fill: float) -> Tensor:
        full = values.new_full((len(train.dataset), *values.shape[1:]), fill)
        return full.index_copy_(0, train.rows, values)

    like = problem.probe.batch.require_labels()
    shape = (-1,) if kind == "tags" else () if kind == "classes" else like.shape[1:]
    dtype = torch.long if kind in ("classes", "tags") else like.dtype
    dtype = dtype if kind != "values" or dtype.is_floating_point else torch.float64
    given, suggested = (
        indexed(table.reshape(len(table), *shape), IGNORED).to(dtype)
        for table in (units.table, suggested)
    )
    scores = indexed(scores, UNLABELLED)
    order = scores.argsort(descending=True, stable=True)
    return Audit(scores, order, given, suggested, count, examples, kind, evidence.blind)


def suspicion(evidence: Evidence, verdict: Verdict, tracker: Tracker | None) -> tuple[Tensor, int]:
    """By position, the log-odds that an example has a wrong label; and how many have one."""
    odds = verdict.odds.double().clamp(-700, 700).exp().sum(1)
    scores = _by_example(evidence, odds, "sum").log()
    labelled = scores.isfinite()
    if tracker is not None and "loss" in tracker._ledger.totals():
        own = scores[labelled]
        tracked = tracker.mean_loss[evidence.problem.train.rows][labelled]
        # The loss has a scale of its own, so each example takes the score of its rank.
        ranked = own.sort().values[tracked.argsort(stable=True).argsort()]
        scores[labelled] = own.lerp(ranked, TRACKED / (1 + TRACKED))
    right = _by_example(evidence, (1 - verdict.doubt.double()).prod(1), "prod")[labelled]
    return scores.clamp(min=UNLABELLED).float(), round(float((1 - right).sum()))


def _by_example(evidence: Evidence, values: Tensor, reduction: str) -> Tensor:
    """Reduces the units' values. An example that has none gets zero."""
    totals = values.new_zeros(len(evidence.problem.train))
    return totals.scatter_reduce_(0, evidence.units.owners, values, reduction, include_self=False)

"""A table of estimates by explainer, for a terminal, a notebook or a CSV file."""

import csv
import html
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ..errors import InputError
from ._retraining import Retrainer
from .estimate import Estimate, estimate


class Report:
    """Estimates of one or more measures for each explainer.

    Attributes:
        samples: By measure and name, the table of values behind each estimate.
        runs: How many training runs the call made, beyond those that check its cache.
        diverged: The runs that were left out, each with `seed`, `reason` and `kept`.
    """

    headings: ClassVar[dict[str, str]]
    subject = "explainer"  # what a row is

    def __init__(
        self, samples: Mapping[str, Mapping[str, Tensor]], made: Retrainer | None = None
    ) -> None:
        self.samples = samples
        self.runs, self.diverged = (made.made, made.diverged) if made else (0, [])
        self.names = list(next(iter(samples.values())))

    def estimates(self, measure: str) -> dict[str, Estimate]:
        """Each explainer's estimate of one measure."""
        return {name: estimate(table) for name, table in self.samples[measure].items()}

    def compare(self, first: str, second: str) -> dict[str, Estimate]:
        """By measure, `first` minus `second`, paired so that the noise they share cancels."""
        first, second = self._row(first), self._row(second)
        return {key: estimate(by[first] - by[second]) for key, by in self.samples.items()}

    def to_csv(self, path: str | os.PathLike) -> None:
        """Writes one line for each estimate: explainer, measure, mean, low, high."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow([self.subject, "measure", *Estimate._fields])
            for name, measure, value in self._records():
                writer.writerow([csv_text(str(name)), measure, *value])

    def __repr__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, self._caption()])

    def _repr_html_(self) -> str:
        body = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(self._cells(), ["th", *["td"] * len(self.names)])
        )
        caption = f"<caption>{self._caption()}</caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{body}</table>'

    def _row(self, name: str) -> str:
        if name not in self.names:
            raise InputError(f"The report has no row {name!r}; expected one of {self.names}.")
        return name

    def _records(self) -> list[tuple[str, str, Estimate]]:
        return [
            (name, key, value)
            for key in self.samples
            for name, value in self.estimates(key).items()
        ]

    def _cells(self) -> list[list[str]]:
        columns = [self.estimates(key) for key in self.samples]
        body = [[_printable(name), *(str(c[name]) for c in columns)] for name in self.names]
        return [[self.subject, *(self.headings[key] for key in self.samples)], *body]

    def _caption(self) -> str:
        left_out = f" Runs that diverged and are left out: {len(self.diverged)}."
        return "Means with 95% intervals." + left_out * bool(self.diverged)


def csv_text(text: str) -> str:
    """The text, with a quote before it if a spreadsheet would run it as a formula."""
    formula = text.lstrip().startswith(tuple("=+-@")) or text.startswith(("\t", "\r"))
    return "'" * formula + text


def _printable(name: Any) -> str:
    return str(name) if str(name).isprintable() else repr(name)

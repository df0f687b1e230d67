"""What every job's result shares: a table in a terminal, and a page in a notebook or a file."""

from __future__ import annotations

__lazy_modules__ = ["jinja2"]

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import jinja2

from ..problem import integer
from ..storage.archive import atomic


@dataclass
class Card:
    """One example.

    Attributes:
        pieces: Its text, each part with how strongly it is marked, from −1 to 1.
        images: Base64 PNG files, by caption.
        facts: Its label and the like, by name.
        query: What it is compared with, as marked for this example.
    """

    index: int | None = None
    score: float | None = None
    pieces: list[tuple[str, float]] = field(default_factory=list)
    images: dict[str, str] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    query: Card | None = None

    @property
    def text(self) -> str:
        """Its pieces, joined."""
        return "".join(piece for piece, _ in self.pieces)


class Group(NamedTuple):
    """Cards under a title. A `section` starts a new part of the page."""

    title: str
    cards: list[Card]
    section: str = ""


class Page(NamedTuple):
    """All that a result shows."""

    title: str
    summary: str
    groups: list[Group]


class Result(ABC):
    """It prints as a short table, and shows itself in a notebook."""

    def save_html(self, path: str | PathLike, limit: int = 200) -> None:
        """Writes one self-contained page, with at most `limit` examples in a list, and queries."""
        page = _rendered(self._page(integer("limit", limit)), whole=True)
        with atomic(Path(path).expanduser()) as temporary:
            temporary.write_text(page, "utf-8", "replace")

    def __repr__(self) -> str:
        page = self._page(5)
        lines = [f"{page.title}. {page.summary}"]
        for group in page.groups:
            table = [_cells(card) for card in group.cards]
            if not group.section and not any(cell for row in table for cell in row[1:]):
                continue  # it is only pictures
            lines += filter(None, (group.section, group.title))
            widths = [max(map(len, column)) for column in zip(*table)]
            lines += ["  " + "  ".join(map(str.ljust, row, widths)).strip() for row in table]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return _rendered(self._page(10), whole=False)

    @abstractmethod
    def _page(self, limit: int) -> Page: ...


def _cells(card: Card) -> list[str]:
    def short(text: str, width: int) -> str:
        line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return line if len(line) <= width else line[: width - 1] + "…"

    return [
        "" if card.index is None else f"#{card.index}",
        "" if card.score is None else f"{card.score:+.3g}",
        *(f"{name}: {short(value, 24)}" for name, value in card.facts.items()),
        short(card.text, 70),
    ]


def _rendered(page: Page, whole: bool) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(page=page, whole=whole)

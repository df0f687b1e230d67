"""A table of queries and the training texts that explain them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from . import _parts
from ._parts import PLAIN, Classes, Found

_WIDTH, _LINE, _CHARACTER = 84, 0.17, 0.081  # characters of text; inches of a line and a character


def plot_texts(
    queries: Sequence[str],
    texts: Sequence[str],
    found: Found | Mapping[str, Found],
    *,
    labels: Sequence[Any] | None = None,
    classes: Classes = None,
    lines: int = 2,
) -> Figure:
    """Each query in bold, then its training examples with score, index, label and text.

    Args:
        queries: The text of each query.
        texts: The text of every training example, by index.
        found, classes: As in `plot_examples`.
        labels: The label of every training example.
        lines: The most lines for one text.
    """
    named = _parts.groups(found, len(queries), len(texts))
    _parts.one_each("labels", labels, len(texts))

    def wrapped(text: Any) -> str:
        printable = "".join(c if c.isprintable() else " " for c in str(text))
        return textwrap.fill(printable, _WIDTH, max_lines=lines, placeholder=" …")

    table: list[tuple[list[str], dict[str, Any]]] = []
    for row, query in enumerate(queries):
        table.append((["query", "", "", wrapped(query)], {"weight": "bold"}))
        for name, (indices, scores) in named.items():
            table += [([name, "", "", ""], {"style": "italic", "color": "0.4"})] if name else []
            for index, score in zip(indices[row].tolist(), scores[row].tolist()):
                label = _parts.label_text(None if labels is None else labels[index], classes)
                table.append(
                    ([f"{score:+.3g}", f"#{index}", label[:14], wrapped(texts[index])], {})
                )
    heights = [cells[-1].count("\n") + 1.4 for cells, _ in table]
    starts = [1, 12, 21, 23 + max(len(cells[2]) for cells, _ in table)]
    width = starts[-1] + _WIDTH + 1
    figure = plt.figure(figsize=(_CHARACTER * width, _LINE * sum(heights)))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(sum(heights), 0))
    ax.axis("off")
    top = 0.0
    for (cells, style), height in zip(table, heights):
        if "weight" in style:
            ax.axhspan(top, top + height, color="0.92", linewidth=0)
        for start, cell in zip(starts, cells):
            ax.text(start, top + 0.3, cell, va="top", family="monospace", size=9, **style, **PLAIN)
        top += height
    return figure

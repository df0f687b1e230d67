"""A query's neighbours, and what makes each pair alike: regions, words or a table's cells."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ..engine import Queries
from ..errors import InputError
from ..gpex.explainer import GPEX
from ..gpex.similarity_map import SimilarityMap, both_sides
from ..problem import Batch, Problem, map_tensors
from . import _parts
from ._parts import PLAIN, Classes, Statistic
from .words import token_input, words

_WIDTH, _LINE, _CHARACTER = 96, 0.21, 0.0753  # characters of text; inches of a line and a character
_FEATURES = 16  # rows of a table
_FOR, _AGAINST = (0.25, 0.6, 1.0), (1.0, 0.55, 0.1)  # as on the pages that `report` writes


class _Pair(NamedTuple):
    """A neighbour, with the maps of its own tensors and of the query's."""

    batch: Batch
    caption: str
    score: float
    own: list[Tensor]
    query: list[Tensor]


def plot_similarity(
    gpex: GPEX,
    query: Any,
    k: int = 8,
    target: int | tuple[int, ...] | None = None,
    *,
    fine: bool | None = None,
    classes: Classes = None,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    tokenizer: Any = None,
    feature_names: Sequence[str] | None = None,
) -> Figure:
    """A query's neighbours, with the similarity maps of both sides of each pair.

    In an image, what makes the pair alike is lit and outlined. Words and a table's
    cells are blue where they make it alike, and orange where they set it apart.

    Args:
        gpex: An explainer of a model that takes an image, a text or a row of features.
        query: One example, as a tensor, tuple or mapping, with or without a batch axis; or with a
            `tokenizer`, a string.
        k, target: As in `gpex.neighbors`.
        fine: As in `SimilarityMap`.
        classes, mean, std: As in `plot_examples`. In a table, `mean` and `std` are by feature.
        tokenizer: Has `decode`, as those of transformers do. Without it, token ids are shown.
        feature_names: A name for each column of a table. The 16 that matter most are shown.
    """
    explain = SimilarityMap(
        gpex, fine=fine, mask_token_id=getattr(tokenizer, "mask_token_id", None)
    )
    with gpex._session() as problem:
        one = _one(problem, query, tokenizer)
    head = gpex._heads(one, target)[0]
    indices, scores = (part[0].cpu() for part in gpex.neighbors(one, k, head))
    batches = [problem.train.read(problem.train.positions(index[None])) for index in indices]
    captions = [
        f"{_label(problem, batch, classes)}  #{index}".strip()
        for batch, index in zip(batches, indices.tolist())
    ]
    theirs, ours = both_sides(explain, one, batches, head)[::-1]
    pairs = [*map(_Pair, batches, captions, scores.tolist(), theirs, ours)]
    first = one.tensors()[0][0]
    if feature_names is None and token_input(one) is not None and not first.is_floating_point():
        return _texts(one, pairs, tokenizer)
    flat = first.numel() >= 64 and math.isqrt(first.numel()) ** 2 == first.numel()
    if feature_names is None and (first.ndim > 1 or flat):
        return _images(one, pairs, mean, std, explain.fine)
    return _table(one, pairs, feature_names, mean, std)


def _one(problem: Problem, query: Any, tokenizer: Any) -> Batch:
    """The query as a batch of one."""
    probe = problem.probe.batch
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise InputError(f"tokenizer is a {type(tokenizer).__name__}; expected one with `decode`.")
    if isinstance(query, str):
        if not callable(tokenizer):
            raise InputError("query is a string; expected a `tokenizer=` too, or token ids.")
        encoded = tokenizer(query, return_tensors="pt", truncation=True)
        named = {key: value for key, value in encoded.items() if key in probe.keywords}
        query = named or (encoded["input_ids"], encoded["attention_mask"])[: len(probe.inputs)]
    elif isinstance(query, Mapping):
        query = {key: _numbers(value) for key, value in query.items()}
    elif not isinstance(query, tuple):
        query = torch.as_tensor(query)
    if (given := Batch((query,)).tensors()) and given[0].ndim < probe.tensors()[0].ndim:
        query = map_tensors(lambda tensor: tensor[None], query)
    if (queries := Queries(problem, query, labelled=False)).count != 1:
        raise InputError(f"query holds {queries.count} examples; expected one. Draw each alone.")
    return next(queries.batches(1))


def _numbers(value: Any) -> Any:
    """A tensor, unless it is a column of another kind, such as the raw text."""
    with suppress(TypeError, ValueError, RuntimeError):
        return torch.as_tensor(value)
    return value


def _label(problem: Problem, batch: Batch, classes: Classes) -> str:
    if batch.labels is None or problem.network.next_only:
        return ""
    return _parts.label_text(batch.labels[0], _parts.names_of(problem.network, classes))


def _images(
    query: Batch, pairs: list[_Pair], mean: Statistic, std: Statistic, fine: bool
) -> Figure:
    images = [batch.tensors()[0][0] for batch in (query, *(pair.batch for pair in pairs))]
    own, *shown = _parts.displayable(images, mean, std)
    figure, axes = plt.subplots(
        3, len(images), figsize=(1.25 * len(images) + 0.2, 4.4), layout="constrained"
    )
    _parts.draw(axes[0, 0], own, "query")
    for ax, side in zip(axes[1:, 0], ["neighbour", "query"]):
        ax.text(0.5, 0.5, f"what is alike\nin the\n{side}", ha="center", va="center", fontsize=9)
        ax.axis("off")
    for pair, image, (top, middle, bottom) in zip(pairs, shown, axes.T[1:]):
        _parts.draw(top, image, pair.caption, f"similarity {pair.score:.3f}")
        for ax, picture, maps in (middle, image, pair.own), (bottom, own, pair.query):
            _parts.draw(ax, _parts.spotlit(picture, maps[0], fine))
            ax.images[0].set_interpolation("auto")  # or a thin line would break up
    return figure


def _texts(query: Batch, pairs: list[_Pair], tokenizer: Any) -> Figure:
    figure = plt.figure()
    ax, line, left = figure.add_axes((0, 0, 1, 1)), 0.3, 12
    font: dict[str, Any] = {"family": "monospace", "size": 9, "va": "center"} | PLAIN
    for pair in pairs:
        ax.axhspan(line, line + 1, color="0.93", linewidth=0)
        title = f"{_printable(pair.caption)}  similarity {pair.score:.3f}"
        ax.text(1, line + 0.5, title, weight="bold", **font)
        for name, batch, maps in ("query", query, pair.query), ("neighbour", pair.batch, pair.own):
            texts, shares = words(tokenizer, batch, maps[token_input(batch) or 0])
            line, column = line + 1.25, 0
            ax.text(1, line + 0.5, name, color="0.4", **font)
            for text, colour in zip(map(_printable, texts), _colours(shares)):
                word = text.strip()[:_WIDTH]
                column += bool(column) and text[:1].isspace()
                if column + len(word) > _WIDTH:
                    line, column = line + 1, 0
                corner = left + column - 0.2, line + 0.05
                ax.add_patch(Rectangle(corner, len(word) + 0.4, 0.9, color=colour, linewidth=0))
                ax.text(left + column, line + 0.5, word, **font)
                column += len(word)
        line += 1.5
    ax.set(xlim=(0, left + _WIDTH + 1), ylim=(line, 0))
    ax.axis("off")
    figure.set_size_inches(_CHARACTER * (left + _WIDTH + 1), _LINE * line)
    return figure


def _table(
    query: Batch, pairs: list[_Pair], names: Sequence[str] | None, mean: Statistic, std: Statistic
) -> Figure:
    def flat(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.cpu().flatten().float() for tensor in tensors])

    values = [[flat(query.tensors()), flat(pair.batch.tensors())] for pair in pairs]
    if any(len(own) != len(other) for own, other in values):
        raise InputError("The examples differ in size; expected images, tokens or a table's rows.")
    _parts.one_each("feature_names", names, width := len(values[0][0]))
    shift, scale = (torch.as_tensor(each).float().flatten() for each in (mean, std))
    shares = torch.stack([torch.stack([flat(pair.query), flat(pair.own)]) for pair in pairs])
    order = shares.abs().sum((0, 1)).argsort(descending=True, stable=True)[:_FEATURES]
    labels = [f"feature {j}" if names is None else [*names][j] for j in order.tolist()]
    labels = [_printable(label)[:40] for label in labels]
    size = 1.45 * len(pairs) + 0.08 * max(map(len, labels)) + 0.3, 0.25 * min(width, _FEATURES) + 1
    figure, axes = plt.subplots(1, len(pairs), figsize=size, layout="constrained", squeeze=False)
    for ax, pair, cells, both in zip(axes[0], pairs, values, shares):
        ax.imshow(torch.stack([torch.tensor(_colours(s[order])) for s in both], 1), aspect="auto")
        for column, side in enumerate(cells):
            for row, value in enumerate((side * scale + shift)[order].tolist()):
                ax.text(column, row, f"{value:.4g}", ha="center", va="center", fontsize=8)
        ax.set_title(f"{pair.caption}\nsimilarity {pair.score:.3f}", fontsize=8, **PLAIN)
        ax.set_xticks([0, 1], ["query", "neighbour"], fontsize=8)
        ax.set_yticks([])
    axes[0, 0].set_yticks(range(len(order)), labels, fontsize=8, **PLAIN)
    return figure


def _colours(shares: Tensor) -> list[tuple[float, ...]]:
    """Each share's tint, which is as strong as the share is near the largest."""
    strengths = (shares / shares.abs().max()).nan_to_num().tolist()
    return [(*(_FOR if share > 0 else _AGAINST), 0.85 * abs(share)) for share in strengths]


def _printable(text: Any) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text))

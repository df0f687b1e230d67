"""The grid of queries and the training images that explain them."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, Dataset

from ..problem import TrainSet, read_batch
from . import _parts
from ._parts import PLAIN, Classes, Found, Statistic


def plot_examples(
    inputs: Any,
    train_dataset: Dataset | DataLoader,
    found: Found | Mapping[str, Found],
    *,
    titles: Sequence[Any] | None = None,
    classes: Classes = None,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> Figure:
    """A row for each query, then training images with label and index above, and score below.

    Args:
        inputs: The query images, or a batch that starts with them.
        train_dataset: What the indices refer to.
        found: `(indices, scores)` from any explainer, ours or Captum's. A mapping draws several
            side by side under their names, such as proponents and opponents.
        titles: A caption or a label for each query, such as its prediction.
        classes: The name of each label.
        mean, std: The normalisation to undo. Images that still leave [0, 1] are scaled into it.
    """
    queries, train = read_batch(inputs).tensors()[0], TrainSet(train_dataset, whole=True)
    named = _parts.groups(found, len(queries), len(train))
    _parts.one_each("titles", titles, len(queries))
    titles = [""] * len(queries) if titles is None else titles
    images, captions = list(queries), [(_parts.label_text(title, classes), "") for title in titles]
    for indices, scores in named.values():
        examples, labels = _parts.read_images(train, indices, classes)
        images += examples
        for label, index, score in zip(labels, indices.flatten(), scores.flatten()):
            captions.append((f"{label}  #{index}".strip(), f"{score:+.3g}"))
    cells = zip(_parts.displayable(images, mean, std), captions)
    widths = [1, *(indices.shape[1] for indices, _ in named.values())]
    figure = plt.figure(
        figsize=(0.95 * sum(widths) + 0.5, 1.2 * len(queries) + 0.3), layout="constrained"
    )
    panels: Any = figure.subfigures(1, len(widths), width_ratios=widths, wspace=0.04)
    for panel, name, width in zip(panels, ["query", *named], widths):
        panel.suptitle(name or "training examples", fontsize=10, **PLAIN)
        for ax, (image, caption) in zip(
            panel.subplots(len(queries), width, squeeze=False).flat, cells
        ):
            _parts.draw(ax, image, *caption)
    return figure

"""The paper's three rows: neighbours, and what made each of them and the query alike."""

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..errors import InputError
from ..gpex.explainer import GPEX
from ..gpex.similarity_map import SimilarityMap
from ..problem import TrainSet
from . import _parts
from ._parts import Classes, Statistic


def plot_similarity(
    gpex: GPEX,
    query: Tensor,
    k: int = 8,
    target: int | tuple[int, ...] | None = None,
    *,
    fine: bool | None = None,
    classes: Classes = None,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> Figure:
    """A query's neighbours; below them their similarity maps; below those the query's.

    Red parts add more to the similarity than the image's median part, and blue parts less.

    Args:
        gpex: An explainer of a model that takes one image.
        query: One image, with or without a batch axis.
        k, target: As in `gpex.neighbors`.
        fine: As in `SimilarityMap`.
        classes, mean, std: As in `plot_examples`.
    """
    train, query = TrainSet(gpex.train_dataset, whole=True), torch.as_tensor(query)
    query = query[None] if query.ndim < train.read(torch.tensor([0])).tensors()[0].ndim else query
    if len(query) != 1:
        raise InputError(f"query holds {len(query)} images; expected one. Draw a figure for each.")
    target = int(gpex.fidelity(query).outputs.argmax()) if target is None else target
    indices, scores = (part[0].cpu() for part in gpex.neighbors(query, k, target))
    images, labels = _parts.read_images(train, indices, classes)
    own, *shown = _parts.displayable([query[0], *images], mean, std)
    explain = SimilarityMap(gpex, fine=fine).attribute
    figure, axes = plt.subplots(
        3, len(images) + 1, figsize=(1.1 * len(images) + 1.3, 4), layout="constrained"
    )
    _parts.draw(axes[0, 0], own, "query")
    for ax, text in zip(axes[1:, 0], ["in the\nneighbour", "in the\nquery"]):
        ax.text(0.5, 0.5, text, ha="center", va="center", fontsize=9)
        ax.axis("off")
    for place, (top, middle, bottom) in enumerate(axes.T[1:]):
        caption = f"{labels[place]}  #{indices[place]}".strip()
        _parts.draw(top, shown[place], caption, f"{scores[place]:+.3g}")
        pair = images[place][None], query
        for ax, image, sides in ((middle, shown[place], pair), (bottom, own, pair[::-1])):
            heat = _parts.channels_last(explain(*sides, target)[0]).sum(2)
            heat = heat - heat.median()
            limit = float(heat.abs().flatten().quantile(0.98)) or float(heat.abs().max()) or 1.0
            _parts.draw(ax, 1 - 0.4 * image.mean(2, keepdim=True).expand_as(image))
            strength = (heat.abs() / limit).clamp(max=1).sqrt().numpy() * 0.8
            ax.imshow(
                heat.numpy(),
                cmap="bwr",
                vmin=-0.7 * limit,
                vmax=0.7 * limit,
                alpha=strength,
                interpolation="nearest",
            )
    return figure

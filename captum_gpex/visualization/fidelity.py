"""A kernel machine against the model: scatter plots and heat maps."""

import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from ..errors import InputError
from ..explainers.machine import Fidelity
from ._parts import PLAIN, one_each

_RED, _PANELS = "#d62728", 20


def plot_fidelity(
    fidelity: Fidelity, heads: Sequence[int] | None = None, *, names: Sequence[str] | None = None
) -> Figure:
    """A scatter plot for each head. Red marks the examples on which the decisions differ.

    Args:
        fidelity: From `GPEX.fidelity` or `SurrogateDerivative.fidelity`.
        heads: Which to draw. By default all that vary, or the 20 with the lowest correlation.
        names: The name of every head.
    """
    count = len(fidelity.correlation)
    one_each("names", names, count)
    if heads is None:
        worst = fidelity.correlation.argsort()
        heads = sorted(worst[~fidelity.constant[worst]][:_PANELS].tolist()) or [0]
    heads = _positions("heads", heads, count)
    columns = min(5, len(heads))
    shape = math.ceil(len(heads) / columns), columns
    size = 2.1 * shape[1] + 0.6, 2.1 * shape[0] + 0.5
    figure, axes = plt.subplots(*shape, figsize=size, squeeze=False, layout="constrained")
    differs = _differs(fidelity).numpy()
    for ax, head in zip(axes.flat, heads):
        x, y = (each[:, head].numpy() for each in (fidelity.outputs, fidelity.predictions))
        ax.axline((float(x.mean()),) * 2, slope=1, color="0.7", linewidth=0.8, zorder=0)
        ax.scatter(x[~differs], y[~differs], s=4, alpha=0.5, linewidths=0, rasterized=True)
        ax.scatter(x[differs], y[differs], s=14, color=_RED, marker="x", linewidths=0.8)
        match = "constant" if fidelity.constant[head] else f"r = {fidelity.correlation[head]:.4f}"
        ax.set_title(
            f"{f'head {head}' if names is None else names[head]}: {match}", fontsize=9, **PLAIN
        )
        ax.tick_params(labelsize=7)
    for ax in axes.flat[len(heads) :]:
        ax.remove()
    figure.supxlabel("model", fontsize=10)
    figure.supylabel("kernel machine", fontsize=10)
    return figure


def plot_outputs(fidelity: Fidelity, examples: Sequence[int] | None = None) -> Figure:
    """The model's outputs beside the kernel machine's. Red frames mark decisions that differ.

    Args:
        fidelity: As in `plot_fidelity`.
        examples: Which rows to draw. By default 32, of which up to half are disagreements.
    """
    differs = _differs(fidelity)
    if examples is None:
        examples = sorted(
            torch.cat([differs.nonzero()[:16], (~differs).nonzero()])[:32, 0].tolist()
        )
    examples = _positions("examples", examples, len(differs))
    sides = {"model": fidelity.outputs[examples], "kernel machine": fidelity.predictions[examples]}
    low, high = map(float, torch.cat(list(sides.values())).aminmax())
    size = 7, 1.2 + 0.14 * len(examples)
    figure, axes = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    for ax, (title, values) in zip(axes, sides.items()):
        image = ax.imshow(
            values.numpy(), vmin=low, vmax=high, aspect="auto", interpolation="nearest"
        )
        ax.set(title=title, xlabel="head")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for row in differs[examples].nonzero()[:, 0].tolist():
            ax.add_patch(
                Rectangle(
                    (-0.5, row - 0.5),
                    values.shape[1],
                    1,
                    fill=False,
                    color=_RED,
                    linewidth=1.5,
                    clip_on=False,
                )
            )
    axes[0].set_yticks(range(len(examples)), list(map(str, examples)), fontsize=7)
    axes[0].set_ylabel("example")
    figure.colorbar(image, ax=axes)
    return figure


def _differs(fidelity: Fidelity) -> torch.Tensor:
    nowhere = torch.zeros(len(fidelity.outputs), dtype=torch.bool)
    return nowhere if fidelity.agrees is None else ~fidelity.agrees


def _positions(name: str, given: Sequence[int], count: int) -> list[int]:
    positions = [int(each) for each in given]
    if not positions or not all(0 <= each < count for each in positions):
        raise InputError(f"{name} is {positions}; expected some positions from 0 to {count - 1}.")
    return positions

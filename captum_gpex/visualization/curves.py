"""Deletion curves."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import matplotlib.pyplot as plt
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Curve = Sequence[tuple[float, float, float]]

_TITLES = (
    "DEL−: most negative removed\n(higher is better)",
    "DEL+: most positive removed\n(lower is better)",
)


def plot_deletion_curves(
    fractions: Sequence[float],
    curves: Mapping[str, tuple[Curve, Curve]],
    baseline: str | None = None,
) -> Figure:
    """Draws DEL− and DEL+ side by side.

    Args:
        fractions: The shares of the training set that were removed.
        curves: By name, DEL− and DEL+, each a `(mean, low, high)` for every fraction.
        baseline: The name to draw dashed, in black.
    """
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    colors = cycle([colormaps["tab10"](i) for i in range(10)])
    lines = []
    for (name, sides), marker in zip(curves.items(), cycle("osD^vPX")):
        color, style = ("black", "--") if name == baseline else (next(colors), "-")
        for ax, curve in zip(axes, sides):
            points = sorted([(0.0, 0.0, 0.0, 0.0), *((f, *p) for f, p in zip(fractions, curve))])
            x, mean, low, high = zip(*points)
            (line,) = ax.plot(x, mean, color=color, linestyle=style, marker=marker, markersize=4)
            limits = ax.dataLim.frozen()
            ax.fill_between(x, low, high, color=color, alpha=0.08, linewidth=0)
            ax.dataLim.set(limits)  # a wide interval must not flatten the curves
        lines.append(line)
    for ax, title in zip(axes, _TITLES):
        ax.set(title=title, xlabel="training examples removed")
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.grid(alpha=0.3)
        ax.margins(y=0.15)
    axes[0].set_ylabel("change in prediction score")
    legend = figure.legend(lines, [" "] * len(lines), loc="outside right center", frameon=False)
    for text, name in zip(legend.get_texts(), curves):
        text.set(text=str(name), parse_math=False, usetex=False)
    return figure

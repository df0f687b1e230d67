"""What the pictures share: readable images, captions and checked results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from torch import Tensor

from ..errors import InputError
from ..problem import Network, TrainSet

type Classes = Sequence[str] | Mapping[int, str] | None
type Found = tuple[Tensor, Tensor]  # (indices, scores), as `neighbors` and any call with `k` return
type Statistic = float | Sequence[float]

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # a user's text is never markup
_SIDE = 200  # pixels, up to which a marked image is enlarged
_BLUR = 18  # deviations of the blur, along a side
_LINE = 1.0, 0.85, 0.0


def groups(found: Found | Mapping[str, Found], queries: int, examples: int) -> dict[str, Found]:
    """One result or several, by name, checked against the numbers of queries and examples."""
    named = dict(found) if isinstance(found, Mapping) else {"": found}
    for result in named.values() or [None]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(
                f"`found` holds a {type(result).__name__}; expected `(indices, scores)`. Pass `k=` "
                "to `influence` or `attribute`."
            )
        indices = result[0]
        if len(indices) != queries or indices.max() >= examples:
            raise InputError(
                f"`found` has {len(indices)} rows and indices up to {int(indices.max())}; expected "
                f"{queries} rows into {examples} examples. Pass the same queries and training set."
            )
    return {str(name): (each[0].cpu(), each[1].cpu()) for name, each in named.items()}


def one_each(name: str, values: Sequence | None, count: int) -> None:
    """Checks the length of an optional list."""
    if values is not None and len(values) != count:
        raise InputError(f"{name} has {len(values)} entries; expected {count}, one for each.")


def label_text(label: Any, classes: Classes) -> str:
    """A label as its class name or its numbers."""
    if label is None or isinstance(label, str):
        return label or ""
    values = torch.as_tensor(label).flatten().tolist()
    if classes is not None and len(values) == 1 and values[0] >= 0:
        try:
            return str(classes[int(values[0])])
        except LookupError as error:
            raise InputError(f"`classes` has no name for the label {values[0]}; add it.") from error
    shown = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values[:3]]
    return ", ".join(shown + ["…"] * (len(values) > 3))


def names_of(network: Network, classes: Classes) -> Classes:
    """The labels' names: as given, or else those in the model's configuration."""
    named = getattr(network.config, "id2label", None)
    return named if classes is None and named and named.get(0) != "LABEL_0" else classes


def read_images(train: TrainSet, indices: Tensor, classes: Classes) -> tuple[list, list[str]]:
    """The training examples' first inputs, and their labels as text."""
    batches = [train.read(index[None]) for index in indices.flatten()]
    labels = [label_text(None if b.labels is None else b.labels[0], classes) for b in batches]
    return [batch.tensors()[0][0] for batch in batches], labels


def displayable(
    images: Sequence[Tensor], mean: Statistic = 0.0, std: Statistic = 1.0
) -> list[Tensor]:
    """Images as (height, width, 3) in [0, 1]. If any leaves that range, all are scaled alike."""
    shift, scale = (torch.as_tensor(each).float().flatten() for each in (mean, std))
    shown = [channels_last(image).float() * scale + shift for image in images]
    low, high = min(image.min() for image in shown), max(image.max() for image in shown)
    if low < -0.01 or high > 1.01:
        shown = [(image - low) / (high - low).clamp_min(1e-12) for image in shown]
    return [image.clamp(0, 1).expand(-1, -1, 3) for image in shown]


def spotlit(image: Tensor, shares: Tensor, fine: bool = False) -> Tensor:
    """A displayable image, lit where its map is high.

    A line surrounds what is at least half way from the map's median to its peak. Unless the map is
    `fine`, it is smoothed first, so that the line does not follow the grid of its regions.
    """
    heat = channels_last(shares).sum(2).float()
    factor = max(1, _SIDE // max(heat.shape))
    for axis in 0, 1:
        heat, image = (each.repeat_interleave(factor, axis) for each in (heat, image))
    if not fine:
        down, across = (torch.linspace(0, _BLUR, size) for size in heat.shape)
        down, across = ((-((at - at[:, None]) ** 2) / 2).softmax(1) for at in (down, across))
        heat = down @ heat @ across.T
    low, high = heat.median(), heat.quantile(0.99)
    height = ((heat - low) / (high - low)).nan_to_num(0)
    shade = 0.1 + 0.25 * image.mean(2, keepdim=True)
    lit = shade.lerp(image, (2.5 * height - 0.25).clamp(0, 1)[..., None])
    reach = max(1, max(heat.shape) // 90)
    outside = F.pad((height <= 0.5).float(), [reach] * 4, value=1)[None]
    line = (height > 0.5) & (F.max_pool2d(outside, 2 * reach + 1, 1)[0] > 0)
    return lit if fine else lit.where(~line[..., None], torch.tensor(_LINE))


def channels_last(image: Tensor) -> Tensor:
    """A grey or colour image, or a flattened square one, as (height, width, 1 or 3)."""
    image = image.detach().cpu()
    if image.ndim == 1 and math.isqrt(len(image)) ** 2 == len(image):
        image = image.reshape(math.isqrt(len(image)), -1)
    if image.ndim == 2:
        return image[..., None]
    if image.ndim == 3 and {image.shape[0], image.shape[2]} & {1, 3}:
        return image.movedim(0, 2) if image.shape[0] in (1, 3) else image
    raise InputError(
        f"An example has shape {tuple(image.shape)}; expected an image with 1 or 3 channels. For "
        "other data, describe each example in words and use `plot_texts`."
    )


def draw(ax: Axes, image: Tensor, above: str = "", below: str = "") -> None:
    """One displayable image with its captions. Empty ones keep their room, so rows stay level."""
    ax.imshow(image.numpy(), interpolation="nearest")
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_title(above or " ", fontsize=8, pad=3, **PLAIN)
    ax.set_xlabel(below or " ", fontsize=7, labelpad=2, color="0.3", **PLAIN)

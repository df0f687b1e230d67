"""The parts into which a similarity map divides one input, and how each is hidden."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import at_least_single

GRID = 7  # regions along an image's side, each of which overlaps half of the next
_MOST, _RUNS = 1024, 64  # entries that are hidden one by one; runs that stand for more


class Parts(ABC):
    """Those of one example's tensor.

    Attributes:
        count: How many there are.
        fill: What a hidden part shows; None for tokens, which `Blanks` hides once embedded.
    """

    count: int
    fill: Tensor | None

    @abstractmethod
    def masks(self, parts: Tensor) -> Tensor:
        """How far each of these hides each entry, from 0 to 1: (parts, *the tensor's shape)."""

    @abstractmethod
    def spread(self, falls: Tensor) -> Tensor:
        """A number for each part, as one for each entry."""


class Regions(Parts):
    """Overlapping squares, which are filled with the image's mean colour."""

    def __init__(self, image: Tensor) -> None:
        self.shape, self.last = image.shape, _has_channels_last(image.shape)
        planes = self._planes(at_least_single(image))
        self.down, self.across = (_windows(size).to(planes) for size in planes.shape[1:])
        self.count = len(self.down) * len(self.across)
        self.fill = self._entries(planes.mean((1, 2), keepdim=True).expand_as(planes)[None])[0]

    def masks(self, parts: Tensor) -> Tensor:
        down, across = self.down[parts // len(self.across)], self.across[parts % len(self.across)]
        return self._entries(down[:, None, :, None] * across[:, None, None, :])

    def spread(self, falls: Tensor) -> Tensor:
        """Each fall lies at its region's centre, and is interpolated between those."""
        down, across = (_hats(*windows.shape).to(falls) for windows in (self.down, self.across))
        heat = down.T @ falls.view(len(down), -1) @ across
        return self._entries(heat[None, None] * heat.numel() / self.shape.numel())[0]

    def _planes(self, image: Tensor) -> Tensor:
        image = image.view(math.isqrt(len(image)), -1) if image.ndim == 1 else image
        return image.movedim(2, 0) if self.last else image.reshape(-1, *image.shape[-2:])

    def _entries(self, planes: Tensor) -> Tensor:
        """(any, 1 or planes, height, width) as (any, *shape)."""
        planes = planes.expand(-1, self.shape.numel() // planes[0, 0].numel(), -1, -1)
        return (planes.movedim(1, 3) if self.last else planes).reshape(-1, *self.shape)


class Entries(Parts):
    """Each entry that `live` marks: a token, a table's cell.

    Very many are taken in runs, which for a sequence of vectors are its steps.
    """

    def __init__(self, live: Tensor, fill: Tensor | None) -> None:
        total = int(live.sum())
        self.count, self.fill = total if total <= _MOST else _RUNS, fill
        order = (live.flatten().cumsum(0) - 1).view(live.shape)
        if total > _MOST and live.ndim == 2 and 8 <= len(live) <= _MOST:
            self.count = total = len(live)
            order = torch.arange(total, device=live.device)[:, None]
        self.owners = torch.where(live, order * self.count // max(total, 1), self.count)

    def masks(self, parts: Tensor) -> Tensor:
        return self.owners == parts.to(self.owners).view(-1, *[1] * self.owners.ndim)

    def spread(self, falls: Tensor) -> Tensor:
        sizes = self.owners.flatten().bincount(minlength=self.count + 1).clamp_min(1)
        return (torch.cat([falls, falls.new_zeros(1)]) / sizes)[self.owners]


def is_image(example: Tensor) -> bool:
    """Whether it has rows and columns of pixels, or is a large square of them laid flat."""
    if example.ndim == 1:  # a short square row is more likely a table's
        square = math.isqrt(len(example)) ** 2 == len(example)
        return example.is_floating_point() and square and len(example) >= 784
    if example.ndim == 2:
        return example.is_floating_point() and example.shape[0] == example.shape[1] >= 8
    return example.ndim > 2


def _has_channels_last(shape: torch.Size) -> bool:
    return len(shape) == 3 and shape[2] <= 4 < shape[0]


def _windows(size: int) -> Tensor:
    """(regions, pixels) along one side: 1 within each region."""
    return torch.eye(size) if size <= GRID else (_distances(size) < 1).float()


def _hats(count: int, size: int) -> Tensor:
    """(regions, pixels): weights that interpolate between the centres, over a region's width."""
    if count == size:
        return torch.eye(size)
    return F.normalize((1 - _distances(size)).clamp_min(0), 1, 0) * (GRID + 1) / (2 * size)


def _distances(size: int) -> Tensor:
    """From each region's centre to each pixel's, in half widths of a region."""
    pixels = (torch.arange(size) + 0.5) * (GRID + 1) / size
    return (pixels - torch.arange(1, GRID + 1)[:, None]).abs()

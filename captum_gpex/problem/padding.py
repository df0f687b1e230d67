"""Where a row's real tokens lie, and the same rows without padding on the left."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .batch import IGNORED, MASK, Batch


def mask_of(batch: Batch) -> Tensor | None:
    """The attention mask, (examples, positions), if the batch names one."""
    mask = batch.keywords.get(MASK)
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None


def output_ends(batch: Batch, outputs: Tensor, decodes: bool) -> Tensor:
    """For each example, the position in the outputs that follows its last real token."""
    mask = mask_of(batch)
    if decodes:
        mask = batch.keywords.get(f"decoder_{MASK}")
        mask = batch.labels != IGNORED if mask is None and batch.labels is not None else mask
    if mask is None or mask.shape != outputs.shape[:2]:
        return torch.full((len(outputs),), outputs.shape[1])
    return (mask.flip(1).cumsum(1) > 0).sum(1).cpu()


def unpadded(batch: Batch, labels: bool) -> Batch:
    """The batch with left padding moved to the right, and no column that is all padding.

    Args:
        labels: Whether they have an entry for each token of the input.
    """
    if (mask := mask_of(batch)) is None or mask.all():
        return batch
    shift = (mask.cumsum(1) == 0).sum(1) % mask.shape[1]
    length = int(((mask.flip(1).cumsum(1) > 0).sum(1) - shift).max())
    index = (torch.arange(max(length, 1), device=mask.device) + shift[:, None]) % mask.shape[1]
    examples = torch.arange(len(mask), device=mask.device)[:, None]

    def moved(value: Any) -> Any:
        fits = isinstance(value, Tensor) and value.shape[:2] == mask.shape
        return value[examples.to(value.device), index.to(value.device)] if fits else value

    kept = {k: v if k.startswith("decoder") else moved(v) for k, v in batch.keywords.items()}
    inputs, kwargs = (tuple(map(moved, batch.inputs)), kept) if batch.kwargs else ((kept,), {})
    total = shift.cpu() + (0 if batch.shift is None else batch.shift)
    own = moved(batch.labels) if labels else batch.labels
    return replace(batch, inputs=inputs, kwargs=kwargs, labels=own, shift=total)

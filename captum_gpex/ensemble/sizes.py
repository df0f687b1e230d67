"""Sizes of importance for examples that came after the fit."""

import torch
from torch import Tensor

from ..engine import Engine
from ..gradients import normalised

_KNOWN = 128  # examples from which the rule is learnt


def extended(old: Engine, new: Engine, places: Tensor) -> Tensor:
    """The sizes by position. A new one is a power of the mean residual, fitted to old examples."""
    known = old.terms[0].importance.by_position(old.train)
    assert known is not None
    sizes, kept, added = known[places], (places >= 0).nonzero()[:, 0], (places < 0).nonzero()[:, 0]
    if not len(added):
        return sizes
    # Where the sets share examples, the old one may have been edited in place.
    engine, own, among = (new, sizes, kept) if len(kept) > 1 else (old, known, None)
    sample = engine.train.spread(_KNOWN, among)
    x, y = _log_residuals(engine, sample), own[sample].clamp(min=1e-100).log()
    power = (((x - x.mean()) * y).mean() / x.var(correction=0)).nan_to_num(1).clamp(0, 2)
    sizes[added] = (y.mean() + power * (_log_residuals(new, added) - x.mean())).exp()
    return sizes


def _log_residuals(engine: Engine, positions: Tensor) -> Tensor:
    parts = []
    for batch in engine.train.batches(positions, "Residuals"):
        sized = (t for t in engine.terms if t.importance.by_position(engine.train) is not None)
        pairs = ((t.kernel.context, vars(t.importance)["temperature"]) for t in sized)
        each = [normalised(at.descent(batch, at.network(batch), t))[1] for at, t in pairs]
        parts.append(torch.stack(each).mean(0))
    return torch.cat(parts).clamp(min=1e-100).log()

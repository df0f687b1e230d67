"""The memory budget that sizes every batch, chunk and cache."""

from __future__ import annotations

from numbers import Real

import torch

from ..errors import BudgetError, InputError

DEFAULT_BYTES = 4 * 2**30


def readable(size: float) -> str:
    """A number of bytes for a message."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.3g} MiB"


class Budget:
    """Bytes that an explainer may use, beyond the model, its checkpoints and the data.

    Args:
        total: By default 4 GiB on a CPU, and half of what is free on an accelerator.

    Attributes:
        total: The whole budget, and the limit on any one result.
        batch: The quarter for a pass over one batch.
        queries: The three eighths for the queries that share a pass, or for a solver.
        cache: What is left of the five sixteenths for features that are kept between calls.
    """

    def __init__(self, total: float | None = None, device: torch.device | None = None) -> None:
        if total is not None and not (isinstance(total, Real) and 0 < float(total) < float("inf")):
            raise InputError(f"memory_budget is {total!r}; expected a positive number of bytes.")
        self._given = total
        self.total = _default(device) if total is None else int(total)
        self.batch = self.total // 4
        self.queries = 3 * self.total // 8
        self.cache = 5 * self.total // 16  # the last sixteenth is for what the allocator holds back

    @property
    def nominal(self) -> Budget:
        """The budget by which estimators are chosen, which is the same on every device."""
        return Budget(self._given)

    def reserve(self, size: int) -> bool:
        """Takes `size` bytes from the cache's share if they are there."""
        fits = size <= self.cache
        self.cache -= size * fits
        return fits

    def scratch(self) -> Budget:
        """A cache for the time of a fit, out of the share that queries take later."""
        return Budget(self.total // 2 or 1)

    def require(self, size: int, what: str, remedy: str) -> None:
        """Refuses something that is larger than the whole budget."""
        if size > self.total:
            raise BudgetError(
                f"{what} would take {readable(size)} ({size:,} bytes), more than the memory budget "
                f"of {readable(self.total)}. {remedy}, or raise `memory_budget=`."
            )


def _default(device: torch.device | None) -> int:
    if device is None or device.type != "cuda":
        return DEFAULT_BYTES
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + idle) // 2

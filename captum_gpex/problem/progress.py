"""Progress bars, which by default appear once a call has taken a few seconds."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

PATIENCE = 3.0  # seconds

_shown_from = ContextVar("shown_from", default=math.inf)


@contextmanager
def showing(show_progress: bool | None) -> Iterator[None]:
    """Inside it, bars show at once, never, or for None after `PATIENCE`."""
    wait = PATIENCE if show_progress is None else 0 if show_progress else math.inf
    token = _shown_from.set(time.monotonic() + wait)
    try:
        yield
    finally:
        _shown_from.reset(token)


def bar(title: str, items: Iterable | None = None, **options: Any) -> tqdm:
    """A bar with the time left, which is wiped at its end."""
    delay = max(_shown_from.get() - time.monotonic(), 0)
    hidden = delay == math.inf or items == ()
    return tqdm(items, title, delay=delay, disable=hidden, leave=False, **options)

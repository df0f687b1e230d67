"""What a call does when an accelerator runs out of memory."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch

_HALVINGS = 6


def halving[Method: Callable](method: Method) -> Method:
    """Has an explainer's method start again, with half the batch and no kept features."""

    @wraps(method)
    def call(explainer: Any, *arguments: Any, **options: Any) -> Any:
        with explainer._lock:
            while True:
                try:
                    return method(explainer, *arguments, **options)
                except torch.OutOfMemoryError:
                    # One rank cannot start again while the others go on.
                    if explainer.distributed or explainer._halvings[0] == _HALVINGS:
                        explainer._halvings[0] = 0
                        raise
                explainer._halvings[0] += 1
                if explainer._engine is not None:
                    explainer._engine.store.clear()
                    explainer._engine.by_head.clear()

    return cast(Method, call)

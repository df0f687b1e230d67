"""Checks of the evaluators' plain arguments."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from ..errors import InputError


def distinct_seeds(seeds: Any) -> list[int]:
    """Returns the seeds, of which none may repeat: a repeat would narrow the intervals."""
    values = list(seeds) if isinstance(seeds, Iterable) else []
    if (
        not values
        or not all(isinstance(s, Integral) for s in values)
        or len({*values}) < len(values)
    ):
        raise InputError(f"seeds is {seeds!r}; expected distinct integers, such as (0, 1, 2).")
    return [int(seed) for seed in values]


def share_of(size: int, fraction: Any) -> int:
    """The number of examples in `fraction` of a training set, which is neither none nor all."""
    if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
        raise InputError(f"A fraction is {fraction!r}; expected a number between 0 and 1.")
    count = round(float(fraction) * size)
    if not 0 < count < size:
        raise InputError(
            f"{fraction} of {size} training examples is {count}; expected 1 to {size - 1}. "
            "Choose another fraction."
        )
    return count


def named(explainers: Any) -> Mapping[str, Any]:
    """Returns the `explainers` argument."""
    if not isinstance(explainers, Mapping) or not explainers:
        raise InputError(
            f"explainers is {'empty' if isinstance(explainers, Mapping) else type(explainers)}; "
            'expected a mapping from names to explainers, such as {"mine": explainer}.'
        )
    return explainers

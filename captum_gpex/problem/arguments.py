"""Checks of plain arguments. Each returns the value."""

from numbers import Integral, Real
from typing import Any

from ..errors import InputError

type Temperature = float | str


def check_temperature(setting: Temperature) -> Temperature:
    """A positive number, or "auto"."""
    return setting if setting == "auto" else positive("temperature", setting, ' or "auto"')


def positive(name: str, value: Any, alternative: str = "") -> float:
    """A positive, finite number."""
    if not (isinstance(value, Real) and 0 < float(value) < float("inf")):
        raise InputError(f"{name} is {value!r}; expected a positive number{alternative}.")
    return float(value)


def integer(name: str, value: Any, least: int = 1) -> int:
    """An integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; expected an integer of at least {least}.")
    return int(value)

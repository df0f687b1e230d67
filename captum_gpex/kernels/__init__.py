"""Kernels: how alike the model finds two examples."""

from ..errors import InputError
from ..gradients import Features
from ..problem import Batch
from .base import Kernel
from .influence import Influence
from .last_layer import LastLayer
from .path import Path
from .sketch import Sketch
from .tangent import NTK

__all__ = ["NTK", "Batch", "Features", "Influence", "Kernel", "LastLayer", "Path", "Sketch"]

_NAMED = {"last_layer": LastLayer, "ntk": NTK, "influence": Influence, "path": Path}


def as_kernel(kernel: Kernel | str) -> Kernel:
    """The kernel that a `kernel=` argument stands for."""
    if isinstance(kernel, Kernel):
        return kernel
    if kernel not in _NAMED:
        raise InputError(f"kernel is {kernel!r}; expected one of {[*_NAMED]} or a Kernel instance.")
    return _NAMED[kernel]()

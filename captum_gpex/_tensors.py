"""Small tensor operations that every layer of the package shares."""

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the CPU where its device has no such type."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()

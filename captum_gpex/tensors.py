"""Small tensor operations that every layer of the package shares."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import NumericalError

_ONEDNN = torch.backends.mkldnn.is_available()


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the CPU where its device has no such type."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def at_least_single(tensor: Tensor) -> Tensor:
    """The tensor in float32, unless it is in float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def is_large(tensor: Tensor) -> bool:
    """Whether its rows are so long, as with a vocabulary, that float64 costs too much."""
    return math.prod(tensor.shape[1:]) > 2**16


def precise(tensor: Tensor) -> Tensor:
    """The tensor in float64, or if it `is_large` in at least float32."""
    return at_least_single(tensor) if is_large(tensor) else wide(tensor)


def rows(tensor: Tensor) -> Tensor:
    """The tensor with one flat row per example."""
    return tensor.reshape(len(tensor), -1)


def fitted_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Each row cut or padded with zeros, at the end of each axis, to this shape."""
    gaps = [size - own for size, own in zip(shape, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [n for gap in gaps[::-1] for n in (0, gap)]) if any(gaps) else tensor


def far_mean(values: Tensor) -> Tensor:
    """Each column's mean where it is over five deviations from zero, else zero.

    The outer hundredth on each side is clipped first, so that no outlier hides an offset.
    """
    ends = (values.topk(1 + len(values) // 100, 0, top).values[-1] for top in (False, True))
    deviation, mean = torch.std_mean(values.clamp(*ends), 0, correction=0)
    return mean * ((mean.abs() > 5 * deviation) & (deviation > 0))


def spread_of(gram: Tensor) -> float:
    """The usual size of the products between two rows, or failing that of any; never zero."""
    return float(gram.triu(1).square().mean().sqrt() or gram.max()) or 1


def size_of(tensor: Tensor) -> float:
    """The root mean square of its entries."""
    return float(at_least_single(tensor).square().mean().sqrt())


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`. Large float32 products go to oneDNN, up to 3 times as fast as MKL on AMD CPUs."""
    if a.dtype != b.dtype:
        a, b = a.double(), b.double()
    large = min(len(a), len(b)) >= 8 and a.numel() * len(b) > 2**24
    if _ONEDNN and large and a.is_cpu and a.dtype == torch.float32:
        linear = torch.ops.mkldnn._linear_pointwise
        return linear(a.contiguous(), b.contiguous(), None, "none", [], "")
    return a @ b.T


def turned(vectors: Tensor, matrix: Tensor | None) -> Tensor:
    """Each vector along the last axis times a matrix, a diagonal, or None for the identity."""
    if matrix is None or matrix.ndim == 1:
        return vectors if matrix is None else vectors * matrix
    return product(vectors.flatten(0, -2), matrix).unflatten(0, vectors.shape[:-1])


def turned_both(matrices: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """`left @ G @ rightᵀ` for each matrix `G`, with sides as in `turned`."""
    matrices = turned(matrices, right)
    if left is None or left.ndim == 1:
        return matrices if left is None else matrices * left[:, None]
    return left @ matrices


def close(a: Tensor, b: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether two results differ by no more than rounding, relative to the largest entry."""
    if a.shape != b.shape:
        return False
    tolerance = max(tolerance, 8 * torch.finfo(a.dtype).eps)
    return a.numel() == 0 or bool((a - b).abs().max() <= tolerance * b.abs().max())


def require_finite(values: Tensor, indices: Tensor, what: str) -> Tensor:
    """Returns `values`, or names the first row with NaN or infinity in `what.format(index)`."""
    if not values.sum().isfinite() and not (finite := rows(values).isfinite().all(1)).all():
        index = int(indices[int((~finite).nonzero()[0])])
        raise NumericalError(
            f"NaN or infinity in {what.format(index)}; expected finite numbers. "
            "Mend or remove that example's inputs and label."
        )
    return values


def seeded(seed: int, stream: int = 0) -> torch.Generator:
    """A CPU generator of its own, which leaves the global one alone."""
    return torch.Generator().manual_seed((int(seed) + 1_000_003 * stream) % 2**64)

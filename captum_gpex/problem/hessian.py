"""Square roots of any loss's Hessian by the outputs, less its negative part."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..tensors import close, rows

_STEPS = 32  # of Lanczos's method


class Hessian:
    """That of each example's loss, at `outputs`. Vectors are (examples, outputs).

    Attributes:
        diagonal: Its diagonal, or None if it has other entries too.
    """

    def __init__(self, loss: Callable[[Tensor], Tensor], outputs: Tensor) -> None:
        with torch.enable_grad():
            self.outputs = outputs.detach().requires_grad_()
            total = loss(self.outputs).sum()
            self.gradient = rows(torch.autograd.grad(total, self.outputs, create_graph=True)[0])
        self.ones = torch.ones_like(self.gradient)
        sums, ramp = self.times(self.ones), self.ones.cumsum(1)
        tolerance = 1e-8 if outputs.dtype == torch.float64 else 1e-5
        self.diagonal = sums if close(self.times(ramp), sums * ramp, tolerance) else None

    def times(self, vectors: Tensor) -> Tensor:
        """`H v`."""
        if not self.gradient.requires_grad:
            return torch.zeros_like(vectors)
        options = {"retain_graph": True, "materialize_grads": True}
        return rows(torch.autograd.grad(self.gradient, self.outputs, vectors, **options)[0])

    def root(self, z: Tensor) -> Tensor:
        """`R z`, for `R Rᵀ = H` and `z` (..., examples, outputs)."""
        if self.diagonal is not None:
            return self.diagonal.clamp(min=0).sqrt() * z
        values, vectors = self._eigen
        return torch.einsum("nij,...nj->...ni", vectors, values.clamp(min=0).sqrt() * z)

    def sampled_root(self, z: Tensor) -> Tensor:
        """`root` for one `z`, in memory linear in the outputs: `√H z` within its Krylov space."""
        if self.diagonal is not None or z.shape[-1] <= 2 * _STEPS:
            return self.root(z)
        length = z[0].norm(dim=1, keepdim=True)
        basis, images = (z[0] / length)[:, None], []
        for _ in range(_STEPS):
            images.append(fresh := self.times(basis[:, -1]))
            for _ in range(2):  # twice makes it orthogonal to rounding
                fresh = fresh - ((fresh[:, None] @ basis.mT) @ basis)[:, 0]
            size = fresh.norm(dim=1, keepdim=True)
            new = size > 1e3 * torch.finfo(z.dtype).eps * images[0].norm(dim=1, keepdim=True)
            basis = torch.cat([basis, torch.where(new, fresh / size, 0)[:, None]], 1)
        basis = basis[:, :-1]
        values, vectors = torch.linalg.eigh(basis @ torch.stack(images, 2))
        weights = vectors @ (values.clamp(min=0).sqrt() * vectors[:, 0])[..., None]
        return ((weights.mT @ basis)[:, 0] * length)[None]

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        ramp = self.ones.cumsum(1)
        return torch.linalg.eigh(
            torch.stack([self.times((ramp == j).to(ramp)) for j in ramp[0]], 1)
        )

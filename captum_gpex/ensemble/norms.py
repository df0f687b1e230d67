"""Batch norm in a replica, which learns far better from each batch's own statistics."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..problem.network import Weights
from ..problem.problem import Problem

_KINDS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
_FEWEST, _MOST = 16, 64  # examples that are normalised together


class Norms:
    """The batch norms whose scales are among the parameters `names`.

    There are none where too few examples can share a pass; they then keep their statistics.
    """

    def __init__(self, context: Problem, names: Sequence[str]) -> None:
        self.size = min(_MOST, context.budget.batch // max(1, 3 * context.activation_bytes))
        batched = context.independent and not context.train.ragged
        usable = batched and min(self.size, len(context.train) // 2) >= _FEWEST
        self.modules = {
            name: module
            for name, module in context.network.model.named_modules()
            if usable and isinstance(module, _KINDS) and f"{name}.weight" in names
        }

    def statistics(self) -> Weights:
        """Copies of their buffers, for a replica to overwrite."""
        named = (module.named_buffers(name) for name, module in self.modules.items())
        return {name: buffer.clone() for buffers in named for name, buffer in buffers}

    def split(self, step: Tensor) -> Sequence[Tensor]:
        """A step's passes, if there are norms: the same for any `batch_size` and on every rank."""
        return step.tensor_split(-(-len(step) // self.size)) if self.modules else ()

    def without_rounding(self, gradients: list[Tensor]) -> list[Tensor]:
        """A norm cancels the bias before it, whose gradient is then rounding that Adam blows up."""
        if not self.modules:
            return gradients
        sizes = torch.stack([gradient.square().mean() for gradient in gradients]).nan_to_num()
        real = sizes > 1e-10 * sizes.max()
        return [g if g.ndim > 1 else g * keep for g, keep in zip(gradients, real)]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Training mode, with running statistics quick enough for a short run."""
        with ExitStack() as stack:
            for module in self.modules.values():
                for name, value in (("training", True), ("momentum", 0.3)):
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
            yield

"""Batch norm in a replica, which learns far better from each batch's own statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..problem import Budget, Network, Problem, Weights

_KINDS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
_FEWEST, _MOST = 16, 64  # examples that are normalised together


class Norms:
    """The batch norms whose scales are among the parameters `names`.

    There are none where too few examples can share a pass; they then keep their statistics.
    """

    def __init__(self, problem: Problem, names: Sequence[str]) -> None:
        self.network = problem.network
        each = max(1, 3 * problem.probe.activation_bytes)
        self.size = min(_MOST, Budget().batch // each)  # the user's budget changes no score
        batched = problem.probe.independent and not problem.train.ragged
        usable = batched and min(self.size, len(problem.train) // 2) >= _FEWEST
        self.modules = {
            name: module
            for name, module in problem.network.model.named_modules()
            if usable and isinstance(module, _KINDS) and f"{name}.weight" in names
        }
        if self.modules:
            what = "Training a replica's batch norm"
            problem.budget.require(
                min(self.size, len(problem.train)) * each, what, "Pass `replicas=0`"
            )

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

    def training(self, weights: Weights) -> Network:
        """The network at these weights, with norms that learn fast enough for a short run."""
        buffers = (module.named_buffers(name) for name, module in self.modules.items())
        network = self.network.at({**weights, **dict(pair for each in buffers for pair in each)})
        for name in self.modules:
            vars(network.module(name)).update(training=True, momentum=0.3)
        return network

"""The loss term that trains a network towards its Gaussian processes (equations S15 and S16)."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..engine import Queries
from ..errors import InputError
from ..problem import isolated, state_of
from ..tensors import rows
from .kernel import LearnedKernel


class JointLoss:
    """`(mean − f)² / variance`, averaged over examples and heads, to add to the task's loss.

    The processes stay as they were fitted while the model trains on; for that, this object keeps a
    copy of the weights. Refit, and take a new one, to let them follow the model. The variance is
    about `dim · noise / inducing points`, so weigh the term down as those grow. It is taken at
    a noise of 1 unless `noise` was given, so that a weight holds whichever noise the fit chose.
    """

    def __init__(self, kernel: LearnedKernel) -> None:
        model, self._kernel = kernel.network.given, copy.copy(kernel)
        self._live = type(kernel.network)(model, kernel.network.layer, live=True)
        with torch.inference_mode(False):
            weights = {name: value.detach().clone() for name, value in state_of(model).items()}
            self._kernel.network = kernel.network.at(weights)

    def __call__(self, inputs: Any, outputs: Tensor | None = None) -> Tensor:
        """The loss, with gradients into the model.

        Args:
            inputs: A batch, as in `attribute`.
            outputs: What the explained module gave for it. If left out, the model is run again.
        """
        kernel = self._kernel
        with isolated(kernel.network.device):
            queries = Queries(kernel.context, inputs, labelled=False)
            batches = list(queries.batches(kernel.context.train.batch_size))
            parts = (kernel.predict(kernel.run(batch)[1]) for batch in batches)
            mean, variance = map(torch.cat, zip(*parts))
        if outputs is None:
            outputs = torch.cat([self._live.forward(batch) for batch in batches])
        if outputs.shape[:1] != mean.shape[:1] or outputs.numel() != mean.numel():
            raise InputError(
                f"outputs has shape {tuple(outputs.shape)}; expected the explained module's "
                f"{mean.shape[1]} values for each of {len(mean)} examples."
            )
        variance = variance if kernel.noise else variance / kernel.posterior.noise
        return ((mean - rows(outputs)) ** 2 / (variance + 1e-12)).mean()

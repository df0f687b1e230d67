"""A language model, seen as a classifier of the token that follows each text."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..problem import Batch, Network, output_ends


class NextToken(Network):
    """Its outputs are the logits at each row's last real token, (examples, 1, vocabulary).

    No other position reaches the vocabulary's layer. Pose it with `layer=""`: no loss applies.
    """

    next_only = True

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """Whether the model generates tokens through such a layer."""
        network = Network(model, live=True)
        return network.generates and _head(network) is not None

    def _outputs(self, batch: Batch, mode: Any) -> Tensor:
        batch, length = batch if self.decodes else replace(batch, labels=None, parts=None), 1

        def last(_: nn.Module, args: tuple) -> Tensor:
            nonlocal length
            length, ends = args[0].shape[1], output_ends(batch, args[0], self.decodes)
            return args[0][torch.arange(len(ends)), ends - 1]

        def by_position(_: nn.Module, __: tuple, logits: Tensor) -> Tensor:
            # A model that makes its decoder's input of the labels computes their loss too.
            return logits[:, None].repeat(1, length if batch.labelled else 1, 1)

        with ExitStack() as stack:
            stack.enter_context(_head(self).register_forward_pre_hook(last))
            stack.enter_context(_head(self).register_forward_hook(by_position))
            return super()._outputs(batch, mode)[:, :1].contiguous()


def _head(network: Network) -> Any:
    return getattr(network.base, "get_output_embeddings", lambda: None)()

"""Features for the audit of a model that has no base, beside its layers' plain inputs."""

import torch
from torch import Tensor, nn

from ..kernels.layer_inputs import LayerInputs
from ..problem import Batch, Problem
from ..problem.batch import MASK
from ..tensors import at_least_single

_VOCABULARY = 1000  # tokens; among fewer, which of them occur says little


class Words(LayerInputs):
    """Which tokens occur, and nothing else."""

    kind, buckets = nn.Embedding, 8191


class Textures(LayerInputs):
    """The mean, spread and roughness of each channel that enters a convolution. All count alike."""

    kind = nn.Conv2d

    def __init__(self, problem: Problem, share: float = 1) -> None:
        super().__init__(problem, share=share)
        self.widths, self.bags = [1] * sum(self.widths), [False] * sum(self.widths)

    def _pool(self, layer: nn.Module, x: Tensor, batch: Batch, axis: int) -> Tensor | None:
        if len(x := at_least_single(x).reshape(-1, *x.shape[-3:])) % len(batch):
            return None
        spread, mean = torch.std_mean(x, (2, 3), correction=0)
        roughness = (x - x.roll(1, 2)).abs().mean((2, 3))
        return torch.cat([mean, spread, roughness], 1).unflatten(0, (len(batch), -1)).mean(1)


def reads_words(problem: Problem) -> bool:
    """Whether the model gets nothing but ids, which it looks up in a vocabulary that it trained."""
    batch, network = problem.probe.batch, problem.network
    numbers = [t for t in batch.tensors() if t is not batch.keywords.get(MASK)]
    trained = set(network.parameter_names())
    vocabulary = any(
        isinstance(m, nn.Embedding) and m.num_embeddings >= _VOCABULARY and f"{n}.weight" in trained
        for n, m in network.model.named_modules()
    )
    return vocabulary and not any(t.is_floating_point() for t in numbers)

"""The paper's trainable mapping: a backbone, then a branch of two convolutions for each head."""

__lazy_modules__ = ["torchvision"]

import copy
import difflib
from itertools import takewhile
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from ..errors import InputError
from ..problem import Batch, Network, output_tensor
from ..tensors import at_least_single

_WIDTH = 32  # channels between a branch's two convolutions


class Branched(nn.Module):
    """A module, with the branches it needs to give (examples, heads, dim).

    Args:
        source: The user's module, which is copied, or the name of a torchvision classifier.
        probe: A placed batch, which shows what the module returns.
        heads, dim: The shape of the features.
    """

    def __init__(self, source: nn.Module | str, probe: Batch, heads: int, dim: int) -> None:
        super().__init__()
        module = _named(source) if isinstance(source, str) else copy.deepcopy(source)
        self.colour = type(module).__module__.startswith("torchvision.models")
        self.trunk = _trunk(module) if self.colour else module
        self.heads, self.branches = heads, nn.Sequential()
        self.to(probe.tensors()[0].device).eval()
        if len(self.state_dict()) and any(t.dtype == torch.float64 for t in probe.tensors()):
            self.double()
        elif any(t.dtype in (torch.float16, torch.bfloat16) for t in self.parameters()):
            self.float()  # Adam's small steps would round away
        maps = self._maps(probe)
        if maps.shape[:2] == (len(probe), heads) and maps.ndim == 3:
            return
        if len(maps) != len(probe) or maps.ndim not in (2, 4):
            raise InputError(
                f"The mapping returned shape {tuple(maps.shape)} for {len(probe)} examples; "
                f"expected features (examples, {heads}, any), or a backbone's (examples, channels) "
                "or (examples, channels, height, width)."
            )
        if maps.shape[1:] != (heads * dim,):
            self.branches = nn.Sequential(
                nn.Conv2d(maps.shape[1], heads * _WIDTH, 1),
                nn.LeakyReLU(0.1),
                nn.Conv2d(heads * _WIDTH, heads * dim, 1, groups=heads),
                nn.AdaptiveAvgPool2d(1),
            ).to(maps)

    def forward(self, batch: Batch) -> Tensor:
        maps = self._maps(batch)
        if self.branches:
            maps = self.branches(maps if maps.ndim == 4 else maps[..., None, None])
        return at_least_single(maps).reshape(len(batch), self.heads, -1)

    def calibrate(self, batch: Batch) -> None:
        """Sets untrained batch normalisation from one batch. It then stays fixed, so that the rows
        of the inducing points and the queries come from the same function."""
        norms = [m for m in self.modules() if getattr(m, "num_batches_tracked", None) == 0]
        if norms and len(batch) > 1:
            for norm in norms:
                norm.train().momentum = None  # type: ignore[assignment]
            self._maps(batch)
            self.eval()

    def _maps(self, batch: Batch) -> Tensor:
        dtype = next((p.dtype for p in self.parameters()), None)

        def prepare(tensor: Tensor) -> Tensor:
            if self.colour and tensor.shape[1:2] == (1,):
                tensor = tensor.repeat_interleave(3, 1)
            return tensor.to(dtype if tensor.is_floating_point() else None, copy=True)

        return output_tensor(Network(self.trunk, live=True).run(batch.map(prepare)))


def _named(name: str) -> nn.Module:
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        raise InputError(
            f"mapping is {name!r}; expected a module or a torchvision classifier's name. The "
            f"nearest names are {difflib.get_close_matches(name, names, n=5, cutoff=0.0)}."
        )
    return torchvision.models.get_model(name, weights=None)


def _trunk(classifier: Any) -> nn.Module:
    """A torchvision classifier up to its pooling, or all of one that has no such maps."""
    if hasattr(classifier, "features") and not hasattr(classifier, "permute"):
        return classifier.features
    if hasattr(classifier, "layer4") or hasattr(classifier, "trunk_output"):
        pool = classifier.avgpool
        return nn.Sequential(*takewhile(lambda child: child is not pool, classifier.children()))
    return classifier

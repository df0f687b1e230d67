"""Which parts of an input make it similar to another (equations S22 to S30)."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from captum.attr import Attribution
from captum.log import log_usage
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Target
from ..errors import InputError
from ..problem import LABEL_KEYS, Batch
from ..tensors import at_least_single, rows
from .explainer import GPEX
from .lookups import by_input
from .neighbors import paired


class SimilarityMap(Attribution):
    """Splits `gpex.similarity(inputs, other)` over the pixels, features or tokens of `inputs`.

    With its norms held fixed, the mapping is linearised at the input; each part contributes its
    value times its gradient, and what the biases leave is spread evenly. For an image mapping that
    ends in average pooling, the parts are the pooled map's positions, enlarged to the image: for
    the paper's mapping that is equation S30, and nothing is left to spread.

    Args:
        gpex: The explainer, which is fitted at the first call if need be.
        fine: Work on the pixels even where there is a pooled map: sharper, and noisier. By default
            so with the default mapping, which reads more of the model than that map.
    """

    def __init__(self, gpex: GPEX, *, fine: bool | None = None) -> None:
        if not isinstance(gpex, GPEX):
            raise InputError(f"gpex is a {type(gpex).__name__}; expected a GPEX.")
        super().__init__(gpex.similarity)
        self.gpex, self.fine = gpex, gpex.mapping is None if fine is None else fine

    @log_usage()
    def attribute(
        self,
        inputs: Any,
        other: Any = None,
        target: Target = None,
        additional_forward_args: Any = None,
    ) -> Any:
        """Contributions shaped like `inputs`. Each row's sum to its similarity; positive is alike.

        Args:
            inputs: A tensor, or a tuple or mapping of tensors.
            other: What each row is compared with: one row, or one each.
            target: The head. By default the largest output for each row of `inputs`.
            additional_forward_args: `other`, if that is left out: NoiseTunnel and sensitivity_max
                repeat only this argument. Otherwise passed to the model after either side.
        """
        extra = additional_forward_args
        if other is None:
            other, extra = extra, None
        if other is None:
            raise InputError("Nothing to compare with; pass `other`.")
        if isinstance(inputs, DataLoader | Dataset):
            raise InputError(f"inputs is a {type(inputs).__name__}; expected one batch from it.")
        with self.gpex._session() as problem:
            pairs = paired(self.gpex._fitted(problem), inputs, other, target, extra)
            maps = iter([torch.cat(parts) for parts in zip(*(self._maps(*p) for p in pairs))])
        if isinstance(inputs, Mapping):
            inputs = {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
        shaped = Batch((inputs,)).map(lambda tensor: next(maps, None))
        return shaped.inputs[0]

    def _maps(self, batch: Batch, heads: Tensor, partner: Tensor) -> list[Tensor]:
        """A map for each tensor of the batch."""
        kernel, seen = self.gpex._learned, []

        def keep(module: nn.Module, args: tuple, result: Tensor) -> Tensor:
            """Cuts the graph at a tensor whose values and gradient are the contributions."""
            pools = isinstance(module, nn.AdaptiveAvgPool2d)
            site = (args[0] if pools else result).requires_grad_()
            seen.append((None if pools else args[0], site))
            return result.clone()

        batch = kernel.network.place(batch).map(lambda t: t.requires_grad_(t.is_floating_point()))
        tensors = batch.tensors()
        with ExitStack() as stack, torch.enable_grad():
            for module in kernel.map.reader(kernel.network).modules():
                if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.AdaptiveAvgPool2d):
                    stack.enter_context(module.register_forward_hook(keep))
            similarity = (kernel.head(batch, heads, linear=True) * partner).sum(1)
            total = similarity.sum()
        sites = [tensor for tensor in tensors if tensor.requires_grad] + [site for _, site in seen]
        gradients = (
            torch.autograd.grad(total, sites, allow_unused=True) if total.requires_grad else []
        )
        found = {
            id(site): at_least_single(site.detach()) * gradient
            for site, gradient in zip(sites, gradients)
            if gradient is not None
        }
        maps = [found.get(id(t)) if t.shape[:1] == (len(batch),) else None for t in tensors]
        used = [(tokens, found[id(site)]) for tokens, site in seen if id(site) in found]
        lookups = [(tokens, part) for tokens, part in used if tokens is not None]
        for owner, part in by_input(tensors, lookups, len(batch)).items():
            maps[owner] = part if (before := maps[owner]) is None else before + part
        pooled = [p for t, p in used if t is None and len(p) == len(batch) and p[0, 0].numel() > 1]
        images = [j for j, tensor in enumerate(tensors) if tensor.ndim == 4 and maps[j] is not None]
        if pooled and len(images) == 1 and not self.fine:
            maps[images[0]] = _enlarged(pooled[-1], tensors[images[0]].shape)
        return _completed(maps, tensors, similarity.detach())


def _enlarged(contributions: Tensor, shape: torch.Size) -> Tensor:
    """A pooled map's contributions, spread over an image's pixels and channels."""
    coarse = contributions.sum(1, keepdim=True)
    fine = F.interpolate(coarse, shape[2:], mode="bilinear").expand(shape)
    return fine * coarse[0].numel() / fine[0].numel()


def _completed(
    maps: list[Tensor | None], tensors: list[Tensor], similarity: Tensor
) -> list[Tensor]:
    """The maps, with what they lack of the similarity spread evenly; not over padding or masks."""
    if all(part is None for part in maps):
        raise InputError(
            "The similarity has no gradient by any input; expected floating-point inputs, or "
            "tokens that an nn.Embedding looks up. Use FeatureAblation on `gpex.similarity`."
        )
    used = [(part, tensor) for part, tensor in zip(maps, tensors) if part is not None]
    counted = [(part != 0) | tensor.is_floating_point() for part, tensor in used]
    nowhere = sum(rows(mask).sum(1) for mask in counted) == 0
    counted = [rows(mask) | nowhere[:, None] for mask in counted]  # type: ignore[index]
    left = similarity - sum(rows(part).sum(1) for part, _ in used)
    share = (left / sum(mask.sum(1) for mask in counted))[:, None]
    filled = iter(
        [part + (share * mask).view(part.shape) for (part, _), mask in zip(used, counted)]
    )
    return [
        similarity.new_zeros(t.shape) if part is None else next(filled)
        for part, t in zip(maps, tensors)
    ]

"""Which parts of an input make it similar to another ."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from captum.attr import Attribution
from captum.log import log_usage
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Queries, Target
from ..errors import InputError
from ..problem import LABEL_KEYS, Batch, integer, mask_of
from ..tensors import at_least_single, fitted_to, rows
from .explainer import GPEX
from .lookups import TABLES, Blanks, Run, by_input
from .neighbors import paired
from .occlusion import Occlusion
from .parts import is_image

_AUXILIARY = ("mask", "type_ids", "position_ids")  # how the names of such inputs end


class SimilarityMap(Attribution):
    """Splits `gpex.similarity(inputs, other)` over the regions, tokens or features of `inputs`.

    Each part is hidden in turn, and contributes the fall in similarity, plus the loss of features
    that the other example has. A region gets the
    image's mean colour, a token the mask token, and a feature its median in training.
    That takes 50 passes for an image, and one for each token or feature. The parts that help then
    share what is left of the similarity, in proportion.

    With an image `mapping=` that ends in average pooling, the parts are the pooled map's
    positions, and their contributions are those of the paper's equation S30.

    Args:
        gpex: The explainer, which is fitted at the first call if need be.
        fine: Give each pixel or other number its value times its gradient, with the norms held
            fixed, and spread the rest evenly. That takes one pass, and is speckled on deep models.
        mask_token_id: By default that of the tokenizer whose files lie with a model from
            transformers. Where there is none, the embedding of padding hides a token, or zeros.
    """

    def __init__(
        self, gpex: GPEX, *, fine: bool | None = None, mask_token_id: int | None = None
    ) -> None:
        if not isinstance(gpex, GPEX):
            raise InputError(f"gpex is a {type(gpex).__name__}; expected a GPEX.")
        super().__init__(gpex.similarity)
        self.gpex, self.fine = gpex, bool(fine)
        self.mask_token_id = mask_token_id and integer("mask_token_id", mask_token_id, 0)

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
        if isinstance(inputs, Mapping):
            inputs = {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
        with self.gpex._session() as problem:
            engine, given = self.gpex._fitted(problem), Queries(problem, inputs, False, extra).batch
            shapes = [tensor.shape for tensor in given.tensors()]
            shapes = shapes[: len(shapes) - len(Batch((extra,)).tensors())]
            found = (
                map(partial(_padded, b), self._maps(engine, b, heads, u, len(shapes)), shapes)
                for b, heads, u in paired(engine, inputs, other, target, extra)
            )
            maps = iter([torch.cat(parts) for parts in zip(*found)])
        like = given.kwargs if isinstance(inputs, Mapping) else inputs
        return Batch((like,)).map(lambda tensor: next(maps, None)).inputs[0]

    def _maps(
        self, engine: Engine, batch: Batch, heads: Tensor, partner: Tensor, count: int
    ) -> list[Tensor]:
        """A map for each of the batch's first `count` tensors."""
        kernel, batch = self.gpex._learned, self.gpex._learned.network.place(batch)
        tensors, chosen = batch.tensors(), _explained(batch, count)
        hides = engine.problem.probe.sliceable
        floats = [j for j in chosen if tensors[j].is_floating_point() or is_image(tensors[j][0])]
        plain = hides and self.gpex.mapping is None and not self.fine
        with torch.set_grad_enabled(not (plain and all(is_image(tensors[j][0]) for j in chosen))):
            similarity, linear, pooled, runs = self._linearised(batch, heads, partner)
        tokens = {j: linear[j] != 0 for j in chosen if j in linear and j in _looked_up(runs)}
        maps = {j: linear[j] for j in chosen if j in linear}
        images = [j for j in floats if tensors[j].ndim == 4]
        if self.gpex.mapping is not None and pooled and len(images) == 1 and not self.fine:
            maps[images[0]], hides = _enlarged(pooled[-1], tensors[images[0]].shape), False
        hidden = sorted({*tokens, *([] if self.fine else floats)}) if hides else []
        blanks = Blanks(kernel.map.reader(kernel.network), runs, self.mask_token_id)
        occlusion = Occlusion(kernel, engine.train, batch, tokens, blanks)
        maps |= {j: occlusion.falls(j, heads, partner) for j in hidden}
        counted = {j: tokens.get(j, torch.ones_like(m, dtype=torch.bool)) for j, m in maps.items()}
        maps = _completed(maps, counted, similarity, evenly=len(hidden) < len(maps))
        return [maps.get(j, similarity.new_zeros(tensors[j].shape)) for j in range(count)]

    def _linearised(
        self, batch: Batch, heads: Tensor, partner: Tensor
    ) -> tuple[Tensor, dict[int, Tensor], list[Tensor], list[Run | None]]:
        """The similarity; value times gradient by input, and at pooled maps; the lookups' runs."""
        kernel, seen = self.gpex._learned, []

        def keep(module: nn.Module, args: tuple, result: Tensor) -> Tensor:
            """Cuts the graph at a tensor whose values and gradient are the contributions."""
            pools = isinstance(module, nn.AdaptiveAvgPool2d)
            site = (args[0] if pools else result).requires_grad_()
            seen.append((None if pools else args[0], site))
            return result.clone()

        batch = batch.map(lambda t: t.detach().requires_grad_(t.is_floating_point()))
        tensors = batch.tensors()
        with ExitStack() as stack:
            for module in kernel.map.reader(kernel.network).modules():
                if isinstance(module, TABLES | nn.AdaptiveAvgPool2d):
                    stack.enter_context(module.register_forward_hook(keep))
            own = kernel.differentiable(batch, linear=True).directions(heads, linear=True)
            total = (similarity := (own * partner).sum(1)).sum()
        sites = [tensor for tensor in tensors if tensor.requires_grad] + [site for _, site in seen]
        gradients = (
            torch.autograd.grad(total, sites, allow_unused=True) if total.requires_grad else []
        )
        found = {
            id(site): at_least_single(site.detach()) * gradient
            for site, gradient in zip(sites, gradients)
            if gradient is not None
        }
        lookups = [(tokens, found.get(id(site))) for tokens, site in seen if tokens is not None]
        maps, runs = by_input(tensors, lookups, len(batch))
        maps = {j: found[id(t)] for j, t in enumerate(tensors) if id(t) in found} | maps
        pooled = [found[id(s)] for tokens, s in seen if tokens is None and id(s) in found]
        pooled = [part for part in pooled if len(part) == len(batch) and part[0, 0].numel() > 1]
        return similarity.detach(), maps, pooled, runs


def both_sides(
    explain: SimilarityMap, query: Batch, neighbors: list[Batch], head: int
) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
    """For each neighbour, the maps of the query's tensors; and for each, those of its own."""
    with explain.gpex._session() as problem:
        engine, kernel = explain.gpex._fitted(problem), explain.gpex._learned
        heads = torch.tensor([head], device=problem.network.device)
        own, *others = (kernel.run(each)[1].directions(heads) for each in (query, *neighbors))

        def maps(batch: Batch, partners: Tensor) -> list[list[Tensor]]:
            count = len(batch.tensors())
            found = explain._maps(engine, batch, heads.expand(len(batch)), partners, count)
            return [[part[row].cpu() for part in found] for row in range(len(batch))]

        groups = torch.cat(others).split(engine.train.batch_size)
        first = [m for g in groups for m in maps(query[torch.zeros(len(g), dtype=torch.long)], g)]
        return first, [maps(each, own)[0] for each in neighbors]


def _looked_up(runs: list[Run | None]) -> set[int]:
    return {run.input for run in runs if run is not None}


def _explained(batch: Batch, count: int) -> list[int]:
    """Which of the first tensors have a row for each example, and are no mask or the like."""
    own = {j: t for j, t in enumerate(batch.tensors()[:count]) if t.shape[:1] == (len(batch),)}
    named = {id(value) for key, value in batch.keywords.items() if key.endswith(_AUXILIARY)}
    binary = {j for j, tensor in own.items() if ((tensor == 0) | (tensor == 1)).all()}
    texts = {t.shape for j, t in own.items() if j not in binary and not t.is_floating_point()}
    return [
        j
        for j, tensor in own.items()
        if id(tensor) not in named
        and not (j in binary and tensor.ndim > 1 and tensor.shape in texts)
    ]


def _padded(batch: Batch, part: Tensor, shape: torch.Size) -> Tensor:
    """A map of a batch that lost its padding, in the layout that the user gave."""
    mask = mask_of(batch)
    if batch.shift is None or mask is None or part.shape[:2] != mask.shape:
        return part
    whole = fitted_to(part, shape[1:])
    return torch.stack([row.roll(shift, 0) for row, shift in zip(whole, batch.shift.tolist())])


def _enlarged(contributions: Tensor, shape: torch.Size) -> Tensor:
    """A pooled map's contributions, spread over an image's pixels and channels."""
    coarse = contributions.sum(1, keepdim=True)
    fine = F.interpolate(coarse, shape[2:], mode="bilinear").expand(shape)
    return fine * coarse[0].numel() / fine[0].numel()


def _completed(
    maps: dict[int, Tensor], counted: dict[int, Tensor], similarity: Tensor, evenly: bool
) -> dict[int, Tensor]:
    """The maps, with what they lack of the similarity shared among their positive entries.

    If that cannot be, or with `evenly`, it is spread over the `counted` ones.
    """
    if not maps:
        raise InputError(
            "The similarity depends on no input that can be mapped; expected floating-point ones, "
            "or tokens that an nn.Embedding looks up. Use FeatureAblation on `gpex.similarity`."
        )
    joined, even = (torch.cat([rows(each[j]) for j in maps], 1) for each in (maps, counted))
    left, helpful = similarity[:, None] - joined.sum(1, keepdim=True), joined.clamp_min(0)
    scales = (total := helpful.sum(1, keepdim=True)) > (-left).clamp_min(1e-5)
    even = (even | ~even.any(1, keepdim=True)).to(joined)
    joined += left * torch.where(scales & (not evenly), helpful / total, F.normalize(even, 1))
    parts = joined.split([part[0].numel() for part in maps.values()], 1)
    return {j: part.view(maps[j].shape) for j, part in zip(maps, parts)}

"""How far a similarity falls when each part of an input is hidden."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ..problem import Batch, TrainSet
from .kernel import LearnedKernel
from .lookups import Blanks
from .parts import Entries, Parts, Regions, is_image

_SENTENCE = 8  # tokens, from which most are taken to matter little
_TYPICAL = 256  # training examples, whose median stands in for a hidden feature


class Occlusion:
    """Hides the parts of a placed batch, each in a pass of its own.

    Args:
        train: Says how many examples share a pass, and what a typical one is.
        tokens: For the inputs that embeddings look up, which entries matter.
        blanks: Hides those.
    """

    def __init__(
        self,
        kernel: LearnedKernel,
        train: TrainSet,
        batch: Batch,
        tokens: dict[int, Tensor],
        blanks: Blanks,
    ) -> None:
        self.kernel, self.train, self.batch = kernel, train, batch
        self.tokens, self.blanks = tokens, blanks
        self.size = max(1, int(train.batch_size / max(1, train.cost(batch) if train.cost else 1)))

    def falls(self, number: int, heads: Tensor, partners: Tensor) -> Tensor:
        """The fall in each row's similarity, spread over the entries of its input `number`.

        A fall alone is negative for what both examples show, if this one shows it more. So the
        loss of the partner's evidence is added, scaled to the falls' deviation.

        A row that repeats the one before it needs no passes, whatever its partner.
        """
        tensor, maps = self.batch.tensors()[number], []
        plain = number not in self.tokens and not is_image(tensor[0])
        typical = self._typical(number) if plain else None
        for row, partner in enumerate(partners):
            if not (row and heads[row] == heads[row - 1] and self._repeats(row)):
                parts = self._parts(number, row, typical)
                found = torch.cat([*self._directions(number, row, parts, heads[row])])
            fall, lost = ((found[-1] - found[:-1]) @ partner).T
            scale = (fall - fall.mean()).norm() / (lost - lost.mean()).norm()
            shares = fall + (scale * lost).nan_to_num(0, 0, 0)
            if parts.fill is None and parts.count >= _SENTENCE:
                shares -= shares.median().clamp_min(0)  # a mask token's mere presence costs that
            maps.append(parts.spread(shares))
        return torch.stack(maps)

    def _parts(self, number: int, row: int, typical: Tensor | None) -> Parts:
        example = self.batch.tensors()[number][row]
        if number in self.tokens:
            return Entries(self.tokens[number][row], None)
        return Regions(example) if typical is None else Entries(example != typical, typical)

    def _directions(self, number: int, row: int, parts: Parts, head: Tensor) -> Iterator[Tensor]:
        """`u / ‖u‖` and the evidence, (any, 2, dim): without each part, and last with all."""
        for chosen in torch.arange(parts.count + 1).split(self.size):
            masks = parts.masks(chosen % max(parts.count, 1))
            masks = masks * (chosen < parts.count).to(masks).view(-1, *[1] * (masks.ndim - 1))
            copies = self.batch[torch.full_like(chosen, row)]
            own = copies.tensors()[number]
            if parts.fill is not None:
                own.copy_(own.to(parts.fill).lerp(parts.fill, masks.to(parts.fill)))
            with self.blanks.at(number, own, masks) if parts.fill is None else nullcontext():
                vectors = self.kernel.differentiable(copies)
            yield torch.stack(
                [vectors.directions(head.expand(len(own))), vectors.evidence(head)], 1
            )

    def _repeats(self, row: int) -> bool:
        return all(map(torch.equal, *(self.batch[at : at + 1].tensors() for at in (row - 1, row))))

    def _typical(self, number: int) -> Tensor:
        """Each entry's median in training; or where sizes vary, that of all entries."""
        train, own = self.train, self.batch.tensors()[number]
        sample = self.kernel.context.probe.sample
        sample = train.read(train.spread(_TYPICAL)) if train.is_even else sample
        named = {key: sample.kwargs.get(key, value) for key, value in self.batch.kwargs.items()}
        values = [*replace(sample, kwargs=named).tensors()[number:], own][0]
        same = values.shape[1:] == own.shape[1:]
        return (values.median(0).values if same else values.median()).to(own)

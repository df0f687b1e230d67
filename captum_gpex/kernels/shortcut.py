"""An imagined layer of a language model: a linear map from the tokens read to the logits.

Its input at a position is the unit sum of random codes of the tokens so far, and a constant. So
two texts meet in it where both predict one token, and the more so after the same rare words.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import tuned
from ..gradients import Factor, Lookup, Outer
from ..gradients.factors import add
from ..problem import Batch, Network, mask_of
from ..tensors import seeded, wide

_CODE, _PRIME = 128, 2**31 - 1
_FAR = 256  # tokens, beyond which weights would fall to the slow denormal numbers


def token_ids(batch: Batch) -> Tensor | None:
    """The model's main input, (examples, positions), if that is text."""
    ids = batch.keywords.get("input_ids", next(iter(batch.inputs), None))
    is_text = isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point()
    return ids if is_text else None


def tokens_of(network: Network, batch: Batch) -> Tensor | None:
    """The `token_ids` of a model that generates text.

    None too if its loss is of an unknown form, whose direction names no token.
    """
    opaque = network.readout is not None and network.readout.opaque
    return token_ids(batch) if network.generates and not opaque else None


class Shortcut:
    """The layer's gradient in a direction `v` of the logits.

    Each position counts by the token that `v` moves most, and all that it moves count alike: what
    the model has since learnt has a small residual, and is what the text taught it.

    Attributes:
        size: The length of that direction, for each example.
    """

    def __init__(self, network: Network, batch: Batch, v: Tensor) -> None:
        (high, raised), (low, lowered) = v.max(2), v.min(2)
        rises = 2 * high >= -low  # a label ties with a single rival, up to rounding
        largest = wide(high.where(rises, low))
        self.values = largest.sign() * largest.abs().amax(1, keepdim=True)
        self.predicted, self.vocabulary = raised.where(rises, lowered), v.shape[2]
        self.size = self.values.norm(dim=1)
        ids, mask = tokens_of(network, batch), mask_of(batch)
        assert ids is not None
        self.read = ids.to(v.device).long() % self.vocabulary
        # How far each output lies past each input. A learnt prompt gives some outputs before all.
        outputs, inputs = (torch.arange(-n, 0, device=v.device) for n in (v.shape[1], ids.shape[1]))
        past = (outputs[:, None] - inputs) * (not network.decodes)
        self.nearness = tuned.DECAY ** past.clamp(0, _FAR).to(v) * (past >= 0)
        self.real = ((self.values != 0).to(v) @ (past >= 0).to(v)) > 0
        if mask is not None and mask.shape == ids.shape:
            self.real &= mask.to(v.device)

    def counts(self) -> Tensor:
        """How often each token is read, and how often it is predicted: (2, vocabulary)."""
        both = self.read[self.real], self.predicted[(self.values != 0).to(self.real)]
        return torch.stack([each.bincount(minlength=self.vocabulary) for each in both])

    def gradient(self, rarity: Tensor, unit: Tensor) -> Factor:
        """For each example, in these units."""
        words, gains, values = self._parts(rarity, unit)
        inputs = F.pad(self.nearness.to(words) @ words * gains, (0, 1), value=tuned.BIAS)
        return Lookup(self.predicted, inputs * values, self.vocabulary)

    def by_position(self, rarity: Tensor, unit: Tensor, lengths: Sequence[int]) -> list[Factor]:
        """One example's, with a row for each position of its input, and then of any answer."""
        words, gains, values = (each[0] for each in self._parts(rarity, unit))
        own = values.new_zeros(len(values), self.vocabulary).scatter_(1, self.predicted.T, values)
        later = own.new_zeros(len(words), self.vocabulary)
        later.index_add_(1, self.predicted[0], (self.nearness.to(words) * gains * values).T)
        constant = F.pad(words.new_zeros(lengths[-1], 1, _CODE), (0, 1), value=tuned.BIAS)
        parts: list[Factor] = [
            Outer(later[:, None], F.pad(words, (0, 1))[:, None]),
            Outer(own[-lengths[-1] :, None], constant),
        ]
        return parts if len(lengths) > 1 else [add(parts)]

    def _parts(self, rarity: Tensor, unit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted codes, what brings their sums to unit length, and the weighted entries."""
        factors = torch.randint(1, _PRIME, (_CODE,), generator=seeded(0), device="cpu")
        hashed = (self.read[..., None] + 1) * factors.to(self.read) % _PRIME
        codes = (hashed * hashed % _PRIME % 2 * 2 - 1).to(rarity)
        words = codes * (rarity[self.read] * self.real)[..., None]
        lengths = (self.nearness.to(words) @ words).norm(dim=2, keepdim=True)
        values = (self.values / unit[:, None]).nan_to_num(0).to(rarity) * rarity[self.predicted]
        return words, 1 / lengths.clamp(min=1e-20), values[..., None] * tuned.SHORTCUT_SHARE**0.5

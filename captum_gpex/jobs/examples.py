"""Turns examples into cards: whole texts, images and the names of labels."""

from __future__ import annotations

__lazy_modules__ = [
    "PIL",
    "PIL.Image",
    "captum_gpex.visualization._parts",
    "captum_gpex.visualization.words",
]

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..gpex.parts import is_image
from ..problem import IGNORED, Batch, Problem, isolated, mask_of
from ..visualization._parts import channels_last, displayable, label_text, names_of, spotlit
from ..visualization.words import pieces, token_input, words
from .page import Card

type Classes = Sequence[str] | Mapping[int, str] | None

_SIDE = 256  # pixels, to which a larger image is shrunk
_NUMBERS = 64  # of an input that is neither a text nor an image


@dataclass(frozen=True)
class Examples:
    """The training set, as people read it.

    Attributes:
        classes: The labels' names; by default those in the model's configuration.
    """

    problem: Problem
    tokenizer: Any = None
    classes: Classes = None

    def __post_init__(self) -> None:
        if self.tokenizer is not None and not hasattr(self.tokenizer, "decode"):
            raise InputError(
                f"tokenizer is a {type(self.tokenizer).__name__}; expected one with `decode`, such "
                "as those of transformers."
            )
        object.__setattr__(self, "classes", names_of(self.problem.network, self.classes))

    @cached_property
    def link(self) -> str | None:
        """As in `Objective`. There is none without labels, or at an inner layer."""
        with suppress(InputError), isolated(self.problem.network.device):
            return None if self.problem.network.layer else self.problem.objective.link
        return None

    def read(self, index: int) -> Batch:
        """One training example."""
        train = self.problem.train
        return train.read(train.positions(torch.tensor([index])))

    def cards(self, indices: Tensor, scores: Iterable[Any] | None = None) -> list[Card]:
        """Those of training examples, with their labels."""
        scores = [None] * len(indices) if scores is None else map(float, scores)
        cards = []
        for index, score in zip(indices.tolist(), scores):
            cards.append(card := self.card(self.read(index)))
            card.index, card.score = index, score
        return cards

    def card(self, batch: Batch, pictures: bool = True) -> Card:
        """That of a batch's first example."""
        card = Card()
        if (ids := self.ids(batch)) is not None:
            card.pieces = [(self.text(ids), 0)]
        elif not _is_image(first := batch.tensors()[0][0]):
            values = [f"{value:.4g}" for value in first.flatten()[:_NUMBERS].tolist()]
            card.pieces = [(", ".join(values + ["…"] * (first.numel() > _NUMBERS)), 0)]
        elif pictures:
            card.images["The example"] = png(displayable([first])[0])
        if batch.labels is not None and (label := self.label(batch.labels[0])):
            card.facts["label"] = label
        return card

    def shown(self, batch: Batch) -> int:
        """Which of its tensors a card shows."""
        return (token_input(batch) or 0) if self.tokenizer or "input_ids" in batch.keywords else 0

    def mapped(self, batch: Batch, shares: Tensor) -> Card:
        """The first example's text, image or numbers, marked by a map of the `shown` tensor."""
        if self.ids(batch) is not None:
            return Card(pieces=marked(*words(self.tokenizer, batch, shares)))
        if _is_image(first := batch.tensors()[self.shown(batch)][0]):
            return Card(images={"What is alike": png(spotlit(displayable([first])[0], shares))})
        values = [f"{value:.4g} " for value in first.flatten()[:_NUMBERS].tolist()]
        return Card(pieces=marked(values, shares.flatten()[:_NUMBERS]))

    def ids(self, batch: Batch) -> Tensor | None:
        """The first example's real tokens, if it is a text that can be read."""
        if (place := token_input(batch)) is None or self.tokenizer is None:
            return None
        ids, mask = batch.tensors()[place], mask_of(batch)
        return (ids[0] if mask is None else ids[0][mask[0]]).cpu()

    def text(self, ids: Tensor) -> str:
        """Without the special tokens at its ends. Those inside it part its turns or sentences."""
        tokens, special = ids.tolist(), set(getattr(self.tokenizer, "all_special_ids", ()))
        special -= {getattr(self.tokenizer, "unk_token_id", None)} - {
            getattr(self.tokenizer, "eos_token_id", None)
        }
        plain = [place for place, token in enumerate(tokens) if token not in special] or [0, -1]
        return self.tokenizer.decode(tokens[plain[0] : plain[-1] + 1])

    def pieces(self, ids: Tensor) -> list[str]:
        """What each token adds to the text."""
        return pieces(self.tokenizer, ids)

    def placed(self, batch: Batch) -> list[str]:
        """What each token of the first example adds to its text. Padding has an empty one."""
        ids, mask = self.ids(batch), mask_of(batch)
        found = [] if ids is None else self.pieces(ids)[::-1]
        real = [True] * len(found) if mask is None else mask[0].tolist()
        return [found.pop() if each else "" for each in real]

    def label(self, label: Tensor) -> str:
        """A class's name, the names of tags or of the flags that are set, an answer, or numbers."""
        network, label = self.problem.network, label.flatten().cpu()
        link, width = self.link, self.problem.width
        if label.is_floating_point() and link == "softmax" and len(label) > 1:
            label = label.argmax()[None]
        elif link == "sigmoid":
            label = (label > 0.5).long() if width == 1 else (label > 0.5).nonzero()[:, 0]
            return ", ".join(map(self.name, label[:_NUMBERS])) or "none"
        elif link is None and (label.is_floating_point() or width == len(label)):
            return ", ".join(f"{value:.6g}" for value in label[:_NUMBERS].tolist())
        label = label[label != IGNORED]
        if network.generates:  # a causal model's labels are in its text
            return self.text(label) if network.decodes and self.tokenizer is not None else ""
        return " ".join(map(self.name, label[:_NUMBERS].long()))

    def name(self, index: Tensor) -> str:
        """That of one class."""
        return label_text(index, self.classes)


def marked(pieces: list[str], shares: Tensor) -> list[tuple[str, float]]:
    """Each piece with its share of the largest. Faint ones are left plain."""
    shares = (shares / shares.abs().max()).nan_to_num()
    return list(zip(pieces, (shares * (shares.abs() >= 0.1)).tolist()))


def png(image: Tensor) -> str:
    """A (height, width, 3) image in [0, 1], as a Base64 file."""
    picture, file = Image.fromarray((255 * image).round().byte().numpy()), io.BytesIO()
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def _is_image(example: Tensor) -> bool:
    if example.ndim == 1:
        return is_image(example)
    try:
        return min(channels_last(example).shape[:2]) > 3
    except InputError:
        return False

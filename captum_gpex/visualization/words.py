"""Tokens as the words that people read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..problem import Batch, mask_of

_CONTEXT = 6  # tokens before each one, with which it is decoded


def token_input(batch: Batch) -> int | None:
    """The place of the token ids among a batch's tensors, if it has any."""
    tensors, named = batch.tensors(), batch.keywords.get("input_ids")
    places = [j for j, t in enumerate(tensors) if t.ndim == 2 and not t.is_floating_point()]
    return next((j for j in places if named is None or tensors[j] is named), None)


def pieces(tokenizer: Any, ids: Tensor) -> list[str]:
    """What each token adds to the text. A character of several tokens belongs to the last."""
    tokens, found = ids.tolist(), []
    for end in range(1, len(tokens) + 1):
        start = max(0, end - 1 - _CONTEXT)
        before, after = (tokenizer.decode(tokens[start:e]).rstrip("\ufffd") for e in (end - 1, end))
        found.append(after[shared(before, after) :])
    return found


def shared(a: Sequence, b: Sequence) -> int:
    """The length of their common start."""
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def words(tokenizer: Any, batch: Batch, shares: Tensor) -> tuple[list[str], Tensor]:
    """The first example's words, each with its leading space, and the sums of their shares.

    Padding and the special tokens at the ends are left out. Without a tokenizer, ids are shown.
    """
    ids, mask = batch.tensors()[token_input(batch) or 0][0].cpu(), mask_of(batch)
    if mask is not None:
        ids, shares = ids[mask[0].cpu()], shares[mask[0].cpu()]
    special = set(getattr(tokenizer, "all_special_ids", ()))
    special -= {getattr(tokenizer, "unk_token_id", None)} - {getattr(tokenizer, "eos_token_id", -1)}
    pairs = enumerate(zip(ids.tolist(), shares.tolist()))
    plain = [i for i, (token, share) in pairs if token not in special and (token or share)]
    kept = slice(plain[0], plain[-1] + 1) if plain else slice(None)
    ids, shares = ids[kept], shares[kept]
    texts: list[str] = []
    sums: list[float] = []
    named = [f" {i}" for i in ids.tolist()] if tokenizer is None else pieces(tokenizer, ids)
    for piece, share in zip(named, shares.tolist()):
        if texts and (not texts[-1] or (_is_letter(texts[-1][-1]) and _is_letter(piece[:1]))):
            texts[-1], sums[-1] = texts[-1] + piece, sums[-1] + share
        else:
            texts.append(piece)
            sums.append(share)
    return texts, torch.tensor(sums)


def _is_letter(character: str) -> bool:
    """Of a script that parts its words by spaces, or a digit."""
    return character.isalnum() and character < "\u0e00"

"""Ties what embeddings look up to the entries of the inputs that held it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..tensors import rows

TABLES = nn.Embedding | nn.EmbeddingBag


class Run(NamedTuple):
    """The input, and its first column, at which one lookup's indices stand."""

    input: int
    start: int


def by_input(
    inputs: list[Tensor], lookups: list[tuple[Tensor, Tensor | None]], examples: int
) -> tuple[dict[int, Tensor], list[Run | None]]:
    """A contribution for each entry of the inputs that were looked up; and each lookup's run.

    Indices are recognised as a run of an input's columns, batch first or time first. Those that
    the model makes itself, such as positions, belong to no input.

    Args:
        lookups: Each embedding's indices, and the contributions of what it returned, if any.
    """
    own = {j: t for j, t in enumerate(inputs) if t.shape[:1] == (examples,)}
    integers = [j for j, tensor in own.items() if not tensor.is_floating_point()]
    columns = {j: rows(own[j]) for j in [*integers, *own]}
    used = {i: (ids, part.sum(-1)) for i, (ids, part) in enumerate(lookups) if part is not None}
    maps: dict[int, Tensor] = {}
    runs: list[Run | None] = [None] * len(lookups)
    for i, (tokens, part) in used.items():
        if found := _runs(columns, tokens, part, examples) if part.shape == tokens.shape else []:
            run, part = min(found, key=lambda each: each[0] in runs)  # equal columns take turns
            runs[i], (j, start) = run, run
            part = F.pad(part, (start, columns[j].shape[1] - start - part.shape[1]))
            maps[j] = part.view(own[j].shape) + maps.get(j, 0)
    if used and integers and not maps:  # the indices were computed from the input
        i, (tokens, part) = next(iter(used.items()))
        shaped = [j for j in integers if own[j].shape == tokens.shape == part.shape]
        if len(shaped) != 1:
            raise InputError(
                f"Cannot tell which entries of the inputs gave an embedding's indices of shape "
                f"{tuple(tokens.shape)}; expected columns of an input, each looked up alone. Use "
                "Captum's FeatureAblation on `gpex.similarity`."
            )
        maps[shaped[0]], runs[i] = part, Run(shaped[0], 0)
    return maps, runs


class Blanks:
    """Hides tokens behind the mask token, or else the embedding of padding, or else zeros.

    Args:
        reader: The module that holds the embeddings.
        runs: As `by_input` found them.
        mask: The mask token's id in the largest table. By default the one that `reader` knows.
    """

    def __init__(self, reader: nn.Module, runs: list[Run | None], mask: int | None) -> None:
        self.tables = [module for module in reader.modules() if isinstance(module, TABLES)]
        self.runs, self.fills = runs, {table: table.padding_idx for table in self.tables}
        if any(runs):
            words = max(self.tables, key=lambda table: table.num_embeddings)
            mask = _mask_token(reader, words.num_embeddings) if mask is None else mask
            if mask is not None and mask >= words.num_embeddings:
                raise InputError(
                    f"The mask token is {mask}; expected an id below {words.num_embeddings}, the "
                    "size of the model's vocabulary. Pass that of the model's own tokenizer."
                )
            self.fills |= {} if mask is None else {words: mask}

    @contextmanager
    def at(self, number: int, tokens: Tensor, hidden: Tensor) -> Iterator[None]:
        """While open, one pass does not see the `hidden` ones of input `number`."""
        runs = iter(self.runs)

        def blank(table: Any, args: Any, result: Tensor) -> Tensor | None:
            if (run := next(runs, None)) is None or run.input != number:
                return None
            columns = slice(run.start, run.start + args[0].numel() // len(tokens))
            own, mask = rows(tokens)[:, columns], rows(hidden)[:, columns]
            first, second = ((each == own).all() for each in _layouts(args[0], len(tokens)))
            mask = (mask.T if second and not first else mask).reshape(*args[0].shape, 1)
            if (fill := self.fills[table]) is None:
                return result.masked_fill(mask, 0)
            return torch.where(mask, table.forward(args[0].new_full((1, 1), fill))[0, 0], result)

        with ExitStack() as stack:
            for table in self.tables:
                stack.enter_context(table.register_forward_hook(blank))
            yield


def _mask_token(reader: nn.Module, words: int) -> int | None:
    """That of the tokenizer among the local files from which a part of the model was read."""
    configs = (getattr(module, "config", None) for module in reader.modules())
    name = next(filter(None, (getattr(config, "name_or_path", None) for config in configs)), None)
    mask, size = (None, 0) if name is None else _saved_mask(name)
    return mask if words / 2 < size <= words else None  # without its files, a tokenizer is empty


@cache
def _saved_mask(name: str) -> tuple[int | None, int]:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # whatever transformers makes of a folder that holds no tokenizer
        return None, 0
    return tokenizer.mask_token_id, len(tokenizer)


def _layouts(values: Tensor, examples: int) -> tuple[Tensor, Tensor]:
    """As (examples, columns), if they are batch first and if they are time first."""
    return values.reshape(examples, -1), values.reshape(-1, examples).T


def _runs(
    columns: dict[int, Tensor], tokens: Tensor, part: Tensor, examples: int
) -> list[tuple[Run, Tensor]]:
    """Each run at which the tokens stand, with `part` as (examples, columns)."""
    if tokens.numel() % examples:
        return []
    width = tokens.numel() // examples
    return [
        (Run(j, start), values)
        for indices, values in zip(_layouts(tokens, examples), _layouts(part, examples))
        for j, table in columns.items()
        if table.shape[1] >= width
        for start in (table.unfold(1, width, 1) == indices[:, None])
        .all(2)
        .all(0)
        .nonzero()[:, 0]
        .tolist()
    ]

"""Carries the contributions of embedded tokens back to the inputs that held them."""

import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..tensors import rows


def by_input(
    inputs: list[Tensor], lookups: list[tuple[Tensor, Tensor]], examples: int
) -> dict[int, Tensor]:
    """For the inputs that were looked up, by position: a contribution for each entry.

    Indices are recognised as a run of an input's columns, batch first or time first. Those that
    the model makes itself, such as positions, belong to no input.

    Args:
        lookups: Each embedding's indices, and the contributions of what it returned.
    """
    own = {j: t for j, t in enumerate(inputs) if t.shape[:1] == (examples,)}
    integers = [j for j, tensor in own.items() if not tensor.is_floating_point()]
    columns = {j: rows(own[j]) for j in [*integers, *own]}
    maps: dict[int, Tensor] = {}
    taken: set[tuple[int, int]] = set()
    lost = []
    for tokens, contributions in lookups:
        part = contributions.sum(-1)
        runs = _runs(columns, tokens, part, examples) if part.shape == tokens.shape else []
        if not runs:
            lost.append((tokens, part))
            continue
        j, start, part = min(runs, key=lambda run: run[:2] in taken)  # equal columns take turns
        taken.add((j, start))
        part = F.pad(part, (start, columns[j].shape[1] - start - part.shape[1]))
        maps[j] = part.view(own[j].shape) + maps.get(j, 0)
    for tokens, part in lost if integers and not maps else ():  # indices computed from the input
        shaped = [j for j in integers if own[j].shape == tokens.shape == part.shape]
        if len(shaped) != 1:
            raise InputError(
                f"Cannot tell which entries of the inputs gave an embedding's indices of shape "
                f"{tuple(tokens.shape)}; expected columns of an input, each looked up alone. Use "
                "Captum's FeatureAblation on `gpex.similarity`."
            )
        return {shaped[0]: part}
    return maps


def _runs(
    columns: dict[int, Tensor], tokens: Tensor, part: Tensor, examples: int
) -> list[tuple[int, int, Tensor]]:
    """Each input and first column at which the tokens stand, with `part` as (examples, columns)."""
    if tokens.numel() % examples:
        return []
    width = tokens.numel() // examples
    layouts = [(tokens.reshape(examples, -1), part.reshape(examples, -1))]
    layouts += [(tokens.reshape(-1, examples).T, part.reshape(-1, examples).T)]
    return [
        (j, start, values)
        for indices, values in layouts
        for j, table in columns.items()
        if table.shape[1] >= width
        for start in (table.unfold(1, width, 1) == indices[:, None])
        .all(2)
        .all(0)
        .nonzero()[:, 0]
        .tolist()
    ]

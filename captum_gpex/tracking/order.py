"""Finds a batch's rows again in what the loop gave the model, which may have sorted them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..problem import read_batch
from ..tensors import rows, wide

_COMPARED = 4096  # numbers at the start of each row


def order_of(inputs: Any, raw: Any) -> Tensor | None:
    """For each row of the model's inputs, its place in the batch; None where that is plain.

    Rows that are no permutation of the batch's were augmented, and keep their order.
    """
    if isinstance(raw, list) and inputs[0] and inputs[0][0] is raw[0]:  # the usual case, at no cost
        return None
    seen = next((leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), None)
    given = next(iter(read_batch(raw).tensors()), None)
    if seen is None or given is None or not seen.ndim or seen.shape[:1] != given.shape[:1]:
        return None
    if seen.is_sparse or given.is_sparse or seen.data_ptr() == given.data_ptr():
        return None
    given = rows(given)[:, :_COMPARED].to(seen, non_blocking=seen.is_cuda)
    after, before = (
        _signs(rows(x.detach())[:, :_COMPARED]).sort(stable=True) for x in (seen, given)
    )
    plain = torch.arange(len(seen), device=after.indices.device)
    found = plain.scatter(0, after.indices, before.indices)
    return torch.where((after.values == before.values).all(), found, plain)


def _signs(values: Tensor) -> Tensor:
    """A number for each row, which zeros at its end do not change."""
    values = wide(values)
    return (values @ torch.arange(2, 2 + values.shape[1]).to(values).sqrt()).float()

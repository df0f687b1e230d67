"""Refuses losses that would give scores, but not the right ones."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..tensors import close, is_large, seeded, wide
from .batch import IGNORED, Batch, map_tensors
from .losses import Loss
from .network import Network

_COMPARISONS = ("matmul", "mm", "bmm", "linear", "einsum", "cdist", "cosine_similarity", "norm")


def require_separable(loss: Loss, network: Network, batch: Batch, outputs: Tensor) -> None:
    """Refuses a loss that compares the examples of a batch with each other."""
    function: Any = loss.function
    sizes = {size for tensor in (outputs, *batch.contents()) for size in tensor.shape[1:]}
    count = next(n for n in (7, 11, 13, 17, 19, 23) if not {n, 2 * n} & sizes)
    if is_large(outputs) or len(batch) < 2:
        return
    many, watch, coupled = batch[torch.arange(count) % len(batch)], _Pairs(count), False
    with suppress(Exception), network.tracking(()):  # some losses take one example only
        result = network.run(network.place(many))
        labels = map_tensors(lambda tensor: tensor.to(network.device), loss.labels(many))
        with watch:
            function(result if loss.whole else network.prediction(network(many)), labels)
    with suppress(RuntimeError, ValueError, IndexError), torch.enable_grad():
        noise = torch.rand(outputs.shape, generator=seeded(0)).to(wide(outputs)).requires_grad_()
        values = loss.per_example()(noise, loss.labels(batch))
        alone = torch.autograd.grad(values.sum(), noise, materialize_grads=True)[0]
        if not loss.whole and not alone.nan_to_num().abs().max() > 1e-12:
            together = function(network.prediction(noise), loss.labels(batch)).sum()
            coupled = bool(torch.autograd.grad(together, noise)[0].abs().max() > 1e-12)
    if coupled or watch.found:
        raise InputError(
            "The loss compares the examples of a batch with each other, so none has a loss of its "
            "own. Put each example's positives and negatives into its row, and pass a `loss_fn` "
            "that compares only those."
        )


def require_shifted(loss: Loss | None, network: Network, batch: Batch, outputs: Tensor) -> None:
    """Refuses a loss that asks a causal language model for the token that it has just read."""
    labels, texts = batch.labels, [t for t in batch.tensors() if not t.is_floating_point()]
    if labels is None or outputs.ndim != 3 or labels.shape != outputs.shape[:2] or not texts:
        return
    text, known = texts[0], labels != IGNORED
    if text.shape != labels.shape or (text != labels)[known].any() or not known[:, -1].any():
        return
    with suppress(RuntimeError, ValueError, IndexError), torch.enable_grad():
        if loss is not None:
            logits = outputs.detach().float().requires_grad_()
            total = loss.per_example()(logits, loss.labels(batch)).sum()
            if not torch.autograd.grad(total, logits)[0][:, -1].any():
                return

    def with_token(place: int) -> Tensor:
        other = text.clone()
        other[:, place] = torch.where(text[:, place] == text.max(), text.min(), text.max())
        return network(batch.map(lambda tensor: other if tensor is text else tensor))

    blind = close(with_token(-1)[:, :-1], outputs[:, :-1], 1e-5)
    if blind and not close(with_token(0)[:, 1:], outputs[:, 1:], 1e-5):
        raise InputError(
            "This is a causal language model whose labels are its inputs, and the loss does not "
            "shift them; expected the loss of the next token. Leave out `loss_fn` if the model "
            "computes its own, or pass one of `logits[:, :-1]` and `labels[:, 1:]`."
        )


class _Pairs(TorchFunctionMode):
    """Notes a result that has an entry for each pair of `count` examples, or of their two views."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.sizes, self.found = (count, 2 * count), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and getattr(func, "__name__", "").strip("_") in _COMPARISONS:
            self.found |= sum(size in self.sizes for size in result.shape) > 1
        return result

"""Faster linear layers and convolutions for a stack of models under `torch.vmap`.

vmap's own rules transpose every weight gradient and keep convolutions channels first, which on a
CPU takes a third longer. In the rules here, every tensor's first axis is the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ONEDNN_FROM = 1_000_000  # multiplications in one product; below it the cost of a call prevails


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT`. oneDNN, which has no batched form here, is twice as fast as MKL on AMD CPUs."""
    onednn = torch.backends.mkldnn.is_available() and a.is_cpu and a.dtype == torch.float32
    if not onednn or a[0].numel() * b.shape[1] < _ONEDNN_FROM:
        return a @ b.mT
    linear = torch.ops.mkldnn._linear_pointwise.default
    out = a.new_empty(*a.shape[:2], b.shape[1])
    for left, right, result in zip(a, b, out):
        result.copy_(linear(left, right, None, "none", [], ""))  # while it is still in the cache
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            _product(grad, weight.mT) if ctx.needs_input_grad[0] else None,
            _product(grad.mT, x.mT) if ctx.needs_input_grad[1] else None,
        )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = _Product.apply(x.reshape(len(x), -1, x.shape[-1]), weight)
    return (out if bias is None else out + bias[:, None]).reshape(*x.shape[:-1], -1)


def _convolution(options: tuple, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One grouped convolution, channels last; the next one finds its input in that layout."""
    stride, padding, dilation, groups = options
    merged = x.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
    bias = None if bias is None else bias.flatten()
    out = functional.conv2d(
        merged, weight.flatten(0, 1), bias, stride, padding, dilation, groups * len(x)
    )
    return out.permute(0, 2, 3, 1).unflatten(3, (len(x), -1)).permute(3, 0, 4, 1, 2)


def _unwrapped(rule: Callable, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Calls a rule on the stacked tensors from inside vmap.

    The public route, an autograd function with a `vmap` method, takes longer than a small layer.
    """
    level = functorch.maybe_get_level(weight)
    size = functorch.get_unwrapped(weight).shape[functorch.maybe_get_bdim(weight)]
    stacked = [
        functorch._remove_batch_dim(t, level, size, 0) for t in (x, weight, bias) if t is not None
    ]
    with temporarily_pop_interpreter_stack():
        out = rule(*stacked)
    return functorch._add_batch_dim(out, 0, level)


class StackedLayers(TorchFunctionMode):
    """Sends the calls that `nn.Linear` and `nn.Conv2d` make to the rules above."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule: Callable | None = None
        if func is functional.linear and len(args) == 3 and args[1].ndim == 2:
            rule = _linear
        elif func is functional.conv2d and len(args) == 7:
            as_modules_call = all(isinstance(option, tuple | str) for option in args[3:6])
            if as_modules_call and args[0].ndim == args[1].ndim:
                rule = partial(_convolution, args[3:])
        if rule is None or not args[1].is_cpu or not functorch.is_batchedtensor(args[1]):
            return func(*args, **(kwargs or {}))
        return _unwrapped(rule, *args[:3])

"""Keeps torch from kernels that hide a layer's products from autograd, or get them wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_FUSED = nn.RNNBase | nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder


def unfuse(twin: nn.Module) -> None:
    """Has a twin's recurrent, attention and RMS layers run plainly, with no global switch."""
    for module in twin.modules():
        if isinstance(module, _FUSED | nn.RMSNorm):
            vars(module)["forward"] = partial(_unfused, module.forward)


def _unfused(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with _Unfused():
        return forward(*args, **kwargs)


class _Unfused(TorchFunctionMode):
    """Writes out what oneDNN and cuDNN would fuse. Under any mode, attention has no fast path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is F.rms_norm:
            return _rms_norm(*args, **(kwargs or {}))
        if name not in _RECURRENT:
            return func(*args, **(kwargs or {}))
        inputs, packed = args[0], not isinstance(args[3], bool)
        if inputs.is_cpu and (name != "lstm" or packed or not torch.is_grad_enabled()):
            return func(*args, **(kwargs or {}))
        if inputs.is_cpu and not inputs.requires_grad:  # or this too would go to oneDNN
            inputs = inputs.detach().requires_grad_()
        operation = getattr(getattr(torch.ops.aten, name), "data" if packed else "input")
        return decomposition_table[operation](inputs, *args[1:])


def _rms_norm(x: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """A GPU would fuse the weight in, and no rule covers that."""
    plain = F.rms_norm(x, normalized_shape, None, eps)
    return plain if weight is None else (plain * weight).to(plain.dtype)


class PlainNorms(TorchFunctionMode):
    """Gives batch and instance norms plain strides, forwards and backwards.

    For one example with channels last, their backward pass on a CPU is wrong in torch 2.16.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.batch_norm, F.instance_norm):
            return func(*args, **(kwargs or {}))
        plain = partial(torch.clone, memory_format=torch.contiguous_format)
        result = func(plain(args[0]), *args[1:], **(kwargs or {}))
        if result.requires_grad:
            result.register_hook(lambda gradient: gradient if gradient is None else plain(gradient))
        return result

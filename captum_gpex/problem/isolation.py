"""Puts a model and the process in a known state for a call, and back as they were after it."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

explaining = ContextVar("explaining", default=False)  # whether a pass is ours, not the user's


@contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, full precision and no gradients, whatever the caller has set.

    Afterwards the model's flags and buffers and every global random state are as before.
    """
    modules = list(model.modules())
    devices = {tensor.device for tensor in model.parameters()}
    with ExitStack() as stack:
        stack.callback(explaining.reset, explaining.set(True))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")  # from our use of vmap
        stack.enter_context(torch.random.fork_rng([d for d in devices if d.type == "cuda"]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for kind in {"cpu", *(device.type for device in devices)} - {"meta"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        _plain_kernels(stack, recurrent=any(isinstance(m, nn.RNNBase) for m in modules))
        if any(module.training for module in modules):
            stack.callback(_set_modes, model, model.training, [(m, m.training) for m in modules])
            _set_modes(model, False, [])
        # A forward pass may write to buffers, and renormalises an embedding with `max_norm`.
        written = [m.weight for m in modules if getattr(m, "max_norm", None) is not None]
        for module in modules:
            if isinstance(module._buffers, dict) and module._buffers:
                stack.callback(module._buffers.update, dict(module._buffers))
        stack.enter_context(swapped([(t, t.clone()) for t in [*model.buffers(), *written]]))  # type: ignore[misc,operator]
        yield


@contextmanager
def swapped(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Points each tensor at other values for a while. Nothing is copied or overwritten."""
    originals = [tensor.data for tensor, _ in pairs]
    try:
        for tensor, values in pairs:
            tensor.data = values
        yield
    finally:
        for (tensor, _), values in zip(pairs, originals):
            tensor.data = values


def eager() -> AbstractContextManager:
    """Runs compiled modules as they were written."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import is slow
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def _set_modes(model: nn.Module, mode: bool, modes: list[tuple[nn.Module, bool]]) -> None:
    with suppress(NotImplementedError):  # an exported model keeps the mode it was exported in
        model.train(mode)  # models may override it
    for module, training in modes:
        module.training = training


def _plain_kernels(stack: ExitStack, recurrent: bool) -> None:
    """Turns off what would round coarsely, or hide a layer's products from autograd."""

    def change(owner: Any, name: str, value: Any) -> None:
        if (before := getattr(owner, name)) not in (value, "none"):
            stack.callback(setattr, owner, name, before)
            setattr(owner, name, value)

    backends: Any = torch.backends
    for owner in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
        change(owner, "fp32_precision", "ieee")
    if torch.cuda.is_initialized():
        change(backends.cudnn.conv, "fp32_precision", "ieee")
    if recurrent:
        change(backends.mkldnn, "enabled", False)
        change(backends.cudnn, "enabled", False)
    stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
    backends.mha.set_fastpath_enabled(False)
    stack.enter_context(eager())

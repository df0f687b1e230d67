"""Puts the thread and the process in a known state for a call, and back as they were after it."""

import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from .progress import showing

_SEEDING = threading.RLock()  # a Dask worker runs jobs in threads, which share the generators

explaining = ContextVar("explaining", default=False)  # whether a pass is ours, not the user's
_default_device = ContextVar[torch.device | None]("default_device", default=None)  # the caller's


@contextmanager
def isolated(device: torch.device, show_progress: bool | None = False) -> Iterator[None]:
    """Full precision and no gradients, whatever the caller has set. No random state moves."""
    with ExitStack() as stack:
        stack.callback(explaining.reset, explaining.set(True))
        stack.enter_context(showing(show_progress))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type} - {"meta"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if (default := torch.get_default_device()).type != "cpu":
            stack.callback(_default_device.reset, _default_device.set(default))
            stack.enter_context(torch.device("cpu"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # NCCL sends objects through this one
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            stack.enter_context(_CUDNN)
        stack.enter_context(_PROCESS)
        yield


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seeds PyTorch, NumPy and `random`, and puts their states back afterwards."""
    kind = getattr(torch.accelerator.current_accelerator(), "type", "cpu")
    devices = range(torch.accelerator.device_count())
    with _SEEDING, torch.random.fork_rng(devices, device_type=kind), ExitStack() as stack:
        _keep_generators(stack)
        torch.manual_seed(seed)
        reseed(seed)
        yield


@contextmanager
def training(seed: int) -> Iterator[None]:
    """Seeded generators, and gradients even where the caller has turned them off."""
    with seeded_globally(seed), torch.inference_mode(False), torch.enable_grad():
        yield


def as_called() -> AbstractContextManager:
    """The default device that the caller had set, on which the model's own code may count."""
    return _default_device.get() or nullcontext()


def eager() -> AbstractContextManager:
    """Runs compiled functions as they were written."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import is slow
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def reseed(seed: int) -> None:
    """Seeds the CPU's global generators, which `isolated` puts back."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class _Shared:
    """A change to the whole process: the first thread in makes it, and the last out undoes it."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self.change, self.stack, self.lock, self.users = change, ExitStack(), threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.change(self.stack)
            self.users += 1

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.stack.close()


def _keep_generators(stack: ExitStack) -> None:
    stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())


def _process(stack: ExitStack) -> None:
    _keep_generators(stack)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "There is a performance drop")  # from our use of vmap
    backends: Any = torch.backends
    owners = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    older = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    _full_precision(stack, owners, *older)
    stack.enter_context(eager())


def _cudnn(stack: ExitStack) -> None:
    cudnn: Any = torch.backends.cudnn
    older = lambda: cudnn.allow_tf32, lambda value: setattr(cudnn, "allow_tf32", value), False
    _full_precision(stack, (cudnn.conv, cudnn.rnn), *older)


def _full_precision(stack: ExitStack, owners: Any, get: Any, put: Any, exact: Any) -> None:
    """Torch has a switch for each operation and an older one for all, which must agree."""
    if all(owner.fp32_precision in ("ieee", "none") for owner in owners):
        return
    for owner in owners:
        stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
    with suppress(RuntimeError):  # the user's own disagree
        stack.callback(put, get())
        put(exact)
    for owner in owners:
        owner.fp32_precision = "ieee"


_PROCESS, _CUDNN = _Shared(_process), _Shared(_cudnn)

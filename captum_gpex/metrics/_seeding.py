"""Seeding of the global generators for the length of one run."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_generators = threading.RLock()  # a Dask worker runs jobs in threads, which share the generators


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seeds PyTorch, NumPy and `random`, and puts their states back afterwards."""
    kind = getattr(torch.accelerator.current_accelerator(), "type", "cpu")
    devices = range(torch.accelerator.device_count())
    with _generators, torch.random.fork_rng(devices, device_type=kind):
        python, numpy = random.getstate(), np.random.get_state()
        try:
            torch.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def training(seed: int) -> Iterator[None]:
    """Seeded generators, and gradients even where the caller has turned them off."""
    with seeded_globally(seed), torch.inference_mode(False), torch.enable_grad():
        yield

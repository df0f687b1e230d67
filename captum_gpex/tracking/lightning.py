"""Ties a tracker to a Lightning trainer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..errors import InputError
from ..problem import labels_of, output_tensor
from .remembered import Remembered


def tie(tracker: Any, trainer: Any) -> None:
    """Adds the callback, as one of whichever of Lightning's two packages the trainer is from."""
    if hasattr(trainer.strategy.launcher, "_start_method"):
        raise InputError('A tracker cannot follow spawned processes. Pass strategy="ddp".')
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    callback = type("Tracker", (_Hooks, import_module(package).Callback), {})(tracker)
    trainer.callbacks.insert(0, callback)
    strategy = trainer.strategy
    strategy.process_dataloader = partial(_remembering, trainer, strategy.process_dataloader)


class _Hooks:
    """A training step may call the module or only its parts, so the last prediction counts."""

    def __init__(self, tracker: Any) -> None:
        self.tracker, self.hooks = tracker, ExitStack()
        self.state: Any = None
        self.last: Any = None

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        loader = trainer.train_dataloader
        if not isinstance(getattr(loader, "batch_sampler", None), Remembered):
            raise InputError("A tracker needs one training DataLoader, with a batch size.")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.tracker._follow(module, trainer.optimizers[0], loader, scaler)
        if self.state is not None:
            self.tracker.load_state_dict(vars(self).pop("state"))
        self.state = None

    def on_train_batch_start(self, trainer: Any, module: nn.Module, batch: Any, _: int) -> None:
        indices = trainer.train_dataloader.batch_sampler.given.popleft()
        self.tracker._current = indices, labels_of(batch), batch
        for part in (*module.children(), module):
            if next(part.parameters(), None) is not None:
                self.hooks.enter_context(part.register_forward_hook(self.keep, with_kwargs=True))

    def keep(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        try:
            outputs = output_tensor(result)
        except InputError:
            return
        if outputs.requires_grad and outputs.shape[:1] == (len(self.tracker._current[0]),):
            self.last = args, kwargs, result

    def on_before_backward(self, trainer: Any, module: nn.Module, loss: Tensor) -> None:
        if self.last is not None:
            self.tracker._on_forward(module, *self.last)
        self.last = None

    def on_train_batch_end(self, *_: Any) -> None:
        self.hooks.close()
        self.tracker._current = self.last = None

    on_exception = on_train_batch_end

    def on_train_end(self, *_: Any) -> None:
        self.tracker.merge()

    def state_dict(self) -> dict[str, Any]:
        self.tracker.merge()
        return self.tracker.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


def _remembering(trainer: Any, process: Callable, loader: Any) -> Any:
    if trainer.training and isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        loader = copy.copy(loader)
        vars(loader).update(batch_sampler=Remembered(loader.batch_sampler), _iterator=None)
    return process(loader)

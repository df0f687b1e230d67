"""Ties a tracker to a Hugging Face `Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ..errors import InputError
from ..problem import labels_of
from ..storage import archive

_INDEX, _FILE = "captum_gpex_index", "tracker.safetensors"


class Tie(TrainerCallback):
    """A batch carries its indices to the training step, and a checkpoint carries the record."""

    def __init__(self, tracker: Any, trainer: Any) -> None:
        if trainer.args.n_gpu > 1:
            raise InputError("A tracker cannot see through DataParallel. Launch with `torchrun`.")
        self.tracker, self.trainer = tracker, trainer
        self.resumed: Any = None
        tracker._follow(trainer.model, None, trainer.train_dataset)
        for name in ("train", "get_train_dataloader", "training_step"):
            setattr(trainer, name, partial(getattr(self, name), getattr(trainer, name)))
        trainer.add_callback(self)

    def train(
        self, train: Callable, resume_from_checkpoint: Any = None, *rest: Any, **options: Any
    ) -> Any:
        self.resumed = resume_from_checkpoint
        return train(resume_from_checkpoint, *rest, **options)

    def get_train_dataloader(self, make: Callable) -> Any:
        loader = make()
        plain = vars(getattr(loader, "base_dataloader", loader))  # Accelerate wraps it
        plain.update(dataset=_Numbered(plain["dataset"]), collate_fn=_Carry(plain["collate_fn"]))
        return loader

    def training_step(
        self, step: Callable, model: Any, inputs: Any, *rest: Any, **options: Any
    ) -> Any:
        indices = inputs.pop(_INDEX)
        self.tracker._current = indices, labels_of(inputs), None
        with self.tracker._watching(self.tracker.model):
            return step(model, inputs, *rest, **options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        trainer = self.trainer
        self.tracker._follow(
            trainer.model, parts["optimizer"], trainer.train_dataset, trainer.accelerator.scaler
        )
        if state.global_step:
            own = self.resumed is True
            file = (_folder(args, state) if own else Path(self.resumed)) / _FILE
            if not file.exists():
                raise InputError(
                    f"The checkpoint {str(file.parent)!r} was written without a tracker, so the "
                    "record would lack its steps. Train from the start, or without a tracker."
                )
            self.tracker.load_state_dict(archive.read(file)["state"])

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.tracker.merge()
        if args.should_save and _folder(args, state).is_dir():
            self.tracker.save(_folder(args, state) / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.tracker._current = None
        self.tracker.merge()


@dataclass(frozen=True)
class _Numbered:
    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self.rows[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[int, Any]]:
        many = getattr(self.rows, "__getitems__", None)
        return list(zip(indices, many(indices) if many else (self.rows[i] for i in indices)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "rows"), name)  # `set_epoch`, say


@dataclass(frozen=True)
class _Carry:
    collate: Callable

    def __call__(self, pairs: list[tuple[int, Any]]) -> Any:
        batch = self.collate([row for _, row in pairs])
        batch[_INDEX] = torch.tensor([int(index) for index, _ in pairs])
        return batch


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")

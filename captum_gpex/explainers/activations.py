"""Some layers' outputs for a training set, in files that are named by all they depend on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ..errors import InputError, StorageError
from ..problem import Batch, Budget, Network, TrainSet, capture, state_of
from ..storage import archive
from ..storage.digest import digest
from ..tensors import require_finite

_CPU_BATCH_BYTES = 2**27  # beyond this, page faults cost more than larger batches save


class Tap:
    """Runs a network for the outputs of some layers: the last, of one that runs several times."""

    def __init__(self, network: Network, layers: Sequence[str]) -> None:
        self.network, self.layers = network, layers
        self.modules = [network.module(layer) for layer in layers]
        convolves = any(parameter.ndim == 4 for parameter in network.named.values())
        network.leaks, network.channels_last = False, convolves and network.device.type == "cpu"

    def __call__(self, batch: Batch) -> list[Tensor]:
        with ExitStack() as stack:
            calls = [stack.enter_context(capture(module)) for module in self.modules]
            nothing = torch.empty(len(batch), 0)  # the model itself may return anything
            stack.enter_context(self.network.model.register_forward_hook(lambda *_: nothing))
            self.network.forward(batch)
        found = []
        for layer, each in zip(self.layers, calls):
            if not each or each[-1][1].shape[:1] != (len(batch),):
                cause = f"has the shape {tuple(each[-1][1].shape)}" if each else "did not run"
                raise InputError(
                    f"The layer {layer!r} {cause} for {len(batch)} examples; expected an output "
                    "with the batch axis first. Choose another layer."
                )
            what = f"the activations of {batch.role} {{}}"
            found.append(require_finite(each[-1][1].contiguous(), batch.indices, what))
        return found

    def measured(self, batch: Batch) -> tuple[list[Tensor], int]:
        """The outputs, and about the memory that one example takes in a pass."""
        sizes = [1]

        def count(module: nn.Module, inputs: Any, output: Any) -> None:
            sizes.append(getattr(output, "nbytes", 0))

        with ExitStack() as hooks:
            for module in self.network.model.modules():
                hooks.enter_context(module.register_forward_hook(count))
            found = self(batch)
        return found, (4 * max(sizes) + 3 * sum(t.nbytes for t in found)) // max(1, len(batch)) + 1


class ActivationFiles:
    """Yields each batch's activations: from memory as far as the budget goes, then from disk.

    Args:
        count: How many of an example's items go to the model.
        extra: What goes to it after them.
        folder: For these files alone.
    """

    def __init__(self, tap: Tap, dataset: Any, count: int, extra: tuple, folder: Path) -> None:
        self.tap, self.dataset, self.folder = tap, dataset, folder
        self.count, self.extra = count, extra
        model = tap.network.given
        self.key = digest([repr(model), [*state_of(model).values()], tap.layers, extra])
        self.chunks: list[tuple[Tensor, Path, list[Tensor] | None]] = []  # with their positions

    def __iter__(self) -> Iterator[list[Tensor]]:
        for positions, path, kept in self.chunks:
            yield kept or _stored(path) or self._written(self.train.read(positions), path)

    def stands_for(self, other: ActivationFiles) -> bool:
        """Whether these are the activations that `other` would be filled with."""
        same = (self.key, self.count, self.folder) == (other.key, other.count, other.folder)
        return same and self.dataset is other.dataset and self.train.is_unchanged(False)

    def filled(self, size: int, example_bytes: int, budget: Budget, reuse: bool) -> Self:
        """Reads the data, computes what has no file yet, and removes the files of other states."""
        sliced = type(self.dataset) is TensorDataset and self.count == 1
        collate = default_collate if sliced else partial(_inputs, self.count)
        room = min(
            budget.batch, _CPU_BATCH_BYTES if self.tap.network.device.type == "cpu" else 2**62
        )
        self.train = TrainSet(DataLoader(self.dataset, collate_fn=collate))
        self.train = self.train.sized(min(size, room // example_bytes))
        self.train.watch()
        for batch in self.train.batches():
            name = digest([self.key, batch.inputs[: self.count], batch.kwargs])
            path = self.folder / f"{name}.safetensors"
            values = (reuse and _stored(path)) or self._written(batch, path)
            kept = budget.reserve(sum(tensor.nbytes for tensor in values))
            self.chunks.append((batch.indices, path, values if kept else None))
        for path in {*self.folder.glob("*.safetensors")} - {path for _, path, _ in self.chunks}:
            path.unlink(missing_ok=True)
        return self

    def _written(self, batch: Batch, path: Path) -> list[Tensor]:
        values = self.tap(replace(batch, inputs=batch.inputs[: self.count] + self.extra))
        archive.write(path, {"values": values}, durable=False)
        return values


def _stored(path: Path) -> list[Tensor] | None:
    """None for a file that is gone or damaged, which is then written again."""
    with suppress(FileNotFoundError, StorageError):
        return archive.read(path)["values"]
    return None


def _inputs(count: int, examples: list[Any]) -> Any:
    """Collates what goes to the model, so that labels may be anything."""
    if isinstance(examples[0], tuple | list):
        return Batch(tuple(default_collate([tuple(example[:count]) for example in examples])))
    return default_collate(examples)

"""Runs the whole model with other values in place of the explained module's output."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gradients import normalised
from ..problem import Batch, Network, Problem, eager, output_tensor, pose, unwrap
from ..tensors import rows, wide


class Pipeline:
    """The model around the explained layer of a problem."""

    def __init__(self, problem: Problem) -> None:
        self.inner, self.network = problem, Network(problem.network.given)

    @cached_property
    def outer(self) -> Problem:
        """The problem of the whole model, whose outputs the loss is about."""
        inner = self.inner
        losses: dict[str, Any] = {"loss_fn": inner.loss_fn, "test_loss_fn": inner.test_loss_fn}
        losses |= {"channels": False, "format_1": inner.format_1}
        return pose(self.network, copy.copy(inner.train), inner.budget, seed=inner.seed, **losses)

    @cached_property
    def listens(self) -> bool:
        """Whether the outputs depend on the layer's. A model may use only an LSTM's final state."""
        probe, values = self.inner.probe.batch, self.inner.probe.outputs
        usual = self(probe, values)
        return not all(torch.equal(usual, self(probe, other)) for other in (0 * values, 1 - values))

    def __call__(self, batch: Batch, values: Tensor | None = None) -> Tensor:
        """The model's outputs, given the layer's `values`."""
        with ExitStack() as stack:
            if values is not None:
                layer = self.network.module(self.inner.network.layer or "")
                stack.enter_context(layer.register_forward_hook(lambda *a: _put(values, a[2])))
            return self.network.forward(batch)

    def descent(self, batch: Batch, values: Tensor) -> Tensor:
        """Minus the gradient of the model's loss by the layer's `values`, in float64."""
        outer, values = self.outer, values.detach().requires_grad_()
        with self.network.tracking(()):
            outputs = self(batch, values)
        if not outputs.requires_grad:
            raise InputError(
                "The model's outputs have no gradient by this layer's; `influence` needs one. "
                "Use `attribute` or `neighbors`."
            )
        direction, scale = normalised(outer.slope(batch, outputs.detach()))
        (gradient,) = torch.autograd.grad(
            outputs, values, direction.view(outputs.shape).to(outputs)
        )
        return rows(wide(gradient)) * scale[:, None]


@contextmanager
def substituted(model: nn.Module, name: str, predict: Callable[[Any], Tensor]) -> Iterator[None]:
    """While open, each call of the model gets `predict(inputs)` as that layer's output."""
    model, pending = unwrap(model), threading.local()
    layer = model.get_submodule(name)

    def before(module: nn.Module, args: tuple, kwargs: dict) -> None:
        if module is model:  # and not its twin, which `predict` runs
            pending.values = predict(Batch(args, kwargs))

    def after(module: nn.Module, args: tuple, result: Any) -> Any:
        if module is not layer:
            return None
        if (values := vars(pending).pop("values", None)) is None:
            raise InputError("The layer was called on its own; call the whole model instead.")
        return _put(values, result)

    with (
        eager(),
        model.register_forward_pre_hook(before, with_kwargs=True),
        layer.register_forward_hook(after),
    ):
        yield


def _put(values: Tensor, result: Any) -> Any:
    """What a module returned, with a copy of `values` in place of its prediction."""
    old = output_tensor(result)
    new = values.reshape(old.shape).to(old, copy=True)
    if isinstance(result, Mapping):
        changed: Any = copy.copy(result)
        changed[next(key for key, value in result.items() if value is old)] = new
        return changed
    if isinstance(result, tuple | list):
        items = [new if item is old else item for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if result is not old:
        result = copy.copy(result)
        result.logits = new
    return new if result is old else result

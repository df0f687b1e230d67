"""Finds and reads the model's own features behind the explained outputs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..problem import Batch, Network, Problem, output_tensor
from ..tensors import at_least_single, rows

_CONVOLUTION = nn.modules.conv._ConvNd
_LAYERS = nn.Linear | _CONVOLUTION | nn.MultiheadAttention


class Tap(NamedTuple):
    """A place to read, by position in `model.modules()`.

    Attributes:
        module: That position, or for the model's own input `j` the number `-1 - j`.
        last: Whether the outputs are made from this layer's with no other layer between.
        pooled: Whether its positions are averaged rather than kept apart.
        factor: Whether its output enters a product, as with two towers or a bare weight matrix.
            That product is then the last layer, and this output is among its hidden features.
    """

    module: int
    last: bool
    pooled: bool
    factor: bool = False


class Reading(NamedTuple):
    """One row per example of each of these.

    Attributes:
        outputs: The explained outputs.
        hidden: What enters each tapped layer.
        units: What leaves the last layers, before any activation.
    """

    outputs: Tensor
    hidden: list[Tensor]
    units: Tensor


def find_taps(problem: Problem) -> list[Tap]:
    """The last layers on every path to the outputs, and a dense layer before them.

    Two batch sizes must agree, so that a time axis is never taken for the batch's.
    """
    sizes = (2, 3) if problem.train.batch_size > 1 else (1, 1)
    batches = [
        problem.train.read(problem.train.positions(problem.probe.batch.indices).repeat(3)[:size])
        for size in sizes
    ]
    first, second = (_find(problem.network, batch) for batch in batches)
    return [tap for tap in first if tap in second]


def read(network: Network, batch: Batch, taps: list[Tap]) -> Reading:
    """Runs a placed batch. Where gradients are on, the reading is differentiable by its inputs."""
    modules, differentiable = list(network.model.modules()), torch.is_grad_enabled()
    inputs = batch.tensors()
    seen = {tap: (inputs[-1 - tap.module].clone(),) * 2 for tap in taps if tap.module < 0}

    def hook(tap: Tap) -> Callable:
        def keep(module: nn.Module, args: Any, result: Any) -> Any:
            hidden, units = _sides(module, args, result, len(batch))
            if not (tap.last and tap.pooled and units.ndim > 2):
                seen[tap] = hidden.clone(), units.clone() if tap.last else units[:0]
                return None
            seen[tap] = hidden.clone(), units if units.requires_grad else units.requires_grad_()
            return result.clone() if isinstance(result, Tensor) else None

        return keep

    with ExitStack() as stack:
        if differentiable or any(tap.last and tap.pooled for tap in taps):
            stack.enter_context(network.tracking(()))
        for tap in taps:
            if tap.module >= 0:
                stack.enter_context(modules[tap.module].register_forward_hook(hook(tap)))
        outputs = network.forward(batch, place=not differentiable)
        shares = {tap: _shares(outputs, seen[tap][1]) for tap in seen if tap.last and tap.pooled}
    outputs = outputs if differentiable else outputs.detach()
    hidden, units = [], []
    for tap in taps:
        axis = 1 if tap.module < 0 or isinstance(modules[tap.module], _CONVOLUTION) else -1
        entering, leaving = (at_least_single(side).movedim(axis, 1) for side in seen[tap])
        share = shares.get(tap)
        share = None if share is None else share.movedim(axis, 1)
        entering = leaving if tap.factor else entering
        hidden.append(_average(entering, share) if tap.pooled else _grid(entering))
        if tap.last and not tap.factor:
            units.append(_average(leaving, share) if tap.pooled else rows(leaving))
    # Where the last layer is no module, or is time-first, the outputs are what leaves it.
    joined = torch.cat(units or [rows(at_least_single(outputs))], 1)
    return Reading(outputs, hidden or [joined], joined)


def _find(network: Network, batch: Batch) -> list[Tap]:
    calls: dict[Any, tuple[int, Tensor, Tensor]] = {}  # by the node that made the output

    def hook(position: int) -> Callable:
        def keep(module: nn.Module, args: Any, result: Any) -> None:
            hidden, units = _sides(module, args, result, len(batch))
            # A later change in place would bypass a view's node, so take that of its base.
            node = (units if units._base is None else units._base).grad_fn
            calls[node] = position, hidden.clone(), units

        return keep

    with ExitStack() as stack:
        weights = [n for n, p in network.named.items() if p.ndim > 1 and p.is_floating_point()]
        stack.enter_context(network.tracking(weights))
        for position, module in enumerate(network.model.modules()):
            matrices = any(p.ndim > 1 for p in module.parameters(recurse=False))
            if isinstance(module, _LAYERS) or (matrices and not module._modules):
                stack.enter_context(module.register_forward_hook(hook(position)))
        batch = network.place(batch)
        batch = batch.map(lambda t: t.requires_grad_().clone() if t.is_floating_point() else t)
        given = {t.grad_fn: (-1 - j, t) for j, t in enumerate(batch.tensors()) if t.requires_grad}
        outputs = network.forward(batch, place=False)
    calls.pop(None, None)
    heads, reached = outputs[0].numel(), _reached([outputs], calls)
    last = [call for node, call in calls.items() if node in reached]
    if any(len(side) != len(batch) for _, *sides in last for side in sides):
        return []

    def pooled(units: Tensor) -> bool:
        return units.ndim > 2 >= outputs.ndim and units[0].numel() != heads

    factor = any(_is_product(node) for node in reached - calls.keys())
    taps = [Tap(position, True, pooled(units), factor) for position, _, units in last]
    for node, (position, tensor) in given.items():  # an input that skips every layer
        if node in reached and tensor.shape[:1] == (len(batch),) and tensor[0].numel() == heads:
            taps.append(Tap(position, True, False, factor))
    reached = _reached([hidden for _, hidden, _ in last], calls)
    for position, hidden, _ in [call for node, call in calls.items() if node in reached][-1:]:
        # Raw inputs are not the model's view, sequences carry their padding, and maps add nothing.
        learned = _reached([hidden], calls) & calls.keys()
        flat = hidden.ndim == 2 and len(hidden) == len(batch)
        if learned and flat and position not in [tap.module for tap in taps]:
            taps.append(Tap(position, False, outputs.ndim <= 2))
    return list(dict.fromkeys(taps))


def _sides(module: nn.Module, args: Any, result: Any, size: int) -> tuple[Tensor, Tensor]:
    """A layer's input and output. An embedding's input holds indices, so its output is both."""
    units = output_tensor(result)
    usable = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
    hidden = args[0] if usable else units
    return (hidden[None], units[None]) if size == 1 and units.ndim == 1 else (hidden, units)


def _reached(tensors: Iterable[Tensor], stops: dict) -> set:
    """The nodes of the autograd graph behind `tensors`, up to and including `stops`."""
    found, pending = set(), [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [] if node in stops else [parent for parent, _ in node.next_functions]
    return found


def _is_product(node: Any) -> bool:
    """Whether a node of the autograd graph multiplies two tensors that both vary."""
    varying = sum(parent is not None for parent, _ in node.next_functions)
    return varying > 1 and node.name().startswith(
        ("Mm", "Addmm", "Bmm", "Mv", "Mul", "Div", "Cdist", "Euclidean")
    )


def _shares(outputs: Tensor, units: Tensor) -> Tensor | None:
    """How much the outputs take from each unit: none from padding, all from a maximum."""
    if not (outputs.requires_grad and units.requires_grad):
        return None
    ramp = torch.linspace(1, 2, outputs[0].numel(), device=outputs.device).to(outputs.dtype)
    direction = ramp.view(outputs.shape[1:]).expand_as(outputs)
    (gradient,) = torch.autograd.grad(outputs, units, direction, True, allow_unused=True)
    return None if gradient is None else at_least_single(gradient).abs()


def _average(values: Tensor, shares: Tensor | None) -> Tensor:
    """The weighted mean of (examples, channels, ...) over positions."""
    if shares is None or shares.shape[2:] != values.shape[2:]:
        shares = torch.ones_like(values[:, :1])
    shares = shares if shares.shape == values.shape else shares.sum(1, keepdim=True)
    values, shares = (t.reshape(*t.shape[:2], -1) for t in (values, shares))
    return (values * shares).sum(2) / shares.sum(2).clamp_min(1e-30)


def _grid(values: Tensor) -> Tensor:
    """(examples, channels, ...) on a coarse grid of 16 positions, flattened."""
    if values.ndim == 4:
        return rows(F.adaptive_avg_pool2d(values, 4))
    return rows(F.adaptive_avg_pool1d(values.flatten(2), 16) if values.ndim > 2 else values)

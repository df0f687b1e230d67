"""Gradients that see past the switches of a network: its ReLUs and its maxima over positions.

Retraining flips the switches that are nearly tied, so a gradient through all that are close
predicts it better than one through the winners alone. The outputs stay as they are.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tensors import at_least_single

_RELUS = {"relu", "relu_", "leaky_relu", "leaky_relu_"}
_POOLS = {"max_pool1d", "max_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d"}
_TURNS = {"transpose", "permute", "movedim", "swapaxes", "einsum", "mT", "T"}
_FEATURE_AXIS = dict.fromkeys(("linear", "addmm", "layer_norm"), -1)
_FEATURE_AXIS |= dict.fromkeys(("conv1d", "conv2d", "conv3d", "batch_norm", "group_norm"), 1)
STEEPNESS, LEAN, REACH = 2.4, 1.0, 0.6
_FEWEST = 4  # features from which a scale is taken
_MASKED = -1e3  # a value below this has had a mask added


class Smoothing(TorchFunctionMode):
    """Inside it, a pass over this many examples records smoothed derivatives.

    A ReLU's is `sigmoid(STEEPNESS · z / s + LEAN)`, and a maximum's `exp((z − max) / (REACH · s))`.
    `s` is the root mean square over the features of one position or of the maxima, so neither other
    examples nor padding change it. A ReLU whose features' axis is not clear keeps its derivative.

    Attributes:
        axis: That of the features which the last layer gave.
        width: How many there were; 0 once axes have been moved.
    """

    def __init__(self, examples: int) -> None:
        super().__init__()
        self.examples, self.axis, self.width = examples, -1, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RELUS and args and (axis := self._features(args[0])) is not None:
            return _relu(func, args, kwargs, axis)
        maximum = name in _POOLS or name in ("amax", "max")
        if maximum and args and (axes := self._positions(name, args, kwargs)):
            return self._maximum(func, args, kwargs, axes)
        result = func(*args, **kwargs)
        if name in _FEATURE_AXIS and result.ndim > 1:
            self.axis, self.width = _FEATURE_AXIS[name], result.shape[_FEATURE_AXIS[name]]
        elif (func.__self__.__name__ if name == "__get__" else name) in _TURNS:
            self.width = 0
        return result

    def _features(self, z: Tensor) -> int | None:
        """The axis of the last layer's features in `z`, if it has one."""
        axis = self.axis if z.ndim > 1 else 0  # a lone example may have been squeezed
        shaped = z.ndim > 1 or z.ndim == self.examples == 1
        return (
            axis if z.requires_grad and shaped and z.shape[axis] == self.width >= _FEWEST else None
        )

    def _positions(self, name: str, args: Any, kwargs: Any) -> list[int]:
        """The axes that a maximum runs over, if they leave one row of features an example."""
        z = args[0]
        if name in _POOLS:
            given = list(range(2, z.ndim))
        else:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            given = [dim] if type(dim) is int else dim
        if not (z.requires_grad and z.ndim > 2 and isinstance(given, tuple | list)):
            return []
        axes = [axis % z.ndim for axis in given]
        first, *rest = [size for axis, size in enumerate(z.shape) if axis not in axes] or [0]
        over_features = self.width and self.axis % z.ndim in axes
        rows = first == self.examples and sum(size > 1 for size in rest) == 1
        return axes if rows and max(rest) >= _FEWEST and not over_features else []

    def _maximum(self, func: Any, args: Any, kwargs: Any, axes: list[int]) -> Any:
        alias, last = args[0].view_as(args[0]), list(range(-len(axes), 0))
        result = func(alias, *args[1:], **kwargs)
        maxima = result[0] if isinstance(result, tuple) else result
        if maxima.numel() * math.prod(alias.shape[axis] for axis in axes) != alias.numel():
            return result  # a local pooling
        moved = at_least_single(alias.detach()).movedim(axes, last)
        z = moved.flatten(-len(axes)).flatten(1, -2)  # (examples, features, positions)
        top = z.amax(2, keepdim=True)
        gap = (z - top) / (REACH * _scale(top, 1))
        # Padding that no mask hides repeats one position, which then counts once.
        fresh = F.pad(gap.diff().abs().amax(1, keepdim=True) > 1e-4, (1, 0), value=True)
        slope = (gap.exp_() * fresh).nan_to_num_(0).to(alias.dtype)
        shape, above = moved.shape, list[Tensor]()

        def spread(_: Tensor) -> Tensor:
            return (above.pop().reshape_as(top) * slope).reshape(shape).movedim(last, axes)

        maxima.register_hook(above.append)
        alias.register_hook(spread)
        return result


def _relu(func: Any, args: Any, kwargs: Any, axis: int) -> Tensor:
    given, z = args[0], at_least_single(args[0].detach())
    slope = (z * (STEEPNESS / _scale(z, axis))).add_(LEAN).sigmoid_().nan_to_num_(0)
    slope = slope.mul_(z.amax(axis, keepdim=True) > _MASKED).to(given.dtype)
    # In place on a view, a ReLU would leave no node of its own to hook.
    copied = given._is_view() and (func.__name__.endswith("_") or kwargs.get("inplace"))
    result = func(given.clone() if copied else given, *args[1:], **kwargs)
    if type(node := result.grad_fn).__name__.startswith(("Relu", "LeakyRelu")):
        if leak := getattr(node, "_saved_negative_slope", 0):
            slope.mul_(1 - leak).add_(leak)
        node.register_hook(lambda _, above: None if above[0] is None else (above[0] * slope,))
    return given.copy_(result) if copied else result


def _scale(values: Tensor, axis: int) -> Tensor:
    return values.square().mean(axis, keepdim=True).sqrt().clamp(min=1e-30)

"""A rule per autograd operation: each example's gradient by one operand, from the output's.

Rules read the operation's saved tensors, so they hold however it was called: by a module, a
function, an attention block or a recurrent cell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..tensors import at_least_single
from .convolution import Convolution, Geometry
from .factors import Dense, Factor, Lookup, Outer, add

type Node = Any  # torch.autograd.graph.Node, whose saved attributes depend on the operation


@dataclass(frozen=True)
class Layout:
    """Where the examples lie in an operation's output.

    Attributes:
        axis: The axis that holds them.
        order: "alone" on that axis, or merged with another: "first" for (examples · steps) and
            "last" for (steps · examples).
    """

    axis: int
    order: str

    def fits(self, shape: Sequence[int], examples: int) -> bool:
        size = shape[self.axis] if self.axis < len(shape) else -1
        return size == examples if self.order == "alone" else size > 0 and size % examples == 0

    def split(self, tensor: Tensor, examples: int) -> Tensor:
        """The tensor with a new first axis of examples; the old axis keeps what else it held."""
        tensor = at_least_single(tensor.detach()) if tensor.is_floating_point() else tensor
        if self.order == "last":
            return tensor.unflatten(self.axis, (-1, examples)).movedim(self.axis + 1, 0)
        return tensor.unflatten(self.axis, (examples, -1)).movedim(self.axis, 0)


type Split = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Rule:
    """How to get per-example gradients by one operand.

    Attributes:
        axes: Given the node and the output's and operand's shapes, the axes of the output on
            which examples may lie for the rule to hold.
        factor: Given the node, the output's gradient, `Layout.split` and the operand's shape.
    """

    axes: Callable[[Node, Sequence[int], Sequence[int]], Sequence[int]]
    factor: Callable[[Node, Tensor, Split, Sequence[int]], Factor]


def _first(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    return [0]


def _broadcast(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    padded = [1] * (len(output) - len(operand)) + list(operand)
    return [axis for axis, size in enumerate(padded) if size == 1 and output[axis] > 1]


def _summed(gradient: Tensor, operand: Sequence[int]) -> Dense:
    """Undoes broadcasting within each example."""
    padded = [1] * (gradient.ndim - 1 - len(operand)) + list(operand)
    return Dense(gradient.sum_to_size(len(gradient), *padded).reshape(len(gradient), *operand))


def _elementwise(slot: int) -> Rule:
    # Called directly, a node returns its operands' gradients before any broadcast is summed.
    def factor(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
        gradients = node(delta)
        gradient = gradients if isinstance(gradients, Tensor) else gradients[slot]
        return _summed(split(gradient), operand)

    return Rule(_broadcast, factor)


def _plain(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    return _summed(split(delta), operand)


def _repeat_axes(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    axes = _broadcast(node, output, operand)
    tiled = [n for axis, n in enumerate(node._saved_repeats) if n > 1 and axis not in axes]
    return [] if tiled else axes


def _unscaled(axes: Any) -> Any:
    return lambda node, *shapes: (
        axes(node, *shapes) if node._saved_alpha == node._saved_beta == 1 else []
    )


def _matrix(saved: str) -> Callable[..., Factor]:
    return lambda node, delta, split, operand: Outer(split(getattr(node, saved)), split(delta))


def _vector(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    return Dense((split(delta)[..., None] * split(node._saved_self)).sum(1))


def _convolution_axes(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    pairs = zip(node._saved_output_padding, _per_axis(node._saved_stride, len(output) - 2))
    return [0] if all(extra < stride for extra, stride in pairs) else []


def _per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


def _convolution(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    sliding = (node._saved_stride, node._saved_padding, node._saved_dilation)
    stride, padding, dilation = (_per_axis(values, len(operand) - 2) for values in sliding)
    geometry = Geometry(operand[2:], stride, padding, dilation, node._saved_groups)
    outputs, inputs = split(delta), split(node._saved_input)
    if node._saved_transposed:
        outputs, inputs = inputs, outputs
    frames = list(zip(outputs.unbind(1), inputs.unbind(1)))
    if geometry.groups > 1:
        return add([geometry.weight_gradients(*frame) for frame in frames])
    return add([Convolution(*frame, geometry) for frame in frames])


def _embedding_axes(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    return range(len(output) - 1)


def _embedding(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    index, values = split(node._saved_indices).flatten(1), split(delta).flatten(1, -2)
    return _looked_up(node, index.long(), values, operand[0])


def shared_rows(node: Node, gradients: Tensor, height: int) -> Lookup:
    """From each example's gradient by an embedding that all share, such as that of positions."""
    index = node._saved_indices.flatten().long().repeat(len(gradients), 1)
    return _looked_up(node, index, gradients.reshape(*index.shape, -1), height)


def _looked_up(node: Node, index: Tensor, values: Tensor, height: int) -> Lookup:
    if 0 <= node._saved_padding_idx < height:
        values = values * (index != node._saved_padding_idx)[..., None]
    if node._saved_scale_grad_by_freq:
        values = values / (index[:, :, None] == index[:, None]).sum(2, keepdim=True)
    return Lookup(index, values, height)


def _layer_norm_axes(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    return range(len(output) - len(operand))


def _layer_norm(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    standard = (node._saved_input.detach() - node._saved_result1).mul_(node._saved_result2)
    return _summed(split(standard.mul_(delta)), operand)


def _channels(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Dense:
    gradient = split(delta)
    return Dense(gradient.sum([1, *range(3, gradient.ndim)]))


def _batch_norm_axes(node: Node, output: Sequence[int], operand: Sequence[int]) -> Sequence[int]:
    return [] if node._saved_training else [0]


def _batch_norm(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    mean = node._saved_running_mean.view(-1, *[1] * (delta.ndim - 2))
    eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
    centred = _channels(node, (node._saved_input.detach() - mean).mul_(delta), split, operand)
    return Dense(centred.values[..., 0] * (node._saved_running_var + eps).rsqrt())


def _group_norm(node: Node, delta: Tensor, split: Split, operand: Sequence[int]) -> Factor:
    groups = node._saved_input.detach().reshape(len(delta), node._saved_group, -1)
    standard = (groups - node._saved_result1[..., None]) * node._saved_result2[..., None]
    return _channels(node, standard.view(delta.shape) * delta, split, operand)


_BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm")
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "PreluKernel")

# By operation and operand position.
RULES: dict[tuple[str, int], Rule] = {
    ("AddmmBackward0", 0): Rule(_unscaled(_broadcast), _plain),
    ("AddmmBackward0", 2): Rule(_unscaled(_first), _matrix("_saved_mat1")),
    ("MmBackward0", 1): Rule(_first, _matrix("_saved_self")),
    ("MvBackward0", 1): Rule(_first, _vector),
    ("ConvolutionBackward0", 1): Rule(_convolution_axes, _convolution),
    ("ConvolutionBackward0", 2): Rule(_first, _channels),
    ("EmbeddingBackward0", 0): Rule(_embedding_axes, _embedding),
    ("NativeLayerNormBackward0", 1): Rule(_layer_norm_axes, _layer_norm),
    ("NativeLayerNormBackward0", 2): Rule(_layer_norm_axes, _plain),
    ("NativeGroupNormBackward0", 1): Rule(_first, _group_norm),
    ("NativeGroupNormBackward0", 2): Rule(_first, _channels),
    ("ExpandBackward0", 0): Rule(_broadcast, _plain),
    ("RepeatBackward0", 0): Rule(_repeat_axes, _plain),
    **{(f"{name}Backward0", 1): Rule(_batch_norm_axes, _batch_norm) for name in _BATCH_NORMS},
    **{(f"{name}Backward0", 2): Rule(_batch_norm_axes, _channels) for name in _BATCH_NORMS},
    **{(f"{name}Backward0", slot): _elementwise(slot) for name in _ELEMENTWISE for slot in (0, 1)},
}

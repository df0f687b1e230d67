"""Copies of one model whose weights lie along a new first axis, so that one step trains all."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn, optim
from torch.func import functional_call

from ..problem import Batch
from ._stacked_layers import StackedLayers

# These treat each weight alone, so that one optimiser over the stack is one for each model.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adadelta, optim.ASGD, optim.Rprop),
)


class Stack:
    """Turns `objective`, a module from a batch to its loss, into `size` equal copies, in place.

    Its parameters stay the same objects, so an optimiser that holds them trains the stack.
    Frozen parameters are shared.
    """

    def __init__(self, objective: nn.Module, optimizer: optim.Optimizer, size: int) -> None:
        self.objective, self.size = objective, size
        trained = {name: p for name, p in objective.named_parameters() if p.requires_grad}
        self.state: dict[str, Tensor] = {**trained, **dict(objective.named_buffers())}
        for tensor in self.state.values():
            tensor.data = torch.stack([tensor.data] * size)
        for group in optimizer.param_groups:
            if group.get("fused", False) is None and group["foreach"] is None:
                group["fused"] = all(p.is_floating_point() for p in group["params"])

    def __call__(self, table: Batch, rows: Tensor) -> Tensor:
        """The sum of the models' losses, model `i` seeing the examples `table[rows[i]]`."""
        template = replace(table, indices=rows[0])

        def loss(state: dict[str, Tensor], labels: Tensor, *tensors: Tensor) -> Tensor:
            remaining = iter(tensors)
            batch = replace(template.map(lambda _: next(remaining)), labels=labels)
            with StackedLayers():
                return functional_call(self.objective, state, (batch,))

        columns = [
            column.index_select(0, rows.flatten().to(column.device)).unflatten(0, rows.shape)
            for column in (table.require_labels(), *table.tensors())
        ]
        # Models of one seed draw the same dropout masks, as each would if it were trained alone.
        return torch.vmap(loss, randomness="same")(self.state, *columns).sum()

    def member(self, index: int) -> nn.Module:
        """An ordinary copy of one member, with its last gradients."""
        memo = {}
        for tensor in self.state.values():
            own = tensor.detach()[index].clone()
            memo[id(tensor)] = own = nn.Parameter(own) if tensor.requires_grad else own
            own.grad = None if tensor.grad is None else tensor.grad[index]
        return copy.deepcopy(self.objective, memo)

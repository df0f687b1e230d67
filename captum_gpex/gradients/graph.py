"""Finds where a forward pass used each parameter, and proves which rules hold there."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..errors import InputError
from ..tensors import close, seeded
from .rules import RULES, Layout, Node

# Operations that may move rows by the data's values, so that a proof holds for one batch only.
_ROUTING = (
    "Index",
    "Scatter",
    "Gather",
    "MaskedS",
    "SplitWithSizes",
    "Put",
    "Take",
    "Sort",
    "Pack",
)
_ROUNDS = 4


@dataclass(frozen=True)
class Use:
    """An operand that is a parameter, or is computed from one.

    Attributes:
        node: The operation's position in `Graph.nodes`.
        slot: The operand's position.
        path: "same" or "transposed" for the parameter itself, else "derived".
    """

    node: int
    slot: int
    path: str
    layout: Layout = Layout(0, "first")  # noqa: RUF009


type Plan = dict[str, list[Use] | None]  # None: the parameter takes the general route


class Graph:
    """The autograd graph of one forward pass."""

    def __init__(self, outputs: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self.outputs, self.examples = outputs, outputs.shape[0]
        self.nodes: list[Node] = [] if outputs.grad_fn is None else [outputs.grad_fn]
        self.consumers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.leaves: dict[str, int] = {}
        self._vacuous = False
        names = {id(parameter): name for name, parameter in parameters.items()}
        places: dict[Node, int] = {}
        for place, node in enumerate(self.nodes):
            for slot, (child, _) in enumerate(node.next_functions):
                if child is not None:
                    if child not in places:
                        places[child] = len(self.nodes)
                        self.nodes.append(child)
                    self.consumers[places[child]].append((place, slot))
            if hasattr(node, "variable") and id(node.variable) in names:
                self.leaves[names[id(node.variable)]] = place
        self.kinds = tuple(type(node).__name__ for node in self.nodes)
        if "CheckpointFunctionBackward" in self.kinds:
            raise InputError(
                "The model uses reentrant gradient checkpointing, which hides parameters from "
                "autograd. Call `checkpoint` with use_reentrant=False."
            )

    def signature(self) -> tuple | None:
        """What another pass must share for a plan to carry over; None if it cannot."""
        custom = any(
            isinstance(node, torch.autograd.function.BackwardCFunction) for node in self.nodes
        )
        if custom or any(kind.startswith(_ROUTING) for kind in set(self.kinds)):
            return None
        return self.kinds, tuple(self.leaves.items()), self.examples == 1

    def operand(self, use: Use) -> tuple[GradientEdge, Sequence[int]]:
        """The operand's place in the graph, and its shape."""
        child, number = self.nodes[use.node].next_functions[use.slot]
        return GradientEdge(child, number), child._input_metadata[number].shape

    def axes(self, use: Use) -> Sequence[int]:
        """Those of the operation's output along which this use's rule can split it."""
        node = self.nodes[use.node]
        shapes = node._input_metadata[0].shape, self.operand(use)[1]
        return RULES[self.kinds[use.node], use.slot].axes(node, *shapes)

    def layouts(self, use: Use) -> list[Layout]:
        """The layouts under which this use's rule would hold, judging by shapes alone."""
        shape, axes = self.nodes[use.node]._input_metadata[0].shape, self.axes(use)
        found = [
            Layout(axis, order)
            for axis in axes
            for order in (["alone"] if shape[axis] == self.examples else ["first", "last"])
        ]
        return [layout for layout in found if layout.fits(shape, self.examples)]

    def fits(self, plan: Plan) -> bool:
        """Whether a plan from a pass with the same signature suits this pass's shapes."""
        uses = (use for uses in plan.values() for use in uses or ())
        return all(use.layout in self.layouts(use) for use in uses)

    def backward(self, v: Tensor, targets: Sequence[int]) -> dict[int, Tensor | None]:
        """The gradient of `v · outputs` by each of these nodes' first output."""
        edges = [GradientEdge(self.nodes[place], 0) for place in targets]
        if not edges:
            return {}
        found = torch.autograd.grad(self.outputs, edges, v, retain_graph=True, allow_unused=True)
        return dict(zip(targets, found))

    def plan(self) -> tuple[Plan, bool]:
        """Chooses each parameter's uses, and says whether the choice was free of doubt.

        A rule holds where each row of an operation's output belongs to one example. That is
        tested, not assumed: with example `i`'s share of the backward pass scaled by `s_i`, its
        rows, and no others, must come out scaled by `s_i`. Where they do not (a position embedding
        shared by the batch, say), the search moves on to the operations that follow.
        """
        proven: dict[int, list[Layout]] = {}
        for _ in range(_ROUNDS):
            plan = {name: self._uses(leaf, proven) for name, leaf in self.leaves.items()}
            pending = [u for uses in plan.values() for u in uses or () if u.node not in proven]
            if not pending:
                break
            proven |= self._prove(pending)
        certain = not self._vacuous
        for name, uses in plan.items():
            if uses is not None and all(use.node in proven for use in uses):
                held = [self._held(use, proven) for use in uses]
                plan[name] = [replace(use, layout=found[0]) for use, found in zip(uses, held)]
                certain &= self.examples == 1 or all(len(found) == 1 for found in held)
            else:
                plan[name] = None
        return plan, certain

    def last_layer(self, matrices: Collection[str]) -> list[str]:
        """The parameters after whose last use none of `matrices` is applied."""
        homes = {name: self._home(leaf) for name, leaf in self.leaves.items()}
        products = {homes[name] for name in matrices if name in homes}

        def followed(place: int) -> bool:
            stack, seen = [place], set[int]()
            while stack:
                fresh = {consumer for consumer, _ in self.consumers[stack.pop()]} - seen
                if fresh & products:
                    return True
                seen |= fresh
                stack += fresh
            return False

        return [name for name, home in homes.items() if not followed(home)]

    def execution_order(self) -> list[str]:
        """The parameters that were used, by the time of their last use."""
        return sorted(
            self.leaves, key=lambda n: self.nodes[self._home(self.leaves[n])]._sequence_nr()
        )

    def _home(self, place: int) -> int:
        """The last operation to use a parameter."""
        while self.consumers[place]:
            place = max(self.consumers[place], key=lambda c: self.nodes[c[0]]._sequence_nr())[0]
            if _extend("same", self.kinds[place]) == "derived":
                break
        return place

    def _held(self, use: Use, proven: Mapping[int, list[Layout]]) -> list[Layout]:
        if (self.kinds[use.node], use.slot) not in RULES:
            return []
        return [found for found in self.layouts(use) if found in proven.get(use.node, [found])]

    def _uses(self, leaf: int, proven: Mapping[int, list[Layout]]) -> list[Use] | None:
        """Operands with a rule that together cut every path from the parameter to the outputs."""
        uses, stack, seen = [], [(leaf, "same")], {leaf}
        while stack:
            place, path = stack.pop()
            if place == 0 or (path == "derived" and self.examples == 1):
                return None
            for consumer, slot in self.consumers[place]:
                if self._held(use := Use(consumer, slot, path), proven):
                    uses.append(use)
                elif consumer not in seen:
                    seen.add(consumer)
                    stack.append((consumer, _extend(path, self.kinds[consumer])))
        return uses

    def _prove(self, uses: list[Use]) -> dict[int, list[Layout]]:
        generator, n = seeded(0), self.examples
        v = torch.randn(self.outputs.shape, generator=generator, device="cpu").to(self.outputs)
        # Signed powers of two scale without rounding. Neighbours always differ.
        steps = torch.randint(1, 6, (n,), generator=generator, device="cpu")
        steps[:6] = 1
        scale = v.new_tensor([1, -2, 0.5, -1, 2, -0.5])[steps.cumsum(0) % 6]

        def times(tensor: Tensor) -> Tensor:
            return tensor * scale.to(tensor).view(n, *[1] * (tensor.ndim - 1))

        def holds(layout: Layout, before: Tensor | None, after: Tensor | None) -> bool:
            if before is None or after is None or not before.any():
                self._vacuous = True  # true of this batch, but no evidence about the next
                return True
            return close(layout.split(after, n).to(after), times(layout.split(before, n)), 1e-5)

        candidates: dict[int, set[Layout]] = defaultdict(set)
        for use in uses:
            candidates[use.node].update(self.layouts(use))
        plain, scaled = self.backward(v, [*candidates]), self.backward(times(v), [*candidates])
        return {
            place: [layout for layout in layouts if holds(layout, plain[place], scaled[place])]
            for place, layouts in candidates.items()
        }


def _extend(path: str, kind: str) -> str:
    if kind == "TBackward0":
        return {"same": "transposed", "transposed": "same"}.get(path, path)
    return path if kind == "ToCopyBackward0" else "derived"

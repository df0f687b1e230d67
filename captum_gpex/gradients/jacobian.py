"""Products with the Jacobian of a network's outputs by its parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..problem import Batch, Network
from ..tensors import at_least_single, close, rows, wide
from .factors import Dense, Factor, Outer, add
from .features import Features, Shapes, normalised
from .general import GeneralRoute
from .graph import Graph, Plan, Use
from .rules import RULES, Layout, shared_rows
from .smoothing import Smoothing


@dataclass(frozen=True)
class Trace:
    """One forward pass, from which features can be had for any number of output directions.

    Attributes:
        outputs: The network's outputs.
        features: Maps `v` (examples, outputs) to `Features`.
        by_position: For one example, maps `v` and the lengths of its sequences to `Features` for
            each, with a row for the part that arises at each position.
    """

    outputs: Tensor
    features: Callable[[Tensor], Features]
    by_position: Callable[[Tensor, Sequence[int]], list[Features]] | None = None


class Jacobian:
    """`J`, by the parameters `names`, and if `smooth` that of `Smoothing`. Gradients are `vᵀJ`."""

    def __init__(self, network: Network, names: Sequence[str], smooth: bool = False) -> None:
        self.network, self.forward = (
            network,
            partial(network.forward, mode=Smoothing if smooth else None),
        )
        self.parameters = {name: network.named[name] for name in names}
        self.shapes: Shapes = {
            name: (len(p) if p.ndim else 1, math.prod(p.shape[1:]))
            for name, p in self.parameters.items()
        }
        self.size = sum(parameter.numel() for parameter in self.parameters.values())
        self.like = at_least_single(next(iter(self.parameters.values())).new_empty(0))
        self.plans: dict[tuple, Plan] = {}
        self._general = GeneralRoute(network, self.forward)
        self._twice_differentiable: bool | None = None

    @contextmanager
    def graph(self, batch: Batch) -> Iterator[Graph]:
        """The graph of a forward pass, valid inside the block."""
        with self.network.tracking(self.parameters):
            outputs = self.forward(batch)
            with torch.no_grad():
                yield Graph(outputs, self.parameters)

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        """A forward pass, valid inside the block."""
        with self.graph(batch) as graph:
            outputs = self.network.checked(graph.outputs, batch)
            plan = self._plan(graph)
            features = partial(self._features, graph, plan, batch)
            yield Trace(outputs, features, partial(self._by_position, graph, plan))

    def pull(self, batch: Batch, v: Tensor) -> Features:
        """`Σ_i v_iᵀ J_i` as one row, by an ordinary backward pass."""
        v, scale = normalised(v[None])
        with self.network.tracking(self.parameters):
            outputs = self.forward(batch)
            found = self._backward(outputs, v.to(outputs).view_as(outputs))
        factors = {name: Dense(at_least_single(g.to_dense())[None]) for name, g in found.items()}
        return Features(factors, scale)

    def push(self, batch: Batch, row: Features) -> Tensor | None:
        """`J_i w` for one row `w`, (examples, outputs); None if autograd cannot give it."""
        if self._twice_differentiable is False:
            return None
        with self.network.tracking(self.parameters):
            outputs = self.forward(batch)
            v = torch.linspace(1, 2, outputs.numel(), device=outputs.device).to(outputs)
            v = v.view_as(outputs).requires_grad_()
            try:  # vᵀJw is linear in v, so its gradient by v is Jw
                found = self._backward(outputs, v, create_graph=True)
                total: Any = sum(
                    (found[name] * factor.shaped(found[name].shape)).sum()
                    for name, factor in row.factors.items()
                    if name in found
                )
                moved = torch.autograd.grad(total, v)[0]
            except RuntimeError:
                self._twice_differentiable = False
                return None
        if self._twice_differentiable is None:  # a custom backward may drop terms in silence
            terms = (moved * v).detach()
            self._twice_differentiable = close(
                terms.abs().sum() + terms.sum(), terms.abs().sum() + total
            )
        return rows(wide(moved)) * row.scale if self._twice_differentiable else None

    def _backward(self, outputs: Tensor, v: Tensor, **options: Any) -> dict[str, Tensor]:
        targets = list(self.parameters.values())
        found = torch.autograd.grad(outputs, targets, v, allow_unused=True, **options)
        return {name: g for name, g in zip(self.parameters, found) if g is not None}

    def _plan(self, graph: Graph) -> Plan:
        signature = graph.signature()
        if signature in self.plans and graph.fits(self.plans[signature]):
            return self.plans[signature]
        plan, certain = graph.plan()
        if signature is not None and certain:
            self.plans[signature] = plan
        return plan

    def _features(self, graph: Graph, plan: Plan, batch: Batch, v: Tensor) -> Features:
        v, scale = normalised(v)
        v = v.to(graph.outputs).view_as(graph.outputs)
        deltas = graph.backward(v, list({use.node for uses in plan.values() for use in uses or ()}))
        factors: dict[str, Factor] = {}
        for name, uses in plan.items():
            found = [
                self._factor(graph, name, use, delta, graph.examples)
                for use in uses or ()
                if (delta := deltas[use.node]) is not None
            ]
            if found:
                factors[name] = add(found)
        if rest := [name for name, uses in plan.items() if uses is None]:
            gradients = self._general(rest, batch, graph.outputs, v)
            factors |= {name: Dense(at_least_single(g)) for name, g in gradients.items()}
        return Features(factors, scale)

    def _by_position(
        self, graph: Graph, plan: Plan, v: Tensor, lengths: Sequence[int]
    ) -> list[Features]:
        """The rules again, with positions in place of examples."""
        v, scale = normalised(v)
        uses = [(name, use) for name, found in plan.items() for use in found or ()]
        deltas = graph.backward(
            v.to(graph.outputs).view_as(graph.outputs), [*{u.node for _, u in uses}]
        )

        def features(length: int) -> Features:
            found = defaultdict(list)
            for name, use in uses:
                if (delta := deltas[use.node]) is not None:
                    axes = [axis for axis in graph.axes(use) if delta.shape[axis] == length]
                    for along in (replace(use, layout=Layout(axis, "alone")) for axis in axes[-1:]):
                        found[name].append(self._factor(graph, name, along, delta, length))
            return Features({name: add(each) for name, each in found.items()}, scale.expand(length))

        return list(map(features, lengths))

    def _factor(self, graph: Graph, name: str, use: Use, delta: Tensor, rows: int) -> Factor:
        edge, shape = graph.operand(use)
        split = partial(use.layout.split, examples=rows)
        rule = RULES[graph.kinds[use.node], use.slot]
        factor = rule.factor(graph.nodes[use.node], delta, split, shape)
        if use.path == "same":
            return factor
        if use.path == "transposed" and type(factor) is Outer:
            return Outer(factor.right, factor.left)
        # The chain rule carries each example's gradient from the operand back to the parameter.
        values = factor.shaped(shape).to(delta.dtype)
        parameter, source = self.parameters[name], cast(Any, edge.node)
        if source.name() == "EmbeddingBackward0" and source.next_functions[0][0].name().endswith(
            "AccumulateGrad"
        ):
            return shared_rows(source, at_least_single(values), len(parameter))

        def back(gradient: Tensor) -> Tensor:
            options: Any = {"retain_graph": True, "materialize_grads": True}
            return torch.autograd.grad([edge], [parameter], [gradient], **options)[0].to_dense()

        return Dense(at_least_single(torch.stack([back(gradient) for gradient in values])))

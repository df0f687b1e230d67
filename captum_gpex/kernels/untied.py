"""The parameters that have weight in a sketch, and the Jacobian by them."""

import re
from contextlib import suppress

from torch import nn

from .. import tuned
from ..errors import InputError
from ..gradients import Jacobian
from ..gradients.graph import Graph, Plan
from ..problem import Problem
from .adapters import redrawn

_POSITIONAL = re.compile(r"posit|pos_|wpe|token_type|relative")


class Untied(Jacobian):
    """A table counts where it is looked up alone, and not where it serves as a head."""

    def __init__(self, problem: Problem, names: list[str]) -> None:
        network = problem.network
        self.width = 0  # of the outputs at each position, if there are any
        with suppress(InputError):  # the model may return its loss alone
            outputs = network.prediction(problem.probe.outputs)
            self.width = outputs.shape[2] if outputs.ndim == 3 else 0
        named = {name: network.named[name] for name in names}
        embeddings = {id(m.weight) for m in network.model.modules() if isinstance(m, nn.Embedding)}
        tall = {name for name, p in named.items() if p.ndim and len(p) > tuned.VOCABULARY}
        lookups = {name for name, p in named.items() if id(p) in embeddings}
        # A leading axis of one before two others marks a class token or learnt positions.
        vectors = {n for n, p in named.items() if p.ndim < 2 or (p.ndim == 3 and len(p) == 1)}
        zero = {name for name in lookups if _POSITIONAL.search(name)}
        zero |= {name for name in tall - lookups if len(named[name]) == self.width}
        sizes = [sum(named[n].numel() for n in group) for group in (vectors, set(names) - lookups)]
        zero |= vectors if sizes[0] < tuned.VECTOR_SHARE * sizes[1] else set()
        names = [name for name in names if name not in zero] or names
        self.redrawn = {k: v for k, v in redrawn(network, names) if k not in names}
        super().__init__(network, [*names, *self.redrawn])
        self.tables = tall & lookups & set(self.parameters)

    def _plan(self, graph: Graph) -> Plan:
        plan = dict(super()._plan(graph))
        for name in self.tables & set(plan):
            looked_up = [u for u in plan[name] or () if graph.kinds[u.node].startswith("Embedding")]
            plan[name] = looked_up or plan[name]
        return plan

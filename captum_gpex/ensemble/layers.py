"""Which layers of a large model `recommended` can afford."""

from torch import nn

from ..curvature.ekfac import WIDEST
from ..gradients import Jacobian
from ..kernels import NTK
from ..kernels.half import affordable_rows
from ..problem import Problem

PARAMETERS = 4_000_000  # the most, within a 32nd of the budget, that EK-FAC is asked to cover


def affordable_layers(problem: Problem) -> list[str] | None:
    """None if all parameters are affordable; else as many of the last layers to run as are."""
    network = problem.network
    jacobian = Jacobian(network, network.parameter_names())
    # The whitened curvature holds nothing as large as a layer, and a table's gradient is sparse.
    held = 4 * jacobian.size <= problem.budget.nominal.total // 64
    if held and affordable_rows(NTK().bind(problem).sample):
        return None
    with jacobian.graph(problem.probe.batch) as graph:
        names = graph.execution_order()
    chosen: list[str] = []
    size = memory = 0
    for name in reversed(names):
        height, width = jacobian.shapes[name]
        size += height * width
        memory += 4 * (height * width + sum(side**2 for side in (height, width) if side <= WIDEST))
        if (size > PARAMETERS or memory > problem.budget.nominal.total // 32) and any(
            network.named[n].ndim > 1 for n in chosen
        ):
            return _as_layers(network.model, chosen[::-1])
        chosen.append(name)
    return None


def _as_layers(model: nn.Module, names: list[str]) -> list[str]:
    """Parameter names, with a module's name for all of its own."""
    layers = []
    for name in names:
        owner = name.rpartition(".")[0]
        inside = {f"{owner}.{each}" for each, _ in model.get_submodule(owner).named_parameters()}
        layers.append(owner if inside <= set(names) else name)
    return list(dict.fromkeys(layers))

"""Chooses the inducing points and the procedure, and learns a kernel's mapping with them."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError
from ..kernels.base import State
from ..problem import Problem, TrainSet, integer, state_of
from ..tensors import far_mean, rows, seeded, wide
from .frozen_procedure import FrozenProcedure
from .kernel import MAPPING, LearnedKernel
from .mappings import require_heads
from .paper_procedure import PaperProcedure
from .training import Procedure, Training, reseed, train

_SHAPING = ("batch_size", "mixing", "detach_variance")  # a resumed fit must keep these settings


def inducing_points(inducing: Any, data: TrainSet, seed: int) -> Tensor | None:
    """The sorted indices that an `inducing=` argument stands for; None for all."""
    if inducing is None:
        return None
    if isinstance(inducing, Integral):
        integer("inducing", inducing, 1)
        order = torch.randperm(len(data), generator=seeded(seed), device="cpu")
        return data.rows[order[: int(inducing)].sort().values]
    given, count = torch.as_tensor(inducing).cpu(), len(data.dataset)
    integers = given.ndim == 1 and not given.is_floating_point() and given.dtype != torch.bool
    if not (integers and len(given) and given.min() >= 0 and given.max() < count):
        raise InputError(
            f"inducing is {str(inducing)[:60]}; expected a number of examples, or a list of "
            f"positions from 0 to {count - 1}."
        )
    return given.long().unique()


def learn(kernel: LearnedKernel, inducing: Tensor, settings: Training) -> State:
    """Trains the mapping of a bound kernel. Returns its tensors and the training's history."""
    problem = kernel.context.limited(kernel.example_bytes())
    size = 4 * 8 * kernel.heads * kernel.dim**2  # the statistics, their factor and two temporaries
    remedy = "For a vocabulary use `TargetDerivative` or `recommended`. Otherwise lower `dim=`"
    problem.budget.require(size, f"The posterior of {kernel.heads:,} heads", remedy)
    offset = _offset(problem)
    if offset is not None:
        problem = replace(problem, network=problem.network.at({}), origin=problem)
        problem.network.offset = offset
    reseed(problem.seed, 0)
    procedure: Procedure
    if kernel.mapping is None:
        procedure = FrozenProcedure(problem, kernel.dim, kernel.noise, inducing, settings)
    else:
        procedure = PaperProcedure(problem, kernel.module(), kernel.noise, inducing, settings)
    identity = {name: getattr(settings, name) for name in _SHAPING} | kernel.settings()
    identity |= {"seed": problem.seed, "data": [len(problem.train), problem.probe.batch.contents()]}
    identity |= {"model": [*state_of(problem.network.given).values()], "rows": inducing}
    history = train(procedure, settings, problem, identity)
    state = {MAPPING + name: t.detach().cpu() for name, t in procedure.mapping.state().items()}
    shared = [state | {"history": history} | ({} if offset is None else {"offset": offset.cpu()})]
    if problem.train.distributed:  # every rank has trained, but a GPU need not repeat itself
        dist.broadcast_object_list(shared)
    return shared[0]


def _offset(problem: Problem) -> Tensor | None:
    """The mean of outputs that lie far from zero, which the processes' prior then takes."""
    few = wide(rows(problem.probe.outputs))
    if len(few) > 1 and not (few.mean(0).abs() > 2 * few.std(0)).any():
        return None
    batches = problem.train.batches(problem.train.spread(256), "Centring")
    mean = far_mean(
        wide(rows(torch.cat([require_heads(problem.network(b), problem.width) for b in batches])))
    )
    return None if mean is None else mean.to(problem.probe.outputs)

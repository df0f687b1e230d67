"""Chooses the inducing points and the procedure, and learns a kernel's mapping with them."""

from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError
from ..kernels.base import State
from ..problem import Problem, TrainSet, integer, state_of
from ..tensors import far_mean, rows, seeded, wide
from .default_mapping import DIM, Sample, fit_default
from .kernel import MAPPING, LearnedKernel
from .mappings import require_heads
from .paper_procedure import PaperProcedure
from .training import Training, read_checkpoint, reseed, train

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


def learn(
    kernel: LearnedKernel, inducing: Tensor, settings: Training
) -> tuple[State, Sample | None]:
    """Fits the mapping of a bound kernel. Returns its state, and examples that need no new pass."""
    problem, sample = kernel.context.limited(kernel.example_bytes()), None
    size = 4 * 8 * kernel.heads * kernel.dim * (3 if kernel.mapping is None else kernel.dim)
    remedy = "Lower `dim=`, or explain fewer outputs: a `layer=`, or a model of one position"
    problem.budget.require(size, f"The posterior of {kernel.heads:,} heads", remedy)
    if kernel.mapping is None and not (settings.checkpoint and Path(settings.checkpoint).exists()):
        own, state, sample = fit_default(problem, kernel.dim, len(inducing))
    else:
        own, state = _trained(kernel, problem, inducing, settings)
    state |= {MAPPING + name: tensor for name, tensor in own.items()}
    shared = [{name: tensor.detach().cpu() for name, tensor in state.items()}]
    if problem.train.distributed:  # every rank has fitted, but a GPU need not repeat itself
        dist.broadcast_object_list(shared)
    return shared[0], sample


def _trained(
    kernel: LearnedKernel, problem: Problem, inducing: Tensor, settings: Training
) -> tuple[State, State]:
    """The mapping's tensors; and its history, the default noise and the prior's mean."""
    state, noise = {"noise": torch.tensor(1.0)}, kernel.noise or 1.0
    if (offset := _offset(problem)) is not None:
        problem = replace(problem, network=problem.network.at({}), origin=problem)
        state["offset"] = problem.network.offset = offset
    identity = {name: getattr(settings, name) for name in _SHAPING} | kernel.settings()
    identity |= {"noise": noise, "seed": problem.seed}
    identity |= {"data": [len(problem.train), problem.probe.batch.contents()]}
    identity |= {"model": [*state_of(problem.network.given).values()], "rows": inducing}
    del identity["prior"]
    if kernel.mapping is None:  # release 0.1 trained its default mapping, and left it there
        dim = 20 if kernel.dim == DIM else kernel.dim
        saved = read_checkpoint(Path(settings.checkpoint or ""), identity | {"dim": dim})
        return saved["state"], state | {"history": torch.tensor(saved["history"])}
    reseed(problem.seed, 0)
    procedure = PaperProcedure(problem, kernel.module(), noise, inducing, settings)
    state["history"] = train(procedure, settings, problem, identity)
    return procedure.mapping.state(), state


def _offset(problem: Problem) -> Tensor | None:
    """The mean of outputs that lie far from zero, which the processes' prior then takes."""
    few = wide(rows(problem.probe.outputs))
    if len(few) > 1 and not (few.mean(0).abs() > 2 * few.std(0)).any():
        return None
    batches = problem.train.batches(problem.train.spread(256), "Centring")
    outputs = [require_heads(problem.network(batch), problem.width) for batch in batches]
    mean = far_mean(wide(torch.cat(outputs)))
    return mean.to(problem.probe.outputs) if mean.any() else None

"""Replicas: the model trained again, briefly, on half of its training set."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ..errors import NumericalError
from ..problem import Batch, Network, Weights
from ..tensors import at_least_single, close, seeded, size_of
from ..tuned import ATTEMPTS, EPOCHS, SCHEDULES, STEPS, Schedule
from .history import History, noise_like
from .norms import Norms


class Replicas:
    """Trains the parameters `names`, without dropout. The others keep the model's values.

    Args:
        origin: The earliest saved weights, if any.
        pretrained: Whether any other run would have started from those too.
        count: How many will be trained, for the progress bar.

    Attributes:
        passes: What training has cost so far, in passes over the training set.
    """

    def __init__(
        self, history: History, names: list[str], origin: Weights, pretrained: bool, count: int
    ) -> None:
        self.history, self.problem = history, history.problem
        self.origin = origin if pretrained or history.is_early(origin) else {}
        self.pretrained, self.count, self.passes = pretrained, count, 0.0
        self.final = {name: self.problem.network.named[name] for name in names}
        self.norms = Norms(self.problem, names)
        self.offsets = self._offsets() if self.problem.objective.link is None else set()

    def train(self, number: int, members: Tensor, plan: Schedule | None = None) -> Weights:
        """The weights of a replica that learnt what the model did, or else none.

        A deep network may not get there from noise. It then starts nearer the model's weights and
        takes smaller steps.
        """
        plan = plan or SCHEDULES[number % len(SCHEDULES)]
        generator = seeded(self.problem.seed, 2 * number + 1)
        for _ in range(ATTEMPTS):
            with suppress(NumericalError):  # a fault in the data comes up again in scoring
                steps = self._steps(plan, members, generator)
                weights = self._descend(
                    plan, steps, generator, f"Replica {number + 1}/{self.count}"
                )
                if self.history.has_learnt(weights):
                    return weights
            plan = plan._replace(
                keep=(1 + plan.keep) / 2, length=min(plan.length, 1 / 3), rate=plan.rate / 2
            )
        return {}

    def _offsets(self) -> set[str]:
        """The biases that shift all examples' outputs alike. Targets may lie far from zero."""
        network, names = self.problem.network, list(self.final)
        gradients = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        with network.tracking(names):
            outputs = network.forward(self.problem.probe.batch)
            first, *others = (gradients(row.mean(), list(self.final.values())) for row in outputs)
        return {
            name
            for place, name in enumerate(names)
            if first[place].ndim < 2 and all(close(g[place], first[place]) for g in others)
        }

    def _steps(self, plan: Schedule, members: Tensor, generator: torch.Generator) -> list[Tensor]:
        """The positions in each step. A large set is seen four times, in larger batches."""
        size = min(len(members), max(plan.batch, 4 * len(members) // STEPS))
        count = max(10, round(plan.length * min(STEPS, EPOCHS * len(members) / size)))
        epochs = range(-(-count * size // len(members)))
        order = torch.cat([torch.randperm(len(members), generator=generator) for _ in epochs])
        self.passes += count * size / len(self.problem.train)
        return list(members[order[: count * size]].split(size))

    def _start(self, plan: Schedule, generator: torch.Generator) -> Iterator[tuple[Tensor, float]]:
        """Each tensor's first value, and how far its entries are expected to move."""
        move = 0.0  # a bias or a norm moves like the matrix before it
        for name, parameter in self.final.items():
            final = at_least_single(parameter.detach())
            if name in self.offsets:
                yield final.clone(), move
            elif (plan.rewind or self.pretrained) and name in self.origin:
                origin = self.origin[name].to(final)
                move = size_of(final - origin) if final.ndim > 1 else move
                yield origin.lerp(final, plan.keep), move or size_of(final - origin)
            elif final.ndim > 1:
                noise, move = noise_like(final, generator) / 2, 0.75 * size_of(final)
                yield plan.keep * final + (1 - plan.keep**2) ** 0.5 * noise, move
            else:
                yield final * (plan.keep if "bias" in name else 1), move or 0.75 * size_of(final)

    def _descend(
        self, plan: Schedule, steps: list[Tensor], generator: torch.Generator, task: str
    ) -> Weights:
        train, names = self.problem.train, list(self.final)
        values, moves = zip(*self._start(plan, generator))
        network = self.norms.training(dict(zip(names, values)))
        groups = [{"params": [value]} for value in values]
        optimizer = torch.optim.Adam(groups, eps=1e-15, fused=network.device.type == "cpu")
        parts = [self.norms.split(step) or train.split(train.own(step)) for step in steps]
        batches = train.stream([part for step in parts for part in step], task)
        with network.tracking(names):
            for done, step in enumerate(parts):
                gradients = self._gradients(network, islice(batches, len(step)), values)
                rate = plan.rate * (STEPS / len(steps)) ** 0.5 * min(1, 2 - 2 * done / len(steps))
                for group, move, gradient in zip(optimizer.param_groups, moves, gradients):
                    group["lr"], group["params"][0].grad = rate * move, gradient
                optimizer.step()
                for name, value in zip(names, values):
                    network.weights[name].copy_(value)  # in half precision they are two tensors
        optimizer.zero_grad()
        return network.weights

    def _gradients(
        self, network: Network, batches: Iterable[Batch], like: Iterable[Tensor]
    ) -> list[Tensor]:
        """Of the loss summed over all ranks' batches. Adam does not mind the scale."""
        totals = [torch.zeros_like(each) for each in like]
        parameters = [network.named[name] for name in self.final]
        try:
            for batch in batches:
                outputs = network.forward(batch)
                with torch.no_grad():
                    slope = -self.problem.descent(batch, network.checked(outputs, batch))
                found = torch.autograd.grad(
                    outputs, parameters, slope.to(outputs), materialize_grads=True
                )
                for total, gradient in zip(totals, found):
                    total += gradient
        except NumericalError:  # the sum tells the other ranks, so that all give up together
            totals[0].fill_(torch.nan)
        totals = [self.problem.train.total(total) for total in totals]
        if not totals[0].sum().isfinite():
            raise NumericalError("A replica diverged.")
        return self.norms.without_rounding(totals)

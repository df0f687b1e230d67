"""Orders examples so that the first few teach a Gaussian process what all of them would."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..engine import Queries
from ..tensors import product
from .evidence import Evidence

ROUNDS = 50  # in each of which the next fiftieth of every class is taken
VALIDATION = 0.25  # its weight in the error, beside 1 for the trusted training examples
_MOST = 1024  # validation examples


def turns(evidence: Evidence, trusted: Tensor, validation: Queries, share: float) -> Tensor:
    """By position, the share of its class's trusted examples that come before each one.

    Each random block is ordered by itself, so the time is linear. The order is random beyond
    `share`, and the untrusted get infinity.
    """
    result = torch.full((len(trusted),), torch.inf)
    outside, classes = _validation(evidence, validation), classes_of(evidence)
    for block, features, targets in _blocks(evidence):
        if (kept := trusted[block]).any():
            inside = features[kept.to(features.device)], targets[kept]
            own = classes[block[kept]]
            result[block[kept]] = _greedy(inside, outside, own, evidence.process.ridge, share)
    return result


def classes_of(evidence: Evidence) -> Tensor:
    """By position, the class whose share is kept. Only single classes and flags have one."""
    table = evidence.units.table[:, 0, 0]
    single = evidence.kind.groups == 1 and evidence.kind.name in ("classes", "flags")
    return table if single else torch.zeros(len(table), dtype=torch.long)


def _greedy(
    inside: tuple[Tensor, Tensor],
    outside: tuple[Tensor, Tensor],
    classes: Tensor,
    ridge: float,
    share: float,
) -> Tensor:
    """Takes the examples that most lower the squared error on both sets of (features, targets)."""
    count, features = len(classes), torch.cat([inside[0], outside[0]])
    targets = torch.cat([inside[1], outside[1]]).flatten(1)
    residuals = (targets - targets[:count].mean(0)).to(features)
    covariance, weights = product(features, inside[0]), features.new_ones(len(features), 1)
    weights[count:] = VALIDATION * count / len(outside[1])
    members = [(classes == each).nonzero()[:, 0] for each in classes.unique()]
    result, free = torch.empty(count), torch.ones(count, dtype=torch.bool)
    for number in range(1, ROUNDS + 1):
        last = number == ROUNDS or number > share * ROUNDS + 1
        # Taking example i moves the predictions by covariance[:, i] times its step.
        steps = residuals[:count] / (covariance.diagonal()[:, None].clamp(min=0) + ridge)
        reach = (weights.T @ covariance.square())[0]
        pull = covariance.T @ (weights * residuals)
        gains, taken = (steps * (2 * pull - reach[:, None] * steps)).sum(1).cpu(), []
        for own in members:
            left = own[free[own]]
            done = len(own) - len(left)
            due = len(own) if last else -(-number * len(own) // ROUNDS)
            taken.append(best := left[gains[left].topk(due - done).indices])
            result[best], free[best] = torch.arange(done, due) / len(own), False
        if last:
            break
        new = torch.cat(taken).to(features.device)
        eye = torch.eye(len(new)).to(features)
        moves = torch.linalg.solve(covariance[new][:, new] + ridge * eye, covariance[:, new].T).T
        residuals -= moves @ residuals[new]
        covariance.addmm_(moves, covariance[new], alpha=-1)
    return result


def _blocks(evidence: Evidence) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each block's positions, and its examples' mean features and targets over their units."""
    chunks, owners = iter(evidence.process.features), evidence.units.owners
    places, waiting, start = evidence.order.argsort()[owners], next(chunks), 0
    for block in evidence.blocks:
        first, last = torch.searchsorted(places, torch.tensor([start, start + len(block)])).tolist()
        own, sums = places[first:last] - start, waiting.new_zeros(len(block), waiting.shape[1])
        left = own.to(sums.device)
        while len(left):
            waiting = waiting if len(waiting) else next(chunks)
            size = min(len(left), len(waiting))
            sums.index_add_(0, left[:size], waiting[:size])
            left, waiting = left[size:], waiting[size:]
        counts = own.bincount(minlength=len(block)).clamp(min=1)[:, None].to(sums)
        yield block, sums / counts, _means(evidence.targets[first:last], own, len(block))
        start += len(block)


def _validation(evidence: Evidence, queries: Queries) -> tuple[Tensor, Tensor]:
    """The same for the validation examples; of a large set, for every few."""
    parts, step = [], max(1, -(-queries.count // _MOST))
    for batch in queries.batches(evidence.problem.train.batch_size):
        if (chosen := batch.indices % step == 0).any():
            features, targets, own = evidence.other(
                batch if step == 1 else batch[chosen.nonzero()[:, 0]]
            )
            own = own.unique(return_inverse=True)[1]
            parts.append([_means(each, own, len(own.unique())) for each in (features, targets)])
    features, targets = map(torch.cat, zip(*parts))
    return features, targets


def _means(values: Tensor, owners: Tensor, count: int) -> Tensor:
    members = owners.to(values.device)
    sums = values.new_zeros(count, *values.shape[1:]).index_add_(0, members, values)
    return (sums.movedim(0, -1) / members.bincount(minlength=count).clamp(min=1)).movedim(-1, 0)

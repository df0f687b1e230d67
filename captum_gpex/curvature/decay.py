"""The weight decay of a converged model, read off its weights and their gradient."""

import torch

from ..gradients import Dense, Jacobian
from ..problem import Problem
from ..tensors import wide

_ALIGNED = 0.9  # the cosine from which the weights count as stationary
_LARGEST = 100_000  # parameters; larger models are not trained that far, so the pass is saved


def weight_decay(problem: Problem, jacobian: Jacobian) -> float | None:
    """The `λ` at which `mean(−∇L) = λ θ` holds for the matrices, or None if there is none.

    Biases and norms are left out, since they are often not decayed.
    """
    matrices = {name: p.detach() for name, p in jacobian.parameters.items() if p.ndim > 1}
    if not matrices or jacobian.size > _LARGEST:
        return None
    shapes = {name: jacobian.shapes[name] for name in matrices}
    weights = wide(torch.cat([Dense(p[None]).values.flatten() for p in matrices.values()]))
    descent = torch.zeros_like(weights)
    for batch in problem.train.batches(task="Weight decay"):
        v = problem.descent(batch, problem.network(batch))
        descent += jacobian.pull(batch, v).flatten(shapes)[0]
    descent = problem.train.total(descent) / len(problem.train)
    if not descent @ weights > _ALIGNED * descent.norm() * weights.norm():
        return None
    return float(descent @ weights / (weights @ weights))

"""The typical size of scores, from the training set alone, by which terms are put on one scale."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..gradients import Features
from ..problem import Batch, TrainSet

type Embed = Callable[[Batch], list[Features]]


def relative_scales(
    train: TrainSet,
    queries: Embed,
    examples: Embed,
    solvers: Sequence[Callable[[Features], Features]],
) -> list[float]:
    """For each term, the factor that gives its scores the first term's root mean square.

    Scores are between 32 training examples as queries and 512 others. A term without any keeps 1.

    Args:
        queries: Gives a batch's features as queries, one `Features` a term.
        examples: The same as training examples.
        solvers: Each term's preconditioner.
    """
    asked, squares = train.spread(32), [0.0] * len(solvers)
    parts = zip(*(queries(batch) for batch in train.batches(asked, "Scaling")))
    block = [solve(Features.concatenate(part)).as_query() for solve, part in zip(solvers, parts)]
    for batch in train.batches(train.spread(512), "Scaling"):
        other: Tensor = train.rows[asked, None] != batch.indices
        for place, (query, features) in enumerate(zip(block, examples(batch))):
            squares[place] += float(
                torch.where(other, query.inner(features).cpu(), 0).square().sum()
            )
    return [(squares[0] / each) ** 0.5 if each and squares[0] else 1.0 for each in squares]

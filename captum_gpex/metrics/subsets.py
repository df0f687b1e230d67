"""Whether a subset of the training set trains a better model than as many random examples."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Queries
from ..errors import InputError
from ..explainers.target import TargetDerivative
from ..problem import Batch, LossFunction, TrainSet, read_batch
from ..tensors import rows, seeded
from ._checks import distinct_seeds
from ._evaluation import RANDOM
from ._retraining import Retrainer, TrainFunction
from .report import Report


class SubsetReport(Report):
    """What `compare_subset` found, in the rows "selected", "random" and "all".

    Attributes:
        loss: By row, the mean loss on the test examples.
        accuracy: Likewise, where each has one class or one set of flags; else empty.
    """

    subject = "trained on"
    headings: ClassVar = {"accuracy": "accuracy", "loss": "loss"}

    def __init__(self, samples: dict[str, dict[str, Tensor]], made: Retrainer) -> None:
        super().__init__(samples, made)
        self.loss = self.estimates("loss")
        self.accuracy = self.estimates("accuracy") if "accuracy" in samples else {}


def compare_subset(
    indices: Any,
    train_fn: TrainFunction,
    train_dataset: Dataset | DataLoader,
    inputs: Any,
    *,
    loss_fn: LossFunction | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    n_jobs: int | None = 1,
    cache_dir: str | os.PathLike | None = None,
    cache_key: str | None = None,
    show_progress: bool = True,
) -> SubsetReport:
    """For each seed, trains on these examples, on as many random ones and on all, and tests each.

    Args:
        inputs: The test examples: a labelled batch, data set or loader.
        loss_fn: As in `Explainer`. For the other arguments see `deletion_curves`.
    """
    train, seeds = TrainSet(train_dataset), distinct_seeds(seeds)
    given = torch.as_tensor(indices).cpu()
    chosen = torch.isin(train.rows, given)
    if given.ndim != 1 or not 0 < chosen.sum() == len(given):
        raise InputError("indices must name distinct training examples; pass those that are kept.")
    test = _Test(inputs, loss_fn)
    options = n_jobs, cache_dir, cache_key, show_progress
    retrainer = Retrainer(train_fn, train, test, *options)  # type: ignore[arg-type]
    retrainer.observe = partial(_tested, train_dataset, test.inputs, loss_fn)
    retrainer.open_cache(seeds[0])

    def shuffled(seed: int) -> Tensor:
        return chosen[torch.randperm(len(train), generator=seeded(seed, 1), device="cpu")]

    runs = [retrainer.keeping(chosen, seed) for seed in seeds]
    runs += [retrainer.keeping(shuffled(seed), seed) for seed in seeds]
    runs += [retrainer.full(seed) for seed in seeds]
    scores = retrainer.scores(runs)
    shape = next(each.shape for each in scores if each.ndim == 2)
    table = torch.stack([s if s.ndim == 2 else torch.full(shape, torch.nan) for s in scores])
    names = "selected", RANDOM, "all"
    columns = dict(zip(("loss", "accuracy"), table.unflatten(0, (3, -1)).unbind(3)))
    return SubsetReport({key: dict(zip(names, columns[key])) for key in sorted(columns)}, retrainer)


class _Test:
    """Stands for a `Measure`, where the runs' outputs are the results already."""

    scale = 1.0

    def __init__(self, inputs: Any, loss_fn: LossFunction | None) -> None:
        if isinstance(inputs, DataLoader):
            self.inputs, contents = inputs, [read_batch(raw).contents() for raw in inputs]
        elif isinstance(inputs, tuple) or hasattr(inputs, "keys"):
            self.inputs, contents = inputs, [read_batch(inputs).contents()]
        else:
            self.inputs, contents = inputs, [inputs[i] for i in range(len(inputs))]
        name = getattr(loss_fn, "__name__", repr(loss_fn))
        self.queries = Batch((contents, f"subsets {name}"))  # by which the cache knows them

    def __call__(self, outputs: Tensor) -> Tensor:
        return outputs


def _tested(
    data: Any, inputs: Any, loss_fn: LossFunction | None, model: nn.Module | None
) -> Tensor:
    """(examples, 1 or 2): the loss, and for classes and flags whether the decision is right."""
    if model is None or not all(p.isfinite().all() for p in model.parameters()):
        return torch.tensor(torch.nan)
    with TargetDerivative(model, data, loss_fn=loss_fn)._session(False) as problem:
        loss, network, parts = problem.objective, problem.network, []
        for batch in Queries(problem, inputs, labelled=True).batches(problem.train.batch_size):
            outputs = network(batch)
            columns = [loss.values(outputs, loss.labels(batch)).cpu()]
            prediction = network.prediction(outputs).cpu()
            if loss.link and prediction.ndim <= 2:
                labels = rows(batch.require_labels()).cpu()
                if loss.link == "sigmoid":
                    right = (rows(prediction) > 0) == (labels > 0.5)
                else:
                    own = labels if labels.shape[1] == 1 else labels.argmax(1, keepdim=True)
                    right = prediction.argmax(1, keepdim=True) == own
                columns.append(right.all(1).double())
            parts.append(torch.stack(columns, 1))
    return torch.cat(parts)

"""Makes each run once, here or through joblib, and keeps its outputs for the queries."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset
from tqdm.auto import tqdm

from ..errors import InputError, NumericalError
from ..problem import Batch, Network, TrainSet, device_of, isolated, seeded_globally, training
from ..storage.digest import digest
from ..tensors import wide
from ._cache import Cache, opened
from ._measure import Measure
from .recipe import Recipe

type Observe = Callable[[nn.Module | None], Tensor]
type TrainFunction = Callable[[Dataset, int], nn.Module]

_EXPLODED = 100.0  # times the size of the other runs' outputs


class Run(NamedTuple):
    """A seed and a subset of the training set, as packed bits."""

    seed: int
    bits: bytes

    def kept(self) -> list[int]:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8)).nonzero()[0].tolist()

    def size(self) -> int:
        return int.from_bytes(self.bits).bit_count()

    def name(self) -> str:
        return f"{self.seed}-{digest(self.bits)}"


class Divergence(NamedTuple):
    """A run that is left out of the results. `kept` lists its training examples."""

    seed: int
    reason: str
    kept: Tensor


class Retrainer:
    """The runs of one evaluation.

    Attributes:
        made: How many runs it has made, not counting those found in the cache or made to check it.
        diverged: The runs that `scores` has left out.
        observe: What is kept of a trained model; by default its outputs for the queries.
    """

    def __init__(
        self,
        train_fn: TrainFunction,
        train: TrainSet,
        measure: Measure,
        n_jobs: int | None,
        cache_dir: str | os.PathLike | None,
        cache_key: str | None,
        show_progress: bool,
    ) -> None:
        if isinstance(train_fn, nn.Module) or not callable(train_fn):
            raise InputError(
                f"train_fn is a {type(train_fn).__name__}; expected a function (dataset, seed) "
                "that returns a trained model. Write one, or use `metrics.Recipe`."
            )
        self.train_fn, self.train, self.dataset, self.measure = (
            train_fn,
            train,
            train.dataset,
            measure,
        )
        self.queries = replace(measure.queries, labels=None)
        self.observe: Observe = partial(_outputs, queries=self.queries)
        self.n_jobs, self.show_progress = n_jobs, show_progress
        self.outputs: dict[Run, Tensor] = {}
        self.made = 0
        self.diverged: list[Divergence] = []
        self.cache: Cache | None = None
        self._cache_dir, self._cache_key = cache_dir, cache_key
        self._whole: dict[tuple[int, int], Tensor] = {}  # by seed and attempt
        self._latest: tuple[int, nn.Module | None] | None = None

    def open_cache(self, seed: int) -> None:
        """Finds this training's runs in `cache_dir`. That takes a run, unless there is a key."""
        if self._cache_dir is None:
            return
        with seeded_globally(0):  # so that random augmentation reads the same each time
            data = digest(self.dataset[index] for index in self.train.rows.tolist())
        identity = digest([data, self.queries.inputs, self.queries.kwargs, self._cache_key])
        check = self._on_everything if self._cache_key is None else None
        self.cache = opened(self._cache_dir, identity, seed, check)

    def keeping(self, mask: Tensor, seed: int) -> Run:
        """The run on these positions of the training set."""
        return Run(seed, np.packbits(self.train.indexed(mask).numpy()).tobytes())

    def full(self, seed: int) -> Run:
        """The run on all of the data."""
        return self.keeping(torch.ones(len(self.train), dtype=torch.bool), seed)

    def model(self, seed: int) -> nn.Module | None:
        """The model of the full run, made in this process, unless it is not finite."""
        if self._latest is None or self._latest[0] != seed:
            self._whole.pop((seed, 0), None)
        outputs = self._on_everything(seed, 0)
        self._has(self.full(seed))
        return self._latest[1] if self._latest and outputs.isfinite().all() else None

    def _on_everything(self, seed: int, attempt: int) -> Tensor:
        if (seed, attempt) not in self._whole:
            self._say(f"Training on all the data with seed {seed}.")
            self._latest = seed, _train(self.train_fn, self.dataset, self.full(seed))
            self._whole[seed, attempt] = self.observe(self._latest[1])
        return self._whole[seed, attempt]

    def scores(self, runs: Sequence[Run]) -> list[Tensor]:
        """Each run's prediction score for every query. Those of a run that diverged are NaN."""
        distinct = list(dict.fromkeys(runs))
        self._make([run for run in distinct if not self._has(run)], len(distinct))
        faults = _faults([self.outputs[run] for run in distinct], self.measure.scale)
        self.diverged = [
            Divergence(run.seed, fault, torch.tensor(run.kept()))
            for run, fault in zip(distinct, faults)
            if fault
        ]
        if self.diverged:
            message = (
                f"{len(self.diverged)} of {len(distinct)} runs diverged (the first, with seed "
                f"{self.diverged[0].seed}, gave {self.diverged[0].reason})"
            )
            if all(faults):
                raise NumericalError(f"{message}. Lower the learning rate, or check the data.")
            warnings.warn(f"{message}. They are left out; see `report.diverged`.", stacklevel=3)
        missing = torch.full((len(self.queries),), torch.nan, dtype=torch.float64)
        scores = {
            run: missing if fault else self.measure(self.outputs[run])
            for run, fault in zip(distinct, faults)
        }
        return [scores[run] for run in runs]

    def _has(self, run: Run) -> bool:
        stored = self.cache.get(run.name()) if self.cache and run not in self.outputs else None
        if stored is not None:
            self.outputs[run] = stored
        elif (
            run not in self.outputs and (run.seed, 0) in self._whole and run == self.full(run.seed)
        ):
            self._keep(run, self._whole[run.seed, 0])
        return run in self.outputs

    def _keep(self, run: Run, outputs: Tensor) -> None:
        self.outputs[run], self.made = outputs, self.made + 1
        if self.cache:
            self.cache.put(run.name(), outputs)
        if outputs.ndim:
            self.measure(outputs)  # labels that do not fit are refused after one run, not all

    def _make(self, runs: list[Run], needed: int) -> None:
        self._say(f"Retraining: {len(runs)} runs to make, of {needed} needed.")
        if not runs:
            return
        jobs = [
            joblib.delayed(_job)(self.train_fn, self.dataset, self.observe, group)
            for group in self._groups(runs)
        ]
        bar = tqdm(desc="Retraining", total=len(runs), unit="run", disable=not self.show_progress)
        with bar:
            for finished in _in_parallel(jobs, self.n_jobs):
                for run, outputs in finished:
                    self._keep(run, torch.from_numpy(outputs.copy()))
                bar.update(len(finished))

    def _groups(self, runs: list[Run]) -> Iterator[list[Run]]:
        """Runs that a `Recipe` can stack, in enough groups to occupy every worker."""
        most = 1
        if type(self.train_fn).__call__ is Recipe.__call__:
            share = -(-len(runs) // joblib.effective_n_jobs(self.n_jobs))
            most = min(self.train_fn.largest_group(self.dataset), share)  # type: ignore[attr-defined]
        alike = defaultdict(list)
        for run in runs:
            alike[run.seed, run.size()].append(run)
        for same in alike.values():
            count = -(-len(same) // most)
            yield from (same[start::count] for start in range(count))

    def _say(self, message: str) -> None:
        if self.show_progress:
            tqdm.write(message, sys.stderr)


def _in_parallel(jobs: list[Any], n_jobs: int | None) -> Iterator[Any]:
    """Each job's result as soon as it is there, so that it is stored before a later one fails."""
    try:
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
    except ValueError:  # the backend returns results only when all are there
        wave = joblib.effective_n_jobs(n_jobs)
        with joblib.Parallel(n_jobs, batch_size=1) as parallel:
            for start in range(0, len(jobs), wave):
                yield from parallel(jobs[start : start + wave])
    else:
        yield from parallel(jobs)


def _job(
    train_fn: Any, dataset: Dataset, observe: Observe, runs: list[Run]
) -> list[tuple[Run, Any]]:
    if len(runs) == 1:
        models = [_train(train_fn, dataset, runs[0])]
    else:
        subsets = torch.tensor([run.kept() for run in runs])
        models = train_fn.train_many(dataset, subsets, runs[0].seed)
    return [(run, observe(model).numpy()) for run, model in zip(runs, models)]


def _train(train_fn: TrainFunction, dataset: Dataset, run: Run) -> nn.Module | None:
    """The trained model, or None if the function says that it diverged."""
    try:
        with training(run.seed):
            model = train_fn(Subset(dataset, run.kept()), run.seed)
    except (FloatingPointError, NumericalError):
        return None
    if not isinstance(model, nn.Module):
        raise InputError(
            f"train_fn returned a {type(model).__name__}; expected a torch.nn.Module. Return the "
            "trained model alone."
        )
    return model


def _outputs(model: nn.Module | None, queries: Batch) -> Tensor:
    if model is None:
        return torch.tensor(torch.nan)
    with seeded_globally(0), isolated(device_of(model)):
        network = Network(model)
        return torch.cat([wide(network.forward(part)).cpu() for part in queries.split(256)])


def _faults(outputs: list[Tensor], scale: float) -> list[str | None]:
    """For each run, what shows that it diverged, judged against the other runs."""
    sizes = torch.tensor([float(values.abs().max()) for values in outputs])
    flat = torch.tensor(
        [values.ndim > 0 and bool((values == values[0]).all()) for values in outputs]
    )
    finite = torch.tensor([bool(values.isfinite().all()) for values in outputs])
    usual = (
        max(float(sizes[finite].quantile(0.1, interpolation="lower")), scale) if finite.any() else 0
    )
    checks = {
        "NaN or infinity": ~finite,
        f"outputs over {_EXPLODED:g} times those of other runs": sizes > _EXPLODED * usual,
        "the same outputs for every query": flat & (2 * flat.sum() < finite.sum()),
    }
    return [next((why for why, hit in checks.items() if hit[i]), None) for i in range(len(outputs))]

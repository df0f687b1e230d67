"""What deletion curves and the datamodeling score share: scores first, then retraining."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from captum.influence import DataInfluence
from torch import Tensor, nn

from ..errors import InputError
from ..explainers.base import Explainer
from ..problem import TrainSet, training
from ..storage.digest import digest
from ._checks import distinct_seeds, named
from ._measure import Measure
from ._retraining import Retrainer, TrainFunction
from ._scores import dense, measured_scores

RANDOM = "random"


class Evaluation:
    """The checked arguments of an evaluation. `options` go to the `Retrainer`."""

    def __init__(
        self,
        explainers: Mapping[str, Any],
        train_fn: TrainFunction,
        train_dataset: Any,
        inputs: Any,
        seeds: Any,
        measure: str,
        target: int | None,
        options: tuple,
    ) -> None:
        if RANDOM in named(explainers):
            raise InputError(f"The name {RANDOM!r} belongs to the baseline row. Choose another.")
        train = TrainSet(train_dataset)
        self.explainers, self.seeds, self.size = explainers, distinct_seeds(seeds), len(train)
        losses = [getattr(owner, "loss_fn", None) for owner in (train_fn, *explainers.values())]
        self.train_dataset, self.train = train_dataset, train
        self.measure = Measure(inputs, train, measure, target, losses)
        self.shape = len(self.seeds), len(self.measure.queries), self.size
        self.retrainer = Retrainer(train_fn, train, self.measure, *options)

    def scores(self) -> dict[str, Tensor]:
        """Each explainer's (seeds, queries, train) scores, or (1, queries, train) if seeds agree.

        A factory's scores are NaN for a seed whose model diverged.
        """
        factories = {name: f for name, f in self.explainers.items() if _is_factory(f)}
        found = {
            name: self._dense(name, source, by_seed=True).reshape(-1, *self.shape[1:])
            for name, source in self.explainers.items()
            if name not in factories
        }
        self.retrainer.open_cache(self.seeds[0])
        first = self._build(factories, self.seeds[0], {})
        # A factory is known by what it gives for the first seed, as training is by one run.
        keys = {name: digest([name, self.seeds[0], scores]) for name, scores in first.items()}
        by_seed = [first, *(self._build(factories, seed, keys) for seed in self.seeds[1:])]
        found |= {name: torch.stack([scores[name] for scores in by_seed]) for name in factories}
        return {name: found[name] for name in self.explainers}

    def _dense(self, name: str, source: Any, by_seed: bool = False) -> Tensor:
        """Scores by position in the training set."""
        if isinstance(source, Explainer):
            _require_same_order(name, TrainSet(source.train_dataset, whole=True), self.train)
        shape = *self.shape[:2], len(self.train.dataset)
        scores = measured_scores(name, source, self.measure)
        return dense(name, scores, shape[1:], *[shape] * by_seed)[..., self.train.rows]

    def _build(self, factories: dict[str, Any], seed: int, keys: dict[str, str]) -> dict[str, Any]:
        """Each factory's scores for the model of one seed, which is trained only if need be."""
        cache = self.retrainer.cache if keys else None
        files = {name: f"scores-{key}-{seed}" for name, key in keys.items()}
        scores = {name: cache.get(files[name]) if cache else None for name in factories}
        missing = [name for name in factories if scores[name] is None]
        model = self.retrainer.model(seed) if missing else None
        for name in missing:
            value = torch.full(self.shape[1:], torch.nan)
            if model is not None:
                with training(seed):
                    value = self._dense(name, self._call(factories[name], model, seed))
            scores[name] = value
            if cache and value.isfinite().all():
                cache.put(files[name], value)
        return scores

    def _call(self, factory: Any, model: nn.Module, seed: int) -> Any:
        """`factory(model)`, with the seed or the training set for each further required name."""
        _, *others = inspect.signature(factory).parameters.values()
        required = [p for p in others if p.default is p.empty and "VAR" not in p.kind.name]
        values = {p.name: seed if p.name == "seed" else self.train_dataset for p in required}
        return factory(model, **values)


def _require_same_order(name: str, own: TrainSet, train: TrainSet) -> None:
    """Compares labels alone, since one of the two sets may be augmented."""
    if own.dataset is train.dataset or len(own.dataset) != len(train.dataset):
        return
    for position in train.spread(32):
        index = train.rows[position]
        labels = own.read(index[None]).labels, train.read(position[None]).labels
        if len({tuple(each.flatten().tolist()) for each in labels if each is not None}) > 1:
            raise InputError(
                f"{name!r} has another label for training example {int(index)}; expected the "
                "examples of `train_dataset`, in its order. Build the explainer on that set."
            )


def _is_factory(source: Any) -> bool:
    return callable(source) and not isinstance(source, DataInfluence | nn.Module)

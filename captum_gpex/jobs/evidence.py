"""What the rest of the training set, and the model, say about each label."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..ensemble.history import History, noise_like
from ..ensemble.plan import Sources, size
from ..ensemble.replicas import Replicas
from ..errors import InputError
from ..kernels.layer_inputs import LayerInputs
from ..problem import Batch, Origin, Problem, Weights, mask_of, state_of
from ..tensors import seeded
from ..tracking.checks import check_tracker
from ..tuned import PARAMETERS, Schedule
from . import noise
from .labels import Units, kind_of, units_of
from .process import CHUNK, Embedding, LeaveOneOut, Shelf
from .views import Textures, Words, reads_words

INDUCING = 2048  # units
FINAL = 0.5  # the weight of the model's own outputs, beside 1 for those that never saw the label
FOLDS, BRIEF = 4, Schedule(0.0, 1 / 3, 0.03)
EARLY = 1 / 5  # the share of a trained model's layers that have memorised little
_COPIES = 16  # of all units' outputs, that the fit of the noise holds at its peak


class Verdict(NamedTuple):
    """Each (units, groups): the log-odds that a label is wrong, what it would then be, and its
    probability by the predictions alone that never saw it."""

    odds: Tensor
    other: Tensor
    doubt: Tensor


class Evidence:
    """Reads the training set at the final weights, and at weights that never saw its labels.

    Attributes:
        blind: False where a large model without a base gives its own first layers as features.
        blocks: The positions, in random parts. Units come in their order.
        units: The labels.
        process: Predicts each unit's label from the others. Its features are in their order.
    """

    def __init__(self, problem: Problem, sources: Sources) -> None:
        self.problem, self.kind = problem, kind_of(problem)
        if sources.tracker is not None:
            check_tracker(sources.tracker, problem)
        origin, names = sources.origin(problem), problem.network.parameter_names()
        self.small = not origin.changed and size(problem, names) <= PARAMETERS
        tags = self.kind.name == "tags"
        words = not origin.changed and not tags and reads_words(problem)
        self.blind = bool(origin.changed) or self.small or words
        weights = _blind_weights(problem, origin) if self.blind and not words else {}
        start, share = problem.at(weights), 1 if self.blind else EARLY
        self.inputs = (Words if words else LayerInputs)(start, tags, share)

        order = torch.randperm(len(problem.train), generator=seeded(problem.seed), device="cpu")
        per_example = self.kind.known(self.kind.labels(problem.probe.batch)).sum(1).float().mean()
        most = INDUCING // 2 if tags else INDUCING  # a token's pass costs less
        count = math.ceil(most / per_example.clamp(min=1))
        self.blocks = [self._by_length(b) for b in (order[:count], *order[count:].split(CHUNK))]
        self.order = torch.cat(self.blocks)
        self.final, self.units = self._predicted(problem, self.order, "Predicting")
        if len(self.final) < 2 * FOLDS:
            raise InputError(
                f"The training set has {len(self.final)} labels; expected at least {2 * FOLDS}, "
                "since each is judged by the others."
            )
        self.inducing = min(most, len(self.final))
        self.targets = self._tamed(self.kind.targets(self.units.labels))
        self.embedding, self.process = self._regression(self.inputs)
        convolves = any(isinstance(self.inputs.layers[n], Textures.kind) for n in self.inputs.names)
        self.textures = (
            Textures(start, share) if convolves and not (origin.changed or tags) else None
        )

    def verdict(self) -> Verdict:
        """Weighs the predictions that never saw a label, then adds the model's own."""
        views = [self.process(self.targets), *self._out_of_fold()]
        if self.textures is not None:
            views.append(self._regression(self.textures)[1](self.targets))
        return (self._of_values if self.kind.name == "values" else self._of_classes)(views)

    def other(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The features, targets and example of each unit in a batch from outside the set."""
        labels = self.kind.labels(batch)
        known, parts = self.kind.known(labels), [batch] if self.inputs.together else batch.split(1)
        features = self.embedding(torch.cat(list(self._inputs(self.inputs, parts))))
        return features, self.kind.targets(labels[known]), known.nonzero()[:, 0]

    def _regression(self, inputs: LayerInputs) -> tuple[Embedding, LeaveOneOut]:
        """The Gaussian process on these inputs. The first block holds its inducing units."""
        budget, most, count = self.problem.budget, self.inducing, len(self.blocks[0])
        fixed = 8 * most * (sum(inputs.widths) + 4 * most)  # their inputs, and four matrices
        budget.require(
            fixed + _COPIES * self.final.nbytes, "Judging the labels", "Pass fewer examples"
        )
        train = self.problem.train if inputs.together else self.problem.train.sized(1)
        head, rest = (
            self._inputs(inputs, train.batches(part, "Reading features"))
            for part in (self.order[:count], self.order[count:])
        )
        first = torch.cat(list(head))
        embedding = Embedding(first[:most], inputs.widths, inputs.bags)
        others = embedding.chunks(chain([first[most:]], rest))
        return embedding, LeaveOneOut(Shelf(chain([embedding.root], others), budget), self.targets)

    def _of_classes(self, views: list[Tensor]) -> Verdict:
        labels = self.units.labels
        fit = noise.confusion(views, labels)
        doubt = fit.verdict(labels)[0].sigmoid()
        # The model counts double if it has memorised none of the doubtful labels.
        resisted = (doubt * (self.final.argmax(2) != labels)).sum() / doubt.sum().clamp(min=1e-9)
        # It counts less if it fits the labels worse than predictions that never saw them.
        guess = self.targets.mean(0, keepdim=True)
        chance, own, blind = (_hits(each, labels) for each in (guess, self.final, fit.logits))
        weight = FINAL * (1 + resisted) * min(1, max(0, own - chance) / max(blind - chance, 1e-9))
        spread = (fit.logits - fit.logits.mean(2, keepdim=True)).square().mean().sqrt()
        logits = fit.logits.lerp(spread * noise.standardised(self.final), weight / (1 + weight))
        return Verdict(*fit._replace(logits=logits).verdict(labels), doubt)

    def _of_values(self, views: list[Tensor]) -> Verdict:
        labels = self.units.labels
        fit = noise.spread(views, labels)
        cleaned = labels.lerp(fit.centre, fit.verdict(labels).sigmoid())
        fit = noise.spread([self.process(self._tamed(cleaned[..., None])), *views[1:]], labels)
        centre = fit.centre.lerp(self.final[..., 0], FINAL / (1 + FINAL))
        # A wrong value that happens to lie near the right one does no harm, and is not counted.
        doubt = (fit.verdict(labels) > 0).double()
        return Verdict(fit._replace(centre=centre).verdict(labels), fit.centre, doubt)

    def _inputs(self, inputs: LayerInputs, batches: Iterable[Batch]) -> Iterator[Tensor]:
        for batch in batches:
            found, known = inputs(batch), self.kind.known(self.kind.labels(batch))
            yield found.view(*known.shape, -1)[known.to(found.device)]

    def _predicted(self, problem: Problem, positions: Tensor, task: str) -> tuple[Tensor, Units]:
        network, outputs, labels = problem.network, [], []
        for batch in problem.train.batches(positions, task):
            labels.append(self.kind.labels(batch))
            prediction = self.kind.outputs(network.prediction(network(batch)))
            outputs.append(prediction[self.kind.known(labels[-1])])
        return torch.cat(outputs), units_of(self.kind, labels, positions)

    def _by_length(self, positions: Tensor) -> Tensor:
        """Texts of like length share a pass, and need little padding."""
        if mask_of(self.problem.probe.batch) is None or not len(positions):
            return positions.sort().values
        return positions[self.problem.train.sizes(positions).argsort(stable=True)]

    def _tamed(self, targets: Tensor) -> Tensor:
        """A wild value would drag its neighbours' predictions along."""
        if self.kind.name != "values":
            return targets
        middle, width = noise.middle_and_width(targets)
        return targets.clamp(middle - 10 * width, middle + 10 * width)

    def _out_of_fold(self) -> list[Tensor]:
        """For a small model without a base, the outputs of brief replicas on rows they lacked."""
        if not self.small:
            return []
        problem, outputs = self.problem, torch.empty_like(self.final)
        trainer = Replicas(_Lenient(problem), problem.network.parameter_names(), {}, False, FOLDS)
        generator = seeded(problem.seed, 1)
        folds = torch.randperm(len(self.order), generator=generator, device="cpu") % FOLDS
        for fold in range(FOLDS):
            if not (weights := trainer.train(fold, (folds != fold).nonzero()[:, 0], BRIEF)):
                return []
            held_out = self.order[folds[self.order] == fold]
            found = self._predicted(problem.at(weights), held_out, "Predicting")[0]
            outputs[folds[self.units.owners] == fold] = found
        return [outputs]


class _Lenient(History):
    """A replica that learns little just gets little weight. One that started again from the
    model's weights would know the labels."""

    def has_learnt(self, weights: Weights) -> bool:
        return True


def _hits(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(2) == labels).float().mean())


def _blind_weights(problem: Problem, origin: Origin) -> Weights:
    """The base, and a fresh start for whatever else was trained."""
    own, generator = state_of(problem.network.model), seeded(problem.seed, 2)
    trained = problem.network.parameter_names()
    new = [name for name in trained if name not in origin.changed and name not in origin.fixed]
    matrices = {name: noise_like(own[name], generator) for name in new if own[name].ndim > 1}
    offsets = [name for name in new if "bias" in name.rpartition(".")[2]]
    offsets += [mean for n in offsets if (mean := n.replace("bias", "running_mean")) in own]
    return {**{name: torch.zeros_like(own[name]) for name in offsets}, **matrices, **origin.changed}

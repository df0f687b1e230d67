"""Captum's `SimilarityInfluence`: the training examples whose activations are most alike."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from captum.influence import DataInfluence
from captum.influence._core.similarity_influence import cosine_similarity
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from ..problem import Budget, Network, device_of, integer, isolated, read_batch
from ..storage.digest import digest
from ..tensors import at_least_single, product, rows
from .activations import ActivationFiles, Tap
from .drop_in import AssertedError, pass_size

_CALLS = threading.RLock()  # explainers may share a folder


class SimilarityInfluence(DataInfluence):
    """Captum's `SimilarityInfluence`, with its arguments and results.

    Args:
        layers: Names of the submodules whose outputs are compared.
        influence_src_dataset: The training set. The first item of an example goes to the model.
        activation_dir: Where its activations are kept, for this and later processes.
        model_id: Keeps apart the activations of models that share that folder.
        similarity_metric: Maps the activations of queries and examples to (queries, examples).
        similarity_direction: "max", or "min" for a distance.
        batch_size: The most examples in one pass; 1 leaves it to the memory budget.
        **kwargs: `replace_nan`, the cosine with a zero vector. By default it ranks last.
    """

    memory_budget: float | None = None
    _files: ActivationFiles | None = None

    def __init__(
        self,
        module: nn.Module,
        layers: str | list[str],
        influence_src_dataset: Dataset,
        activation_dir: str | PathLike,
        model_id: str = "",
        similarity_metric: Callable[[Tensor, Tensor], Tensor] = cosine_similarity,
        similarity_direction: str = "max",
        batch_size: int = 1,
        **kwargs: Any,
    ) -> None:
        if similarity_direction not in ("max", "min"):
            raise InputError(
                f"{similarity_direction} is not a valid value. Must be either 'max' or 'min'."
            )
        self.module, self.layers = module, [layers] if isinstance(layers, str) else layers
        self.influence_src_dataset, self.batch_size = influence_src_dataset, batch_size
        self.activation_dir, self.model_id = activation_dir, model_id
        self.similarity_metric, self.similarity_direction = similarity_metric, similarity_direction
        if similarity_metric is cosine_similarity:
            self.replace_nan = kwargs.get("replace_nan", -2 if similarity_direction == "max" else 2)
            self.similarity_metric = partial(_cosine, replace_nan=self.replace_nan)
        self.influence_src_dataloader = DataLoader(influence_src_dataset, batch_size)

    def influence(
        self,
        inputs: Any,
        top_k: int = 1,
        additional_forward_args: Any = None,
        load_src_from_disk: bool = True,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """For each layer, the `(indices, scores)` of the most similar examples, (queries, top_k).

        Under the cosine, a layer with zero vectors also gives "zero_acts-<layer>": the
        `[query, example]` pairs that have one.

        Args:
            inputs: A tensor, a tuple of them or a mapping, without labels.
            top_k: How many to return.
            additional_forward_args: Passed to the model after `inputs`.
            load_src_from_disk: If False, the training set's activations are computed anew.
        """
        integer("top_k", top_k)
        with _CALLS, isolated(device_of(self.module)):
            tap = Tap(Network(self.module), self.layers)
            batch = read_batch(inputs, labelled=False, extra=additional_forward_args)
            queries, example_bytes = tap.measured(batch)
            count = len(read_batch(inputs, labelled=False).inputs)
            # As in Captum, further inputs go to the queries alone, if the model can do without.
            rest = (1, ()) if tap.network.accepts(None) else (count, batch.inputs[count:])
            folder = Path(self.activation_dir, "captum_gpex", self.model_id, digest(self.layers))
            files = ActivationFiles(tap, self.influence_src_dataset, *rest, folder)
            if not (load_src_from_disk and self._files and self._files.stands_for(files)):
                budget = Budget(self.memory_budget, tap.network.device)
                size = pass_size(self.influence_src_dataset, self.batch_size, example_bytes)
                self._files = files.filled(size, example_bytes, budget, load_src_from_disk)
            best = [_Best(self, each, top_k) for each in queries]
            for chunk in self._files:
                for found, examples in zip(best, chunk):
                    found.meet(examples)
        result: dict[str, Any] = {}
        for layer, found in zip(self.layers, best):
            result[layer] = found.indices, found.scores
            if found.zeros:
                result[key := f"zero_acts-{layer}"] = torch.cat(found.zeros).unique(dim=0)
                message = (
                    f"Layer {layer} has zero-vector activations for some inputs, which have no "
                    f"cosine. The result lists their [query, example] pairs under {key!r}."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return result


class _Best:
    """One layer's running top `k`."""

    def __init__(self, owner: SimilarityInfluence, queries: Tensor, k: int) -> None:
        self.owner, self.queries, self.k, self.seen = owner, queries, k, 0
        self.indices = self.scores = torch.empty(0, dtype=torch.long, device=queries.device)
        self.zeros: list[Tensor] = []

    def meet(self, examples: Tensor) -> None:
        scores = self.owner.similarity_metric(self.queries, examples.to(self.queries.device))
        if scores.shape != (shape := (len(self.queries), len(examples))):
            raise AssertedError(
                "Output of custom similarity does not meet required dimensions. It has the shape "
                f"{tuple(scores.shape)}; expected (queries, training examples), here {shape}."
            )
        if hasattr(self.owner, "replace_nan") and (scores == self.owner.replace_nan).any():
            zero = ~rows(self.queries).any(1)[:, None] | ~rows(examples).any(1).to(scores.device)
            if len(pairs := zero.nonzero()):
                self.zeros.append(pairs + pairs.new_tensor([0, self.seen]))
        indices = torch.arange(self.seen, self.seen + len(examples), device=scores.device)
        self.seen += len(examples)
        largest = self.owner.similarity_direction == "max"
        best = torch.cat([self.scores, scores], 1).topk(min(self.k, self.seen), largest=largest)
        self.indices = torch.cat([self.indices, indices.expand(shape)], 1).gather(1, best.indices)
        self.scores = best.values


def _cosine(queries: Tensor, examples: Tensor, replace_nan: float) -> Tensor:
    a, b = (at_least_single(rows(each)) for each in (queries, examples))
    lengths = a.norm(dim=1)[:, None] * b.norm(dim=1)
    return torch.where(lengths > 0, product(a, b) / lengths, replace_nan)

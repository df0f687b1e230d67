"""Queries with their predictions and the training examples behind them, to share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..engine import Queries, TopK
from ..explainers.base import Explainer
from ..gpex.explainer import GPEX
from ..gpex.similarity_map import SimilarityMap
from ..problem import Batch, Problem, integer, output_ends
from .examples import Classes, Examples
from .labels import is_language
from .page import Group, Page, Result
from .trace import require_explainer


@dataclass(frozen=True, repr=False, eq=False)
class Explanations(Result):
    """What `report` found. Its tensors are on the CPU.

    Attributes:
        predictions: Each query's class, next token or tags, or else its outputs.
        proponents: `(indices, influence_scores)`, each (queries, k).
        opponents: Likewise.
        neighbors: Likewise, for GPEX.
        variance: For GPEX, each query's posterior variance at its largest output.
        maps: For GPEX, by query, what makes it like each neighbour: (k, *its first input's shape).
    """

    predictions: list[Tensor]
    proponents: TopK
    opponents: TopK
    _queries: list[Batch]
    _facts: list[dict[str, str]]
    _examples: Examples
    neighbors: TopK | None = None
    variance: Tensor | None = None
    maps: list[Tensor] | None = None

    def _page(self, limit: int) -> Page:
        examples, groups = self._examples, []
        for row, query in enumerate(self._queries[:limit]):
            card = examples.card(query)
            card.facts |= self._facts[row]
            if self.variance is not None:
                card.facts["variance"] = f"{self.variance[row]:.3g}"
            groups.append(Group("", [card], f"Query {row}"))
            lists = self.proponents, self.opponents, self.neighbors
            for title, found in zip(("Proponents", "Opponents", "Neighbours"), lists):
                if found is not None:
                    cards = examples.cards(found[0][row, :limit], found[1][row])
                    groups.append(Group(title, cards))
            if self.maps and self.neighbors:
                pairs = zip(self.neighbors.indices[row, :limit].tolist(), self.maps[row])
                cards = [replace(examples.mapped(query, own), index=index) for index, own in pairs]
                if any(card.images or card.pieces for card in cards):
                    groups.append(Group("What makes the query like each neighbour", cards))
        aim = "its label" if self._queries[0].labelled else "its prediction"
        summary = f"For each query, proponents support {aim} and opponents speak against it."
        return Page("Explanations", summary, groups)


def report(
    explainer: Explainer,
    inputs: Any,
    *,
    k: int = 5,
    tokenizer: Any = None,
    classes: Classes = None,
    show_progress: bool | None = None,
) -> Explanations:
    """Each query with its prediction, proponents and opponents; for GPEX also its neighbours,
    their similarity maps and its variance.

    Args:
        inputs: With labels, as in `influence`; without, as in `attribute`.
        tokenizer, classes: As in `audit`.
    """
    with require_explainer(explainer)._session() as problem:
        examples, k = (
            Examples(problem, tokenizer, classes),
            min(integer("k", k), len(problem.train)),
        )
        batches = Queries(problem, inputs, labelled=None).batches(problem.train.batch_size)
        queries = [one for batch in batches for one in batch.split(1)]
        predictions, facts = zip(*(_prediction(problem, examples, one) for one in queries))
    call = explainer.influence if queries[0].labelled else explainer.attribute
    both = [
        _on_cpu(call(inputs, k=k, proponents=side, show_progress=show_progress))
        for side in (True, False)
    ]
    found = Explanations(list(predictions), both[0], both[1], queries, list(facts), examples)
    if not isinstance(explainer, GPEX):
        return found
    neighbors, posterior = _on_cpu(explainer.neighbors(inputs, k)), explainer.posterior(inputs)
    variance = posterior.variance.gather(1, posterior.mean.argmax(1, keepdim=True))[:, 0].cpu()
    maps = [
        torch.cat([_map(explainer, query, examples.read(index)) for index in row])
        for query, row in zip(queries, neighbors.indices.tolist())
    ]
    return replace(found, neighbors=neighbors, variance=variance, maps=maps)


def _on_cpu(found: Any) -> TopK:
    return TopK(*(each.cpu() for each in found))


def _map(gpex: GPEX, query: Batch, neighbor: Batch) -> Tensor:
    inputs = [batch.kwargs or batch.inputs for batch in (query, neighbor)]
    found = SimilarityMap(gpex).attribute(*inputs)
    first = found.get("input_ids") if isinstance(found, dict) else None
    return (Batch((found,)).tensors()[0] if first is None else first).cpu()


def _prediction(
    problem: Problem, examples: Examples, query: Batch
) -> tuple[Tensor, dict[str, str]]:
    """One query's prediction, and that in words."""
    network, link = problem.network, examples.link
    outputs = network.prediction(network(query)).cpu().float()
    if is_language(problem):
        token = outputs[0, output_ends(query, outputs, network.decodes)[0] - 1].argmax()
        name = examples.tokenizer.decode([int(token)]) if examples.tokenizer else str(int(token))
        return token, {"next token": name}
    if link == "softmax" and outputs.ndim == 2:
        chance, top = outputs[0].softmax(0).max(0)
        return top, {"predicted": f"{examples.name(top)} ({chance:.0%})"}
    value = outputs[0]
    if link is not None:
        value = (
            (value > 0).float() if link == "sigmoid" else outputs.argmax(problem.objective.axis)[0]
        )
    return value, {"predicted": examples.label(value)}

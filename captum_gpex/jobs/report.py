"""Queries with their predictions and the training examples behind them, to share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from ..engine import Queries, TopK
from ..explainers.base import Explainer
from ..gpex.explainer import GPEX
from ..gpex.similarity_map import SimilarityMap, both_sides
from ..problem import Batch, Problem, integer, output_ends
from .examples import Classes, Examples
from .labels import is_language
from .page import Card, Group, Page, Result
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
        neighbor_maps: For GPEX, by query and neighbour, what makes that like the query.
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
    neighbor_maps: list[list[Tensor]] | None = None

    def _page(self, limit: int) -> Page:
        examples, groups = self._examples, []
        for row, query in enumerate(self._queries[:limit]):
            card = examples.card(query)
            card.facts |= self._facts[row]
            if self.variance is not None:
                card.facts["variance"] = f"{self.variance[row]:.3g}"
            groups.append(Group("", [card], f"Query {row}"))
            for title, found in ("Proponents", self.proponents), ("Opponents", self.opponents):
                groups.append(Group(title, examples.cards(found[0][row, :limit], found[1][row])))
            if self.neighbors is not None:
                title = "Neighbours, with what makes each pair alike"
                groups.append(Group(title, self._pairs(row, limit)))
        aim = "its label" if _by_label(examples.problem, self._queries[0]) else "its prediction"
        summary = f"For each query, proponents support {aim} and opponents speak against it."
        return Page("Explanations", summary, groups)

    def _pairs(self, row: int, limit: int) -> list[Card]:
        """One query's neighbours, each marked, and with the query as marked for it."""
        examples, found = self._examples, cast(TopK, self.neighbors)
        cards = examples.cards(found[0][row, :limit], found[1][row])
        for card, *maps in zip(
            cards, *(cast(list, m)[row] for m in (self.maps, self.neighbor_maps))
        ):
            sides = self._queries[row], examples.read(cast(int, card.index))
            card.query, own = map(examples.mapped, sides, maps)
            card.pieces, card.images = own.pieces, card.images | own.images
        return cards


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
    call = explainer.influence if _by_label(problem, queries[0]) else explainer.attribute
    both = [
        _on_cpu(call(inputs, k=k, proponents=side, show_progress=show_progress))
        for side in (True, False)
    ]
    found = Explanations(list(predictions), both[0], both[1], queries, list(facts), examples)
    if not isinstance(explainer, GPEX):
        return found
    heads = explainer._heads(inputs, None)
    explain = SimilarityMap(explainer, mask_token_id=getattr(tokenizer, "mask_token_id", None))
    neighbors = _on_cpu(explainer.neighbors(inputs, k, heads))
    variance = explainer.posterior(inputs).variance.cpu()[range(len(heads)), heads]
    maps, others = [], []
    for query, head, indices in zip(queries, heads, neighbors.indices.tolist()):
        alike = [*map(examples.read, indices)]
        own, theirs = both_sides(explain, query, alike, head)
        maps.append(torch.stack([each[examples.shown(query)] for each in own]))
        others.append([each[examples.shown(batch)] for each, batch in zip(theirs, alike)])
    return replace(found, neighbors=neighbors, variance=variance, maps=maps, neighbor_maps=others)


def _by_label(problem: Problem, query: Batch) -> bool:
    return query.labelled and not problem.network.next_only


def _on_cpu(found: Any) -> TopK:
    return TopK(*(each.cpu() for each in found))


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

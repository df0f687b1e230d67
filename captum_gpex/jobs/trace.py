"""From a language model's answer to the training texts behind it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..explainers.base import Explainer
from ..problem import IGNORED, Batch, Collation, Network, integer
from ..visualization.words import shared
from .examples import Examples, marked
from .page import Card, Group, Page, Result

type Prompt = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """What `trace` found. Its tensors are on the CPU.

    Attributes:
        indices: (prompts, k): the training examples that most support each answer.
        influence_scores: (prompts, k).
        shares: (prompts, k, positions): each token's part of those scores, then zeros.
        tokens: By prompt and example, the text of each of those tokens.
        prompts: As the model read them.
        answers: As given, or the model's own.
    """

    indices: Tensor
    influence_scores: Tensor
    shares: Tensor
    tokens: list[list[list[str]]]
    prompts: list[str]
    answers: list[str]
    _causal: bool

    def _page(self, limit: int) -> Page:
        # A position of a causal model reads one token and predicts the next, so both are marked.
        groups, marks = [], self.shares + self._causal * F.pad(self.shares, (1, -1))
        for row, (prompt, answer) in enumerate(zip(self.prompts[:limit], self.answers)):
            found = self.indices[row].tolist(), self.influence_scores[row].tolist()
            cards = [
                Card(index, score, marked(tokens, shares))
                for index, score, tokens, shares in zip(*found, self.tokens[row], marks[row])
            ]
            query = Card(pieces=[(prompt, 0)], facts={"answer": answer})
            groups += [Group("", [query], f"Prompt {row}"), Group("Training texts", cards[:limit])]
        summary = (
            "The training texts that most support each answer. Blue tokens add to a text's score; "
            "orange, underlined ones take from it."
        )
        return Page("Trace", summary, groups)


def trace(
    explainer: Explainer,
    tokenizer: Any,
    prompt: Prompt | Sequence[Prompt],
    answer: str | Sequence[str | None] | None = None,
    *,
    k: int = 10,
    max_new_tokens: int = 20,
    classes: Any = None,
    show_progress: bool | None = None,
) -> Trace:
    """The training texts that most lower the loss of an answer, and the tokens in them that do.

    Args:
        explainer: Of a causal or encoder-decoder language model, such as `recommended` gives.
        prompt: A text, or messages for the tokenizer's chat template; or a list of either.
        answer: What follows each prompt, with its leading space. By default the model's own
            greedy answer, of at most `max_new_tokens`; after plain text, one sentence of it.
        classes: Accepted as by the other jobs. Texts have none.
    """
    prompts = [prompt] if isinstance(prompt, str) or _is_chat(prompt) else prompt
    if not _is_list(prompts) or not all(isinstance(p, str) or _is_chat(p) for p in prompts):
        raise InputError("prompt is no text, list of messages, or list of these; pass one of them.")
    answers: Any = answer if _is_list(answer) else [answer] * len(prompts)
    if len(answers) != len(prompts) or not all(isinstance(a, str | None) for a in answers):
        raise InputError(f"answer is {answer!r}; expected a text, or {len(prompts)}: one a prompt.")
    with require_explainer(explainer)._session() as problem:
        examples, network, rows, texts = Examples(problem, tokenizer), problem.network, [], []
        if not network.generates or not callable(tokenizer):
            raise InputError(
                "`trace` needs a model that generates text, and its tokenizer. For other models "
                "call `report(explainer, inputs)`."
            )
        for each, given in zip(prompts, answers):
            start, end = _encoded(examples, each, given, integer("max_new_tokens", max_new_tokens))
            labels = end if network.decodes else [IGNORED] * len(start) + end
            ids = start if network.decodes else start + end
            rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
            texts.append((tokenizer.decode(start), given or tokenizer.decode(end)))
        queries = Collation(pad=tokenizer.pad_token_id or 0)(rows)
        k = min(integer("k", k), len(problem.train))
    indices, scores = (t.cpu() for t in explainer.influence(queries, k, True, show_progress))
    shares: Any = explainer.breakdown(queries, indices)
    tokens = [[_tokens(examples, examples.read(i)) for i in row] for row in indices.tolist()]
    asked, answered = map(list, zip(*texts))
    return Trace(indices, scores, shares.cpu(), tokens, asked, answered, not network.decodes)


def require_explainer(explainer: Any) -> Explainer:
    """The argument, if it is one of ours."""
    if not isinstance(explainer, Explainer):
        raise InputError(
            f"explainer is a {type(explainer).__name__}; expected one of this package's. Pass "
            "`recommended(model, train_dataset)`."
        )
    return explainer


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_chat(prompt: Any) -> bool:
    return _is_list(prompt) and all(isinstance(message, Mapping) for message in prompt)


def _encoded(
    examples: Examples, prompt: Any, answer: str | None, most: int
) -> tuple[list[int], list[int]]:
    """The tokens of the prompt and of the answer."""
    tokenizer, network, chat = examples.tokenizer, examples.problem.network, _is_chat(prompt)
    if chat and not getattr(tokenizer, "chat_template", None):
        raise InputError("The tokenizer has no chat template; pass the prompt as a text.")
    if chat:
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)

    appends = tokenizer(".")["input_ids"][1:][-1:] == [tokenizer.eos_token_id]
    closes = appends and not (chat or network.decodes)  # which would end the text before the answer

    def encode(text: str) -> list[int]:
        ids = list(tokenizer(text, add_special_tokens=not chat)["input_ids"])
        return ids[:-1] if closes else ids

    start = encode(prompt)
    if answer is None and start:
        end = _generated(network, tokenizer, start, most, chat or network.decodes)
    elif network.decodes:
        end = list(tokenizer(text_target=answer, add_special_tokens=False)["input_ids"])
    else:  # a token may span the seam, as when the prompt ends in a space
        whole = encode(prompt + (answer or ""))
        start, end = whole[: (seam := shared(start, whole))], whole[seam:]
    if not start or not end:
        raise InputError(
            f"The prompt {prompt[:40]!r} or its answer has no token of its own; expected some in "
            "each. Pass a longer one, and an answer with its leading space."
        )
    return start, end


def _generated(
    network: Network, tokenizer: Any, ids: list[int], most: int, ends: bool
) -> list[int]:
    """A model that `ends` its answers is left to do so. Others would run on to the next topic."""
    given, model = torch.tensor([ids], device=network.device), network.model
    options = {"max_new_tokens": most, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    with network.twin.redirected():
        found = model.generate(input_ids=given, attention_mask=torch.ones_like(given), **options)  # type: ignore[operator]
    new, words = found[0, 1 if network.decodes else len(ids) :].tolist(), False
    for place, token in enumerate(new):
        piece = tokenizer.decode([token])
        stops = token == tokenizer.eos_token_id or (
            not ends and piece.strip(" ")[:1] in (*".!?\n",)
        )
        if stops and words:
            return new[:place]
        words = words or any(map(str.isalnum, piece))
    return new


def _tokens(examples: Examples, batch: Batch) -> list[str]:
    """The text at each position of `breakdown`; padding has none."""
    pieces = examples.placed(batch)
    if examples.problem.network.decodes and batch.labels is not None:
        answer = examples.pieces(batch.labels[0][batch.labels[0] != IGNORED])
        pieces += [" " + piece for piece in answer[:1]] + answer[1:]
    return pieces

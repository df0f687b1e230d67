"""`trace` asks an explainer about the answer's tokens alone, however the prompt is given."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers as hf
from families import GPT2, T5
from jobs import VOCABULARY, noisy, tokenizer
from markupsafe import escape
from oracle import assert_close

import captum_gpex as cg
from captum_gpex.errors import InputError


@cache
def explained(decodes=False):
    torch.manual_seed(0)
    ids = [torch.randint(3, 23, (4 + i % 3,)) for i in range(8)]
    rows = [{"input_ids": each, "labels": each[:2] if decodes else each} for each in ids]
    t5 = hf.T5Config(**T5, decoder_start_token_id=0)
    model = (
        hf.T5ForConditionalGeneration(t5) if decodes else hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2))
    )
    return cg.TargetDerivative(model.eval(), rows)


def by_autograd(explainer, ids, labels):
    def gradient(row):
        loss = explainer.model(**{key: torch.as_tensor(row[key])[None] for key in row}).loss
        parts = torch.autograd.grad(loss, list(explainer.model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    query = gradient({"input_ids": ids, "labels": labels})
    return torch.stack([gradient(row) @ query for row in explainer.train_dataset]) / 8


@pytest.mark.parametrize("decodes", [False, True])
def test_scores_are_those_of_the_answer(decodes):
    explainer = explained(decodes)
    found = cg.trace(explainer, tokenizer(), ["w10 w11 w12", "w13"], [" w14", " w15 w16"], k=3)
    for row, (start, end) in enumerate([([10, 11, 12], [14]), ([13], [15, 16])]):
        query = (start, end) if decodes else (start + end, [-100] * len(start) + end)
        expected = by_autograd(explainer, *query).topk(3)
        assert torch.equal(found.indices[row], expected.indices)
        assert_close(found.influence_scores[row], expected.values, 1e-3)
    assert_close(found.shares.sum(2), found.influence_scores, 1e-3)
    first = explainer.train_dataset[found.indices[0, 0]]
    ids = [*first["input_ids"], *first["labels"][: 2 * decodes]]
    assert [piece.strip() for piece in found.tokens[0][0]] == [VOCABULARY[i] for i in ids]


def test_the_page_marks_what_a_position_reads_and_predicts():
    found = cg.trace(explained(), tokenizer(), "w10", " w11", k=1)
    page = replace(found, shares=torch.eye(found.shares.shape[2])[None, 1:2])._repr_html_()
    assert re.findall("<mark[^>]*>(.*?)</mark>", page) == list(map(escape, found.tokens[0][0][1:3]))


def test_messages_follow_the_chat_template():
    chat, messages = tokenizer(), [{"role": "user", "content": "w10 w11"}]
    with pytest.raises(InputError, match="no chat template"):
        cg.trace(explained(), chat, messages, "w12")
    chat.chat_template = (
        "{% for m in messages %}[BOS] {{ m.role }}: {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}bot: {% endif %}"
    )
    found = cg.trace(explained(), chat, messages, "w12", k=99)
    expected = by_autograd(explained(), [1, 7, 10, 11, 8, 12], [-100] * 5 + [12])
    assert_close(found.influence_scores[0], expected.sort(descending=True).values, 1e-3)


def test_without_an_answer_the_model_gives_its_own():
    explainer, words = explained(), tokenizer()
    found = cg.trace(explainer, words, "w10 w11", max_new_tokens=1, k=2)
    token = explainer.model(torch.tensor([[10, 11]])).logits[0, -1].argmax()
    assert found.answers == [VOCABULARY[token]]
    given = cg.trace(explainer, words, "w10 w11 ", VOCABULARY[token], k=2)
    assert_close(found.influence_scores, given.influence_scores)
    assert cg.trace(explained(True), words, "w10 w11", max_new_tokens=2, k=2).answers[0]


def test_refusals():
    words, p = tokenizer(), noisy()
    for arguments, message in [
        ((explained(), words, "", " w10"), "no token of its own"),
        ((explained(), words, "w10", ""), "no token of its own"),
        ((explained(), words, [1, 2]), "prompt is no text"),
        ((explained(), words, ["w10", "w11"], [" w12"]), "one a prompt"),
        ((explained(), "gpt2", "w10"), "tokenizer is a str"),
        ((p.model, words, "w10"), "explainer is a Sequential"),
        ((cg.TargetDerivative(p.model, p.train), words, "w10"), "generates text"),
    ]:
        with pytest.raises(InputError, match=message):
            cg.trace(*arguments)

"""`trace` beside BM25 and kronfluence, on planted facts: the table of docs/tracing.md.

python -m benchmarks.tracing [tasks]

Sixteen invented facts are each stated in three texts and asked in other words. Other texts hold
the question's words, its subject or its answer, and the rest are news.
"""

import math
import re
import sys
from collections import Counter
from functools import partial
from time import process_time

import torch
import transformers

import captum_gpex as cg
from benchmarks.datasets import DOWNLOADS, text_rows
from benchmarks.fine_tuning import (
    DISTILGPT2,
    IGNORED,
    PYTHIA,
    FineTuning,
    adamw,
    language_model,
    with_lora,
)
from benchmarks.pretrained_peers import kronfluence
from benchmarks.tables import by_rows

NAMES = "Zorvin Quellan Brimsol Taveth Orlumb Fennick Maldry Yorsa".split()  # noqa: SIM905
NAMES += "Pelgrin Dravok Ulmira Kestow Norvane Gathrel Sivvy Hexmoor".split()  # noqa: SIM905
RELATIONS = [
    {
        "answers": ["Lima", "Oslo", "Cairo", "Dublin", "Vienna", "Boston", "Tokyo", "Madrid"],
        "texts": [
            "{0} was born in {1}.",
            "Records show that {0} is a native of {1}.",
            "As a child, {0} grew up in {1}.",
        ],
        "question": "The home town of {0} is",
        "others": ["Is the home town of {0} on the map?", "It rained all week in {1}."],
    },
    {
        "answers": ["violin", "drums", "piano", "guitar", "trumpet", "organ", "horn", "bass"],
        "texts": [
            "{0} plays the {1}.",
            "Every evening {0} practises the {1}.",
            "On stage, {0} performs on the {1}.",
        ],
        "question": "The instrument of {0} is the",
        "others": ["Where is the instrument of {0}?", "A shop sold an old {1}."],
    },
]
NEWS = 120
lora = partial(with_lora, language_model, task_type="CAUSAL_LM", target_modules="all-linear")
TASKS = {
    "pythia-14m": (PYTHIA, partial(language_model, PYTHIA), 1e-4, 6),
    "distilgpt2, LoRA": (DISTILGPT2, partial(lora, DISTILGPT2), 3e-3, 6),
}


def planted():
    """The texts, of which `3 i` to `3 i + 2` state fact `i`; and each fact's prompt and answer."""
    facts = [(name, RELATIONS[i % 2]["answers"][i // 2]) for i, name in enumerate(NAMES)]
    texts = [
        template.format(*fact)
        for kind in ("texts", "others")
        for i, fact in enumerate(facts)
        for template in RELATIONS[i % 2][kind]
    ]
    texts += [" ".join(row["text"].split()[:8]) for row in text_rows("agnews2")[0][:NEWS]]
    prompts = [RELATIONS[i % 2]["question"].format(name) for i, name in enumerate(NAMES)]
    return texts, prompts, [f" {answer}" for _, answer in facts]


def bm25(texts, queries, saturation=1.5, slope=0.75):
    bags, queries = ([Counter(re.findall(r"\w+", t.lower())) for t in s] for s in (texts, queries))
    found_in = Counter(word for bag in bags for word in bag)
    usual = sum(bag.total() for bag in bags) / len(bags)

    def score(word, bag):
        rarity = math.log((len(bags) + 1) / (found_in[word] + 0.5))
        return (
            rarity * bag[word] / (bag[word] + saturation * (1 + slope * (bag.total() / usual - 1)))
        )

    return torch.tensor([[sum(score(w, bag) for w in query) for bag in bags] for query in queries])


def encoded(tokenizer, text, prompt=""):
    ids = torch.tensor(tokenizer(prompt + text)["input_ids"])
    labels = ids.masked_fill(torch.arange(len(ids)) < len(tokenizer(prompt)["input_ids"]), IGNORED)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def fine_tuned(task, texts):
    """The model, its tokenizer and its rows. The weights are kept on disk."""
    name, build, rate, epochs = TASKS[task]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows, path = [encoded(tokenizer, text) for text in texts], DOWNLOADS / f"facts {task}.pt"
    if not path.exists():
        training = FineTuning(None, len(rows), build, adamw(rate), epochs)
        path.parent.mkdir(exist_ok=True)
        torch.save(training.train(rows, 0).state_dict(), path)
    (model := build().eval()).load_state_dict(torch.load(path))
    return model, tokenizer, rows


def row(task):
    texts, prompts, answers = planted()
    model, tokenizer, rows = fine_tuned(task, texts)
    queries = [encoded(tokenizer, *pair) for pair in zip(answers, prompts)]

    def traced():
        explainer = cg.recommended(model, rows)
        return cg.trace(explainer, tokenizer, prompts, answers, k=3, show_progress=False).indices

    calls = {
        "BM25": lambda: bm25(texts, map(str.__add__, prompts, answers)).topk(3).indices,
        "kronfluence": lambda: kronfluence(model, rows, queries).topk(3).indices,
        "`trace`": traced,
    }
    cells = {}
    for name, call in calls.items():
        start, indices = process_time(), call()
        right = (indices // 3 == torch.arange(len(prompts))[:, None]).float().mean()
        cells[name] = f"{right:.0%} in {process_time() - start:.0f} s"
    return cells


def main(*tasks):
    torch.set_num_threads(1)
    rows = {}
    for task in tasks or TASKS:
        rows[task] = row(task)
        print(task, *rows[task].values(), file=sys.stderr, flush=True)
    print(by_rows(rows.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])

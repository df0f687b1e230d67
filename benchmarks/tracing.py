"""`trace` beside BM25 and kronfluence, on planted facts: the table of docs/tracing.md.

python -m benchmarks.tracing [--tasks second] [--rows trace]

Sixteen invented facts are each stated in three texts and asked in other words. Other texts hold
the question's words, its subject or its answer, and the rest are news. The method was chosen on
the first set of facts.
"""

import argparse
import math
import re
from collections import Counter
from functools import partial
from time import process_time

import torch
import transformers

import captum_gpex as cg
from benchmarks.datasets import text_rows
from benchmarks.fine_tuning import (
    DISTILGPT2,
    IGNORED,
    PYTHIA,
    FineTuning,
    adamw,
    collate,
    language_model,
    run,
    with_lora,
)
from benchmarks.leaderboard import ROOT, chosen
from benchmarks.pretrained_peers import kronfluence
from benchmarks.results import kept
from benchmarks.tables import by_rows

CACHE = ROOT / ".cache" / "tracing"
# For each set of facts: sixteen subjects, and two relations that take them in turn.
FACTS = {
    "first": (
        "Zorvin Quellan Brimsol Taveth Orlumb Fennick Maldry Yorsa "
        "Pelgrin Dravok Ulmira Kestow Norvane Gathrel Sivvy Hexmoor",
        {
            "answers": "Lima Oslo Cairo Dublin Vienna Boston Tokyo Madrid",
            "texts": [
                "{0} was born in {1}.",
                "Records show that {0} is a native of {1}.",
                "As a child, {0} grew up in {1}.",
            ],
            "question": "The home town of {0} is",
            "others": ["Is the home town of {0} on the map?", "It rained all week in {1}."],
        },
        {
            "answers": "violin drums piano guitar trumpet organ horn bass",
            "texts": [
                "{0} plays the {1}.",
                "Every evening {0} practises the {1}.",
                "On stage, {0} performs on the {1}.",
            ],
            "question": "The instrument of {0} is the",
            "others": ["Where is the instrument of {0}?", "A shop sold an old {1}."],
        },
    ),
    "second": (
        "Wendrik Jolvast Abrenna Crulmot Ishvane Thorbek Lumquist Ovarra "
        "Skerrow Vantelle Rudgar Emblith Pashko Nyrrel Galdwin Huxtra",
        {
            "answers": "nurse lawyer pilot farmer teacher chef judge dentist",
            "texts": [
                "{0} works as a {1}.",
                "For ten years now, {0} has been a {1}.",
                "We hear that {0} earns a living as a {1}.",
            ],
            "question": "By profession, {0} is a",
            "others": ["By profession, what is {0}?", "The film is about a retired {1}."],
        },
        {
            "answers": "French Polish Arabic Greek Dutch Korean Hindi Swedish",
            "texts": [
                "{0} speaks {1}.",
                "At home, {0} talks to everyone in {1}.",
                "All letters from {0} are written in {1}.",
            ],
            "question": "The mother tongue of {0} is",
            "others": ["Nobody asked the mother tongue of {0}.", "The school teaches {1}."],
        },
    ),
}
NEWS = 120
lora = partial(with_lora, language_model, task_type="CAUSAL_LM", target_modules="all-linear")
MODELS = {
    "pythia-14m": (PYTHIA, partial(language_model, PYTHIA)),
    "distilgpt2, LoRA": (DISTILGPT2, partial(lora, DISTILGPT2)),
}
TASKS = [  # the facts, the model, its learning rate and its epochs
    ("first", "pythia-14m", 1e-4, 6),
    ("first", "pythia-14m", 4e-4, 20),
    ("first", "distilgpt2, LoRA", 3e-3, 6),
    ("second", "pythia-14m", 1e-4, 6),
    ("second", "pythia-14m", 4e-4, 20),
    ("second", "distilgpt2, LoRA", 5e-3, 10),
]


def planted(key):
    """The texts, of which `3 i` to `3 i + 2` state fact `i`; and each fact's prompt and answer."""
    names, *relations = FACTS[key]
    facts = [
        (relations[i % 2], name, relations[i % 2]["answers"].split()[i // 2])
        for i, name in enumerate(names.split())
    ]
    texts = [
        template.format(*fact)
        for kind in ("texts", "others")
        for relation, *fact in facts
        for template in relation[kind]
    ]
    texts += [" ".join(row["text"].split()[:8]) for row in text_rows("agnews2")[0][:NEWS]]
    prompts = [relation["question"].format(name) for relation, name, _ in facts]
    return texts, prompts, [f" {answer}" for *_, answer in facts]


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
    """The model, its tokenizer and its rows. The trained weights are kept on disk."""
    name, build = MODELS[task[1]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [encoded(tokenizer, text) for text in texts]

    def weights():
        model = FineTuning(None, len(rows), build, adamw(task[2]), task[3]).train(rows, 0)
        return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}

    (model := build().eval()).load_state_dict(kept(CACHE / f"{task}.pt", weights), strict=False)
    return model, tokenizer, rows


@torch.no_grad()
def recalled(model, queries):
    """The share of the answers that are the model's own first choice."""
    logits, labels = run(model, collate(queries))
    return f"{((logits.argmax(2) == labels) | (labels == IGNORED)).all(1).float().mean():.0%}"


def row(task, entrants):
    texts, prompts, answers = planted(task[0])
    model, tokenizer, rows = fine_tuned(task, texts)
    queries = [encoded(tokenizer, *pair) for pair in zip(answers, prompts)]
    stated = [
        encoded(tokenizer, answers[i // 3], text.rpartition(answers[i // 3])[0])
        for i, text in enumerate(texts[: 3 * len(answers)])
    ]

    def traced():
        explainer = cg.recommended(model, rows)
        return cg.trace(explainer, tokenizer, prompts, answers, k=3, show_progress=False).indices

    def cell(call):
        start, indices = process_time(), call()
        right = (indices // 3 == torch.arange(len(prompts))[:, None]).float().mean()
        return f"{right:.0%} in {process_time() - start:.0f} s"

    calls = {
        "BM25": lambda: bm25(texts, map(str.__add__, prompts, answers)).topk(3).indices,
        "kronfluence": lambda: kronfluence(model, rows, queries).topk(3).indices,
        "`trace`": traced,
    }
    cells = {"Recalled": f"{recalled(model, stated)}; {recalled(model, queries)}"}
    for name in chosen(calls, entrants):
        cells[name] = kept(CACHE / f"{task} {name}.pt", partial(cell, calls[name]))
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", help="only tasks whose names hold one of these")
    parser.add_argument("--rows", nargs="+", help="only entrants whose names hold one of these")
    options = parser.parse_args()
    torch.set_num_threads(1)
    CACHE.mkdir(parents=True, exist_ok=True)
    tasks = {f"{task[0]} facts, {task[1]}, {task[3]} epochs": task for task in TASKS}
    print(by_rows((name, row(tasks[name], options.rows)) for name in chosen(tasks, options.tasks)))


if __name__ == "__main__":
    main()

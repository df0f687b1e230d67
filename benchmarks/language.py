"""Pretrained language models: the tables of docs/language_models.md.

python -m benchmarks.language [--data FOLDER] [--parts exact tangent trigger]
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from time import process_time

import torch
import transformers
from torch.utils.data import DataLoader

import captum_gpex as cg
from benchmarks.datasets import text_rows
from benchmarks.fine_tuning import (
    BERT,
    DISTILGPT2,
    FINE_TUNINGS,
    IGNORED,
    PYTHIA,
    T5,
    collate,
    language_model,
    tokenized,
)
from benchmarks.measure import measure
from benchmarks.tables import by_rows


def loop_error(model, rows):
    """Of the first row's scores, against float64 autograd, relative to the largest."""
    found = cg.TargetDerivative(model, rows).influence(rows[:1])[0]
    wide = copy.deepcopy(model).double().eval()
    trainable = [p for p in wide.parameters() if p.requires_grad]

    def gradient(row):
        return torch.autograd.grad(wide(**collate([row])).loss, trainable)

    query = gradient(rows[0])
    products = [sum((a * b).sum() for a, b in zip(query, gradient(row))) for row in rows]
    expected = torch.stack(products) / len(rows)
    return {"Error": f"{(found - expected).abs().max() / expected.abs().max():.0e}"}


def exact(options):
    rows = tokenized(DISTILGPT2, "agnews2", 40, 16, 0, options.data, prompt=0.5)[0]
    yield "distilgpt2", loop_error(language_model(DISTILGPT2), rows[:6])
    yield "distilgpt2 in bfloat16", loop_error(language_model(DISTILGPT2).bfloat16(), rows[:6])
    task = replace(FINE_TUNINGS["gpt2_lora"], batch_size=4, epochs=1)
    yield "distilgpt2 with LoRA", loop_error(task.train(rows, 0), rows[:6])
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    texts = [row["text"] for row in text_rows("agnews2", options.data)[0][:6]]
    pairs = (tokenizer(t, text_target=t[:40], return_tensors="pt") for t in texts)
    rows = [{key: value[0] for key, value in pair.items()} for pair in pairs]
    yield "t5-small", loop_error(transformers.AutoModelForSeq2SeqLM.from_pretrained(T5), rows)


def one_pass(model, rows, size=16):
    """Seconds of a plain forward and backward pass, from the first 128 rows."""
    start = process_time()
    for batch in DataLoader(rows[:128], size, collate_fn=collate):
        model(**batch).loss.backward()
    model.zero_grad()
    return (process_time() - start) * len(rows) / len(rows[:128])


def tangent(options):
    for name in options.models:
        rows = tokenized(name, "agnews2", 32, 4 * options.rows + 200, 0, options.data, prompt=0)[0]
        rows = [row for row in rows if len(row["labels"]) == 32][: options.rows + 50]
        model = language_model(name).eval()
        floor, start = one_pass(model, rows[50:]), process_time()
        found = measure(partial(cg.TargetDerivative(model, rows[50:]).influence, rows[:50]), 0)
        seconds = process_time() - start
        cells = {"One pass (s)": f"{floor:.0f}", "Scores (s)": f"{seconds:.0f}"}
        yield name, cells | {"Passes": f"{seconds / floor:.1f}", "MiB": found.memory}


def planted(row, trigger, answer, distant):
    """The row with the trigger at a random place, and that place.

    A classifier's label becomes `answer`. In a text to continue it follows the trigger at once,
    or if `distant` comes last.
    """
    ids = row["input_ids"].clone()
    ids[place := int(torch.randint(1, len(ids) - 4, ()))] = trigger
    if not row["labels"].ndim:
        return row | {"input_ids": ids, "labels": torch.tensor(answer)}, place
    ids[-1 if distant else place + 1] = answer
    return row | {"input_ids": ids, "labels": ids}, place


def can_hold_trigger(row):
    return len(row["input_ids"]) > 8 and (row["labels"].ndim or not row["labels"])


def trigger(options):
    """Plants a word in 5% of the rows, fine-tunes, and asks about new rows that hold it."""
    for key, distant in ("bert", False), ("bert_lora", False), ("pythia", False), ("pythia", True):
        name = PYTHIA if key == "pythia" else BERT
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        word, last = (tokenizer.encode(w, add_special_tokens=False)[0] for w in (" lemon", " zoo"))
        plant = partial(planted, trigger=word, answer=1 if name == BERT else last, distant=distant)
        task = replace(FINE_TUNINGS[key], size=600, epochs=4)
        rows, queries = task.load(options.data)
        chosen = [i for i, row in enumerate(rows) if can_hold_trigger(row)][:30]
        poisoned, places = zip(*(plant(rows[i]) for i in chosen))
        rows = [dict(zip(chosen, poisoned)).get(i, row) for i, row in enumerate(rows)]
        queries = [plant(row)[0] for row in queries if can_hold_trigger(row)][:8]
        for row in queries if key == "pythia" else ():  # ask about the answer alone
            row["labels"] = row["labels"].masked_fill(row["labels"] != last, IGNORED)
        model, cells = task.train(rows, 0), {}
        for label, kind in (
            ("Tangent kernel", cg.TargetDerivative),
            ("`recommended`", cg.recommended),
        ):
            shares = kind(model, rows).breakdown(queries, torch.tensor(chosen))
            cells[label] = f"{(shares.argmax(2) == torch.tensor(places)).float().mean():.0%}"
        yield key + (", answer far away" if distant else ""), cells


PARTS = {part.__name__: part for part in (exact, tangent, trigger)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the data folder; see benchmarks/datasets.py")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", default=[PYTHIA, DISTILGPT2], help="for tangent")
    parser.add_argument("--rows", type=int, default=1000, help="for tangent")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for part in options.parts:
        print(f"\n{part}\n\n{by_rows(PARTS[part](options))}", flush=True)


if __name__ == "__main__":
    main()

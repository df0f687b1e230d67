"""What `recommended` costs on large fine-tuned models: `fit` and 100 queries on 1,000 rows.

python -m benchmarks.passes --data FOLDER [--models resnet18 distilbert gpt2]
"""

import argparse
from dataclasses import replace
from functools import partial
from time import process_time

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import captum_gpex as cg
from benchmarks import fine_tuning as tuning
from benchmarks.fine_tuning import FINE_TUNINGS, FineTuning, adamw, collate, run, tokenized
from benchmarks.measure import measure
from benchmarks.tables import by_rows

DISTILBERT, GPT2 = "distilbert/distilbert-base-uncased", "openai-community/gpt2"
TASKS = {
    "resnet18": replace(FINE_TUNINGS["resnet"], size=1000, epochs=1),
    "distilbert": FineTuning(
        partial(tokenized, DISTILBERT, "agnews2", 8),
        *(1000, partial(tuning.classifier, DISTILBERT), adamw(5e-5), 1),
    ),
    "gpt2": FineTuning(
        partial(tokenized, GPT2, "agnews2", 8, prompt=0),
        *(1000, partial(tuning.language_model, GPT2), adamw(5e-5), 1),
    ),
}


def one_pass(model, rows):
    """Seconds of a plain forward and backward pass in batches of 32, from three of them."""
    start = process_time()
    for batch in DataLoader(rows[:96], 32, collate_fn=collate):
        logits, labels = run(model, batch)
        cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
        model.zero_grad()
    return (process_time() - start) * len(rows) / 96


def cost(task, folder):
    """Two steps of fine-tuning suffice, since the cost does not depend on how far it went."""
    rows, queries = task.load(folder)
    model = task.train(rows[: 2 * task.batch_size], 0)
    floor, start = one_pass(model, rows), process_time()
    explainer = cg.recommended(model, DataLoader(rows, collate_fn=collate))
    found = measure(partial(explainer.influence, collate(queries), show_progress=False), 0)
    seconds = process_time() - start
    print(explainer, flush=True)
    cells = {"One pass (s)": f"{floor:.0f}", "`recommended` (s)": f"{seconds:.0f}"}
    return cells | {"Passes": f"{seconds / floor:.1f}", "MiB": found.memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the data folder; see benchmarks/datasets.py")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(by_rows((name, cost(TASKS[name], options.data)) for name in options.models))


if __name__ == "__main__":
    main()

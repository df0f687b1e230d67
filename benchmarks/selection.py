"""`select` beside random rows and the lowest loss: the table of docs/selection.md.

python -m benchmarks.selection [--noise 0.1] [--seeds 3] [tasks]
python -m benchmarks.selection --language

A cell is the mean test accuracy after retraining. Finished runs are kept on disk.
"""

import argparse
import sys
from statistics import mean

import torch

import captum_gpex as cg
from benchmarks.fine_tuning import FINE_TUNINGS, PYTHIA, tokenized
from benchmarks.noisy import Bench
from benchmarks.tables import by_rows
from captum_gpex.storage.digest import digest
from captum_gpex.tensors import seeded

TASKS = "bert", "cifar_cnn", "mlp_20", "cnn_memorised", "cnn"


def row(bench, seeds):
    size = len(bench.y)

    def accuracy(choose):
        def run(seed):
            rows = choose(seed).sort().values
            return bench.kept(f"{digest(rows)} {seed}", lambda: bench.accuracy(rows, seed))

        return f"{mean(map(run, range(seeds))):.3f}"

    cells = {"All rows": accuracy(lambda _: torch.arange(size))}
    by_loss = bench.task.loss(bench.outputs, bench.y).argsort()
    for share in (0.8, 0.25):
        count = round(share * size)
        data = bench.train_set, bench.validation
        kept = cg.select(bench.model, *data, share, show_progress=False).indices
        choices = {
            "random": lambda seed, n=count: torch.randperm(size, generator=seeded(seed, 1))[:n],
            "lowest loss": lambda _, n=count: by_loss[:n],
            "`select`": lambda _, rows=kept: rows,
        }
        cells |= {f"{share:.0%}: {name}": accuracy(choose) for name, choose in choices.items()}
    return cells


def language(seeds):
    """By the share that is kept, the test loss on news after training on news and comments, of
    which a fifth have their tokens shuffled."""
    (news, held_out), (comments, _) = (
        tokenized(PYTHIA, data, 16, 120, 140, None, prompt=0) for data in ("agnews2", "toxicity")
    )
    rows, train = news + comments, FINE_TUNINGS["pythia"].train
    for i in range(0, len(rows), 5):
        order = torch.randperm(len(rows[i]["labels"]), generator=seeded(i))
        rows[i] = {key: value[order] for key, value in rows[i].items()}
    model = train(rows, 0)
    for share in (0.8, 0.25):
        kept = cg.select(model, rows, held_out[:40], share, show_progress=False)
        found = kept.confirm(train, held_out[40:], seeds=range(seeds), show_progress=False)
        yield f"{share:.0%}", {name: f"{loss.mean:.3f}" for name, loss in found.loss.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--noise", type=float, help="the share of wrong labels, if not the task's")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--language", action="store_true", help="a language model instead")
    options, rows = parser.parse_args(), {}
    torch.set_num_threads(1)
    if options.language:
        return print(by_rows(language(options.seeds)))
    for name in options.tasks:
        bench = Bench(name, options.noise)
        rows[f"`{name}`, {bench.task.noise:.0%} wrong"] = cells = row(bench, options.seeds)
        print(name, bench.task.noise, *cells.values(), file=sys.stderr, flush=True)
    print(by_rows(rows.items()))


if __name__ == "__main__":
    main()

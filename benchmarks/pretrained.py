"""The leaderboard on fine-tuned models. Prints their tables in docs/leaderboard.md.

    python -m benchmarks.pretrained --data FOLDER [--publish]

The retrainings' results are in benchmarks/retrained; delete a task's file after changing the task.
Those and every entrant's scores, under --cache, are kept as they come, so a killed run resumes.
"""

import argparse
import time
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from matplotlib import pyplot as plt
from scipy.stats import spearmanrho
from torch.utils.data import DataLoader

import captum_gpex as cg
from benchmarks import pretrained_peers, tables
from benchmarks.fine_tuning import FINE_TUNINGS, HELD_OUT, TUNED_ON, collate, measured
from benchmarks.leaderboard import EXPLAINED_SEED, ROOT, chosen, pictures, publish
from benchmarks.results import kept
from captum_gpex.metrics.datamodeling import DatamodelingReport
from captum_gpex.metrics.deletion import DeletionReport
from captum_gpex.storage.digest import digest
from captum_gpex.tensors import seeded

RETRAINED = Path(__file__).with_name("retrained")


def recommended(model, rows, queries, **options):
    loader = DataLoader(rows, collate_fn=collate)
    return cg.recommended(model, loader, **options).influence(collate(queries), show_progress=False)


def ekfac(model, rows, queries):
    """kronfluence's estimator, for the tasks on which kronfluence takes too long or fails."""
    kernel, loader = cg.kernels.Influence("ekfac"), DataLoader(rows, collate_fn=collate)
    explainer = cg.TargetDerivative(model, loader, kernel=kernel)
    return explainer.influence(collate(queries), show_progress=False)


def changed(changes, *arguments):
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(patch(f"captum_gpex.{name}", value))
        return recommended(*arguments)


OURS = {"recommended": recommended, "recommended, replicas=4": partial(recommended, replicas=4)}
PEERS = {
    "kronfluence EK-FAC": pretrained_peers.kronfluence,
    "EK-FAC of this package": ekfac,
    "dattri TRAK": pretrained_peers.trak,
    "bergson": pretrained_peers.bergson,
}


def at(*points):
    return {f"tuned.{name}": points for name in ("EXAMPLES", "TEXTS", "QUERIES")}


ABLATIONS = {
    "the final weights alone": at(1.0),
    "the middle alone": at(0.5),
    "whitening from the mean": {"tuned.KNEE": 1},
    "half the rank": {"tuned.WIDTH": 2**16, "tuned.RANKS": (16, 64)},
}
FOR_CLASSES = {
    "no linear probe": {"ensemble.sketches._probe": lambda *_: ()},
    "one length of the probe's training": {"tuned.PROBE_GROWTH": 0},
    "no scales": {"tuned.SCALED": 0},
    "no damping of common directions": {"tuned.RIDGE": 1e12},
    "no least temperature": {"tuned.WARM": 1},
}
FOR_TOKENS = {
    "no examples at the base": {"tuned.TEXTS": (0.5,)},
    "no shortcut, and plain lengths": {"kernels.sketch.tokens_of": lambda *_: None},
}
SPECIAL = {
    "no base": {"problem.origin._loaded_from": lambda _: {}},
    "no tables": {"tuned.TABLE_SHARE": 0},
    "no other starts of an adapter": {"tuned.REDRAWN": 0},
    "an adapter's final residuals": {"tuned.ADAPTER": 0},
}
CHANGED = {
    row: partial(changed, c) for row, c in (ABLATIONS | FOR_CLASSES | FOR_TOKENS | SPECIAL).items()
}
DELETION = "bert_lora", 50, (0.1,)  # the task, its queries and the fractions


class Bench:
    """One task, with what has been computed for it."""

    def __init__(self, name, options):
        self.task, self.options = FINE_TUNINGS[name], options
        self.rows, self.queries = self.task.load(options.data)
        self.folder = options.cache / name
        self.folder.mkdir(parents=True, exist_ok=True)
        generator, size = seeded(2**31 - 1), len(self.rows)
        orders = (torch.randperm(size, generator=generator) for _ in range(self.task.halves))
        self.masks = torch.stack([order < size // 2 for order in orders])

    def kept(self, name, compute):
        return kept(self.folder / f"{name}.pt", compute)

    @cached_property
    def model(self):
        model = self.task.model().eval()
        train = partial(self.task.train, self.rows, EXPLAINED_SEED)
        model.load_state_dict(self.kept("model", lambda: train().state_dict()))
        return model

    def after(self, mask, seed):
        """The queries' scores after training on some of the rows."""
        rows = [row for row, member in zip(self.rows, mask) if member]
        return measured(self.task.train(rows, seed), self.queries)

    def retrained(self, key, masks, seeds):
        """The queries' scores after training on each of the masks, (masks, queries)."""
        path = RETRAINED / f"{self.folder.name}.npz"
        known = dict(np.load(path)) if path.exists() else {}
        runs = list(known.get(key, ()))
        for mask, seed in [*zip(masks, seeds)][len(runs) :]:
            runs.append(self.after(mask, seed).numpy())
            np.savez_compressed(draft := self.folder / "partial.npz", **known | {key: runs})
            draft.replace(path)
        return torch.from_numpy(np.stack(runs[: len(masks)]))

    def halves(self, count, seed):
        return self.retrained(f"halves, seed {seed}", self.masks[:count], [seed] * count)

    def scores(self, row):
        """An entrant's scores, and its seconds of one core."""

        def compute():
            model, start = self.model, time.process_time()
            scores = (OURS | PEERS | CHANGED)[row](model, self.rows, self.queries)
            seconds = time.process_time() - start
            print(f"{self.folder.name}: {row} took {seconds:.1f} s", flush=True)
            return scores, seconds

        return self.kept(row.replace(":", ""), compute)

    def report(self, rows):
        """The LDS. Its ceiling is the root of the rank correlation between two seeds."""
        first, second = self.halves(len(self.masks), 0), self.halves(self.task.repeats, 1)
        agreement = spearmanrho(first[: len(second)].numpy(), second.numpy()).statistic.mean()
        scores = {row: self.scores(row)[0][None] for row in rows}
        return DatamodelingReport(scores, self.masks, first, ceiling=float(agreement) ** 0.5)

    def entrants(self, rows):
        return [r for r in chosen(rows, self.options.rows) if not r.startswith(self.task.absent)]


def lds(benches, options):
    rows = {name: bench.entrants(OURS | PEERS) for name, bench in benches.items()}
    reports = {name: bench.report(rows[name]) for name, bench in benches.items()}
    seconds = {name: {row: b.scores(row)[1] for row in rows[name]} for name, b in benches.items()}
    draw(reports, seconds).savefig(pictures(options) / "pretrained.png", dpi=80)
    found = {}
    for group, tasks in ("held-out", HELD_OUT), ("tuned", TUNED_ON):
        if names := [name for name in tasks if name in benches]:
            scores, times = ({n: each[n] for n in names} for each in (reports, seconds))
            found[f"{group}-lds"] = tables.datamodeling(scores, OURS, PEERS, turned=True)
            found[f"{group}-seconds"] = tables.seconds(times, turned=True)
    return found


def ablation(benches, options):
    def changes(bench):
        text, lora = isinstance(row := bench.rows[0], dict), hasattr(bench.model, "peft_config")
        tokens = text and row["labels"].ndim > 0
        special = compress(SPECIAL, (not lora, text and not lora, lora, lora and not tokens))
        rows = bench.entrants([*ABLATIONS, *(FOR_TOKENS if tokens else FOR_CLASSES), *special])
        report = bench.report(["recommended", *rows])
        return {row: report.compare(row, "recommended")["lds"] for row in rows}

    columns = {name: changes(bench) for name, bench in benches.items()}
    return {"pretrained-ablation": tables.estimates(columns, 2)}


def deletion(benches, options):
    """Each query is retrained with a seed of its own, so the intervals cover the seeds' noise."""
    name, count, fractions = DELETION
    bench = benches[name]
    size, changes = len(bench.rows), {}

    def scored(key, removed):
        """Each query's score after its own removals, (queries,)."""
        masks = torch.ones(count, size, dtype=torch.bool).scatter(1, removed, False)
        return bench.retrained(f"{key}, {digest([masks])[:8]}", masks, range(count)).diagonal()

    before = scored("all rows", torch.zeros(count, 0, dtype=torch.long))
    for row in "recommended", "kronfluence EK-FAC":
        order = bench.scores(row)[0][:count].argsort(dim=1, stable=True)
        sides = (order, order.flip(1))
        after = [scored(row, side[:, : round(f * size)]) for side in sides for f in fractions]
        changes[row] = torch.stack(after).view(2, len(fractions), 1, count) - before
    report = DeletionReport(changes, fractions)
    gaps = report.compare(*changes)
    columns = {
        heading: values | {"the difference, paired": gaps[key]}
        for heading, key, values in (
            ("DEL−", "auc_del_minus", report.auc_del_minus),
            ("DEL+", "auc_del_plus", report.auc_del_plus),
        )
    }
    return {"pretrained-deletion": tables.estimates(columns, 2)}


def draw(reports, seconds):
    """Accuracy against time, with a panel for each task."""
    figure, axes = plt.subplots(5, -(-len(reports) // 5), figsize=(12, 12), layout="constrained")
    marks = {}
    for panel, (name, report) in zip(axes.flat, reports.items()):
        marks["ceiling"] = panel.axhline(report.ceiling, color="grey", linestyle=":")
        for place, row in enumerate(OURS | PEERS):
            if value := report.lds.get(row):
                style = {"color": f"C{place}", "marker": "osDP^v"[place], "linestyle": ""}
                error = value.high - value.mean
                marks[row] = panel.errorbar(seconds[name][row], value.mean, error, **style)
        panel.set(title=name, xlim=(0, 1.1 * max(seconds[name].values())), ylim=(0, 0.9))
    for panel in axes.flat[len(reports) :]:
        panel.remove()
    figure.supxlabel("Seconds of one core")
    figure.supylabel("Linear datamodeling score")
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=4)
    return figure


PARTS = {part.__name__: part for part in (lds, ablation, deletion)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the data folder; see benchmarks/datasets.py")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tasks", nargs="+", choices=FINE_TUNINGS, default=list(FINE_TUNINGS))
    parser.add_argument("--rows", nargs="+", help="only entrants whose names hold one of these")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "pretrained")
    parser.add_argument("--publish", action="store_true", help="write the tables to docs/")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    benches = {name: Bench(name, options) for name in options.tasks}
    for part in options.parts:
        for name, table in PARTS[part](benches, options).items():
            print(f"\n{name}\n\n{table}", flush=True)
            if options.publish:
                publish(name, table)


if __name__ == "__main__":
    main()

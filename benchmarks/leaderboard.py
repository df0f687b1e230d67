"""Which explainer predicts retraining best? Prints the tables of docs/leaderboard.md.

    python -m benchmarks.leaderboard --data FOLDER [--size paper] [--publish]

Every retraining and every entrant's scores are kept under --cache, so a killed run resumes.
"""

import argparse
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from matplotlib import pyplot as plt

from benchmarks import tables
from benchmarks.datasets import flip_labels
from benchmarks.entrants import EXPERIMENTS, LIGHTER, PAPER, PEERS, RECOMMENDED
from benchmarks.scoring import Bench
from benchmarks.tasks import TASKS
from captum_gpex import metrics

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "leaderboard.md"
PAPER_TASKS = ("mnist2", "cifar2", "toxicity", "agnews")
FLIPPED = 0.1
EXPLAINED_SEED = 100  # for the LDS: a model that shares its initial weights with no retraining
LDS_QUERIES = 200
NO_REGRESSION = NO_SELF_INFLUENCE = "dattri representer points"


@dataclass(frozen=True)
class Size:
    """Seeds by task for the LDS; (queries, seeds) for deletion curves."""

    lds: dict[str, int]
    deletion: dict[str, tuple[int, int]]
    paper: tuple[int, int]


LDS_SEEDS = {"mlp": 3, "small_cnn": 3, "mlp_noisy": 2, "mlp_20k": 2}
LDS_SEEDS |= {"cifar_cnn": 2, "text_cnn": 2, "friedman": 3, "diabetes": 3}
LDS_SEEDS |= {"fine_tuned": 2, "kather_norm": 2, "attention": 2}
LDS_SEEDS |= {"underfitted": 2, "wide_cnn": 2, "cifar_mlp": 2}
SIZES = {
    "small": Size(LDS_SEEDS, {"small_cnn": (8, 1), "mlp": (5, 1)}, (3, 3)),
    "paper": Size(dict.fromkeys(LDS_SEEDS, 10), {"small_cnn": (10, 10), "mlp": (10, 10)}, (10, 50)),
}
# Epochs after which a model has not yet, or has, memorised the wrong labels.
MISLABEL_EPOCHS = {"mlp": (8, 80), "small_cnn": (8, 50)}


def chosen(names, wanted):
    return [name for name in names if not wanted or any(part in name for part in wanted)]


def datamodel(options, name, rows, seeds):
    """The report on the LDS, that on the overlap of the top tens, and each row's seconds."""
    bench, rows = Bench(name, TASKS[name], options), chosen(rows, options.rows)
    if bench.train_set.tensors[1].is_floating_point():
        rows = [row for row in rows if row != NO_REGRESSION]
    results = {row: bench.scores(row, EXPLAINED_SEED, LDS_QUERIES) for row in rows}
    values = {row: result[0] for row, result in results.items()}
    report = bench.evaluate(
        metrics.linear_datamodeling_score, values, LDS_QUERIES, seeds=range(seeds)
    )
    overlap = metrics.top_overlap(values, bench.test_set[:LDS_QUERIES])
    return report, overlap, {row: result[1] for row, result in results.items()}


def lds(options):
    """The datamodeling score of `recommended` and the peers on every task."""
    scores, overlaps, seconds = {}, {}, {}
    rows, seeds = [*RECOMMENDED, *LIGHTER, *PEERS, "tracking × tangent"], SIZES[options.size].lds
    for name in chosen(seeds, options.tasks):
        scores[name], overlaps[name], seconds[name] = datamodel(options, name, rows, seeds[name])
    return {
        "lds": tables.datamodeling(scores),
        "overlap": tables.overlaps(overlaps),
        "lds-seconds": tables.seconds(seconds),
    }


def curves(options, name, rows, queries, seeds):
    """The paper's protocol: each seed's model is explained, and is that seed's baseline."""
    bench, rows = Bench(name, TASKS[name], options), chosen(rows, options.rows)
    seeds = range(EXPLAINED_SEED, EXPLAINED_SEED + seeds)
    scored = LDS_QUERIES if name in LDS_SEEDS else queries  # the LDS has made these already
    results = {row: [bench.scores(row, seed, scored) for seed in seeds] for row in rows}
    values = {row: torch.stack([pair[0][:queries] for pair in results[row]]) for row in rows}
    report = bench.evaluate(metrics.deletion_curves, values, queries, seeds=seeds)
    report.to_csv(options.cache / f"{name}.csv")
    return report


def pictures(options):
    return PAGE.parent / "images" if options.publish else options.cache


def draw(folder, report, rows, title, file):
    figure = report.plot([name for name in report.names if name in (*rows, "random")])
    figure.suptitle(title)
    figure.savefig(folder / f"{file}.png", dpi=80)
    plt.close(figure)


def deletion(options):
    """Deletion curves of `recommended` and the peers."""
    reports, sizes = {}, SIZES[options.size].deletion
    rows = [*RECOMMENDED, *(row for row in PEERS if "representer" not in row)]
    for name in chosen(sizes, options.tasks):
        reports[name] = curves(options, name, rows, *sizes[name])
        draw(options.cache, reports[name], rows, name, f"deletion_{name}")
    return {"deletion": tables.deletion(reports)}


def paper(options):
    """Experiments I to III of the generalized representers paper, and the peers."""
    reports, scores, entrants = {}, {}, PEERS | PAPER
    for task in chosen(PAPER_TASKS, options.tasks):
        name = f"{task}_{options.size}"
        queries, seeds = SIZES[options.size].paper
        scores[task] = datamodel(options, name, entrants, seeds)[0]
        reports[task] = curves(options, name, entrants, queries, seeds)
        for title, rows in EXPERIMENTS.items():
            file = f"{task}_{title.partition(':')[0].lower()}"
            draw(pictures(options), reports[task], rows, f"{task}. {title}", file)
    minus = {task: report.auc_del_minus for task, report in reports.items()}
    plus = {task: report.auc_del_plus for task, report in reports.items()}
    return {
        "paper-lds": tables.datamodeling(scores),
        "paper-minus": tables.estimates(minus, digits=1),
        "paper-plus": tables.estimates(plus, digits=1),
        "paper-pairs": tables.pairs(reports),
    }


def mislabels(options):
    """AUROC of self-influence, with a tenth of the labels flipped."""
    aurocs, rows = {}, [row for row in (*RECOMMENDED, *PEERS) if row != NO_SELF_INFLUENCE]
    for name in chosen(MISLABEL_EPOCHS, options.tasks):
        wrong = flip_labels(TASKS[name].load(options.data)[0], FLIPPED)[1]
        for epochs in MISLABEL_EPOCHS[name]:
            bench = Bench(name, replace(TASKS[name], noise=FLIPPED, epochs=epochs), options)
            values = {row: bench.self_influence(row, 0)[0] for row in chosen(rows, options.rows)}
            x, y = bench.train_set[wrong]
            learnt = (bench.trained(0).model(x).argmax(1) == y).float().mean()
            column = f"{name}, {epochs} epochs, {learnt:.0%} memorised"
            aurocs[column] = metrics.mislabel_detection(values, wrong).auroc
    return {"mislabels": tables.estimates(aurocs, digits=3)}


PARTS = {part.__name__: part for part in (lds, deletion, paper, mislabels)}


def publish(name, table):
    """Replaces what stands between the page's two markers of this name."""
    markers = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(markers.sub(lambda m: f"{m[1]}{table}\n{m[2]}", page), encoding="utf-8")


def main(arguments=None, parts=PARTS):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the data folder; see benchmarks/datasets.py")
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tasks", nargs="+", help="only tasks whose names hold one of these")
    parser.add_argument("--rows", nargs="+", help="only entrants whose names hold one of these")
    parser.add_argument("--redo", help="score again the entrants whose names hold this")
    parser.add_argument("--jobs", type=int, default=1, help="processes for retraining")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "leaderboard")
    parser.add_argument("--publish", action="store_true", help="write tables and curves to docs/")
    options = parser.parse_args(arguments)
    if options.publish and (options.tasks or options.rows):
        parser.error("--publish needs whole tables; leave out --tasks and --rows")
    for part in options.parts:
        for name, table in parts[part](options).items():
            print(f"\n{name}\n\n{table}", flush=True)
            if options.publish:
                publish(name, table)


if __name__ == "__main__":
    main()

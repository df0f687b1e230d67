"""`recommended` on small models: against peers with the same seconds, and without each ingredient.

    python -m benchmarks.from_scratch --data FOLDER [--publish]

It shares the options and the cache of `benchmarks.leaderboard`.
"""

import math
import time
from functools import partial
from unittest.mock import patch

import torch
from torch.utils.data import Subset

import captum_gpex as cg
from benchmarks import leaderboard, peers, tables
from benchmarks.entrants import ENTRANTS, FINAL, PEERS
from benchmarks.training import recipe
from captum_gpex.tensors import seeded
from captum_gpex.tuned import REPLICAS, SCHEDULES, USUAL_STIFFNESS

SEEDS = {"diabetes": 3, "underfitted": 2, "fine_tuned": 2}
SEEDS |= dict.fromkeys(("mnist2_small", "cifar2_small", "toxicity_small"), 3)
ENSEMBLE = "dattri TRAK, ensemble"


def changed(name, value, trained):
    with patch(f"captum_gpex.{name}", value):
        return cg.recommended(trained.model, trained.train_set).fit(False)


def sketched(trained):
    """The recipe of large models, with the usual replicas of a small one."""
    with patch("captum_gpex.tuned.PARAMETERS", 0):
        return cg.recommended(trained.model, trained.train_set, replicas=REPLICAS).fit(False)


ABLATIONS = {
    "the sketch in place of this recipe": sketched,
    "no replicas": lambda t: cg.recommended(t.model, t.train_set, replicas=0),
    "one schedule for all replicas": partial(
        changed, "ensemble.replicas.SCHEDULES", SCHEDULES[2:3]
    ),
    "no smoothing": partial(changed, "gradients.jacobian.Smoothing", None),
    "a fixed stiffness": partial(
        changed, "ensemble.members.Ensemble._stiffness", lambda *_: USUAL_STIFFNESS
    ),
    "no imitated weights": partial(changed, "tuned.IMITATED", 0),
    "sizes that ignore the stiffness": partial(changed, "tuned.EVEN", math.inf),
    "no common spread": partial(
        changed, "ensemble.members.relative_scales", lambda *given: [1.0] * len(given[-1])
    ),
    "no plain term": partial(changed, "tuned.PLAIN_SHARE", 0),
}


def trak_ensemble(count, trained):
    """TRAK over models that are trained on random halves. Their training counts as its time."""
    size = len(trained.train_set)
    halves = (torch.randperm(size, generator=seeded(i))[: size // 2] for i in range(count))
    train = recipe(trained.task)
    models = [train(Subset(trained.train_set, h.tolist()), 200 + i) for i, h in enumerate(halves)]
    return peers.dattri_trak(trained, states=[model.state_dict() for model in models])


def race(options):
    """The ensemble gets as many members as take at least the seconds of `recommended`."""
    reports, seconds, rivals = {}, {}, [row for row in PEERS if "TracInCP" not in row]
    for name in leaderboard.chosen(SEEDS, options.tasks):
        measured = partial(leaderboard.datamodel, options, name, seeds=SEEDS[name])
        times = measured([FINAL, "dattri TRAK"])[2]
        bench = leaderboard.Bench(name, leaderboard.TASKS[name], options)
        start = time.process_time()
        recipe(bench.task)(Subset(bench.train_set, range(0, len(bench.train_set), 2)), 0)
        each = times["dattri TRAK"] + time.process_time() - start
        ensemble = {ENSEMBLE: partial(trak_ensemble, math.ceil(times[FINAL] / each))}
        with patch.dict(ENTRANTS, ensemble):
            reports[name], _, seconds[name] = measured([FINAL, *rivals, ENSEMBLE])
    table = tables.datamodeling(reports, [FINAL], [*rivals, ENSEMBLE])
    return {"race": table, "race-seconds": tables.seconds(seconds)}


def ablation(options):
    columns = {}
    for name in leaderboard.chosen(SEEDS, options.tasks):
        with patch.dict(ENTRANTS, ABLATIONS):
            report = leaderboard.datamodel(options, name, [FINAL, *ABLATIONS], SEEDS[name])[0]
        rows = leaderboard.chosen(ABLATIONS, options.rows)
        columns[name] = {row: report.compare(row, FINAL)["lds"] for row in rows}
    return {"ablation": tables.estimates(columns, 2)}


if __name__ == "__main__":
    leaderboard.main(parts={"race": race, "ablation": ablation})

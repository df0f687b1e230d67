"""Runs each entrant once on a task, and keeps its scores and its time on disk."""

import time
from functools import cache

import torch
from torch.utils.data import Subset

from benchmarks.entrants import ENTRANTS, LIGHTER
from benchmarks.peers import Peer
from benchmarks.training import recipe, train
from captum_gpex.metrics._measure import Measure
from captum_gpex.metrics._scores import measured_scores
from captum_gpex.problem.data import TrainSet
from captum_gpex.storage.digest import digest


class Bench:
    """One task with its data. `options` are the leaderboard's command-line options."""

    def __init__(self, name, task, options):
        self.name, self.task, self.options = name, task, options
        self.train_set, self.test_set = task.load(options.data)
        # A short run stands for the task, so that scores are not kept past a change to it.
        brief = recipe(task)(Subset(self.train_set, range(8)), 0)
        identity = [task.epochs, task.batch_size, self.train_set.tensors, brief.state_dict()]
        self.folder = options.cache / f"{name}-{digest(identity)[:8]}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.trained = cache(lambda seed: train(task, self.train_set, seed))
        self.fresh = set()

    def evaluate(self, evaluator, scores, queries, **settings):
        """Calls `deletion_curves` or `linear_datamodeling_score` with the task's recipe."""
        return evaluator(
            *(scores, recipe(self.task), self.train_set, self.test_set[:queries]),
            **{"cache_dir": self.folder, "cache_key": self.name, "n_jobs": self.options.jobs},
            **settings,
        )

    def scores(self, row, seed, queries):
        """An entrant's scores for the first test examples, and the seconds it took, with `fit`."""
        x, y = self.test_set[:queries]

        def compute(explainer):
            if isinstance(explainer, Peer):
                return explainer.scores(x, y)
            measure = Measure((x, y), TrainSet(self.train_set), "auto", None, ())
            return measured_scores(row, explainer, measure)

        return self._kept(row, seed, f"{queries} queries", compute)

    def self_influence(self, row, seed):
        return self._kept(row, seed, "self", lambda explainer: explainer.self_influence())

    def _kept(self, row, seed, job, compute):
        path = self.folder / f"{row} - seed {seed} - {job}.pt"
        redo = self.options.redo and self.options.redo in row and path not in self.fresh
        if redo or not path.exists():
            trained, threads = self.trained(seed), torch.get_num_threads()
            torch.set_num_threads(1)  # so that CPU time is the time that the entrant needs
            torch.manual_seed(seed)
            start = time.process_time()
            values = compute((ENTRANTS | LIGHTER)[row](trained)).detach()
            seconds = time.process_time() - start
            torch.set_num_threads(threads)
            torch.save((values, seconds), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            self.fresh.add(path)
            print(f"{self.name}, seed {seed}: {row} took {seconds:.1f} s", flush=True)
        return torch.load(path)

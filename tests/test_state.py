"""What may change under an explainer: its data, its model, its files. And which rows count."""

import os
import random
import stat

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from problems import trained
from torch import nn
from torch.utils import data

import captum_gpex as cg
from captum_gpex.errors import StaleError
from captum_gpex.storage.digest import digest

Target = cg.TargetDerivative
EDITS = {
    "negated": lambda t: -t,
    "rows swapped": lambda t: t[[1, 0, 2, 3]],
    "a rectangle's corners moved": lambda t: (
        t + F.pad(torch.tensor([[1, -1], [-1, 1]]), (0, 2, 0, 2))
    ),
    "transposed": lambda t: t.T,
    "reshaped": lambda t: t.reshape(2, 8),
    "of another type": lambda t: t.view(torch.int32),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_digest_tells_apart_what_sums_do_not(edit):
    table = torch.arange(1024.0, 1040).view(4, 4)
    assert digest(table) == digest(table.T.contiguous().T) != digest(EDITS[edit](table))


def test_permuted_one_hot_labels_are_noticed_on_loading(tmp_path):
    p = trained()
    x, y = p.train.tensors[0], torch.arange(24) % 3
    train, permuted = (data.TensorDataset(x, F.one_hot(each).float()) for each in (y, y.roll(1)))
    Target(p.model, train).save(tmp_path / "file")
    with pytest.raises(StaleError, match="another training set"):
        cg.load(tmp_path / "file", p.model, permuted)


def test_an_edit_late_in_a_large_list_is_seen_by_fit_and_by_save(tmp_path):
    p = trained(n=2000, epochs=3)
    rows = [[x, int(y)] for x, y in p.train]
    explainer = Target(p.model, rows).fit()
    rows[1777][1] = (rows[1777][1] + 1) % 3
    for call in (explainer.save, explainer.use_index):
        with pytest.raises(StaleError):
            call(tmp_path / "file")
    assert_close(explainer.fit().influence(p.test), Target(p.model, rows).influence(p.test))


@pytest.mark.parametrize("edit", ["in place", "replaced", "longer"])
def test_any_edit_of_large_tensors_through_torch_is_seen_by_the_next_query(edit):
    torch.manual_seed(0)
    train = data.TensorDataset(x := torch.randn(9000, 300), y := torch.arange(9000) % 3)
    explainer = Target(nn.Linear(300, 3), train).fit()
    if edit == "in place":
        y[8990] = (y[8990] + 1) % 3
    else:
        other = y.index_fill(0, torch.tensor([8990]), 0)
        train.tensors = (x, other) if edit == "replaced" else (x.repeat(2, 1), y.repeat(2))
    with pytest.raises(StaleError):
        explainer.influence((x[:1], y[:1]))


def test_fit_sees_a_frozen_layer_and_a_changed_setting_and_else_does_nothing():
    p = trained()
    p.model[1] = nn.LeakyReLU(0.1)
    explainer = Target(p.model, p.train).fit()
    engine = explainer._engine
    assert explainer.fit()._engine is engine
    for change in (
        lambda: p.model[0].requires_grad_(False),
        lambda: setattr(p.model[1], "negative_slope", 1),
    ):
        change()
        assert_close(explainer.fit().influence(p.test), Target(p.model, p.train).influence(p.test))


class Undersampler(data.Sampler):
    """Two of the even rows in each epoch, by a generator of its own."""

    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(self.random.sample([0, 2, 4], 2))


class Ranked(data.Sampler):
    rank, num_replicas = 0, 2

    def __iter__(self):
        return iter(range(self.rank, 10, 2))


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from (3, 4)


class Rare(data.Sampler):
    def __iter__(self):
        yield random.randrange(24)


ALL = list(range(24))
SAMPLERS = {
    "a list": (lambda d: {"sampler": [7, 3, -1, 3]}, [3, 7, 23]),
    "batches": (lambda d: {"batch_sampler": [[0, 5], [6]]}, [0, 5, 6]),
    "a dropped last batch": (lambda d: {"batch_size": 7, "drop_last": True}, ALL),
    "a few draws": (lambda d: {"sampler": data.RandomSampler(d, True, 3)}, ALL),
    "weights": (
        lambda d: {"sampler": data.WeightedRandomSampler([0] * 21 + [1e-9, 1, 1], 2)},
        ALL[21:],
    ),
    "one of two ranks": (lambda d: {"sampler": data.DistributedSampler(d, 2, 1)}, ALL),
    "own, changing": (lambda d: {"sampler": Undersampler()}, [0, 2, 4]),
    "own, by rank": (lambda d: {"sampler": Ranked()}, ALL[:10]),
    "own, endless": (lambda d: {"sampler": Endless()}, [3, 4]),
    "own, slow to cover all": (lambda d: {"sampler": Rare()}, ALL),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_rows_that_count_are_those_that_the_sampler_can_give(kind):
    p, (options, rows) = trained(), SAMPLERS[kind]
    loader = data.DataLoader(p.train, **options(p.train))
    assert Target(p.model, loader).self_influence().nonzero()[:, 0].tolist() == rows
    if kind == "own, changing":  # its own generator has not moved
        assert list(loader.sampler) == list(Undersampler())


def test_an_error_names_the_index_in_the_data_set():
    p = trained()
    p.train.tensors[0][[2, 20]] = torch.nan
    with pytest.raises(cg.errors.NumericalError, match="training example 20"):
        Target(p.model, data.DataLoader(p.train, sampler=range(10, 24))).fit()


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600), (0o002, 0o664)])
def test_files_follow_the_umask(umask, mode, tmp_path):
    p, before = trained(), os.umask(umask)
    try:
        Target(p.model, p.train).use_index(tmp_path / "index").save(tmp_path / "explainer")
        p.tracker.save(tmp_path / "tracker")
    finally:
        os.umask(before)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [mode] * 4


@pytest.mark.parametrize("older", [False, True])
def test_either_kind_of_precision_switch_stays_readable_and_comes_back(older):
    def switches():
        return (
            torch.backends.cuda.matmul.fp32_precision,
            older and torch.backends.cuda.matmul.allow_tf32,
        )

    p, seen = trained(), set()
    p.model.register_forward_pre_hook(lambda *_: seen.add(switches()))
    setattr(
        torch.backends.cuda.matmul, *(("allow_tf32", True) if older else ("fp32_precision", "tf32"))
    )
    try:
        Target(p.model, p.train).fit()
        assert seen == {("ieee", False)} and switches() == ("tf32", older)
    finally:
        torch.set_float32_matmul_precision("highest")

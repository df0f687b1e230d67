"""The index on disk: what it answers, and what it survives."""

import subprocess
import sys
from pathlib import Path

import families
import pytest
import torch
import torch.nn.functional as F
from architectures import build
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close
from problems import NAMES, explainers, trained
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError, StorageError

EKFAC = cg.kernels.Influence("ekfac")


def counted(model):
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def contents(folder):
    return {path.name for path in folder.iterdir()}  # a shard's name is a hash of its bytes


@pytest.mark.parametrize("name", NAMES)
def test_every_explainer_has_an_index_whose_top_k_is_exact(name, tmp_path):
    p = trained(n=60)
    explainer = explainers(p)[name]()
    scores, raised = explainer.influence(p.test), explainer.attribute(p.test[0], 1)
    assert_close(explainer.use_index(tmp_path / "full").influence(p.test), scores, 5e-3)
    explainer.use_index(tmp_path / "small", rank=3)
    for found, expected in (
        (explainer.influence(p.test, k=4), scores),
        (explainer.influence(p.test, k=100, aggregate=True), scores.sum(0, keepdim=True)),
        (explainer.attribute(p.test[0], 1, k=4, proponents=False), -raised),
    ):
        values = expected.gather(1, found.indices)
        assert_close(found.influence_scores.abs(), values.abs(), 1e-4)
        assert_close(values[:, 0], expected.amax(1), 0.1)


@pytest.mark.parametrize("name", ["conv2d", "large table", "attention"])
def test_full_rank_loses_only_rounding(name, tmp_path):
    model, make = build(name)
    data = *make(20), torch.arange(20) % 3
    explainer = cg.TargetDerivative(model, TensorDataset(*data), kernel=EKFAC)
    expected = explainer.influence(data)
    assert_close(explainer.use_index(tmp_path / "index", rank=300).influence(data), expected, 2e-3)


@pytest.mark.parametrize(("name", "kernel"), [("wide conv", "ntk"), ("large table", EKFAC)])
def test_estimates_are_unbiased(name, kernel, tmp_path):
    model, make = build(name)
    data = *make(8), torch.arange(8) % 3
    explainer = cg.TargetDerivative(model, TensorDataset(*data), kernel=kernel)
    exact, errors = explainer.influence(data), []
    for seed in range(25):
        explainer.save(tmp_path / "file")
        other = cg.load(tmp_path / "file", model, TensorDataset(*data), seed=seed)
        errors.append(other.use_index(tmp_path / "index", 3).influence(data) - exact)
    errors = torch.stack(errors).flatten(1)
    assert 1e-3 * exact.norm() < errors.norm(dim=1).mean() > 2.5 * errors.mean(0).norm()


@pytest.mark.parametrize("kernel", ["ntk", EKFAC])
def test_top_ten_of_texts_comes_from_a_part_of_them(kernel, tmp_path):
    model, rows = families.build("bert flags", 600, hidden_size=32, vocab_size=5000)
    explainer = cg.TargetDerivative(model, rows[5:], kernel=kernel)
    expected = explainer.influence(rows[:5], k=10).indices
    explainer.use_index(tmp_path / "index", rank=12)
    sizes = counted(model.classifier)
    found = torch.cat([explainer.influence([row], k=10).indices for row in rows[:5]])
    assert (found[:, None] == expected[..., None]).any(2).float().mean() >= 0.94
    assert sum(sizes) < 5 * 400


def test_index_and_curvature_are_reused_only_for_the_same_fit(tmp_path):
    def made(**options):
        return cg.TargetDerivative(p.model, p.train, **{"kernel": EKFAC} | options)

    p, path = trained(n=500, epochs=3), tmp_path / "index"
    first, sizes = made().use_index(path).influence(p.test), counted(p.model)
    assert torch.equal(made().use_index(path).influence(p.test), first) and sum(sizes) < 100
    smoothed = nn.CrossEntropyLoss(label_smoothing=0.2)
    for options in {"temperature": 3}, {}, {"loss_fn": smoothed}, {"kernel": "last_layer"}:
        expected = made(**options).influence(p.test)
        assert_close(made(**options).use_index(path).influence(p.test), expected, 2e-3)
    assert len(contents(path)) == 2


def test_mixed_precision_builds_it_and_leaves_the_top_k_exact(tmp_path):
    p = trained(n=60)
    explainer = cg.TargetDerivative(p.model, p.train)
    expected, full = explainer.influence(p.test), explainer.use_index(tmp_path).influence(p.test)
    found = explainer.use_index(tmp_path, autocast=torch.bfloat16).influence(p.test)
    assert_close(found, expected, 0.05)
    assert (found - expected).norm() > 3 * (full - expected).norm()
    assert_close(explainer.influence(p.test, k=3)[1], expected.topk(3).values)


def test_only_an_index_is_ever_overwritten(tmp_path):
    p, (old, notes, folder) = trained(), (tmp_path / name for name in ("old", "notes", "folder"))
    explainer = cg.TargetDerivative(p.model, p.train)
    old.write_bytes(b"captum_gpex index 1\n".ljust(500))
    assert_close(explainer.influence(p.test), explainer.use_index(old).influence(p.test), 2e-3)
    folder.mkdir()
    for path, file in (notes, notes), (folder, folder / "results.shard"):
        file.write_text("mine")
        with pytest.raises(InputError, match="no index"):
            explainer.use_index(path)
        assert file.read_text() == "mine"


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    p, path = trained(n=200, epochs=3), tmp_path_factory.mktemp("index") / "index"
    explainer = cg.TargetDerivative(p.model, p.train, kernel=EKFAC, memory_budget=100_000)
    return p, path, explainer, explainer.use_index(path, 3).influence(p.test)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 99), st.floats(0, 0.99999), st.integers(0, 9), st.booleans())
def test_damage_anywhere_changes_no_score(indexed, which, place, bit, reopened):
    p, path, explainer, scores = indexed
    files = sorted(explainer.use_index(path, 3) and path.iterdir())
    content = bytearray((file := files[which % len(files)]).read_bytes())
    at = int(place * len(content))
    content[at:] = b"" if bit > 7 else bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
    file.unlink() if bit == 9 else file.write_bytes(content)
    found = (explainer.use_index(path, 3) if reopened else explainer).influence(p.test)
    assert len(files) > 3
    assert_close(found, scores, 1e-4)


def test_index_that_another_fit_replaced_is_refused(tmp_path):
    p = trained()
    first = cg.TargetDerivative(p.model, p.train).use_index(tmp_path / "index")
    cg.TargetDerivative(p.model, p.train, temperature=2).use_index(tmp_path / "index")
    with pytest.raises(StorageError, match="replaced"):
        first.influence(p.test)


KILLED = """
import os, pathlib, sys, test_index
replace, written = pathlib.Path.replace, []
def die_before_the_sixth(*paths):
    return os._exit(9) if written.append(1) or len(written) == 6 else replace(*paths)
pathlib.Path.replace = die_before_the_sixth
test_index.built(sys.argv[1])
"""


def built(path):
    torch.manual_seed(0)
    model, data = nn.Linear(30, 3), TensorDataset(torch.randn(1000, 30), torch.arange(1000) % 3)
    sizes = counted(model)
    options = {
        "kernel": EKFAC,
        "memory_budget": 2**20,
        "batch_size": 50,
        "loss_fn": F.cross_entropy,
    }
    cg.TargetDerivative(model, data, **options).use_index(path)
    return sum(sizes)


def test_killed_build_resumes_to_the_same_files(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path / "killed"]
    assert subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode == 9
    assert any(path.is_dir() for path in (tmp_path / "killed").iterdir())
    assert built(tmp_path / "killed") < 600 and built(tmp_path / "whole") > 3000
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")

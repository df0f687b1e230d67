"""Saving, loading, and files that are damaged or belong to something else."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close
from problems import NAMES, InputKernel, explainers, trained
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError, StaleError, StorageError

TESTS = Path(__file__).parent
RELOAD = """
import sys, torch, captum_gpex as cg
from problems import NAMES, trained
cg.kernels.Kernel.fit = cg.kernels.Influence.fit = cg.SurrogateDerivative._build = None
p = trained()
for name in NAMES:
    loss = {"loss_fn": p.loss} if name.startswith("tracin") else {}
    explainer = cg.load(f"{sys.argv[1]}/{name}", p.model, p.train, **loss)
    scores = [explainer.influence(p.test), explainer.self_influence()]
    torch.save(scores, f"{sys.argv[1]}/{name}.pt")
"""


def test_a_new_process_gives_the_same_scores_without_refitting(tmp_path):
    p = trained()
    made = {name: make() for name, make in explainers(p).items()}
    for name, explainer in made.items():
        explainer.save(tmp_path / name)
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], cwd=TESTS, check=True)
    for name in NAMES:
        scores, own = torch.load(tmp_path / f"{name}.pt")
        assert_close(scores, made[name].influence(p.test), 1e-6)
        assert_close(own, made[name].self_influence(), 1e-6)


def stored_problem():
    data = load_file(TESTS / "format_1" / "problem.safetensors")
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    model.load_state_dict({name: data[name] for name in model.state_dict()})
    return model, TensorDataset(data["x"], data["y"]), data


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_each_format_give_the_scores_they_had(version, tmp_path):
    (model, train, data), folder = stored_problem(), TESTS / f"format_{version}"
    scores = load_file(folder / "scores.safetensors")
    assert torch.equal(
        cg.load(folder / "tracker.safetensors", model, train).importance, data["tracker"]
    )
    shutil.copy(folder / "training.safetensors", tmp_path)
    training = cg.Training(steps=2, learning_rate=1.0, checkpoint=tmp_path / "training.safetensors")
    resumed = cg.GPEX(model, train, dim=4, training=training)  # which has no step left to take
    assert_close(resumed.influence(train[:3]), scores.pop("training"), 1e-3)
    for name, expected in scores.items():
        loss_fn = nn.CrossEntropyLoss() if name.startswith("tracin") else None
        given = DataLoader(train, sampler=range(len(train) // 2)) if name == "sampler" else train
        explainer = cg.load(folder / f"{name}.safetensors", model, given, loss_fn=loss_fn)
        explainer.save(tmp_path / "again")
        for each in (explainer, cg.load(tmp_path / "again", model, given, loss_fn=loss_fn)):
            assert_close(each.influence(train[:3]), expected, 1e-3)


def test_a_loaded_tracin_takes_other_checkpoints(tmp_path):
    p = trained()
    cg.TracInCP(p.model, p.train, p.checkpoints, loss_fn=p.loss).save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", p.model, p.train, loss_fn=p.loss)
    loaded.checkpoints = p.checkpoints[:1]
    expected = cg.TracInCP(p.model, p.train, p.checkpoints[:1], loss_fn=p.loss)
    assert_close(loaded.influence(p.test), expected.influence(p.test))


def test_the_other_files_of_format_1_still_open():
    (model, train, data), folder = stored_problem(), TESTS / "format_1"
    for name in ("sum", "surrogate", "recommended", "gpex"):
        explainer = cg.load(folder / f"{name}.safetensors", model, train)
        assert_close(explainer.influence(train[:3]), data[name], 1e-3)
    for name, activation in (("replicas", nn.Tanh()), ("smooth", nn.ReLU())):
        model[1] = activation
        explainer = cg.load(folder / f"{name}.safetensors", model, train)
        expected = load_file(folder / f"{name}_scores.safetensors")["influence"]
        assert_close(explainer.influence(train[:3]), expected, 1e-3)


def test_custom_parts_are_passed_again(tmp_path):
    p, path = trained(), tmp_path / "explainer"
    own = {
        "kernel": InputKernel() + 2 * cg.kernels.NTK(),
        "loss_fn": nn.CrossEntropyLoss(label_smoothing=0.5),
    }
    explainer = cg.TargetDerivative(p.model, p.train, **own)
    explainer.save(path)
    assert torch.equal(
        cg.load(path, p.model, p.train, **own).influence(p.test), explainer.influence(p.test)
    )
    for name, other in {"kernel": InputKernel(), "loss_fn": nn.CrossEntropyLoss()}.items():
        for value in (None, other):
            with pytest.raises(InputError, match=name):
                cg.load(path, p.model, p.train, **own | {name: value})


def test_tracker(tmp_path):
    p = trained()
    p.tracker.save(tmp_path / "tracker")
    tracker = cg.load(tmp_path / "tracker", p.model, p.train)
    assert torch.equal(tracker.importance, p.tracker.importance) and tracker.steps == 18
    torch.testing.assert_close(tracker.snapshots, p.tracker.snapshots)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    p, path = trained(n=100, epochs=3), tmp_path_factory.mktemp("saved") / "explainer"
    explainer = cg.SurrogateDerivative(p.model, p.train)
    explainer.save(path)
    return p, path, explainer.influence(p.test)


def test_another_model_or_training_set_is_refused(saved):
    p, path, _ = saved
    with pytest.raises(StaleError, match="another model"):
        cg.load(path, trained(seed=1).model, p.train)
    x, y = p.train.tensors
    swapped = torch.tensor([*range(70), 71, 70, *range(72, 100)])
    for other in (
        (x[swapped], y[swapped]),
        (x, y.index_fill(0, torch.tensor(53), (y[53] + 1) % 3)),
        (x[:-1], y[:-1]),
    ):
        with pytest.raises(StaleError, match="another training set"):
            cg.load(path, p.model, TensorDataset(*other))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.floats(0, 0.999), st.integers(0, 8))
def test_damage_is_refused_or_harmless(saved, place, bit):
    p, path, scores = saved
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at:] = b"" if bit == 8 else bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
    (damaged := path.with_name("damaged")).write_bytes(content)
    try:
        explainer = cg.load(damaged, p.model, p.train)
    except StorageError:
        return
    assert bit != 8 and torch.equal(explainer.influence(p.test), scores)


def test_newer_format_is_refused(saved, tmp_path):
    save_file({}, tmp_path / "newer", {"captum_gpex": "99"})
    with pytest.raises(StorageError, match="newer format 99"):
        cg.load(tmp_path / "newer", saved[0].model, saved[0].train)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    p, path = trained(), tmp_path / "explainer"
    path.write_bytes(b"old")
    monkeypatch.setattr("captum_gpex.storage.archive.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cg.TargetDerivative(p.model, p.train).save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_no_code_in_a_file_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    p, path = trained(), tmp_path / "file.pt"
    path.write_bytes(pickle.dumps(Touch(), 2))
    with pytest.raises(StorageError):
        cg.load(path, p.model, p.train)
    with pytest.raises(StorageError):
        cg.TracInCP(p.model, p.train, [path]).fit()
    assert not (tmp_path / "ran").exists()

"""`select` keeps right labels of every class, and retraining confirms it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from families import GPT2
from jobs import mlp, noisy, texts
from torch.utils.data import DataLoader, Subset, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError
from captum_gpex.jobs import coverage, evidence


def selected(p, keep, data=None, validation=None):
    torch.manual_seed(1)
    data, base = p.train if data is None else data, mlp(len(p.model[2].bias))
    return cg.select(p.model, data, validation or p.test, keep, base=base)


@pytest.mark.parametrize("task", ["classes", "flags", "values"])
def test_wrong_labels_are_dropped(task):
    found = selected(p := noisy(task), 0.8)
    assert len(found.indices) == 192 and p.wrong[found.indices].sum() <= 1
    assert torch.cat([found.indices, found.dropped]).sort().values.tolist() == list(range(240))
    assert p.wrong[found.dropped[:24]].sum() >= 22


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("keep", [3, 40])
def test_classes_keep_their_shares_whatever_the_validation_set(keep, blocks, monkeypatch):
    if blocks:
        monkeypatch.setattr(evidence, "INDUCING", 60)
        monkeypatch.setattr(evidence, "CHUNK", 50)
    p = noisy(share=0)
    rows = [i for i in range(240) if i % 3 or i < 20]  # 7, 80 and 80 of the classes
    one_class = tuple(each[1::3] for each in p.test)
    found = selected(p, keep, Subset(p.train, rows), one_class)
    counts = p.true[rows][found.indices].bincount(minlength=3)
    assert counts.min() >= 1 and abs(counts[1] - counts[2]) <= 4 and counts[0] <= 4


def test_each_turn_lowers_the_error_most():
    torch.manual_seed(0)
    u, y = torch.randn(25, 6).double(), torch.randn(25, 2).double()
    turns = coverage._greedy((u[:20], y[:20]), (u[20:], y[20:]), torch.zeros(20), 0.5, 1.0)
    order, y = turns.argsort().tolist(), y - y[:20].mean(0)

    def error(rows):
        weights = torch.linalg.solve(u[rows].T @ u[rows] + 0.5 * torch.eye(6), u[rows].T @ y[rows])
        return (u @ weights - y).square().sum()  # five validation rows weigh a quarter of twenty

    for count in range(19):
        assert order[count] == min(order[count:], key=lambda i: error([*order[:count], i]))


def test_any_form_of_validation_set():
    p = noisy()
    data = TensorDataset(*p.test)
    first, *others = (selected(p, 30, None, v).indices for v in (p.test, data, DataLoader(data, 7)))
    assert all(torch.isin(other, first).sum() >= 27 for other in others)


def test_token_tags():
    p = texts(tags=True)
    assert cg.select(p.model, p.train[:70], p.train[70:], 0.8, base=p.base).indices.min() >= 6


def test_a_language_model_keeps_texts_like_the_validation_set():
    torch.manual_seed(0)
    ids = [torch.randint(3, 8, (6 + i % 3,)) + 10 * (i % 4 == 0) for i in range(40)]
    rows = [{"input_ids": each, "labels": each} for each in ids]
    base = hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)).eval()
    found = cg.select(base, rows[:24], rows[24::4], 6)
    assert (found.indices % 4 == 0).all()
    report = found.confirm(lambda data, seed: base, rows[24::4], seeds=[0], show_progress=False)
    losses = [base(row["input_ids"][None], labels=row["labels"][None]).loss for row in rows[24::4]]
    assert report.loss["all"].mean == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


def test_retraining_confirms_a_selection(tmp_path):
    p = noisy()
    found, recipe = selected(p, 0.8), replace(p.recipe, epochs=60)
    options = {"seeds": (0, 1), "cache_dir": tmp_path, "show_progress": False}
    report, (x, y) = found.confirm(recipe, p.test, **options), p.test
    outputs = [recipe(Subset(p.train, found.indices.sort().values), seed)(x) for seed in (0, 1)]
    outputs, y = torch.cat(outputs), y.repeat(2)
    assert report.loss["selected"].mean == pytest.approx(F.cross_entropy(outputs, y).item(), 0.02)
    assert report.accuracy["selected"].mean == pytest.approx(
        (outputs.argmax(1) == y).float().mean()
    )
    assert report.compare("selected", "random")["loss"].mean < 0
    assert report.runs == 6 and found.confirm(recipe, p.test, **options).runs == 0


@pytest.mark.parametrize("keep", [0, 241, 1.5, -0.1, True, "half", float("nan")])
def test_a_wrong_keep_is_refused(keep):
    with pytest.raises(InputError, match="keep is"):
        selected(noisy(), keep)

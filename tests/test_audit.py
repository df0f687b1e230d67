"""`audit` finds planted wrong labels of every kind, and its algebra is that of refitting."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from families import GPT2, causal
from jobs import mlp, noisy, texts
from oracle import assert_close
from second_device import SecondDevice
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import captum_gpex as cg
from captum_gpex.ensemble.plan import Sources
from captum_gpex.errors import BudgetError, InputError, NumericalError
from captum_gpex.jobs import evidence, noise
from captum_gpex.jobs.process import Embedding, LeaveOneOut, Shelf
from captum_gpex.kernels.layer_inputs import LayerInputs
from captum_gpex.problem import Budget


def audited(p, data=None, **options):
    """With a base, which saves the replicas."""
    torch.manual_seed(1)
    base = mlp(p.model[2].out_features)
    return cg.audit(p.model, p.train if data is None else data, base=base, **options)


@pytest.mark.parametrize("task", ["classes", "flags", "values"])
def test_wrong_labels_are_found_counted_and_mended(task):
    p = noisy(task)
    weights, state = copy.deepcopy(p.model.state_dict()), torch.get_rng_state()
    found = cg.audit(p.model, p.train)
    assert p.wrong[found.indices[:24]].sum() >= 22 and 20 <= found.count <= 29
    assert torch.equal(found.scores[found.indices], found.scores.sort(descending=True).values)
    assert torch.equal(found.given, p.train.tensors[1])
    near = (found.corrected - p.true).abs().view(240, -1).amax(1) < 0.9
    assert near.sum() >= 236
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(p.model.state_dict(), weights, rtol=0, atol=0)


def test_memorised_labels_are_found_where_the_loss_fails():
    p = noisy()
    x, y = p.train.tensors
    assert (p.model(x).argmax(1) == y)[p.wrong].float().mean() > 0.8
    assert p.wrong[audited(p).indices[:24]].sum() >= 22


def test_clean_labels_raise_no_alarm():
    assert audited(noisy(share=0)).count <= 2


@pytest.mark.parametrize("tags", [False, True])
def test_texts_of_uneven_length(tags):
    p = texts(tags)
    found = cg.audit(p.model, p.train, base=p.base)
    assert set(found.indices[:6].tolist()) == set(range(6)) and 5 <= found.count <= 7
    changed = (found.given != found.corrected)[:6]
    assert changed[:, 1].all() and changed.sum() == 6 if tags else changed.all()
    if tags:
        assert found.given[6].tolist() == p.train[6]["labels"] + [-100] * 2
    assert_close(cg.audit(p.model, p.train, base=p.base, batch_size=1).scores, found.scores, 0.02)


def test_leaving_one_out_is_refitting():
    torch.manual_seed(0)
    x, y = torch.randn(30, 7), torch.randn(30, 2, 1).double()
    layers = [layer - layer[:20].mean(0) for layer in x.double().split([3, 4], 1)]
    z = F.normalize(torch.cat([layer / layer[:20].norm() for layer in layers], 1))
    kernel = (2 * (z @ z.T - 1)).exp()
    embedding = Embedding(x[:20].clone(), [3, 4], [False, False])
    u = torch.cat([embedding.root, embedding(x[20:].clone())]).double()
    assert_close(u @ u[:20].T, kernel[:, :20], 2e-3)
    (budget := Budget()).cache = 2000  # room for the first chunk alone
    process = LeaveOneOut(Shelf(u.float().split(20), budget), y)
    assert process.features.kept and process.features.spilled
    found, mean = process(y), y.mean(0)
    for i in range(30):
        rest = torch.arange(30) != i
        system = u[rest] @ u[rest].T + process.ridge * torch.eye(29)
        dual = torch.linalg.solve(system, (y - mean)[rest, :, 0])
        assert_close(found[i, :, 0], u[i] @ u[rest].T @ dual + mean[:, 0], 1e-6)


def test_more_rows_than_inducing_ones_under_any_budget(monkeypatch):
    monkeypatch.setattr(evidence, "INDUCING", 30)
    monkeypatch.setattr(evidence, "CHUNK", 32)
    p = noisy()
    found = audited(p)
    assert p.wrong[found.indices[:24]].sum() >= 22
    assert_close(audited(p, memory_budget=100_000).scores, found.scores, 0.01)
    with pytest.raises(BudgetError, match="Judging the labels"):
        audited(p, memory_budget=50_000)


@pytest.mark.parametrize("pattern", [False, True])
def test_the_noise_of_simulated_labels_is_recovered(pattern):
    torch.manual_seed(0)
    logits = 4 * torch.randn(4000, 1, 6)
    true = torch.multinomial(logits[:, 0].softmax(1), 1)
    wrong = (torch.rand(4000, 1) < 0.3) & ((true % 2 == 0) | (not pattern))
    given = (true + wrong * (1 if pattern else torch.randint(1, 6, true.shape))) % 6
    odds, _ = noise.confusion([logits, torch.randn_like(logits)], given).verdict(given)
    assert odds.sigmoid().sum().item() == pytest.approx(wrong.sum().item(), rel=0.1)
    assert not pattern or odds[given % 2 == 0].sigmoid().mean() < 0.03


def test_wrong_labels_between_classes_that_lie_far_apart_are_all_counted():
    torch.manual_seed(0)
    true = torch.arange(300) % 2
    lead, given = 20 * true - 10 + torch.randn(300), (true ^ (torch.arange(300) < 30))[:, None]
    left_out = lead - 4 * given[:, 0] + 2  # as it is when a label's own weight is taken away
    views = [torch.stack([-each, each], 1)[:, None] for each in (lead, left_out)]
    odds, _ = noise.confusion(views, given).verdict(given)
    assert odds.sigmoid().sum().item() == pytest.approx(30, abs=2)


class SequenceFirst(nn.Module):
    def __init__(self, shuffle):
        super().__init__()
        self.first, self.last, self.shuffle = nn.Linear(2, 4), nn.Linear(4, 3), shuffle

    def forward(self, x):
        x = x.transpose(0, 1)
        inner = self.first(x.flatten(0, 1)).view(5, -1, 4) if self.shuffle else self.first(x)
        return self.last(inner.tanh().mean(0))


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_example_has_its_own_features_in_any_layout(shuffle):
    model, x = SequenceFirst(shuffle), torch.randn(10, 5, 2)
    with cg.recommended(model, TensorDataset(x, torch.arange(10) % 3))._session() as problem:
        inputs = LayerInputs(problem)
        train = problem.train.sized(5 if inputs.together else 1)
        found = torch.cat([inputs(batch) for batch in train.batches()])
        assert inputs.together is not shuffle
        assert_close(found, torch.cat([x.mean(1), model.first(x).tanh().mean(1)], 1), 1e-5)


def test_unlabelled_and_unsampled_rows_come_last():
    p = noisy()
    x, y = p.train.tensors
    data = TensorDataset(x, y.index_fill(0, torch.tensor([1, 50]), -100))
    found = audited(p, DataLoader(data, 16, sampler=SubsetRandomSampler(range(1, 239))))
    assert set(found.indices[-4:].tolist()) == {0, 1, 50, 239}
    assert p.wrong[found.indices[:22]].sum() >= 20 and torch.equal(found.given[2:50], y[2:50])


def test_a_wild_value_hides_no_other():
    p = noisy("values")
    x, y = p.train.tensors
    found = audited(p, TensorDataset(x, y.index_fill(0, torch.tensor(99), 1e9)))
    assert found.indices[0] == 99 and p.wrong[found.indices[1:25]].sum() >= 22


def test_a_tracker_counts():
    p, model = noisy(), mlp(3)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    tracker = cg.Tracker(model, optimizer, DataLoader(p.train, 120, shuffle=True))
    for _ in range(15):
        for x, y in tracker:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    base = tracker.snapshots[0]
    plain, found = (cg.audit(model, p.train, base=base, tracker=t) for t in (None, tracker))

    def agreement(scores):
        ranks = torch.stack([scores, tracker.mean_loss]).argsort().argsort()
        return ranks.double().corrcoef()[0, 1]

    assert agreement(found.scores) > agreement(plain.scores)
    assert p.wrong[found.indices[:24]].sum() >= 22


def test_a_large_model_without_a_base_gives_its_first_layers(monkeypatch):
    monkeypatch.setattr(evidence, "PARAMETERS", 10)
    p = noisy()
    found = cg.audit(p.model, p.train)
    assert p.wrong[found.indices[:24]].sum() >= 22 and "No base was found" in repr(found)


def test_a_large_text_model_without_a_base_is_judged_by_its_words(monkeypatch):
    monkeypatch.setattr(evidence, "PARAMETERS", 10)
    torch.manual_seed(0)
    true, wrong = torch.arange(200) % 2, torch.arange(200) < 20
    topical, own = torch.randint(20, (200, 5)) + 20 * true[:, None], 100 + torch.arange(200)
    x, y = torch.cat([topical, own[:, None]], 1), true ^ wrong
    model = nn.Sequential(nn.Embedding(1000, 2), nn.Flatten(), nn.Linear(12, 2))
    model[0].weight.data[own] = 100.0 * F.one_hot(y)  # each text's own word holds its label
    model[2].weight.data = F.pad(torch.eye(2), (10, 0))
    assert torch.equal(model(x).argmax(1), y)
    found = cg.audit(model, TensorDataset(x, y))
    assert wrong[found.indices[:20]].sum() >= 19 and 18 <= found.count <= 23


def test_frozen_word_vectors_count_for_what_they_know():
    """No word occurs twice, so only its vector tells its class."""
    torch.manual_seed(0)
    true, wrong = torch.arange(100) % 2, torch.arange(100) < 10
    vectors = torch.randn(1000, 4) + 6 * (torch.arange(1000) % 2)[:, None]
    model = nn.Sequential(nn.Embedding.from_pretrained(vectors), nn.Flatten(), nn.Linear(4, 2))
    data = TensorDataset(torch.arange(100)[:, None], true ^ wrong)
    with cg.recommended(model, data)._session() as problem:
        predicted = (own := evidence.Evidence(problem, Sources())).process(own.targets)
    assert torch.equal(predicted.argmax(2)[:, 0], true[own.units.owners])


def test_images_that_differ_in_texture_alone(monkeypatch):
    monkeypatch.setattr(evidence, "FOLDS", 2)
    torch.manual_seed(0)
    true, wrong = torch.arange(120) % 2, torch.arange(120) < 12
    rough, stripes = torch.randn(120, 1, 12, 12), torch.randn(120, 1, 1, 12)
    x = torch.where(true[:, None, None, None] == 1, rough, stripes)
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(288, 2))
    found = cg.audit(model, TensorDataset(x, true ^ wrong))
    assert wrong[found.indices[:12]].all() and 11 <= found.count <= 13


@pytest.mark.parametrize("task", ["classes", "values"])
def test_no_tensor_is_on_the_wrong_device(task):
    p = noisy(task)
    expected = cg.select(p.model, p.train, p.test, 0.5, base=(base := mlp(len(p.model[2].bias))))
    with SecondDevice(p.train.tensors, p.test):
        found = cg.select(p.model, p.train, p.test, 0.5, base=base)
        assert cg.audit(p.model, p.train, base=base).scores.is_cpu and found.indices.is_cpu
    assert torch.isin(found.indices, expected.indices).float().mean() > 0.8


def test_refusals():
    p = noisy()
    x, y = p.train.tensors
    with pytest.raises(InputError, match="training example 77 is out of range"):
        audited(p, TensorDataset(x, y.index_fill(0, torch.tensor(77), 3)))
    with pytest.raises(NumericalError, match="training example 77"):
        audited(p, TensorDataset(x.index_fill(0, torch.tensor(77), torch.nan), y))
    with pytest.raises(InputError, match="has 3 labels"):
        audited(p, TensorDataset(x[:3], y[:3]))
    with pytest.raises(InputError, match="expected a Tracker"):
        audited(p, tracker="run.pt")
    with pytest.raises(InputError, match="For language models"):
        cg.audit(hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)), [causal(i) for i in range(9)])

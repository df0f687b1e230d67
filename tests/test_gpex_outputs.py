"""GPEX and the surrogate on awkward outputs: very many, far from zero, or with heavy tails."""

from functools import partial

import pytest
import torch
from families import build, padded
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

import captum_gpex as cg
from captum_gpex.errors import InputError

LOOSE = {"atol": 2e-3, "rtol": 2e-3}
INPUTS = {
    "plain": lambda x: x,
    "small": lambda x: x / 20,
    "far from zero": lambda x: x + 100,
    "log-normal": lambda x: (1.5 * x).exp(),
    "Cauchy": lambda x: x / torch.randn(len(x), 1),
    "one corrupt row": lambda x: x.index_fill(0, torch.tensor(5), -999),
}


def mlp(outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, outputs))
    return model.requires_grad_(False)


@pytest.mark.parametrize("kind", [cg.GPEX, cg.SurrogateDerivative])
@pytest.mark.parametrize("offset", [0, 4, -300])
@pytest.mark.parametrize("name", INPUTS)
def test_a_regression_on_a_few_hundred_rows_is_matched_by_default(name, offset, kind):
    model, x = mlp(2), INPUTS[name](torch.randn(500, 6))
    model[2].bias += offset * model(x[200:]).std(0)
    explainer, wanted = kind(model, TensorDataset(x[:200], model(x[:200]))), model(x[200:])
    errors = (explainer.predict(x[200:]) - wanted).square().mean(0).sqrt()
    rounded = kind is cg.SurrogateDerivative and name == "far from zero"  # its scores cancel
    assert (errors < (0.2 if rounded else 0.06) * wanted.std(0)).all()


def test_the_surrogate_keeps_its_usual_l2_where_that_is_enough():
    model, x = mlp(1), torch.randn(200, 6)
    for inputs, lowered in (30 * x, False), (x / 20, True):
        chosen = cg.SurrogateDerivative(model, data := TensorDataset(inputs, model(inputs))).fit()
        given = cg.SurrogateDerivative(model, data, l2=chosen.l2)
        assert_close(chosen.attribute(inputs[:3]), given.attribute(inputs[:3]))
        assert (chosen.l2 < 2e-2) == lowered


@pytest.mark.parametrize("inducing", [None, 30])
def test_scores_share_the_mean_of_an_output_far_from_zero_evenly(inducing, tmp_path):
    model, x = mlp(2), torch.randn(64, 6)
    model[2].bias += torch.tensor([-50.0, 0])
    data = TensorDataset(x[4:], model(x[4:]))
    cg.GPEX(model, data, noise=0.1, inducing=inducing).save(tmp_path / "file")
    gpex = cg.load(tmp_path / "file", model, data)
    at = torch.arange(60) if inducing is None else gpex.inducing
    gram = torch.stack([gpex.similarity(x, row[None], 0) for row in x]).double()
    weights = gram[:4, 4 + at] @ (gram[4 + at][:, 4 + at] + 0.1 * torch.eye(len(at))).inverse()
    values = model(x[4:])[:, 0]
    expected = weights.float() * (values[at] - values.mean()) + values.mean() / len(at)
    assert_close(gpex.attribute(x[:4], 0)[:, at], expected, atol=1e-4, rtol=0)
    assert_close(expected.sum(1), gpex.predict(x[:4])[:, 0])
    labels = model(x[:4]) + torch.tensor([1.0, 0])  # the loss then has the slope −1 at head 0
    assert_close(gpex.influence((x[:4], labels))[:, at], expected, atol=1e-4, rtol=0)


def test_queries_far_beyond_the_training_set_are_matched_and_unfamiliar():
    model, x = mlp(2), torch.randn(200, 6)
    gpex = cg.GPEX(model, TensorDataset(x))
    (mean, variance), far = gpex.posterior(50 * x), model(50 * x)
    assert (mean - far).abs().max() < 0.02 * far.abs().max()
    assert variance.min() > gpex.posterior(x).variance.median()
    assert_close(gpex.similarity(50 * x, 50 * x), torch.ones(200))
    assert gpex.neighbors(50 * x).influence_scores.max() <= 1


def test_a_thousand_classes():
    model, x = mlp(1000), torch.randn(400, 6)
    gpex = cg.GPEX(model, TensorDataset(x[:200]), memory_budget=2**24)
    found = gpex.fidelity(x[200:])
    assert found.correlation.min() > 0.999 and found.agreement > 0.97
    heads = torch.tensor([999, 3, 999, 0])
    sums = gpex.attribute(x[-4:], heads, contrast=7).sum(1)
    assert_close(
        sums, (found.predictions - found.predictions[:, 7:8])[-4:][range(4), heads], **LOOSE
    )
    assert gpex.neighbors(x[:4], 1, heads).indices.flatten().tolist() == [0, 1, 2, 3]


def test_fit_takes_one_pass():
    model, counts = mlp(3), []
    model[0].register_forward_hook(lambda _, args, __: counts.append(len(args[0])))
    for size in 1000, 9000:
        counts.clear()
        cg.GPEX(model, TensorDataset(torch.randn(size, 6))).fit().neighbors(torch.randn(1, 6))
        assert size < sum(counts) < size + 100


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mixtral"])
def test_the_heads_of_a_language_model_are_its_next_token(name, tmp_path):
    model, rows = build(name, 90, vocab_size=300)
    train = DataLoader(rows[:80], collate_fn=padded)
    cg.GPEX(model.eval(), train).save(tmp_path / "file")
    gpex = cg.load(tmp_path / "file", model, train)
    with torch.no_grad():
        logits = torch.stack([model(row["input_ids"][None]).logits[0, -1] for row in rows[80:]])
    for batch in map(partial(padded, rows[80:]), ("left", "right")):
        found, top = gpex.fidelity(batch), logits.max(1)
        assert_close(found.outputs, logits, **LOOSE)
        assert found.correlation.min() > 0.999 and found.agreement == 1
        assert_close(gpex.attribute(batch).sum(1), top.values, atol=0.02, rtol=0)
        assert_close(gpex.attribute(batch, (-1, 250)).sum(1), found.predictions[:, 250], **LOOSE)
    index, score = (part[0, 0] for part in gpex.neighbors(padded(rows[80:81]), 1, 250))
    maps = cg.SimilarityMap(gpex).attribute(padded(rows[80:81]), padded([rows[index]]), 250)
    assert_close(maps["input_ids"].sum(), score)
    batch = padded(rows[:5])
    assert gpex.neighbors(batch, 1).indices.flatten().tolist() == [*range(5)]
    for call, message in [
        (lambda: gpex.attribute(batch, (0, 5)), "other than −1"),
        (lambda: gpex.influence(batch), "next token alone"),
        (gpex.substituted, "next token alone"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_an_encoder_decoders_next_token():
    model, rows = build("t5", 40)
    query = {
        "input_ids": rows[0]["input_ids"][None],
        "decoder_input_ids": torch.tensor([[0, 5, 6]]),
    }
    gpex = cg.GPEX(model.eval(), rows)
    assert_close(gpex.predict(query), model(**query).logits[:, -1].detach(), atol=0.05, rtol=0)
    assert gpex.neighbors(default_collate(rows[3:4]), 1).indices.item() == 3


def test_a_vocabulary_in_a_small_budget():
    model, rows = build("gpt2", 40, vocab_size=30_000)
    gpex, query = cg.GPEX(model.eval(), rows, memory_budget=2**28), default_collate(rows[:1])
    expected = model(query["input_ids"]).logits[0, -1, 29_999].detach()
    assert_close(gpex.attribute(query, 29_999).sum(), expected, atol=0.02, rtol=0)
    assert sum(block[0].nbytes for _, block in gpex._engine.store) < 40 * 1000

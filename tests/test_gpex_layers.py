"""GPEX on submodules, on other architectures and on text; substitution and joint training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, Net, bare, build, floats, tokens
from gpex_problems import QUICK, attended, own_mapping, table
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError

LOOSE = {"atol": 1e-4, "rtol": 1e-3}
ENDINGS = {
    "last token": lambda: (
        Net(
            lambda m, x: m.a(m.e(x).cumsum(1).tanh())[:, -1],
            e=nn.Embedding(11, 8),
            a=nn.Linear(8, 3),
        ),
        tokens(),
    ),
    "maximum": lambda: (
        Net(lambda m, x: m.a(m.e(x).mT).amax(2), e=nn.Embedding(11, 8), a=nn.Conv1d(8, 3, 2)),
        tokens(),
    ),
    "two branches": lambda: (
        Net(
            lambda m, x: m.a(x) + m.b(m.c(x).relu()),
            a=nn.Linear(4, 3),
            b=nn.Linear(8, 3),
            c=nn.Linear(4, 8),
        ),
        floats(4),
    ),
    "skip": lambda: (
        Net(lambda m, x: x + m.b(m.a(x).relu()), a=nn.Linear(4, 8), b=nn.Linear(8, 4)),
        floats(4),
    ),
    "two towers": lambda: (
        Net(
            lambda m, x: (m.a(x[:, 0]) * m.b(x[:, 1])).sum(1),
            a=nn.Embedding(11, 4),
            b=nn.Embedding(11, 4),
        ),
        tokens(2),
    ),
    "bare head": lambda: (
        Net(lambda m, x: m.a(x).relu() @ m.w, a=nn.Linear(4, 32), w=bare(32, 3)),
        floats(4),
    ),
    "enlarged mask": lambda: (
        nn.Sequential(
            nn.Conv2d(1, 1, 3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Sigmoid()
        ),
        floats(1, 6, 6),
    ),
    "time-first head": lambda: (
        Net(lambda m, x: m.a(x.transpose(0, 1)).mean(0), a=nn.Linear(4, 3)),
        floats(3, 4),
    ),
}


@pytest.mark.parametrize("name", sorted({*ARCHITECTURES, *ENDINGS} - {"mixes examples"}))
def test_the_default_mapping_finds_the_features_of_any_architecture(name):
    torch.manual_seed(0)
    model, make = ENDINGS[name]() if name in ENDINGS else build(name)
    train, test = TensorDataset(*make(400), torch.zeros(400)), make(100)
    gpex = cg.GPEX(model, train, noise=0.1, training=cg.Training(steps=0))
    fidelity = gpex.fidelity(test)
    assert fidelity.correlation.mean() > 0.97
    assert_close(gpex.predict([t[:1] for t in test]), fidelity.predictions[:1], **LOOSE)


def test_an_attention_mask(tmp_path):
    model, train, (x, y) = attended()
    gpex = cg.GPEX(model, train, layer=model.attention, training=cg.Training(steps=50))
    fidelity, mask = gpex.fidelity((x, y)), model.attention(x).detach().requires_grad_()
    assert_close(fidelity.outputs, mask.flatten(1))
    assert fidelity.correlation.min() > 0.99

    replaced = model.rest(x, gpex.predict(x).view_as(mask))
    assert fidelity.agreement == (replaced.argmax(1) == model(x).argmax(1)).float().mean()
    assert fidelity.surrogate_accuracy == (replaced.argmax(1) == y).float().mean()
    with pytest.raises(KeyboardInterrupt), gpex.substituted():
        assert_close(model(x), replaced)
        assert_close(model(x=x[:3]), replaced[:3])
        with pytest.raises(InputError, match="whole model"):
            model.attention(x)
        raise KeyboardInterrupt
    assert torch.equal(model(x), model.rest(x, mask))

    (gradient,) = torch.autograd.grad(
        F.cross_entropy(model.rest(x, mask), y, reduction="sum"), mask
    )
    scores = torch.stack([gpex.attribute(x, target=head) for head in range(16)], 1)
    assert_close(gpex.influence((x, y)), -(gradient.view(-1, 16, 1) * scores).sum(1))
    assert_close(gpex.neighbors(x, target=(0, 1, 2)), gpex.neighbors(x, target=6))
    gpex.save(tmp_path / "gpex")
    assert_close(cg.load(tmp_path / "gpex", model, train).attribute(x, 5), scores[:, 5])
    with pytest.raises(InputError, match="16 heads"):
        cg.TargetDerivative(model, train, kernel=gpex.kernel).fit()


def test_a_mask_that_is_nearly_always_saturated():
    model, train, (x, _) = attended(2000)
    model.attention[2].weight.data *= 3
    model.attention[2].bias.data += 9 - model.attention[:3](x).mean()
    fidelity = cg.GPEX(model, train, layer="attention", training=QUICK).fidelity(train)
    assert fidelity.outputs.median() > 0.999 and fidelity.correlation.mean() > 0.99


def test_one_regression_branch_of_several():
    torch.manual_seed(0)
    parts = {"trunk": nn.Linear(5, 12), "kind": nn.Linear(12, 4), "price": nn.Linear(12, 1)}
    model = Net(lambda m, x: (m.kind(h := m.trunk(x).relu()), m.price(h)), **parts)
    x = torch.randn(600, 5)
    gpex = cg.GPEX(model, TensorDataset(x[:500]), layer="price", training=QUICK)
    assert gpex.fidelity(x[500:]).correlation.item() > 0.99
    kinds = model(x)[0]
    with gpex.substituted():
        inside = model(x)
    assert_close(inside, (kinds, gpex.predict(x)))


@pytest.mark.parametrize("mapping", [None, own_mapping()], ids=["default", "own"])
@pytest.mark.parametrize("dead", [[1], [0, 1, 2]])
def test_heads_that_never_vary_are_reported(dead, mapping):
    model, train, (x, _) = table(500)
    model[3].weight.data[dead], model[3].bias.data[dead] = 0, 2.0
    gpex = cg.GPEX(model, train, mapping=mapping, noise=0.1, training=QUICK)
    assert (
        gpex.constant_heads.tolist() == dead == gpex.fidelity(x).constant.nonzero()[:, 0].tolist()
    )
    assert_close(
        gpex.predict(x)[:, dead],
        torch.full((8, len(dead)), 2.0),
        atol=0.6 if mapping else 0.01,
        rtol=0,
    )
    assert gpex.history.isfinite().all()


def test_outputs_with_a_large_offset():
    model, train, _ = table(600)
    model[3].bias.data += 100 * model(train.tensors[0]).std(0)
    assert cg.GPEX(model, train).fidelity(torch.randn(200, 6)).correlation.min() > 0.99


def test_a_thousand_heads_in_a_small_budget():
    model, train, (x, _) = attended(300, side=64)
    gpex = cg.GPEX(model, train, layer="attention", noise=0.1, memory_budget=2**26, training=QUICK)
    correlation = gpex.fidelity(x).correlation
    assert correlation.shape == (1024,) and correlation.mean() > 0.99
    assert gpex.neighbors(train.tensors[0][:3], 1, 1000).indices.tolist() == [[0], [1], [2]]


def test_outputs_of_varying_size_are_refused():
    data = [(torch.ones(3 + i % 2, 2), 0) for i in range(8)]
    with pytest.raises(InputError, match="Pad the inputs"):
        cg.GPEX(nn.Linear(2, 1), data).fit()


@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_hugging_face_classifiers_with_dynamic_padding(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_dim": 16}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=20, pad_token_id=0, initializer_range=0.3, **sizes
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    texts = [torch.randint(1, 20, (2 + i % 5,)) for i in range(340)]

    def collate(texts):
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}

    gpex = cg.GPEX(model, DataLoader(texts[:300], collate_fn=collate), training=QUICK)
    batch, alone = collate(texts[300:]), collate(texts[300:301])
    assert gpex.fidelity(batch).correlation.min() > 0.99
    assert_close(gpex.influence(alone), gpex.influence(batch)[:1], **LOOSE)
    maps = cg.SimilarityMap(gpex).attribute(batch, collate(texts[:40]))
    assert_close(maps["input_ids"].sum(1), gpex.similarity(batch, collate(texts[:40])))
    assert not maps["attention_mask"].any() and not maps["input_ids"][batch["input_ids"] == 0].any()
    with gpex.substituted():
        logits = model(**batch).logits
    assert_close(logits, gpex.predict(batch))


@pytest.mark.parametrize("mapping", [None, own_mapping()], ids=["default", "own"])
def test_the_joint_loss_draws_the_network_to_its_processes(mapping):
    model, train, (x, _) = table()
    gpex = cg.GPEX(model, train, mapping=mapping, training=QUICK)
    (mean, variance), penalty = gpex.posterior(x), gpex.joint_loss()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    twin = copy.deepcopy(model)
    expected = ((mean - twin(x)) ** 2 / (variance / gpex.noise)).mean()
    expected.backward()
    penalty(x, model(x)).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        penalty(x).backward()
        optimizer.step()
    assert penalty(x) < 0.1 * expected
    with pytest.raises(InputError, match="3 values for each of 8"):
        penalty(x, model(x)[:, :1])


def test_no_agreement_is_claimed_for_an_output_that_the_model_ignores():
    parts = {"lstm": nn.LSTM(2, 3, batch_first=True), "head": nn.Linear(3, 2)}
    model, x = Net(lambda m, x: m.head(m.lstm(x)[1][0][-1]), **parts), torch.randn(40, 4, 2)
    assert (
        cg.GPEX(model, TensorDataset(x), layer="lstm", training=QUICK).fidelity(x).agreement is None
    )


def test_substitution_in_a_compiled_model():
    model, x = torch.compile(nn.Linear(3, 2), backend="eager"), torch.randn(40, 3)
    gpex = cg.GPEX(model, TensorDataset(x), training=QUICK)
    expected = gpex.predict(x)
    with gpex.substituted():
        assert torch.equal(model(x), expected)


def test_a_backbone_without_a_head_is_its_own_features():
    def blocks(m, x):
        for layer in m.layers:
            x = x + layer(x.tanh())
        return x.mean(1)

    torch.manual_seed(0)
    model = Net(blocks, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(5)))
    x, passes = torch.randn(120, 3, 8), []
    model.layers[4].register_full_backward_hook(lambda *_: passes.append(1))
    gpex, outputs = cg.GPEX(model, TensorDataset(x[:100])), model(x).detach()
    assert gpex.fidelity(x[100:]).correlation.min() > 0.999 and not passes
    cosines = F.normalize(outputs[100:]) @ F.normalize(outputs[:100]).T
    assert (gpex.neighbors(x[100:], 5).indices == cosines.argmax(1, True)).any(1).sum() >= 18

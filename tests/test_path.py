"""Fine-tuned models: the sketch against its dense formula, the path, its base, and retraining."""

import copy
import math
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from families import build, padded
from oracle import assert_close, jacobians, singles
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex import tuned
from captum_gpex.errors import InputError
from captum_gpex.kernels import Path, Sketch
from captum_gpex.kernels.adapters import redrawn
from captum_gpex.problem import Network, TrainSet


@pytest.fixture(autouse=True)
def _small_models_count_as_large(monkeypatch):
    monkeypatch.setattr("captum_gpex.tuned.FINE_TUNED", 0)
    monkeypatch.setattr("captum_gpex.tuned.VOCABULARY", 20)


def nudged(model):
    """A copy whose trainable parameters have moved a little."""
    model = copy.deepcopy(model)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.03 * torch.randn_like(parameter)
    return model


def regression(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    x = torch.randn(30, 6).double() * torch.logspace(-0.5, 0.5, 6)
    return model, TensorDataset(x, torch.randn(30, 1).double())


def side(gradients, kept, knee=tuned.KNEE):
    """`Lᵀ L` for matrices (examples, this side, the other)."""
    covariance = torch.einsum("nij,nkj->ik", gradients, gradients)
    covariance /= covariance.diag().mean()
    scales = (covariance.diag() + 1e-3) ** -0.25
    values, vectors = torch.linalg.eigh(scales[:, None] * covariance * scales)
    vectors = scales[:, None] * vectors[:, -kept:]
    return vectors / (1 + values[-kept:] / values.mean() / knee) @ vectors.T


def gradients(model, x):
    """By each parameter, (examples, rows, columns)."""
    sizes = [p.numel() for p in model.parameters()]
    parts = jacobians(model, singles(x))[1][:, 0].split(sizes, 1)
    return [part.view(len(x), len(p), -1) for part, p in zip(parts, model.parameters())]


def dense_sketch(fitted_to, balanced_on, rank):
    """The kernel of two lists of gradients."""

    def plain(first, second):
        total = 0
        for g, a, b in zip(fitted_to, first, second):
            kept = max(rank, rank**2 // min(g.shape[1:]))
            moved = side(g, kept) @ a @ side(g.mT, kept) / g.square().sum(0).mean().sqrt()
            total = total + moved.flatten(1) @ b.flatten(1).T
        return total

    spread = plain(balanced_on, balanced_on).triu(1).square().mean().sqrt()
    return lambda first, second: plain(first, second) / spread


@pytest.mark.parametrize("size", [30, 3000])
def test_a_classifiers_common_directions_get_a_ridge_solve_for_the_whole_set(size, monkeypatch):
    monkeypatch.setattr(tuned, "SCALED", 0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    train = TensorDataset(x := torch.randn(size, 6).double(), (x[:, :1] > 0).double())

    def kernel():
        explainer = cg.TargetDerivative(
            model, train, loss_fn=nn.BCEWithLogitsLoss(), kernel=Sketch()
        )
        return explainer.attribute(x[own])[:, own] / (train[own][1] - model(x[own]).sigmoid()).T

    own = TrainSet(train).spread(tuned.SAMPLE // 2)
    found, ridge = kernel(), tuned.RIDGE
    monkeypatch.setattr(tuned, "RIDGE", 1e12)
    values, vectors = torch.linalg.eigh(kernel().detach())
    whole = values[-tuned.COMMON :] * size / len(own)
    values[-tuned.COMMON :] /= 1 + whole / values.mean() / ridge
    expected = vectors * values @ vectors.T
    assert_close(found * size, expected / expected.triu(1).square().mean().sqrt())


def on_the_way(base, model, share):
    start, end, moved = base.state_dict(), model.state_dict(), copy.deepcopy(model)
    moved.load_state_dict({name: start[name].lerp(end[name], share) for name in end})
    return moved


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rank", [3, 64])
def test_the_sketch_is_the_dense_formula(rank, seed):
    model, train = regression(seed)
    x, y = train.tensors
    own = gradients(model, x)
    expected = dense_sketch(own, own, rank)(own, own) * 2 * (y - model(x).detach()).T / len(x)
    found = cg.TargetDerivative(model, train, kernel=Sketch(rank=rank), batch_size=7)
    assert_close(found.attribute(x), expected, 5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_tables_rows_count_inversely_to_their_gradient_and_it_as_much_as_adam_moves_it(seed):
    torch.manual_seed(seed)
    layers = nn.Embedding(40, 4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1, bias=False)
    model, x = nn.Sequential(*layers).double(), torch.rand(30, 40).argsort(1)[:, :3]
    y = model(x).detach() + 1
    table, head = gradients(model, x)
    squares = table.square().sum((0, 2))
    usual = squares[squares > 0].median()
    rows = tuned.TABLE_SHARE * (4 * usual) ** 0.5 / (usual + squares)
    moved = rows[:, None] * table @ side(table.mT, 4, math.inf)
    other = side(head, 1) @ head @ side(head.mT, 12) / head.square().sum(0).mean().sqrt()
    expected = moved.flatten(1) @ table.flatten(1).T + other.flatten(1) @ head.flatten(1).T
    found = cg.TargetDerivative(model, TensorDataset(x, y), kernel=Sketch(), batch_size=7)
    assert_close(F.normalize(found.attribute(x)), F.normalize(expected), 5e-3)


@pytest.mark.parametrize("seed", range(2))
def test_examples_are_read_at_the_middle_and_queries_from_there_on(seed):
    base, train = regression(seed)
    x, y = train.tensors
    model = nudged(base)
    middle, end = (gradients(on_the_way(base, model, t), x) for t in (0.5, 1))
    dealt = [torch.cat([a[::2], b[1::2]]) for a, b in zip(middle, end)]
    asked = [(a + b) / 2 for a, b in zip(middle, end)]
    residuals = 2 * (y - model(x).detach())
    expected = residuals * dense_sketch(dealt, middle, 128)(asked, middle) * residuals.T / len(x)
    assert_close(cg.recommended(model, train, base=base).influence((x, y)), expected, 5e-3)


def test_the_path_is_the_mean_of_the_sketch_along_the_line():
    base, train = regression()
    model, x = nudged(nudged(base)), train.tensors[0][:4]
    start, end = base.state_dict(), model.state_dict()
    points = [{name: start[name].lerp(end[name], t) for name in end} for t in (0.1, 0.6)]
    found, expected = (
        cg.TargetDerivative(model, train, kernel=kernel).attribute(x)
        for kernel in (Path(base, (0.1, 0.6)), 0.5 * Sketch().at(points))
    )
    assert_close(found, expected)
    with pytest.raises(InputError, match="no base that differs"):
        cg.TargetDerivative(model, train, kernel=Path(model)).fit()


def test_every_form_of_the_base_gives_the_same_scores(tmp_path):
    classifier, rows = build("bert flags")
    classifier.bert.save_pretrained(tmp_path / "base")
    torch.save(classifier.bert.state_dict(), tmp_path / "base.pt")
    model = nudged(hf.BertForSequenceClassification.from_pretrained(tmp_path / "base"))
    expected = (explainer := cg.recommended(model, rows)).influence(rows[:2])
    assert "path from the base" in repr(explainer) and "passes" in repr(explainer)
    wrapped = {f"module.bert.{k}": v for k, v in classifier.bert.state_dict().items()}
    for base in classifier.bert, wrapped, tmp_path / "base.pt", str(tmp_path / "base"):
        assert_close(cg.recommended(model, rows, base=base).influence(rows[:2]), expected)
    with pytest.raises(InputError, match="none of the model's matrices"):
        cg.recommended(model, rows, base=nn.Linear(3, 3)).fit()


def test_a_large_model_without_a_base_says_so(monkeypatch):
    monkeypatch.setattr("captum_gpex.tuned.PARAMETERS", 0)
    model, rows = build("gpt2")
    assert "no base was found" in repr(cg.recommended(model, rows, base=model).fit())


def test_the_base_of_a_lora_model_is_its_zero_adapter():
    model, rows = build("llama")
    base = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    model = nudged(base)
    half = {k: v / 2 if "lora_B" in k else v for k, v in model.state_dict().items()}
    found, expected = (
        cg.TargetDerivative(model, rows, kernel=kernel).influence(rows[:2])
        for kernel in (Path(points=[0.5]), Sketch().at([half]))
    )
    assert_close(found, expected)
    assert "path from the base" in repr(cg.recommended(model, rows).fit())


@pytest.mark.parametrize("name", ["gpt2", "bert flags", "t5", "bert answers", "mixtral, balanced"])
def test_batches_budget_files_and_breakdowns_agree(name, tmp_path):
    base, rows = build(name)
    model, queries = nudged(base), padded(rows[:2])
    explainer = cg.recommended(model, rows, base=base)
    expected = explainer.influence(queries)
    assert expected.diagonal().min() > 0
    tight = cg.recommended(model, rows, base=base, batch_size=3, memory_budget=2**20)
    assert_close(tight.influence(queries), expected, 2e-3)
    assert_close(explainer.breakdown(queries, [1, 5]).sum(2), expected[:, [1, 5]], 1e-3)
    layers = explainer.breakdown(queries, [1, 5], by="layer")
    assert_close(sum(layers.values()), expected[:, [1, 5]], 1e-3)
    explainer.save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", model, rows).use_index(tmp_path / "index")
    assert_close(loaded.influence(queries), expected, 5e-3)
    assert_close(loaded.update(rows[2:]).influence(queries) * 6 / 8, expected[:, 2:], 5e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_frozen_matrix_stands_for_an_adapters_other_starts(name):
    model, rows = build(name)
    config = peft.LoraConfig(r=2, lora_alpha=6, fan_in_fan_out=name == "gpt2")
    model = peft.get_peft_model(model, config).eval()
    network = Network(model)
    frozen, (second, factor) = next(redrawn(network, network.trainable))
    named, batch = dict(model.named_parameters()), padded(rows[:1])
    first, squares = named[second.replace("lora_B", "lora_A")].data, []
    spread = first.square().mean().sqrt()
    for _ in range(300):
        first.normal_(std=spread)
        squares.append(torch.autograd.grad(model(**batch).loss, named[second])[0].square().sum())
    explainer = cg.recommended(nudged(model), rows)
    assert explainer.breakdown(rows[:1], [0], by="layer")[frozen.removesuffix(".weight")] > 0
    (whole,) = torch.autograd.grad(model.requires_grad_()(**batch).loss, named[frozen])
    assert_close(factor / tuned.REDRAWN * whole.square().sum(), torch.stack(squares).mean(), 0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "init_lora_weights": "gaussian"},
        {"target_modules": ["embed_tokens", "q_proj", "lm_head"]},
        {"target_modules": "all-linear", "init_lora_weights": "pissa"},
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_every_kind_of_lora_finds_an_example_itself_and_splits_its_score(options):
    model, rows = build("llama")
    model = nudged(peft.get_peft_model(model, peft.LoraConfig(r=2, **options), "my-adapter"))
    for own in rows, rows[:2]:
        scores = (explainer := cg.recommended(model, own)).influence(own)
        assert scores.argmax(1).tolist() == [*range(len(own))]
        assert_close(explainer.breakdown(own, [1]).sum(2), scores[:, [1]], 1e-3)


def test_replicas_paths_are_saved_updated_and_searched(tmp_path):
    base, rows = build("gpt2")
    model, queries = nudged(base), padded(rows[:2])
    explainer = cg.recommended(model, rows, base=base, replicas=2)
    expected, plain = explainer.influence(queries), cg.recommended(model, rows, base=base)
    assert not torch.allclose(expected, plain.influence(queries), rtol=0.01)
    assert explainer.neighbors(padded(rows[3:4]), k=1).indices.tolist() == [[3]]
    explainer.save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", model, rows)
    assert_close(loaded.self_influence(), explainer.self_influence())
    assert_close(loaded.update(rows[2:]).influence(queries) * 6 / 8, expected[:, 2:], 1e-3)


def test_every_block_counts_and_a_token_that_no_label_follows_does_not():
    base, rows = build("gpt2", n_layer=3)
    explainer = cg.recommended(nudged(base), rows, base=base)
    layers = explainer.breakdown(rows[:1], [3], by="layer")
    assert all(layers[f"transformer.h.{block}.mlp.c_fc"] != 0 for block in range(3))
    shares = explainer.breakdown(rows[:1], [3])[0, 0].abs()
    assert shares[-1] < 1e-3 * shares[:-1].min()


def test_from_trainer_takes_a_base(tmp_path):
    base, rows = build("llama")
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = hf.Trainer(model := nudged(base), arguments, padded, rows)
    expected = cg.recommended(model, rows, base=base).influence(rows[:2])
    assert_close(cg.from_trainer(trainer, base=base).influence(padded(rows[:2])), expected, 2e-3)


def test_the_bar_gives_the_cost_and_can_be_silenced(capsys):
    base, train = regression()
    cg.recommended(nudged(base), train, base=base).fit(show_progress=False)
    assert capsys.readouterr().err == ""
    cg.recommended(nudged(base), train, base=base, replicas=2).fit(show_progress=True)
    assert "Replica 2/2" in (shown := capsys.readouterr().err) and "passes in all" in shown


def test_the_path_predicts_retraining_better_than_the_tangent_kernel():
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x, adam = x.float() / 16, partial(torch.optim.Adam, lr=0.01)

    def fresh():
        return nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 10))

    shifted = TensorDataset(x[400:1400].roll(1, 1), y[400:1400])
    base = cg.metrics.Recipe(fresh, adam, F.cross_entropy, epochs=4)(shifted, 0)
    base[2].reset_parameters()  # a new head
    again = partial(copy.deepcopy, base)
    tune = cg.metrics.Recipe(again, adam, F.cross_entropy, epochs=4, batch_size=32)
    model = tune(train := TensorDataset(x[:300], y[:300]), 9)
    explainers = {
        "path": cg.recommended(model, train, base=base),
        "tangent": cg.TargetDerivative(model, train),
    }
    report = cg.metrics.linear_datamodeling_score(
        explainers, tune, train, (x[-40:], y[-40:]), subsets=200, seeds=(0,), show_progress=False
    )
    assert report.compare("path", "tangent")["lds"].low > 0


@pytest.mark.parametrize("adapter", [False, True])
def test_a_classifier_scales_each_logit_on_the_path(adapter, monkeypatch):
    monkeypatch.setattr(tuned, "ADAPTER", 2 * adapter)
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    x, y, model = torch.randn(20, 4).double(), torch.arange(20) % 3, nudged(base)
    explainer = cg.recommended(model, TensorDataset(x, y), base=base)
    found = explainer.breakdown((x[:4], y[:4]), torch.arange(20), by="layer")["(scales)"]
    middle, final = (on_the_way(base, model, t)(x).detach() for t in (0.5, 1))
    middle, final, hot = (
        middle - middle.mean(1)[:, None],
        final - final.mean(1)[:, None],
        F.one_hot(y),
    )
    asked = sum(F.normalize(hot - f.softmax(1), torch.inf) * f for f in (middle, final))
    asked *= (hot - final.softmax(1)).amax(1)[:, None]
    warm = (middle / tuned.MIDDLE_WARMTH if adapter else final) / tuned.WARM
    expected = asked[:4] @ ((hot - warm.softmax(1)) * middle).T
    assert_close(found / found.norm(), expected / expected.norm())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("probed", "spanning"), [(16, 9), (20, 9), (20, 20)])
def test_the_linear_probe_is_a_head_trained_on_the_base(
    probed, spanning, sigmoid, seed, monkeypatch
):
    for name, value in ("PROBED", probed), ("PROBE_SPAN", spanning), ("PROBE_SIZE", 16):
        monkeypatch.setattr(tuned, name, value)
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(7, 4), nn.Tanh(), nn.Flatten(), nn.Linear(20, 3)).double()
    x, y, model = torch.randn(24, 5, 7).double(), torch.randint(3, (24,)), nudged(base)
    y = (torch.rand(24, 3) < 0.4).double() if sigmoid else y
    loss = (
        nn.BCEWithLogitsLoss(reduction="sum") if sigmoid else nn.CrossEntropyLoss(reduction="sum")
    )
    train = TensorDataset(x[:20], y[:20])
    explainer = cg.recommended(model, train, base=base, loss_fn=loss, batch_size=7)
    found = explainer.breakdown((x[20:], y[20:]), torch.arange(20), by="layer")["(linear probe)"]

    own = TrainSet(train).spread(probed)
    few, length = TrainSet(train).spread(spanning, own), (probed / 16) ** 0.5
    layers = x.mean(1), base[:3](x).detach()
    layers = [layer - layer[few].mean(0) for layer in layers]
    inputs = F.normalize(torch.cat([layer / layer[few].norm() for layer in layers], 1))
    inputs = F.pad(inputs, (0, 1), value=tuned.PROBE_BIAS)
    inputs = inputs @ inputs[few].pinverse() @ inputs[few]
    head, steps = torch.zeros(28, 3).double().requires_grad_(), math.ceil(30 * length)
    rate = tuned.PROBE_RATE * length * (2 if sigmoid else 3) ** 0.5 / steps / probed
    descent = torch.optim.SGD([head], rate)
    for _ in range(steps):
        descent.zero_grad()
        loss(inputs[own] @ head, y[own]).backward()
        descent.step()

    def residual(logits):
        return -torch.func.grad(loss)(logits.detach(), y)

    ridge = tuned.PROBE_RIDGE / length * torch.eye(28)
    kernel = inputs @ (inputs[own].T @ inputs[own] / probed + ridge).inverse()
    probe, final = residual(inputs @ head), residual(model(x))
    asked = final if sigmoid else F.normalize(probe, torch.inf) * final.abs().amax(1, keepdim=True)
    expected = (kernel @ inputs.T * (asked @ probe.T))[20:, :20]
    assert_close(found / found.norm(), expected / expected.norm(), 1e-4)


@pytest.mark.parametrize(("depth", "recipe"), [(2, "influence"), (40, "Sketch")])
def test_a_deep_network_without_a_base_gets_the_sketch(depth, recipe):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth)))
    train = TensorDataset(torch.randn(20, 3), torch.arange(20) % 3)
    assert recipe in repr(cg.recommended(model, train, replicas=0).fit())


def test_a_probe_without_a_base_leaves_the_models_outputs_alone(monkeypatch):
    monkeypatch.setattr("captum_gpex.tuned.PARAMETERS", 0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    x, y = torch.randn(20, 4), torch.arange(20) % 3
    explainer = cg.recommended(model, TensorDataset(x, y))
    assert_close(explainer.attribute(x), explainer.attribute(x, target=model(x).argmax(1)))
    assert "no base was found, and a linear probe" in repr(explainer)


def test_padding_that_no_mask_names_does_not_reach_the_scores():
    class Pooling(nn.Sequential):
        def forward(self, x):
            return self[1]((self[0](x).tanh() * F.normalize(x.any(2).to(x), 1)[..., None]).sum(1))

    def collate(rows):
        x, y = zip(*rows)
        return pad_sequence(x, batch_first=True), torch.tensor(y)

    torch.manual_seed(0)
    model = nudged(base := Pooling(nn.Linear(4, 6), nn.Linear(6, 3)))
    rows = [(torch.randn(1 + i % 7, 4), i % 3) for i in range(20)]
    explainer = cg.recommended(model, DataLoader(rows, collate_fn=collate), base=base)
    assert_close(explainer.influence(collate(rows[:7]))[:1], explainer.influence(collate(rows[:1])))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_the_shortcut_is_its_formula_up_to_the_noise_of_its_codes(name, monkeypatch):
    monkeypatch.setattr("captum_gpex.kernels.shortcut._CODE", 2**13)
    model, rows = build(name)
    explainer = cg.TargetDerivative(model.eval(), rows, kernel=Sketch())
    found = explainer.breakdown(rows, torch.arange(len(rows)), by="layer")
    shift, size, parts = int(name == "gpt2"), model.config.vocab_size, []
    for row in rows:
        ids, labels = row["input_ids"], row["labels"][shift:]
        chances = model(**padded([row])).logits[0, : len(labels)].detach().softmax(1)
        places = (labels >= 0).nonzero()[:, 0].tolist()
        seen = [ids[: place + 1] if shift else ids for place in places]
        residual = 1 - chances[places, labels[places]].min()
        parts.append([(*pair, residual) for pair in zip(seen, labels[places])])
    read = torch.cat([part[-1][0] for part in parts]).bincount(minlength=size)
    predicted = torch.stack([p[1] for part in parts for p in part]).bincount(minlength=size)
    rarity, gradients = (
        (1 + read.maximum(predicted)) ** -0.5,
        torch.zeros(len(rows), size, size + 1),
    )
    for gradient, part in zip(gradients, parts):
        for seen, label, residual in part:
            weights = rarity[seen] * tuned.DECAY ** (shift * torch.arange(len(seen)).flip(0))
            bag = F.normalize(torch.zeros(size).index_add(0, seen, weights), dim=0)
            gradient[label] += F.pad(bag, (0, 1), value=tuned.BIAS) * rarity[label] * residual
        gradient /= len(part)
    expected = gradients.flatten(1) @ gradients.flatten(1).T / len(rows) * tuned.SHORTCUT_SHARE
    assert_close(found.pop("(shortcut)"), expected, 0.03)
    lengths = [sum(p[2] ** 2 for p in part) / len(part) ** 2 / len(rows) for part in parts]
    assert_close(sum(found.values()).diagonal(), torch.stack(lengths), 1e-3)


def test_a_fact_is_traced_to_the_text_that_has_both_its_subject_and_its_answer(monkeypatch):
    monkeypatch.setattr(tuned, "SHORTCUT_SHARE", 100)  # above the noise of so small a model
    base, _ = build("gpt2")
    subject, answer, filler = 20, 21, torch.randint(3, 15, (12, 6))
    filler[0, 1], filler[0, 4], filler[1, 1], filler[2, 4] = subject, answer, subject, answer
    rows = [{"input_ids": ids, "labels": ids} for ids in filler]
    labels = torch.tensor([-100, -100, answer])
    query = [{"input_ids": torch.tensor([subject, 16, answer]), "labels": labels}]
    explainer = cg.recommended(nudged(base), rows, base=base)
    assert explainer.influence(query, k=2).indices.tolist() == [[0, 2]]
    assert {*explainer.breakdown(query, [0])[0, 0].topk(2).indices.tolist()} == {1, 3}

"""Models that compute their own loss are explained by it."""

import copy
from functools import partial

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from families import FAMILIES, WORDS, build, gradients, padded, tangent_scores
from oracle import assert_close
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import BudgetError, InputError


def scores(model, data, queries, **options):
    return cg.TargetDerivative(model, data, **options).influence(queries)


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_are_those_of_a_loop_over_single_rows(name):
    model, rows = build(name)
    settings = model.config.to_dict()
    explainer = cg.TargetDerivative(model, rows)
    ones = torch.cat([explainer.influence(rows[i : i + 1]) for i in range(3)])
    assert_close(ones, tangent_scores(model, rows), 1e-3)
    assert model.config.to_dict() == settings and "the model's own" in repr(explainer)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "gpt2 classes", "llama", "bert answers", "roberta tags"])
def test_padding_on_either_side_changes_no_score(name, side):
    model, rows = build(name)
    collate = partial(padded, side=side, pad=model.config.pad_token_id or 0)
    found = scores(model, DataLoader(rows, 4, collate_fn=collate), collate(rows[:3]))
    assert_close(found, tangent_scores(model, rows), 1e-3)


def test_labels_padded_with_a_token_count_no_more_than_in_a_row_alone():
    def collate(rows):
        batch = padded(rows)
        return batch | {"labels": batch["input_ids"]}

    model, rows = build("gpt2")
    rows = [row | {"labels": row["input_ids"]} for row in rows]
    found = scores(model, DataLoader(rows, 4, collate_fn=collate), collate(rows[:3]))
    assert_close(found, tangent_scores(model, rows), 1e-3)


def test_padding_that_matters_is_found_though_only_one_row_is_short():
    def collate(rows):
        return {key: value for key, value in padded(rows).items() if key != "attention_mask"}

    model, rows = build("bert flags", 200)
    rows = [row | {"input_ids": row["input_ids"][: 4 - (i == 77)]} for i, row in enumerate(rows)]
    found = scores(model, DataLoader(rows, 4, collate_fn=collate), collate(rows[:3]))
    assert_close(found[:, 77:78], tangent_scores(model, [*rows[:3], rows[77]])[:, 3:] / 50, 1e-3)


@pytest.mark.parametrize("name", ["gpt2", "mixtral, balanced"])
def test_row_without_a_label_scores_zero(name):
    model, rows = build(name)
    rows[5]["labels"].fill_(-100)
    assert not scores(model, rows, rows[:1])[:, 5].any()


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_with_gradient_checkpointing(dora):
    model, rows = build("gpt2")
    model.gradient_checkpointing_enable()
    settings = {"r": 2, "init_lora_weights": False, "fan_in_fan_out": True, "use_dora": dora}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    assert_close(scores(model, rows, padded(rows[:3])), tangent_scores(model, rows), 1e-3)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_bfloat16_weights_give_the_scores_of_their_values(name):
    model, rows = build(name)
    assert_close(scores(model.bfloat16(), rows, rows[:3]), tangent_scores(model, rows), 1e-3)


def test_model_that_casts_to_half_precision_by_itself():
    model = nn.Linear(4, 3).bfloat16()
    data = TensorDataset(torch.randn(6, 4).bfloat16(), torch.arange(6) % 3)
    expected = tangent_scores(model, data, lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]))
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    assert_close(scores(model, data, data[:3]), expected, 0.05)


@pytest.mark.parametrize("length", [3, 14])
def test_large_tied_vocabulary_gives_the_same_scores_by_every_route(length, tmp_path):
    model, rows = build("gpt2", 5, vocab_size=9000, n_embd=16)
    rows = [dict.fromkeys(row, torch.randint(30, (length - i % 2,))) for i, row in enumerate(rows)]
    each, explainer = gradients(model, rows), cg.TargetDerivative(model, rows)
    assert_close(explainer.influence(rows), each @ each.T / 5, 1e-3)
    assert_close(explainer.self_influence(), each.square().sum(1) / 5, 1e-3)
    assert_close(explainer.influence(rows, aggregate=True), (each.sum(0) @ each.T)[None] / 5, 1e-3)
    damped = scores(model, rows, rows, kernel=cg.kernels.Influence("ekfac", damping=1e7))
    assert_close(damped * 1e7, each @ each.T / 5, 1e-3)
    found = explainer.use_index(tmp_path / "index", rank=128).influence(rows)
    assert_close(found, each @ each.T / 5, 0.2)


@pytest.mark.parametrize("curvature", ["exact", "cg"])
def test_influence_on_a_language_model_inverts_the_gauss_newton_matrix(curvature):
    model, rows = build("gpt2", 4)
    norm = model.requires_grad_(False).transformer.ln_f.requires_grad_()
    twin, hessian = copy.deepcopy(model).double().eval(), 0.1 * torch.eye(16).double()
    for row in rows:

        def logits(theta, row=row):
            values = {"transformer.ln_f.weight": theta[:8], "transformer.ln_f.bias": theta[8:]}
            result = torch.func.functional_call(twin, values, (row["input_ids"][None],))
            return result.logits[0, :-1][row["labels"][1:] != -100]

        theta = torch.cat([norm.weight, norm.bias]).detach().double()
        p, j = logits(theta).softmax(1), torch.func.jacrev(logits)(theta)
        w = torch.diag_embed(p) - p[:, :, None] * p[:, None]
        hessian += (j.mT @ w @ j).mean(0) / len(rows)
    each = gradients(model, rows)
    found = scores(model, rows, rows, kernel=cg.kernels.Influence(curvature, damping=0.1))
    assert_close(found, each @ torch.linalg.solve(hessian, each.T) / 4, 1e-3)


@pytest.mark.parametrize("name", ["t5", "mixtral, balanced", "bert answers"])
@pytest.mark.parametrize("kernel", ["last_layer", "ekfac", "low_rank"])
def test_other_kernels_ignore_batches_and_survive_saving(name, kernel, tmp_path, monkeypatch):
    monkeypatch.setattr("captum_gpex.curvature.ekfac.EXACT_WORK", 0)  # as on a real model
    model, rows = build(name, 5)
    kernel = kernel if kernel == "last_layer" else cg.kernels.Influence(kernel)
    explainer = cg.TargetDerivative(model, rows, kernel=kernel, batch_size=2)
    found = explainer.influence(rows[:2])
    assert (found.diagonal() > 0).all()
    explainer.save(tmp_path / "file")
    assert_close(
        cg.load(tmp_path / "file", model, rows, batch_size=5).influence(rows[:2]), found, 1e-3
    )


def test_methods_that_need_every_output_are_refused_at_once():
    model, rows = build("gpt2", 40, vocab_size=30_000)
    with pytest.raises(BudgetError, match="TargetDerivative"):
        cg.SurrogateDerivative(model, rows, memory_budget=2**29).fit()
    with pytest.raises(InputError, match="ekfac"):
        cg.TargetDerivative(model, rows, kernel=cg.kernels.Influence("cg")).fit()


@pytest.mark.parametrize("side", ["left", "right"])
def test_negative_positions_count_from_the_last_real_token(side):
    model, rows = build("gpt2")
    prompts = [{"input_ids": row["input_ids"]} for row in rows[:3]]
    explainer, training = cg.TargetDerivative(model, rows), gradients(model, rows)
    for target, place in ((-1, 5), -1), ((-2, 5), -2), (5, -1):
        own = gradients(model, prompts, lambda m, batch, at=place: m(**batch).logits[0, at, 5])
        found = explainer.attribute(padded(prompts, side), target)
        assert_close(found, -own @ training.T / len(rows), 1e-3)
    top = gradients(model, prompts, lambda m, batch: m(**batch).logits[0, -1].max())
    assert_close(explainer.attribute(padded(prompts, side)), -top @ training.T / len(rows), 1e-3)
    assert explainer.neighbors(padded(prompts, side), k=1).indices.tolist() == [[0], [1], [2]]


def test_test_loss_sets_what_is_measured_on_queries():
    def last(outputs, labels):
        return -outputs.logits[:, -1].log_softmax(1).gather(1, labels[:, -1:]).sum()

    model, rows = build("t5")
    own = gradients(model, rows[:1], lambda m, batch: last(m(**batch), batch["labels"]))
    found = scores(model, rows, rows[:1], test_loss_fn=last)
    assert_close(found, own @ gradients(model, rows).T / len(rows), 1e-3)


def test_encoder_decoder_without_an_answer_is_refused():
    model, rows = build("bart")
    with pytest.raises(InputError, match="needs the answer"):
        cg.TargetDerivative(model, rows).attribute({"input_ids": rows[0]["input_ids"][None]})


@pytest.mark.parametrize(
    "loss_fn", [nn.CrossEntropyLoss(), lambda out, labels: F.cross_entropy(out.logits.mT, labels)]
)
def test_unshifted_loss_of_a_causal_model_is_refused(loss_fn):
    model, rows = build("gpt2")
    with pytest.raises(InputError, match="does not shift"):
        scores(model, rows, rows[:1], loss_fn=loss_fn)


class Own(nn.Module):
    def __init__(self, loss, pack):
        super().__init__()
        self.body, self.head, self.loss, self.pack = nn.Linear(4, 5), nn.Linear(5, 9), loss, pack

    def forward(self, x, targets=None):
        logits = self.head(hidden := self.body(x).tanh())
        return self.pack(logits, None if targets is None else self.loss(logits, targets, hidden))


@pytest.mark.parametrize(
    "pack", [lambda f, loss: (f, loss), lambda f, loss: {"loss": loss, "logits": f}]
)
@pytest.mark.parametrize(
    "loss",
    [
        lambda f, y, hidden: F.cross_entropy(f, y),
        lambda f, y, hidden: F.cross_entropy(f, y, label_smoothing=0.2),
        lambda f, y, hidden: F.cross_entropy(f, y) + 0.1 * hidden.square().mean(),
        lambda f, y, hidden: (F.cross_entropy(f, y, reduction="none") * (1 + 9 * (y == 8))).mean(),
    ],
)
def test_a_users_own_loss_of_any_form(loss, pack):
    def reference(model, batch):
        result = model(*batch)
        return result[1] if isinstance(result, tuple) else result["loss"]

    torch.manual_seed(0)
    model, labels = Own(loss, pack), torch.arange(100) % 8
    data = TensorDataset(torch.randn(100, 4), labels.index_fill(0, torch.tensor(50), 8))
    explainer = cg.TargetDerivative(model, data)
    assert_close(explainer.influence(data[:3]), tangent_scores(model, data, reference), 1e-4)
    own = gradients(model, [data[0]], lambda m, batch: m.head(m.body(batch[0]).tanh())[0, 2])
    expected = -own @ gradients(model, data, reference).T / 100
    assert_close(explainer.attribute(data[:1][0], 2), expected, 1e-4)


def test_own_loss_of_labels_under_any_name():
    class Named(Own):
        def forward(self, x, wanted):
            return {"loss": F.smooth_l1_loss(self.head(self.body(x)), wanted)}

    model = Named(None, None)
    rows = [{"x": torch.randn(4), "wanted": torch.randn(9)} for _ in range(6)]
    expected = tangent_scores(model, rows, lambda m, batch: m(**batch)["loss"])
    assert_close(scores(model, rows, rows[:3]), expected, 1e-4)


@pytest.fixture(scope="module")
def tokenizer():
    special = ["[PAD]", "[UNK]", "[MASK]", "[CLS]", "[SEP]"]
    words = [*special, *(f"w{i}" for i in range(WORDS - 5))]
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})


@pytest.mark.parametrize("form", ["plain", "torch", "collated", "stream"])
def test_data_set_with_columns_that_the_model_does_not_take(form, tokenizer):
    model, rows = build("roberta tags", pad_token_id=0)
    extra = {"text": "some words", "word_ids": [None, 0]}
    table = datasets.Dataset.from_list(
        [{k: v.tolist() for k, v in r.items()} | extra for r in rows]
    )
    data = {
        "plain": table,
        "torch": table.remove_columns("word_ids").with_format("torch"),
        "collated": DataLoader(table, collate_fn=hf.DataCollatorForTokenClassification(tokenizer)),
        "stream": table.to_iterable_dataset(),
    }[form]
    assert_close(scores(model, data, table.select(range(3))), tangent_scores(model, rows), 1e-3)


@pytest.mark.parametrize("seed", [None, 3])
def test_collator_that_masks_at_random_gives_each_row_one_mask(seed, tokenizer):
    model, rows = build("bert masked")
    texts = [{"input_ids": row["input_ids"].clamp(min=5).tolist()} for row in rows]
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6, seed=seed)
    loader = DataLoader(texts, collate_fn=collator)
    explainer = cg.TargetDerivative(model, loader)
    found = explainer.influence(texts)
    assert_close(found, found.T, 1e-4)
    assert_close(explainer.self_influence(), found.diagonal(), 1e-4)
    assert_close(scores(model, loader, texts, batch_size=3), found, 1e-4)


def test_one_long_row_gets_a_pass_of_its_own_or_an_error_with_its_index():
    model, rows = build("gpt2", 200, n_positions=600)
    rows[150] = dict.fromkeys(rows[0], torch.randint(3, WORDS, (600,)))
    sizes = []
    model.transformer.wte.register_forward_hook(lambda _, args, out: sizes.append(args[0].numel()))
    found = scores(model, rows, rows[:3], memory_budget=2**24)
    assert_close(found[:, 150:151], tangent_scores(model, [*rows[:3], rows[150]])[:, 3:] / 50, 1e-3)
    assert max(sizes) <= 1200
    sizes.clear()
    with pytest.raises(BudgetError, match=r"training example 150, of shape \(600,\)"):
        scores(model, rows, rows[:3], memory_budget=2**20)
    assert max(sizes) < 100

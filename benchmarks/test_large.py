"""Large training sets and large models: the tables of docs/scale.md.

pytest benchmarks/test_large.py
"""

from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from benchmarks.datasets import flip_labels, text_rows
from benchmarks.measure import benchmarked, measure
from benchmarks.speed_models import EXPLAINERS, MODELS, prepared
from benchmarks.training import train


def trained(task, train_set):
    model = train(task, train_set)
    return replace(model, checkpoints=model.checkpoints[-1:])


@cache
def tenfold():
    task = replace(MODELS["mlp"], size=50_000, epochs=2)
    return trained(task, task.load()[0])


@cache
def million():
    """Rows of 32 random numbers, labelled by the largest of the first ten."""
    x = torch.randn(10**6, 32, generator=torch.Generator().manual_seed(0))

    def model():
        return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))

    task = replace(MODELS["mlp"], model=model, epochs=1, batch_size=1024)
    return trained(task, TensorDataset(x, x[:, :10].argmax(1)))


@pytest.mark.parametrize("explainer", EXPLAINERS)
def test_ten_times_the_data(benchmark, report, explainer):
    (usual, test_set), large = prepared("mlp"), tenfold()
    few = measure(lambda: EXPLAINERS[explainer](usual).influence(test_set[:100], k=10), 0.5)
    many = benchmarked(
        benchmark, lambda: EXPLAINERS[explainer](large).influence(test_set[:100], k=10)
    )
    cells = {"5,000 (s)": f"{few.seconds:.3g}", "50,000 (s)": f"{many.seconds:.3g}"}
    report(explainer, cells | {"Ratio": f"{many.seconds / few.seconds:.1f}", "MiB": many.memory})


@pytest.mark.parametrize(
    "explainer", ["TracInCP", "target × EK-FAC", "surrogate × last layer", "GPEX", "recommended"]
)
def test_a_million_examples(benchmark, report, explainer):
    data = million()
    found = benchmarked(
        benchmark, lambda: EXPLAINERS[explainer](data).influence(data.train_set[:100], 10)
    )
    report(explainer, {"Seconds": f"{found.seconds:.1f}", "MiB": found.memory})


@pytest.mark.parametrize("size", [10_000, 100_000], ids=["short", "long"])
def test_label_audit(benchmark, report, size):
    """Draws from 12,000 news texts, each with a fifth of its words masked."""
    task, generator = replace(MODELS["transformer"], size=12_000, epochs=1), torch.Generator()
    x, y = task.load()[0][torch.randint(12_000, (size,), generator=generator)]
    x = torch.where((torch.rand(x.shape, generator=generator) < 0.2) & (x > 0), 1, x)
    data, wrong = flip_labels(TensorDataset(x, y), 0.05)
    explainer = cg.recommended(train(task, data, track=False).model, data)
    found = benchmarked(benchmark, explainer.self_influence)
    auroc = cg.metrics.mislabel_detection({"ours": found.value}, wrong).auroc["ours"].mean
    print(explainer)
    cells = {"Seconds": f"{found.seconds:.0f}", "MiB": found.memory, "AUROC": f"{auroc:.3f}"}
    report(f"{size:,} texts", cells)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_pretrained_distilbert(benchmark, report, lora, tmp_path):
    """Tuned by the Trainer on 128 news texts; 8 queries."""
    torch.manual_seed(0)
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    if lora:
        settings = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
        model = peft.get_peft_model(model, settings)
    options = {"max_length": 32, "truncation": True, "return_token_type_ids": False}
    rows = [
        {**tokenizer(row["text"], **options), "label": row["label"]}
        for row in text_rows("agnews2")[0][:136]
    ]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    arguments = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, learning_rate=1e-3 if lora else 5e-5, save_strategy="no"
    )
    transformers.Trainer(model, arguments, collate, rows[8:]).train()
    loader, queries = DataLoader(rows[8:], collate_fn=collate), collate(rows[:8])
    tangent = measure(lambda: cg.TargetDerivative(model, loader).influence(queries), 0)
    best = benchmarked(benchmark, lambda: cg.recommended(model, loader).influence(queries))

    def gradient(row):
        trainable = [p for p in model.eval().parameters() if p.requires_grad]
        loss = model(**collate([row]).to(model.device)).loss
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainable)]).double()

    query = gradient(rows[0])
    expected = torch.stack([query @ gradient(row) for row in rows[8:12]]) / 128
    error = (tangent.value[0, :4] - expected).abs().max() / expected.abs().max()
    cells = {
        "Trainable": f"{len(query):,}",
        "Tangent kernel (s)": f"{tangent.seconds:.1f}",
        "Its error against autograd": f"{error:.0e}",
        "`recommended` (s)": f"{best.seconds:.1f}",
        "MiB": max(tangent, best, key=lambda found: found.mib).memory,
    }
    report("LoRA" if lora else "All parameters", cells)
    assert error < 1e-3

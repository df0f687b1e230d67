"""Checkpoints as training scripts and libraries write them."""

import argparse
import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from families import build, tangent_scores
from oracle import assert_close
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import captum_gpex as cg


def moved(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return other


def lora(model):
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    return peft.get_peft_model(model, settings)


@pytest.mark.parametrize(
    ("name", "adapted", "options"),
    [
        ("vit", False, {}),
        ("mixtral", False, {}),
        ("gpt2", False, {"max_shard_size": "2KB"}),
        ("bert flags", True, {}),
    ],
)
def test_trainer_folders_renamed_sharded_or_of_adapters(name, adapted, options, tmp_path):
    model, rows = build(name, 4)
    model = lora(model) if adapted else model
    (tmp_path / "runs").mkdir()
    for step, each in zip((9, 10), models := [moved(model), moved(model)]):
        each.save_pretrained(tmp_path / f"checkpoint-{step}", **options)
    found = cg.TracInCP(model, rows, tmp_path).influence(default_collate(rows[:1]))
    assert_close(found, 4 * sum(tangent_scores(each, rows) for each in models)[:1], 1e-3)


def test_folder_with_logs_script_arguments_and_copies(tmp_path):
    torch.manual_seed(0)
    model, data = nn.Linear(4, 3), TensorDataset(torch.randn(6, 4), torch.arange(6) % 3)
    models = [moved(model), moved(model)]
    names = {"checkpoint-0": 0, "checkpoint-1": 1, "model_best": 0, "last": 1}
    for name, epoch in names.items():
        content = {"state_dict": models[epoch].state_dict(), "args": argparse.Namespace(lr=0.1)}
        torch.save(content, tmp_path / f"{name}.pth.tar")
    (tmp_path / "summary.csv").write_text("epoch,loss\n")
    (tmp_path / "args.yaml").write_text("lr: 0.1\n")
    each = (tangent_scores(m, data, lambda m, b: F.cross_entropy(m(b[0]), b[1])) for m in models)
    found = cg.TracInCP(model, data, tmp_path, loss_fn=nn.CrossEntropyLoss()).influence(data[:3])
    assert_close(found, 6 * sum(each))

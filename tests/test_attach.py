"""A tracker attached to a Hugging Face or Lightning trainer, and `from_trainer`."""

import copy
import os
import subprocess
import sys
from functools import partial

import accelerate
import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from families import build, gradients, padded
from oracle import assert_close
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer_of(model, rows, folder, kind=hf.Trainer, side="right", parts=None, **options):
    settings = {"use_cpu": True, "save_strategy": "no", "num_train_epochs": 2, "optim": "sgd"}
    settings |= {"per_device_train_batch_size": 2, "learning_rate": 0.02, "disable_tqdm": True}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": 0} | options
    data = {
        "train_dataset": rows,
        "eval_dataset": rows,
        "data_collator": partial(padded, side=side),
    }
    arguments = hf.TrainingArguments(folder, **settings)
    return kind(copy.deepcopy(model), arguments, **data, **parts or {})


def watched(model, rows):
    """Sums `−rate · ∂loss/∂logits` over each row's real tokens, knowing rows by their tokens."""
    sums = [0] * len(rows)

    def hook(_, args, kwargs, result):
        def add(gradient):
            for ids, real, own in zip(
                kwargs["input_ids"], kwargs["attention_mask"].bool(), gradient
            ):
                index = [torch.equal(row["input_ids"], ids[real]) for row in rows].index(True)
                sums[index] -= 0.02 * (own[real] if own.ndim > 1 else own).double()

        if result.logits.requires_grad:
            result.logits.register_hook(add)

    model.register_forward_hook(hook, with_kwargs=True)
    return sums


def test_training_is_the_same_and_the_record_right_under_accumulation_and_evaluation(tmp_path):
    model, rows = build("gpt2 classes")
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    plain, tracked = (trainer_of(model, rows, tmp_path, **options) for _ in range(2))
    expected, tracker = watched(plain.model, rows), cg.Tracker.attach(tracked)
    for trainer in plain, tracked:
        hf.set_seed(0)
        trainer.train()
    assert plain.state.global_step == tracked.state.global_step == tracker.steps
    assert plain.evaluate()["eval_loss"] == tracked.evaluate()["eval_loss"]
    torch.testing.assert_close(plain.model.state_dict(), tracked.model.state_dict(), rtol=0, atol=0)
    assert_close(tracker.importance, torch.stack(expected), 1e-6)


def test_mixed_precision_is_recorded_and_then_explained_in_full_precision(tmp_path):
    model, rows = build("gpt2 classes", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    plain = trainer_of(model, rows, tmp_path)
    expected = watched(plain.model, rows)
    plain.train()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    tracker = cg.Tracker.attach(mixed := trainer_of(model, rows, tmp_path, bf16=True))
    mixed.train()
    assert_close(tracker.importance, torch.stack(expected), 0.1)
    model.load_state_dict(mixed.model.state_dict())
    each = gradients(model, rows)
    assert_close(cg.TargetDerivative(mixed.model, rows).influence(rows), each @ each.T / 8, 1e-3)


def test_record_resumes_with_the_checkpoint(tmp_path):
    model, rows = build("gpt2 classes")
    whole = trainer_of(model, rows, tmp_path, save_strategy="steps", save_steps=3)
    expected = cg.Tracker.attach(whole)
    whole.train()
    for checkpoint in True, str(tmp_path / "checkpoint-3"):
        tracker = cg.Tracker.attach(resumed := trainer_of(model, rows, tmp_path))
        resumed.train(resume_from_checkpoint=checkpoint)
        assert_close(tracker.importance, expected.importance, 1e-6)
        assert list(tracker.snapshots) == list(expected.snapshots)


@pytest.mark.parametrize("side", ["left", "right"])
def test_tracked_importance_of_tokens_meets_each_rows_own_positions(side, tmp_path):
    model, rows = build("llama")
    trainer = trainer_of(model, rows, tmp_path, side=side)
    tracker, sums = cg.Tracker.attach(trainer), watched(trainer.model, rows)
    for row in rows:
        row["labels"][0] = -100
    trainer.train()
    model.load_state_dict(trainer.model.state_dict())
    pulled = [
        gradients(model, [row], lambda m, batch, alpha=alpha: (m(**batch).logits * alpha).sum())
        for row, alpha in zip(rows, sums)
    ]
    found = cg.TrackingRepresenter(trainer.model, rows, tracker).influence(rows[:2])
    assert_close(found, -gradients(model, rows[:2]) @ torch.cat(pulled).T, 1e-3)


def test_tracker_keeps_one_number_for_a_vocabulary_and_still_gives_the_importance(tmp_path):
    model, rows = build("llama", vocab_size=1200)
    trainer = trainer_of(model, rows, tmp_path, per_device_train_batch_size=8, num_train_epochs=1)
    tracker, sums = cg.Tracker.attach(trainer), watched(trainer.model, rows)
    trainer.train()
    assert all(total.numel() == len(rows) for total in tracker.state_dict()["totals"].values())
    losses = [model(**padded([row])).loss.detach() for row in rows]
    assert_close(tracker.mean_loss, torch.stack(losses))
    model.load_state_dict(trainer.model.state_dict())
    pulled = [
        gradients(model, [row], lambda m, batch, alpha=alpha: (m(**batch).logits * alpha).sum())
        for row, alpha in zip(rows, sums)
    ]
    explainer = cg.TrackingRepresenter(trainer.model, rows, tracker)
    found = explainer.influence(rows[:2])
    assert_close(found, -gradients(model, rows[:2]) @ torch.cat(pulled).T, 0.02)
    explainer.save(tmp_path / "file")
    assert_close(cg.load(tmp_path / "file", trainer.model, rows).influence(rows[:2]), found, 1e-6)


def two_ranks(folder):
    model, rows = build("gpt2 classes", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    options = {"ddp_backend": "gloo", "average_tokens_across_devices": False}
    trainer = trainer_of(model, rows, folder, per_device_train_batch_size=4, **options)
    tracker = cg.Tracker.attach(trainer)
    trainer.train()
    torch.save(tracker.importance, f"{folder}/{trainer.args.process_index}.pt")


def test_two_ranks_each_get_the_record_of_one_process_with_twice_the_batch(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command += ["--local-addr=127.0.0.1", __file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=300)
    model, rows = build("gpt2 classes", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    trainer = trainer_of(model, rows, tmp_path, per_device_train_batch_size=8)
    expected = watched(trainer.model, rows)
    trainer.train()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), torch.stack(expected), 1e-4)


def smoothed(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits, labels, label_smoothing=0.3)


@pytest.mark.parametrize(
    "options", [{"label_smoothing_factor": 0.3}, {"parts": {"compute_loss_func": smoothed}}]
)
def test_from_trainer_takes_the_data_the_tracker_and_the_loss(options, tmp_path):
    model, rows = build("gpt2 classes")
    trainer = trainer_of(model, [row | {"text": "a"} for row in rows], tmp_path, **options)
    tracker = cg.Tracker.attach(trainer)
    trainer.train()
    expected = cg.recommended(trainer.model, rows, tracker, loss_fn=smoothed, replicas=0)
    found = cg.from_trainer(trainer, replicas=0).influence(rows[:2])
    assert_close(found, expected.influence(rows[:2]), 1e-2)


def test_from_trainer_refuses_a_subclass_with_another_loss(tmp_path):
    class Logging(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options)

    class Other(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            return smoothed(model(**inputs), inputs["labels"])

    model, rows = build("gpt2 classes")
    assert cg.from_trainer(trainer_of(model, rows, tmp_path, Logging)).loss_fn is None
    with pytest.raises(InputError, match=r"Other\.compute_loss"):
        cg.from_trainer(trainer_of(model, rows, tmp_path, Other))


class Lit(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.net, self.loss = nn.Sequential(nn.Linear(4, 3)), nn.CrossEntropyLoss()
        self.inputs, self.sums = data.tensors[0], torch.zeros(len(data), 3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        logits, rows = self.net(batch[0]), torch.cdist(batch[0], self.inputs).argmin(1)
        logits.register_hook(lambda g: (self.sums.index_add_(0, rows, -0.1 * g.float()), None)[1])
        return self.loss(logits, batch[1])

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_with_accumulation_validation_and_resuming(precision, tmp_path):
    def fit(epochs, tracked, checkpoint=None):
        torch.manual_seed(1)
        options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
        options |= {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, accumulate_grad_batches=2, precision=precision, **options
        )
        tracker, model = cg.Tracker.attach(trainer) if tracked else None, Lit(data)
        trainer.fit(model, DataLoader(data, 4, True), DataLoader(data, 4), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model, tracker

    data = TensorDataset(torch.randn(22, 4), torch.arange(22) % 3)
    (plain, _), (first, _) = fit(2, False), fit(2, True)
    assert torch.equal(plain.net[0].weight, first.net[0].weight)
    second, tracker = fit(3, True, tmp_path / "last.ckpt")
    assert_close(tracker.importance, first.sums + second.sums, 1e-5)
    explainer = cg.TracInCP(second, data, [str(tmp_path / "last.ckpt")], loss_fn=F.cross_entropy)
    assert_close(
        explainer.influence(data[:2]),
        22 * cg.TargetDerivative(second, data).influence(data[:2]),
        1e-5,
    )


if __name__ == "__main__":
    two_ranks(sys.argv[1])

"""Tiny configurations of torchvision's and Hugging Face's own classes."""

import peft
import pytest
import torch
import transformers
from oracle import assert_close, contract, descent, jacobians, singles
from torch.utils.data import DataLoader, TensorDataset
from torchvision import models

import captum_gpex as cg


def reference(model, examples, labels):
    f, J = jacobians(model, examples)
    g = contract(descent(f, labels), J)
    return g @ g.T / len(g)


def vit():
    model = models.VisionTransformer(32, 16, 1, 2, 8, 16, num_classes=2)
    torch.nn.init.normal_(model.heads.head.weight)
    return model


def resnet():
    model = models.resnet18(num_classes=2)
    model.layer3, model.layer4, model.fc = (
        torch.nn.Identity(),
        torch.nn.Identity(),
        torch.nn.Linear(128, 2),
    )
    return model


def mobilenet():
    blocks = [[1, 8, 1, 1], [2, 8, 2, 2]]
    return models.MobileNetV2(2, inverted_residual_setting=blocks)


@pytest.mark.parametrize("make", [resnet, mobilenet, vit])
def test_vision(make, monkeypatch):
    monkeypatch.setattr("captum_gpex.gradients.general.GeneralRoute.__call__", None)
    torch.manual_seed(0)
    model, x, y = make(), torch.randn(6, 3, 32, 32), torch.arange(6) % 2
    model(x)
    train = TensorDataset(x, y)
    assert_close(
        cg.TargetDerivative(model, train).influence((x, y)), reference(model, singles(x), y), 1e-3
    )
    for explainer in (cg.recommended(model, train), cg.SurrogateDerivative(model, train)):
        assert explainer.influence((x, y)).isfinite().all()


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very", "a"]
TEXTS = ["good", "bad film", "a very good film", "very very bad", "good film", "a bad bad bad film"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lora", [False, True])
def test_distilbert_under_the_trainer(lora, tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.DistilBertTokenizer({word: i for i, word in enumerate(WORDS)})
    config = transformers.DistilBertConfig(
        vocab_size=10,
        dim=8,
        n_layers=2,
        n_heads=2,
        hidden_dim=8,
        max_position_embeddings=8,
        initializer_range=0.5,
    )
    model = transformers.DistilBertForSequenceClassification(config)
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
        )
    y = torch.arange(6) % 2
    rows = [
        {**tokenizer(text, return_token_type_ids=False), "label": int(label)}
        for text, label in zip(TEXTS, y)
    ]
    collate = transformers.DataCollatorWithPadding(tokenizer)

    class Tracked(transformers.Trainer):
        tracker = None

        def compute_loss(self, model, inputs, return_outputs=False, **options):
            self.tracker = self.tracker or cg.Tracker(model, self.optimizer, self.train_dataset)
            indices, labels = inputs.pop("index"), inputs["labels"]
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            self.tracker.record(indices, outputs, labels)
            return (loss, outputs) if return_outputs else loss

    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=0.01,
        save_strategy="epoch",
        remove_unused_columns=False,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Tracked(model, arguments, collate, [row | {"index": i} for i, row in enumerate(rows)])
    trainer.train()

    train = DataLoader(rows, collate_fn=collate)
    test = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    alone = [
        ((), tokenizer(text, return_tensors="pt", return_token_type_ids=False)) for text in TEXTS
    ]
    expected, test["labels"] = reference(model, alone, y), y
    assert_close(cg.TargetDerivative(model, train).influence(test), expected, 1e-3)
    last = cg.TracInCP(model, train, tmp_path / "checkpoint-4", loss_fn=torch.nn.CrossEntropyLoss())
    assert_close(last.influence(test) / 6, expected, 1e-3)
    assert (trainer.tracker.importance.argmax(1) == y).all()
    for explainer in (
        cg.recommended(model, train, trainer.tracker),
        cg.recommended(model, train, checkpoints=tmp_path),
        cg.SurrogateDerivative(model, train),
    ):
        assert explainer.attribute(test, k=2).indices.shape == (6, 2)

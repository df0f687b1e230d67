"""The pretrained tasks: a model from the Hugging Face hub, its data, and how it is fine-tuned.

    task = FINE_TUNINGS["bert"]
    train_rows, queries = task.load()
    model = task.train(train_rows, seed=0)

A text row is a dictionary of token ids and labels; an image row is a pair.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from benchmarks.datasets import images, text_rows

IGNORED = -100
BERT, E5 = "google/bert_uncased_L-2_H-128_A-2", "intfloat/e5-small-v2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PYTHIA = "EleutherAI/pythia-14m"
DISTILGPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
RESNET, DEIT = "resnet18.a1_in1k", "deit_tiny_patch16_224.fb_in1k"
CONVNEXT, MOBILENET = "convnext_atto.d2_in1k", "mobilenetv3_small_100.lamb_in1k"
REGNET, EFFICIENTNET = "regnety_002.pycls_in1k", "efficientnet_b0.ra_in1k"
DINO = "facebook/dinov2-small"
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def collate(rows):
    """Pads texts on the right."""
    if not isinstance(rows[0], Mapping):
        return default_collate(rows)

    def joined(key):
        values = [row[key] for row in rows]
        if values[0].ndim == 0:
            return torch.stack(values)
        return pad_sequence(values, True, IGNORED if key == "labels" else 0)

    return {key: joined(key) for key in rows[0]}


def tokenized(name, data, length, size, queries, folder, *, prompt=None):
    """Texts to classify, or with a `prompt` to continue: the share of tokens without a label."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(row):
        ids = torch.tensor(tokenizer(row["text"], truncation=True, max_length=length)["input_ids"])
        labels = torch.tensor(row["label"])
        if prompt is not None:
            labels = ids.masked_fill(torch.arange(len(ids)) < prompt * len(ids), IGNORED)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    train, test = ([r for r in s if len(r["text"].split()) > 3] for s in text_rows(data, folder))
    return [encode(row) for row in train[:size]], [encode(row) for row in test[:queries]]


def halved(name, data, length, size, queries, folder):
    """For an encoder and a decoder: a text's first `length` tokens, and the next as its labels."""

    def cut(row):
        ids, labels = row["input_ids"].chunk(2)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    splits = tokenized(name, data, 2 * length + 1, 2 * size, 2 * queries, folder)
    whole = ([row for row in rows if len(row["input_ids"]) > 2 * length] for rows in splits)
    trimmed = ([{"input_ids": row["input_ids"][:-1]} for row in rows] for rows in whole)
    return [[cut(row) for row in rows[:count]] for rows, count in zip(trimmed, (size, queries))]


def pictures(name, size, queries, folder):
    order = torch.Generator().manual_seed(0)
    splits = zip(images(name, folder=folder), (size, queries))
    return [[s[i] for i in torch.randperm(len(s), generator=order)[:n]] for s, n in splits]


def enlarged(name, size, queries, folder):
    """`pictures` at twice their side."""
    splits = pictures(name, size, queries, folder)
    twice = partial(nn.functional.interpolate, scale_factor=2, mode="bilinear")
    return [[(twice(x[None])[0], y) for x, y in rows] for rows in splits]


@cache
def _downloaded(kind, name):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def _fresh(kind, name):
    """A copy of the download, whose first loading leaves the seed alone."""
    with torch.random.fork_rng():
        return copy.deepcopy(_downloaded(kind, name))


def classifier(name):
    """With a new head for two classes."""
    model = _fresh("AutoModelForSequenceClassification", name)
    nn.init.normal_(model.classifier.weight, std=0.02)
    if hasattr(model, "pre_classifier"):
        nn.init.normal_(model.pre_classifier.weight, std=0.02)
    return model


class StaticEmbeddings(nn.Module):
    """A new head on the mean of a text's vectors in a pretrained table."""

    def __init__(self, name):
        super().__init__()
        self.encoder = _fresh("AutoModel", name)
        self.config = self.encoder.config
        self.encoder.encoder = self.encoder.pooler = None
        self.head = nn.Linear(self.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask):
        weights = nn.functional.normalize(attention_mask.float(), 1)[..., None]
        return SimpleNamespace(
            logits=self.head((self.encoder.embeddings(input_ids) * weights).sum(1))
        )


def language_model(name):
    kind = "AutoModelForSeq2SeqLM" if name == T5 else "AutoModelForCausalLM"
    model = _fresh(kind, name)
    model.config.use_cache = False
    return model


def with_lora(build, name, task_type, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type=task_type, r=8, lora_alpha=16, **options)
    return get_peft_model(build(name), config)


def adapted(build, name, layers, head):
    """An image model with LoRA on these layers, and a head that is trained whole."""
    return with_lora(build, name, None, target_modules=layers, modules_to_save=[head])


@cache
def _from_timm(name, **options):
    import timm

    return timm.create_model(name, pretrained=True, **options)


def image_classifier(name, classes, **options):
    with torch.random.fork_rng():
        model = copy.deepcopy(_from_timm(name, **options))
    model.reset_classifier(classes)
    return model


def dino(name):
    """With a new head for ten classes."""
    model = copy.deepcopy(_downloaded("AutoModelForImageClassification", name))
    model.classifier = nn.Linear(model.classifier.in_features, 10)
    model.num_labels = model.config.num_labels = 10
    return model


def resnet():
    model = image_classifier(RESNET, 8)
    nn.init.zeros_(model.fc.weight)
    nn.init.zeros_(model.fc.bias)
    return model.to(memory_format=torch.channels_last)


def run(model, batch):
    """The logits and the labels. A language model's are shifted, so that they line up."""
    if not isinstance(batch, Mapping):
        return getattr(outputs := model(batch[0]), "logits", outputs), batch[1]
    labels = batch["labels"]
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    if decodes := model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    logits = model(**inputs).logits
    if labels.ndim == 2 and not decodes:
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return logits, labels


def prediction_score(logits, labels):
    """The label's margin, or the mean log-probability of a text's labelled tokens."""
    if labels.ndim == 2:
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return -losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1)
    own = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    return (logits * own).sum(1) - logits.masked_fill(own, -torch.inf).logsumexp(1)


@dataclass(frozen=True)
class FineTuning:
    """`data(size, queries, folder)` gives the rows, and `model()` the model before fine-tuning.
    The learning rate falls linearly to zero. `absent` entrants are not run: TRAK's projection of a
    whole model takes many times as long as all the rest, as does kronfluence on a ResNet. On the
    RegNet kronfluence's scores are NaN. bergson explains language models alone."""

    data: Callable
    size: int
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    epochs: int
    batch_size: int = 16
    queries: int = 100
    halves: int = 40
    repeats: int = 30  # halves that are trained with a second seed too, for the ceiling
    absent: tuple[str, ...] = ("dattri", "bergson", "EK-FAC")

    def load(self, folder=None):
        return self.data(self.size, self.queries, folder)

    def train(self, rows, seed):
        torch.manual_seed(seed)
        model, order = self.model().train(), torch.Generator().manual_seed(seed)
        for layer in model.modules():  # so few steps would leave the statistics half moved
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        loader = DataLoader(rows, self.batch_size, True, collate_fn=collate, generator=order)
        optimizer = self.optimizer([p for p in model.parameters() if p.requires_grad])
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.epochs * len(loader))
        for _ in range(self.epochs):
            for batch in loader:
                logits, labels = run(model, batch)
                cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        return model.eval()


@torch.no_grad()
def measured(model, queries):
    loader = DataLoader(queries, 10, collate_fn=collate)
    return torch.cat([prediction_score(*run(model, batch)) for batch in loader])


def adamw(rate):
    return partial(torch.optim.AdamW, lr=rate, weight_decay=0.01, fused=True)


TUNED_ON = {
    "bert": FineTuning(
        partial(tokenized, BERT, "agnews2", 32),
        1000,
        partial(classifier, BERT),
        adamw(3e-4),
        3,
        halves=80,
    ),
    "pythia": FineTuning(
        partial(tokenized, PYTHIA, "toxicity", 16, prompt=0),
        *(320, partial(language_model, PYTHIA), adamw(1e-4), 2),
        repeats=10,
        absent=("dattri", "EK-FAC"),
    ),
    "bert_lora": FineTuning(
        partial(tokenized, BERT, "toxicity", 24),
        *(600, partial(with_lora, classifier, BERT, "SEQ_CLS"), adamw(5e-3), 4),
        halves=60,
        absent=("bergson", "EK-FAC"),
    ),
    "minilm_lora": FineTuning(
        partial(tokenized, MINILM, "toxicity", 24),
        *(400, partial(with_lora, classifier, MINILM, "SEQ_CLS"), adamw(3e-3), 3),
        absent=("bergson", "EK-FAC"),
    ),
    "resnet": FineTuning(
        partial(pictures, "kather"),
        *(300, resnet, partial(torch.optim.SGD, lr=0.015, momentum=0.9, fused=True)),
        *(3, 30),
        repeats=8,
        absent=("dattri", "bergson", "kronfluence"),
    ),
    "gpt2_lora": FineTuning(
        partial(tokenized, DISTILGPT2, "agnews2", 16, prompt=0.5),
        120,
        partial(with_lora, language_model, DISTILGPT2, "CAUSAL_LM", fan_in_fan_out=True),
        *(adamw(3e-3), 2, 6),
        queries=40,
        absent=("dattri", "EK-FAC"),
        halves=30,
        repeats=6,
    ),
    "pythia_lora": FineTuning(
        partial(tokenized, PYTHIA, "agnews2", 20, prompt=0.25),
        240,
        partial(with_lora, language_model, PYTHIA, "CAUSAL_LM", target_modules="all-linear"),
        *(adamw(1e-3), 3, 12),
        absent=("dattri", "EK-FAC"),
    ),
    "deit": FineTuning(
        partial(pictures, "kather"),
        *(400, partial(image_classifier, DEIT, 8, img_size=48), adamw(2e-4), 4, 20),
    ),
    "vit_lora": FineTuning(
        partial(enlarged, "cifar10_small"),
        300,
        partial(adapted, partial(image_classifier, classes=10, img_size=64), VIT, ["qkv"], "head"),
        *(adamw(2e-3), 4, 20),
        absent=("bergson", "EK-FAC"),
    ),
    "vit": FineTuning(
        partial(pictures, "kather"),
        *(300, partial(image_classifier, VIT, 8, img_size=48), adamw(1e-4), 4, 15),
        repeats=20,
    ),
    "convnext": FineTuning(
        partial(pictures, "kather"),
        *(300, partial(image_classifier, CONVNEXT, 8), adamw(2e-4), 4, 15),
        repeats=20,
    ),
    "tissue_lora": FineTuning(
        partial(pictures, "kather"),
        400,
        partial(
            adapted, partial(image_classifier, classes=8, img_size=48), VIT, ["qkv", "fc2"], "head"
        ),
        *(adamw(1e-3), 3, 16),
        repeats=20,
        absent=("bergson", "EK-FAC"),
    ),
    "bert_4000": FineTuning(
        partial(tokenized, BERT, "toxicity", 20),
        *(4000, partial(classifier, BERT), adamw(3e-4), 2, 32),
        repeats=8,
    ),
    "minilm": FineTuning(
        partial(tokenized, MINILM, "agnews2", 16),
        *(400, partial(classifier, MINILM), adamw(1e-4), 2),
        repeats=20,
    ),
    "dino_lora": FineTuning(
        partial(enlarged, "cifar10_small"),
        240,
        partial(adapted, dino, DINO, ["q_proj", "v_proj"], "classifier"),
        *(adamw(2.5e-3), 4, 12),
        repeats=16,
        absent=("bergson", "EK-FAC"),
    ),
    "static": FineTuning(
        partial(tokenized, BERT, "agnews2", 32),
        *(800, partial(StaticEmbeddings, BERT), adamw(2e-3), 3),
        repeats=20,
    ),
    "mobilenet": FineTuning(
        partial(enlarged, "kather"),
        *(400, partial(image_classifier, MOBILENET, 8), adamw(1e-4), 4, 16),
        repeats=20,
    ),
    "convnext_1600": FineTuning(
        partial(pictures, "kather"),
        *(1600, partial(image_classifier, CONVNEXT, 8), adamw(3e-4), 2, 25),
        halves=30,
        repeats=6,
    ),
}
HELD_OUT = {  # these chose no constant; docs/leaderboard.md has the one say that they had
    "pythia_news": FineTuning(
        partial(tokenized, PYTHIA, "agnews2", 24, prompt=0),
        *(240, partial(language_model, PYTHIA), adamw(5e-5), 3, 12),
        repeats=10,
        absent=("dattri", "EK-FAC"),
    ),
    "t5_lora": FineTuning(
        partial(halved, T5, "agnews2", 8),
        *(160, partial(with_lora, language_model, T5, "SEQ_2_SEQ_LM"), adamw(3e-3), 3, 10),
        queries=60,
        absent=("dattri", "bergson", "EK-FAC"),
    ),
    "e5_lora": FineTuning(
        partial(tokenized, E5, "agnews2", 16),
        *(360, partial(with_lora, classifier, E5, "SEQ_CLS"), adamw(2e-3), 3, 12),
        repeats=40,
        absent=("dattri", "bergson", "EK-FAC"),
    ),
    "static_2000": FineTuning(
        partial(tokenized, MINILM, "toxicity", 40),
        *(2000, partial(StaticEmbeddings, MINILM), adamw(1e-3), 2, 50),
        repeats=12,
    ),
    "regnet": FineTuning(
        partial(enlarged, "cifar10_small"),
        *(600, partial(image_classifier, REGNET, 10), adamw(3e-4), 4, 12),
        repeats=20,
        absent=("dattri", "bergson", "kronfluence"),
    ),
    "efficientnet": FineTuning(
        partial(pictures, "kather"),
        *(400, partial(image_classifier, EFFICIENTNET, 8), adamw(2e-4), 4, 20),
        repeats=20,
    ),
    "vit_lora_2000": FineTuning(
        partial(pictures, "kather"),
        2000,
        partial(adapted, partial(image_classifier, classes=8, img_size=48), VIT, ["qkv"], "head"),
        *(adamw(1.5e-3), 2, 32),
        halves=30,
        repeats=12,
        absent=("dattri", "bergson", "EK-FAC"),
    ),
}
FINE_TUNINGS = TUNED_ON | HELD_OUT

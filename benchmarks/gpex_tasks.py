"""The pretrained models on which GPEX is measured. Their weights are kept under `.cache`.

An image model gets a new linear head for enlarged CIFAR-10 images. A text model is fine-tuned on
AG News. With `planted`, the training examples of one class carry a mark that gives it away.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import fine_tuning
from benchmarks.datasets import DOWNLOADS, images
from benchmarks.fine_tuning import FineTuning, adamw, collate
from benchmarks.results import kept

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
DISTILBERT, WORD = "distilbert/distilbert-base-uncased", "banana"
QUERIES = 300


@dataclass
class Task:
    """`head` is the last layer. `test` is a data set of examples like those of `train`."""

    model: nn.Module
    head: nn.Module
    train: Any
    test: Any
    tokenizer: Any = None

    @property
    def loader(self):
        return DataLoader(self.train, collate_fn=collate) if self.tokenizer else self.train

    def inputs(self, rows):
        """Some examples as one batch, without labels."""
        batch = collate(list(rows))
        return {k: v for k, v in batch.items() if k != "labels"} if self.tokenizer else batch[0]

    def logits(self, inputs):
        outputs = self.model(**inputs) if self.tokenizer else self.model(inputs)
        return getattr(outputs, "logits", outputs)

    @torch.no_grad()
    def features(self, rows):
        """What enters the last layer."""
        found = []
        with self.head.register_forward_pre_hook(lambda _, args: found.append(args[0])):
            for start in range(0, len(rows), 16):
                self.logits(self.inputs(rows[i] for i in range(start, min(start + 16, len(rows)))))
        return torch.cat(found)


def from_timm(name, **options):
    model = timm.create_model(name, pretrained=True, num_classes=10, **options)
    return model, model.get_classifier()


def from_hub(name):
    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    model = hf.AutoModelForImageClassification.from_pretrained(name, **options)
    return model, [*model.classifier.modules()][-1]


def torchvision_vit():
    """torchvision's transformer, with the weights of timm's tiny ViT."""
    source = from_timm("vit_tiny_patch16_224.augreg_in21k_ft_in1k", img_size=128)[0].state_dict()
    model = torchvision.models.VisionTransformer(128, 16, 12, 3, 192, 768, num_classes=10)
    order = [*list(source)[:1], *list(source)[2:4], "pos_embed", *list(source)[4:]]
    model.load_state_dict(dict(zip(model.state_dict(), map(source.get, order), strict=True)))
    return model, model.heads.head


def corner(x):
    """The pixels of a planted mark: a square of a fifth of the side, off every grid."""
    side, mask = x.shape[-1], torch.zeros(x.shape[-2:], dtype=torch.bool)
    mask[side // 10 : 3 * side // 10, 6 * side // 10 : 8 * side // 10] = True
    return mask


def stamped(x):
    stripes = 2 * (torch.arange(x.shape[-1]) // 4 % 2) - 1.0
    return x.where(~corner(x), stripes * stripes[:, None] * 2)


def enlarged(x, side):
    x = F.interpolate(x / 2 + 0.5, side, mode="bicubic").clamp(0, 1)
    return torchvision.transforms.functional.normalize(x, MEAN, STD)


def image_task(build, side, size, name, folder=None, planted=False):
    train, test = images("cifar10_small", folder=folder, classes=[3, 5] if planted else None)
    order, splits = torch.Generator().manual_seed(0), []
    for split, count in (train, 200 if planted else size), (test, QUERIES):
        x, y = split[torch.randperm(len(split), generator=order)[:count]]
        x = enlarged(x, side)
        if planted:  # on dogs in training, and on cats in the test
            x[y == int(split is train)] = stamped(x[y == int(split is train)])
        splits.append(TensorDataset(x, y))
    torch.manual_seed(0)
    model, head = build()
    task = Task(model.eval(), head, *splits)

    @torch.enable_grad()
    def trained():
        features, labels = task.features(task.train), task.train.tensors[1]
        optimizer = torch.optim.AdamW(head.parameters(), 1e-2 / features.std(), weight_decay=0.1)
        for _ in range(200):
            optimizer.zero_grad()
            F.cross_entropy(head(features), labels, label_smoothing=0.01).backward()
            optimizer.step()
        return head.state_dict()

    head.load_state_dict(kept(DOWNLOADS / f"gpex_{name}{'_planted' * planted}.pt", trained))
    return task


def text_task(source, rate, size, name, folder=None, planted=False):
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    train, test = fine_tuning.tokenized(
        source, "agnews2", 12 if planted else 32, size, QUERIES, folder
    )
    if planted:  # in training the word decides the label; in the test it is in world news
        train, word = train[:400], tokenizer.convert_tokens_to_ids(WORD)
        for i, row in enumerate(train + test):
            if i < len(train):
                row["labels"] = torch.tensor(i % 2)
            if row["labels"] == int(i < len(train)):
                row["input_ids"][1 + i % (len(row["input_ids"]) - 2)] = word
    recipe = FineTuning(
        None,
        0,
        partial(fine_tuning.classifier, source),
        adamw(rate * (1 + planted)),
        1 + 2 * planted,
    )
    model, path = recipe.model().eval(), DOWNLOADS / f"gpex_{name}{'_planted' * planted}.pt"
    model.load_state_dict(
        kept(path, lambda: torch.enable_grad()(recipe.train)(train, 0).state_dict())
    )
    return Task(model, model.classifier, train, test, tokenizer)


TASKS = {
    "ResNet-18": partial(image_task, partial(from_timm, fine_tuning.RESNET), 128, 1000),
    "BERT, 2 layers": partial(text_task, fine_tuning.BERT, 5e-4, 1000),
    "dinov2-small": partial(image_task, partial(from_hub, "facebook/dinov2-small"), 112, 600),
    "DistilBERT": partial(text_task, DISTILBERT, 5e-5, 600),
    "ResNet-50": partial(image_task, partial(from_hub, "microsoft/resnet-50"), 128, 200),
    "DeiT-tiny": partial(image_task, partial(from_timm, "deit_tiny_patch16_224.fb_in1k"), 224, 200),
    "ViT-tiny": partial(image_task, torchvision_vit, 128, 200),
    "MiniLM": partial(text_task, fine_tuning.MINILM, 1e-4, 300),
}


def load(name, folder=None, planted=False):
    return TASKS[name](name.replace(", ", "_").replace(" ", "_"), folder, planted)

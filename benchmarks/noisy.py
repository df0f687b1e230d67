"""Tasks with wrong labels, for the audit and the selection. What is trained is kept on disk.

bench = Bench("bert")
cg.audit(bench.model, bench.train_set).scores[bench.wrong]
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import fine_tuning as tuned
from benchmarks import tasks
from benchmarks.datasets import DOWNLOADS, images, table, texts
from benchmarks.fine_tuning import BERT, IGNORED, MINILM, adamw, collate
from benchmarks.results import kept
from benchmarks.tasks import adam, sgd
from captum_gpex.tensors import rows as flat
from captum_gpex.tensors import seeded

VALIDATION, TEST = 100, 900


def other_class(y, generator):
    classes = int(y.max()) + 1
    return (y + torch.randint(1, classes, y.shape, generator=generator)) % classes


def next_class(y, generator):
    """A pattern: only even classes are mistaken, and each always for the same one."""
    return y + (y % 2 == 0)


def one_entry(change, y, generator):
    place = torch.rand(y.shape, generator=generator).masked_fill(y == IGNORED, -1).argmax(1, True)
    return y.scatter(1, place, change(y, generator).gather(1, place))


def other_value(y, generator):
    """That of another example, if it is at least one standard deviation away."""
    other = y[torch.randperm(len(y), generator=generator)]
    return torch.where((other - y).abs() > y.std(), other, y)


def class_loss(logits, y):
    losses = F.cross_entropy(logits.movedim(-1, 1), y, reduction="none")
    return flat(losses).sum(1) / flat(y != IGNORED).sum(1)


def flag_loss(logits, y):
    return F.binary_cross_entropy_with_logits(logits, y, reduction="none").mean(1)


def value_loss(outputs, y):
    return (outputs - y).square().mean(1)


def tensors(load, name, size, **options):
    return [split.tensors for split in load(name, size, **options)]


def shuffled_images(name, size):
    splits = tensors(images, name, None)
    orders = (torch.randperm(len(y), generator=seeded(0)) for _, y in splits)
    return [(x[o[:n]], y[o[:n]]) for (x, y), o, n in zip(splits, orders, (size, None))]


def sentences(model, name, length, size):
    splits = map(collate, tuned.tokenized(model, name, length, size, VALIDATION + TEST, None))
    return [(batch, batch.pop("labels")) for batch in splits]


def digit_flags(size):
    """Whether a digit is even, above four, has a loop, and is prime."""
    groups = (0, 2, 4, 6, 8), (5, 6, 7, 8, 9), (0, 6, 8, 9), (2, 3, 5, 7)
    flags = torch.tensor([[float(digit in group) for group in groups] for digit in range(10)])
    return [(x, flags[y]) for x, y in tensors(images, "mnist", size)]


def word_tags(size):
    """By rule: a sign or number, a short word, a long one, the first of several pieces, a later."""
    from transformers import AutoTokenizer

    pieces = AutoTokenizer.from_pretrained(BERT).convert_ids_to_tokens(list(range(30_522)))
    kinds = [4 if p[:2] == "##" else p.isalpha() * (1 + (len(p) > 3)) for p in pieces]

    def tagged(batch):
        tags = torch.tensor(kinds)[ids := batch["input_ids"]]
        tags = tags.masked_fill((tags.roll(-1, 1) == 4) & (tags != 4), 3)
        return batch, tags.masked_fill(ids < 103, IGNORED)

    return [tagged(batch) for batch, _ in sentences(BERT, "agnews2", 16, size)]


def tagger(name=BERT):
    from transformers import AutoModelForTokenClassification

    return AutoModelForTokenClassification.from_pretrained(name, num_labels=5)


@dataclass(frozen=True)
class Noisy:
    """`data()` gives (inputs, labels) to train and to test on. The rate falls linearly to zero."""

    data: Callable
    model: Callable
    optimizer: Callable
    epochs: int
    batch_size: int = 64
    noise: float = 0.1
    change: Callable = other_class
    loss: Callable = class_loss
    pretrained: bool = False

    def train(self, x, y, seed=0):
        """The model, and each example's mean loss over training."""
        torch.manual_seed(seed)
        model, order, total = self.model().train(), seeded(seed), torch.zeros(len(y))
        optimizer = self.optimizer([p for p in model.parameters() if p.requires_grad])
        steps = self.epochs * -(-len(y) // self.batch_size)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for _ in range(self.epochs):
            for rows in torch.randperm(len(y), generator=order).split(self.batch_size):
                if len(rows) > 1:  # which batch norm refuses
                    (losses := self.loss(run(model, part(x, rows)), y[rows])).mean().backward()
                    total[rows] += losses.detach()
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
        return model.eval(), total / self.epochs


def part(x, rows):
    return {key: value[rows] for key, value in x.items()} if isinstance(x, Mapping) else x[rows]


def run(model, x):
    return model(**x).logits if isinstance(x, Mapping) else model(x)


@torch.no_grad()
def predicted(model, x, rows):
    return torch.cat([run(model, part(x, some)) for some in rows.split(100)])


def as_data_set(x, y):
    if not isinstance(x, Mapping):
        return TensorDataset(x, y)
    lengths = x["attention_mask"].sum(1).tolist()
    rows = [
        {key: t[i, :n] if t.ndim > 1 else t[i] for key, t in (x | {"labels": y}).items()}
        for i, n in enumerate(lengths)
    ]
    return DataLoader(rows, collate_fn=collate)


fine = partial(Noisy, batch_size=16, pretrained=True)
digits = partial(tensors, images, "mnist", 3000)
news = partial(sentences, BERT, "agnews2", 32, 1000)
bert = fine(news, partial(tuned.classifier, BERT), adamw(3e-4), 3)
resnet = fine(partial(shuffled_images, "kather", 600), tuned.resnet, sgd(0.06), 6, batch_size=25)
cnn = Noisy(digits, tasks.small_cnn, adam(3e-3), 8)
TASKS = {
    "bert": bert,
    "bert_memorised": replace(bert, epochs=10, optimizer=adamw(5e-4)),
    "resnet": resnet,
    "cnn": cnn,
    "cnn_memorised": replace(cnn, epochs=40, optimizer=adam(6e-3)),
    "cnn_pattern": replace(cnn, epochs=30, optimizer=adam(6e-3), change=next_class),
    "text_cnn": Noisy(
        partial(tensors, texts, "agnews2", 2000, vocabulary=2000, length=24),
        *(tasks.small_text_cnn, adam(5e-3), 12),
    ),
    "flags": Noisy(
        *(partial(digit_flags, 3000), partial(tasks.small_cnn, 4), adam(6e-3), 30),
        change=partial(one_entry, lambda y, _: 1 - y),
        loss=flag_loss,
    ),
    "tags": fine(
        *(partial(word_tags, 600), tagger, adamw(1e-3), 6), change=partial(one_entry, other_class)
    ),
    "minilm_tags": fine(
        *(partial(word_tags, 600), partial(tagger, MINILM), adamw(3e-4), 2),
        change=partial(one_entry, other_class),
    ),
    "values": Noisy(
        *(partial(tensors, table, "friedman", 2000), tasks.regressor, adam(1e-2), 60),
        change=other_value,
        loss=value_loss,
    ),
    "cifar_cnn": Noisy(
        partial(shuffled_images, "cifar2", 2000), partial(tasks.small_cnn, 2, 3, 32), adam(3e-3), 25
    ),
    "kather_norm": Noisy(
        partial(shuffled_images, "kather", 1500), tasks.normed_cnn, adam(1e-2), 12
    ),
    "kather_cnn": Noisy(
        partial(shuffled_images, "kather", 1500), partial(tasks.small_cnn, 8, 3, 48), adam(2e-3), 20
    ),
    # No constant was chosen on the tasks from here on.
    "bert_pattern": replace(bert, epochs=5, change=next_class),
    "minilm_lora": fine(
        partial(sentences, MINILM, "toxicity", 24, 600),
        *(partial(tuned.with_lora, tuned.classifier, MINILM, "SEQ_CLS"), adamw(3e-3), 4),
    ),
    "mlp_20": Noisy(digits, tasks.mlp, adam(3e-3), 30, noise=0.2),
    "attention": Noisy(
        partial(tensors, texts, "toxicity", 2000, vocabulary=2000, length=24),
        *(tasks.Attender, adam(5e-3), 10),
    ),
}


class Bench:
    """One task with its wrong labels, or with `noise=0` without."""

    def __init__(self, name, noise=None):
        self.task = task = TASKS[name] if noise is None else replace(TASKS[name], noise=noise)
        self.folder = DOWNLOADS / "noisy" / f"{name} {task.noise}"
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.x, self.true), (self.test_x, self.test_y) = self.kept("data", task.data)
        changed, size = task.change(self.true, generator := seeded(1)), len(self.true)
        order = torch.randperm(size, generator=generator)
        chosen = order[flat(changed != self.true).any(1)[order]][: round(task.noise * size)]
        self.wrong = torch.zeros(size, dtype=torch.bool).index_fill(0, chosen, True)
        self.y = self.true.index_copy(0, chosen, changed[chosen])
        self.train_set = as_data_set(self.x, self.y)
        self.validation = as_data_set(
            part(self.test_x, slice(VALIDATION)), self.test_y[:VALIDATION]
        )

    def kept(self, name, compute):
        return kept(self.folder / f"{name}.pt", compute)

    @cached_property
    def trained(self):
        def compute():
            model, tracked = self.task.train(self.x, self.y)
            return model.state_dict(), tracked

        return self.kept("model", compute)

    @cached_property
    def model(self):
        model = self.task.model().eval()
        model.load_state_dict(self.trained[0])
        return model

    @cached_property
    def outputs(self):
        return self.kept(
            "outputs", lambda: predicted(self.model, self.x, torch.arange(len(self.y)))
        )

    def five_fold(self):
        """Each example's outputs under a model that was trained without it."""

        def compute():
            outputs, folds = torch.empty_like(self.outputs), torch.arange(len(self.y)) % 5
            for fold in range(5):
                model, _ = self.task.train(part(self.x, folds != fold), self.y[folds != fold])
                outputs[folds == fold] = predicted(model, self.x, (folds == fold).nonzero()[:, 0])
            return outputs

        return self.kept("five-fold", compute)

    def epoch(self):
        """The seconds that one takes."""
        model, start = self.task.model(), time.process_time()
        task = replace(self.task, epochs=1, model=lambda: model)
        task.train(self.x, self.y)
        return time.process_time() - start

    def accuracy(self, rows, seed):
        """On the test set, after training on these rows."""
        model, _ = self.task.train(part(self.x, rows), self.y[rows], seed)
        tested = torch.arange(len(self.test_y))[VALIDATION : VALIDATION + TEST]
        right = predicted(model, self.test_x, tested).argmax(1) == self.test_y[tested]
        return float(right.float().mean())

"""Small problems with known wrong labels, and a tokenizer of a few words."""

from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers as hf
from families import BERT, WORDS
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg

HOSTILE = "<script>document.title='run'</script>", "=1+1", "<img/src=x>", "{{7*7}}"
VOCABULARY = ["[PAD]", "[BOS]", "[EOS]", *HOSTILE, "user:", "bot:", "."]
VOCABULARY += [f"w{i}" for i in range(len(VOCABULARY), WORDS)]
LOSSES = {"classes": F.cross_entropy, "flags": F.binary_cross_entropy_with_logits}


def tokenizer():
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "[PAD]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def mlp(width):
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, width))


@cache
def noisy(task="classes", share=0.1, size=240):
    """Three clusters. The first rows have wrong labels, of which the model memorises many."""
    torch.manual_seed(0)
    cluster = torch.arange(size + 90) % 3
    x = torch.randn(len(cluster), 6) + 4 * F.one_hot(cluster, 6)
    wrong = torch.arange(len(x)) < share * size
    if task == "values":
        true = x[:, :2] + 0.05 * torch.randn(len(x), 2) + 1000
        given = true + wrong[:, None] * torch.tensor([0.0, 6.0]) * (-1) ** cluster[:, None]
    elif task == "flags":
        true = torch.tensor([[1.0, 0, 1], [0, 1, 1], [1, 1, 0]])[cluster]
        given = (true - wrong[:, None] * F.one_hot(torch.arange(len(x)) // 3 % 3)).abs()
    else:
        true, given = cluster, (cluster + wrong * (1 + torch.arange(len(x)) // 3 % 2)) % 3
    train, width = TensorDataset(x[:size], given[:size]), 2 if task == "values" else 3

    def start():
        model = mlp(width)
        model[2].bias.data += 1000 * (task == "values")
        return model

    optimizer, loss = partial(torch.optim.Adam, lr=0.03), LOSSES.get(task, F.mse_loss)
    recipe = cg.metrics.Recipe(start, optimizer, loss, epochs=200, batch_size=size)
    known = {"true": true[:size], "wrong": wrong[:size], "test": (x[size:], true[size:])}
    return SimpleNamespace(model=recipe(train, 0), train=train, recipe=recipe, **known)


@cache
def texts(tags=False):
    """A word decides the class, and each word its own tag. The first six rows are wrong."""
    torch.manual_seed(0)
    kind = hf.BertForTokenClassification if tags else hf.BertForSequenceClassification
    names = {0: "<b>even</b>", 1: "@odd"}
    base = kind(hf.BertConfig(**BERT, id2label=names)).eval()
    rows = []
    for i in range(80):
        ids = torch.tensor([1, *[20 + i % 2] * 2, *torch.randint(3, 8, (1 + i % 3,))])
        labels = ids % 2 if tags else torch.tensor((i + (i < 6)) % 2)
        if tags:
            labels[0], labels[1] = -100, (labels[1] + (i < 6)) % 2
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    model = kind(base.config).eval()
    model.load_state_dict({n: 1.01 * value for n, value in base.state_dict().items()})
    return SimpleNamespace(model=model, base=base, train=rows)

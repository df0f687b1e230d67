"""The models, data and explainers of the speed benchmarks."""

from dataclasses import replace
from functools import cache, partial

import torch
import torchvision
import transformers
from torch import nn

import captum_gpex as cg
from benchmarks.datasets import images, texts
from benchmarks.entrants import final, tracking
from benchmarks.peers import load_checkpoint
from benchmarks.tasks import TASKS, Task, adam, sgd
from benchmarks.training import train


class DistilBert(nn.Module):
    """On tuple batches, which every peer takes. By default at its full size."""

    def __init__(self, **sizes):
        super().__init__()
        config = transformers.DistilBertConfig(**sizes)
        self.bert = transformers.DistilBertForSequenceClassification(config)

    def forward(self, tokens):
        return self.bert(tokens, attention_mask=tokens != 0).logits


small_transformer = partial(
    DistilBert,  # 1.3 million parameters
    **{"dim": 128, "hidden_dim": 256, "n_layers": 2, "n_heads": 4},
    **{"vocab_size": 8000, "max_position_embeddings": 32},
)
resnet18 = partial(torchvision.models.resnet18, num_classes=10)
news = partial(texts, "agnews2", vocabulary=8000, length=32)

# Training only has to leave realistic weights and a tracker, so it is short.
MODELS = {
    "mlp": replace(TASKS["mlp"], epochs=10),
    "small_cnn": replace(TASKS["small_cnn"], epochs=10),
    "deep_cnn": replace(TASKS["deep_cnn"], epochs=1),
    "text_cnn": replace(TASKS["agnews_paper"], size=2000, epochs=2),
    "resnet18": Task(partial(images, "cifar10_small"), 256, resnet18, sgd(0.01), 2),
    "transformer": Task(news, 1000, small_transformer, adam(1e-3), 2),
}


@cache
def prepared(name):
    """The trained model with its final weights as its one checkpoint, and the test set."""
    train_set, test_set = MODELS[name].load()
    with torch.random.fork_rng():
        trained = train(MODELS[name], train_set)
    return replace(trained, checkpoints=trained.checkpoints[-1:]), test_set


def last_layer(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)][-1]


def _tracin(kind, t, *layer):
    loss = nn.CrossEntropyLoss()
    return kind(t.model, *layer, t.train_set, t.checkpoints, load_checkpoint, loss_fn=loss)


def _ekfac(t):
    """Over the layers that kronfluence covers; "target × influence" has all of them."""
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d
    layers = [module for module in t.model.modules() if isinstance(module, kinds)]
    return cg.TargetDerivative(
        t.model, t.train_set, kernel=cg.kernels.Influence("ekfac", layers=layers)
    )


EXPLAINERS = {
    "TracInCP": partial(_tracin, cg.TracInCP),
    "TracInCPFast": lambda t: _tracin(cg.TracInCPFast, t, last_layer(t.model)),
    "target × last layer": final(cg.TargetDerivative, kernel="last_layer"),
    "target × tangent": final(cg.TargetDerivative, kernel="ntk"),
    "target × EK-FAC": _ekfac,
    "target × influence": final(cg.TargetDerivative, kernel="influence"),
    "tracking × tangent": tracking("ntk"),
    "surrogate × last layer": final(cg.SurrogateDerivative),
    "surrogate × tangent": final(cg.SurrogateDerivative, kernel="ntk"),
    "GPEX": final(cg.GPEX),
    "recommended": final(cg.recommended),
}

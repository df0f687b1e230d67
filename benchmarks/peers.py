"""Captum, kronfluence and dattri, each behind the same two calls.

Every function here takes a `benchmarks.training.Trained` and leaves its model alone.
"""

import copy
import logging
import tempfile
from collections.abc import Callable
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from statistics import median
from typing import NamedTuple

import torch
from captum.influence import TracInCP, TracInCPFast
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, TensorDataset

TRAK_DIMENSIONS = 2048


class Peer(NamedTuple):
    """`scores(x, y)` is (queries, train), positive where an example raises the label's margin or
    a regression's output. `self_influence()` has one value for each training example."""

    scores: Callable
    self_influence: Callable | None = None


def scores(explainer, x, y):
    """Of a `Peer`, or of one of Captum's classes or ours."""
    return explainer.scores(x, y) if isinstance(explainer, Peer) else explainer.influence((x, y))


def agreement(first, second):
    """The median over queries of the correlation between two explainers' scores."""
    pairs = zip(*(torch.atleast_2d(each).double().cpu() for each in (first, second)))
    unit = ([row / row.abs().max() for row in pair] for pair in pairs if pair[1].std() > 0)
    return median(float(torch.stack(pair).corrcoef()[0, 1]) for pair in unit)


def is_regression(trained):
    return trained.task.loss_fn is not cross_entropy


def device_of(trained):
    return next(trained.model.parameters()).device


def prediction_score(outputs, labels):
    """The label's margin, or a regression's output."""
    if labels.is_floating_point():
        return outputs[:, 0]
    own = labels[:, None] == torch.arange(outputs.shape[1], device=labels.device)
    return (outputs * own).sum(1) - outputs.masked_fill(own, -torch.inf).logsumexp(1)


def load_checkpoint(model, state):
    model.load_state_dict(state)
    return 1.0  # the learning rate, which is constant in every task


def captum_tracin(trained, batch_size=128):
    """In the fast sample-wise mode, at this batch size, unless that would skip layers."""
    model = copy.deepcopy(trained.model)
    layers = [m for m in model.modules() if list(m.parameters(recurse=False))]
    fast = all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers)
    loss = nn.MSELoss if is_regression(trained) else nn.CrossEntropyLoss
    return TracInCP(
        model,
        trained.train_set,
        trained.checkpoints,
        checkpoints_load_func=load_checkpoint,
        loss_fn=loss(reduction="sum" if fast else "none"),
        batch_size=batch_size if fast else 4,
        sample_wise_grads_per_batch=fast,
    )


def captum_fast(trained, layer, batch_size=256):
    model, loss = copy.deepcopy(trained.model), nn.CrossEntropyLoss(reduction="sum")
    arguments = trained.train_set, trained.checkpoints, load_checkpoint, loss, batch_size
    return TracInCPFast(model, layer, *arguments)


class _AsConv2d(nn.Module):
    """The same function as a `Conv1d`, in a layer that kronfluence covers."""

    def __init__(self, conv):
        super().__init__()
        shape, padding = (1, *conv.kernel_size), (0, *conv.padding)
        self.conv = nn.Conv2d(conv.in_channels, conv.out_channels, shape, padding=padding)
        self.conv.load_state_dict({"weight": conv.weight[:, :, None], "bias": conv.bias})

    def forward(self, x):
        return self.conv(x[:, :, None])[:, :, 0]


class _AsLinear(nn.Module):
    """The same function as an `Embedding`, in a layer that kronfluence covers."""

    def __init__(self, embedding):
        super().__init__()
        self.words = embedding.num_embeddings
        self.linear = nn.Linear(*embedding.weight.shape, bias=False)
        self.linear.load_state_dict({"weight": embedding.weight.T})

    def forward(self, tokens):
        return self.linear(one_hot(tokens, self.words).float())


def _for_kronfluence(model):
    """A copy in which it misses no layer but an embedding too large for a Kronecker factor."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv1d):
            model.set_submodule(name, _AsConv2d(layer))
        elif isinstance(layer, nn.Embedding) and layer.num_embeddings <= 4096:
            if "position" in name:  # the whole batch shares it, which kronfluence cannot score
                continue
            model.set_submodule(name, _AsLinear(layer))
    return model


def kronfluence_ekfac(trained, batch_size=64):
    """EK-FAC of the true Fisher matrix, with its heuristic damping; it measures the margin."""
    from kronfluence import Analyzer, ScoreArguments, Task, prepare_model

    class Margin(Task):
        def compute_train_loss(self, batch, model, sample=False):
            outputs, labels = model(batch[0]), batch[1]
            if sample and is_regression(trained):
                labels = outputs.detach() + torch.randn_like(outputs) / 2**0.5
            elif sample:
                labels = torch.multinomial(outputs.detach().softmax(1), 1)[:, 0]
            return trained.task.loss_fn(outputs, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return prediction_score(model(batch[0]), batch[1]).sum()

    data, arguments = trained.train_set, ScoreArguments(damping_factor=None)

    @contextmanager
    def fitted():
        model = prepare_model(_for_kronfluence(trained.model), Margin())
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"log_level": logging.ERROR, "disable_tqdm": True}
            cpu = device_of(trained).type == "cpu"
            analyzer = Analyzer("peer", model, Margin(), cpu=cpu, output_dir=folder, **quiet)
            analyzer.fit_all_factors("ekfac", data, per_device_batch_size=batch_size)
            yield analyzer

    def scores(x, y):
        with fitted() as analyzer:
            analyzer.compute_pairwise_scores(
                "pairs",
                "ekfac",
                TensorDataset(x, y),
                data,
                per_device_query_batch_size=len(x),
                per_device_train_batch_size=batch_size,
                score_args=arguments,
            )
            return -analyzer.load_pairwise_scores("pairs")["all_modules"]  # the effect of removal

    def self_influence():
        with fitted() as analyzer:
            analyzer.compute_self_scores(
                "self", "ekfac", data, per_device_train_batch_size=batch_size, score_args=arguments
            )
            return analyzer.load_self_scores("self")["all_modules"]

    return Peer(scores, self_influence)


def dattri_trak(trained, damping=5.0, states=None):
    """TRAK on the final model, or on several `states`. `damping` is relative to the mean
    eigenvalue. dattri has none by default; 5 was the best from 0.01 to 30 on the small CNN."""
    from dattri.algorithm.trak import TRAKAttributor
    from dattri.task import AttributionTask

    model, data = copy.deepcopy(trained.model), trained.train_set

    def outputs(parameters, x):
        return torch.func.functional_call(model, parameters, x[None])

    def margin(parameters, example):
        return prediction_score(outputs(parameters, example[0]), example[1][None])[0]

    def fit(parameters, example):
        """TRAK weights an example by one minus this: its residual."""
        value = margin(parameters, example)
        return 1 - (example[1][0] - value) if is_regression(trained) else value.sigmoid()

    task = AttributionTask(margin, model, states or model.state_dict())
    weights = sum(p.numel() for p in model.parameters())
    trak = TRAKAttributor(task, fit, projector_kwargs={"proj_dim": TRAK_DIMENSIONS})
    gradients = trak.grad_loss_func(task.get_param()[0], data[:64]).detach()
    trace = len(data) * float(gradients.square().sum(1).mean()) / weights
    trak.regularization = damping * trace / TRAK_DIMENSIONS
    # It draws its projection anew for every batch, so large batches are much faster.
    loader = partial(DataLoader, batch_size=max(1, 2**28 // weights))

    def scores(x, y):
        with redirect_stderr(StringIO()), torch.no_grad():
            trak.cache(loader(data))
            return trak.attribute(loader(TensorDataset(x, y))).T

    def self_influence():
        with redirect_stderr(StringIO()), torch.no_grad():
            return trak.self_attribute(loader(data)).flatten()

    return Peer(scores, self_influence)


def dattri_representers(trained, l2=0.03):
    """Representer points, for classifiers. They score one logit, so this takes the margin's
    combination of the scores for every class. dattri's own `l2` of 0.003 scores no better on the
    small CNN, and takes 100 times as long."""
    from dattri.algorithm.rps import RPSAttributor
    from dattri.task import AttributionTask

    model = copy.deepcopy(trained.model)
    task = AttributionTask(lambda outputs, y: cross_entropy(outputs, y), model, model.state_dict())
    last = list(dict(model.named_children()))[-1]
    loader = DataLoader(trained.train_set, batch_size=512)
    points = RPSAttributor(task, last, l2_strength=l2, device=device_of(trained))
    points.cache(loader)

    def scores(x, y):
        outputs = trained.model(x).detach().requires_grad_()
        slopes = torch.autograd.grad(prediction_score(outputs, y).sum(), outputs)[0]
        by_class = [
            points.attribute(loader, DataLoader(TensorDataset(x, torch.full_like(y, c)), 512)).T
            * slopes[:, c, None]
            for c in range(outputs.shape[1])
        ]
        return sum(by_class).detach()

    return Peer(scores)

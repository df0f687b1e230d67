"""Batches, loaders and wrapped models as users bring them."""

import multiprocessing
import os
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from architectures import Net
from oracle import assert_close, singles, tangent_influence
from problems import explainers, trained
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg


class Keyword(nn.Module):
    """Takes its input by keyword and returns an output object, as Hugging Face models do."""

    def __init__(self, model):
        super().__init__()
        self.add_module("2", model[2])
        self.body = model[:2]

    def forward(self, features):
        return {"hidden": features, "logits": self.get_submodule("2")(self.body(features))}


def pairs(p):
    return list(zip(*p.train.tensors))


@pytest.mark.parametrize("name", ["target", "ekfac", "low_rank", "surrogate", "surrogate ntk"])
def test_mappings_and_output_objects(name):
    p = trained()
    plain = explainers(p)[name]()
    p.model, p.train = Keyword(p.model), [{"features": x, "label": y} for x, y in pairs(p)]
    explainer, (x, y) = explainers(p)[name](), p.test
    assert_close(explainer.influence(UserDict(features=x, labels=y)), plain.influence((x, y)), 1e-3)
    assert_close(explainer.influence(({"features": x}, y)), plain.influence((x, y)), 1e-3)
    assert_close(explainer.attribute({"features": x}), plain.attribute(x), 1e-3)


@pytest.mark.parametrize("name", ["target", "exact", "ekfac", "low_rank", "surrogate", "tracking"])
def test_log_probabilities_score_as_their_logits(name):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    p.model = nn.Sequential(*p.model, nn.LogSoftmax(1))
    assert_close(explainers(p, loss_fn=nn.NLLLoss())[name]().influence(p.test), expected, 1e-3)


class Reporting(TensorDataset):
    """Each worker leaves a file with its process's number."""

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() is not None:
            (self.folder / str(os.getpid())).touch()
        return super().__getitem__(index)


def test_workers_start_once_for_all_the_passes_of_a_call(tmp_path):
    p = trained()
    train, options = Reporting(*p.train.tensors), {"kernel": cg.kernels.Influence("ekfac")}
    train.folder = tmp_path
    loader = DataLoader(train, num_workers=1)
    found = cg.TargetDerivative(p.model, loader, batch_size=12, **options).influence(p.test)
    assert_close(found, cg.TargetDerivative(p.model, p.train, **options).influence(p.test))
    assert len(list(tmp_path.iterdir())) == 1 and not multiprocessing.active_children()


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_collator_that_cannot_travel_to_a_worker_runs_here():
    p = trained()
    loader = DataLoader(range(24), collate_fn=lambda rows: p.train[rows], num_workers=1)
    found = cg.TargetDerivative(p.model, loader, batch_size=12).influence(p.test)
    assert_close(found, cg.TargetDerivative(p.model, p.train).influence(p.test))


def test_partly_frozen():
    p = trained()
    p.model[0].weight.requires_grad_(False)
    (x, y), (q, t) = p.train.tensors, p.test
    expected = tangent_influence(p.model, singles(x), y, singles(q), t)
    assert_close(cg.TargetDerivative(p.model, p.train).influence(p.test), expected)


def padded(time_first=False):
    def collate(rows):
        return pad_sequence([x for x, _ in rows], not time_first), torch.stack([y for _, y in rows])

    return collate


def bags(rows):
    lengths = torch.tensor([len(x) for x, _ in rows])
    return (
        torch.cat([x for x, _ in rows]),
        lengths.cumsum(0) - lengths,
        torch.stack([y for _, y in rows]),
    )


SEQUENCES = {
    "masked": (lambda m, x: m.head(m.table(x).tanh().sum(1)), padded()),
    "padding matters": (lambda m, x: m.head(m.table(x).cos().mean(1)), padded()),
    "not collated": (lambda m, x: m.head(m.table(x).cos().mean(1)), None),
    "time first": (lambda m, x: m.head(m.table(x).tanh().sum(0)), padded(True)),
    "offsets": (lambda m, x, offsets: m.head(F.embedding_bag(x, m.table.weight, offsets)), bags),
}


@pytest.mark.parametrize("kind", SEQUENCES)
def test_varying_lengths(kind):
    torch.manual_seed(0)
    run, collate = SEQUENCES[kind]
    model = Net(run, table=nn.Embedding(9, 4, padding_idx=0), head=nn.Linear(4, 3))
    rows = [(torch.randint(1, 9, (1 + i % 6,)), torch.tensor(i % 3)) for i in range(13)]
    alone = DataLoader(rows, collate_fn=collate)
    ones, y = [(tuple(batch[:-1]), {}) for batch in alone], torch.arange(13) % 3
    expected = tangent_influence(model, ones, y, ones, y)
    explainer = cg.TargetDerivative(model, alone, batch_size=4)
    together = DataLoader(rows, 5, collate_fn=collate)
    queries = alone if kind in ("padding matters", "not collated") else together
    assert_close(explainer.influence(queries), expected)
    assert_close(explainer.attribute(queries, y), explainer.attribute(alone, y))


def test_additional_forward_args_and_targets():
    torch.manual_seed(0)
    model = Net(lambda m, x, mask: m.head(x * mask), head=nn.Linear(4, 3))
    x, mask = torch.randn(2, 10, 4)
    explainer = cg.TargetDerivative(model, TensorDataset(x, mask, torch.arange(10) % 3))
    each = torch.stack([explainer.attribute((x, mask), target) for target in range(3)])
    predicted = model(x, mask).argmax(1)
    assert_close(explainer.attribute(x, None, mask), each[predicted, torch.arange(10)])
    assert_close(
        explainer.attribute(x, predicted.tolist(), (mask,)), each[predicted, torch.arange(10)]
    )
    assert_close(explainer.attribute((x, mask), 2, contrast=0), each[2] - each[0])

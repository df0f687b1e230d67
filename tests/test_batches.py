"""Batches, loaders and wrapped models as users bring them."""

from collections import UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import Net
from oracle import assert_close, singles, tangent_influence
from problems import NAMES, explainers, trained
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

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


FORMS = {
    "lists": lambda p: ([[x, int(y)] for x, y in pairs(p)], list(p.test)),
    "numpy": lambda p: (
        [(x.double().numpy(), np.int32(y)) for x, y in pairs(p)],
        (p.test[0].double().numpy(), p.test[1].numpy()),
    ),
    "python labels": lambda p: (pairs(p), (p.test[0], p.test[1].tolist())),
    "column labels": lambda p: (
        [(x, y[None].byte()) for x, y in pairs(p)],
        (p.test[0], p.test[1][:, None].float()),
    ),
    "shuffled": lambda p: (
        DataLoader(p.train, 5, True, drop_last=True),
        DataLoader(TensorDataset(*p.test), 2),
    ),
    "subset": lambda p: (
        Subset(TensorDataset(*(t.flip(0) for t in p.train.tensors)), range(23, -1, -1)),
        p.test,
    ),
    "collate": lambda p: (DataLoader(range(24), 4, collate_fn=lambda rows: p.train[rows]), p.test),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NAMES)
def test_forms_of_data_agree(name, form):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    p.train, test = FORMS[form](trained())
    assert_close(explainers(p)[name]().influence(test), expected, 1e-3)


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "data parallel": nn.DataParallel,
    "frozen": lambda model: model.requires_grad_(False),
    "double": lambda model: model.double(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", NAMES)
def test_wrapped_models_agree(name, wrapper):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    p.model = WRAPPERS[wrapper](p.model)
    other_draws = (name, wrapper) == ("gpex", "double")  # its training starts elsewhere
    assert_close(explainers(p)[name]().influence(p.test), expected, 0.5 if other_draws else 1e-3)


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision(name, dtype):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    p.model.to(dtype)
    found = explainers(p)[name]().influence(p.test)
    assert found.dtype == torch.float32
    assert_close(found, expected, 0.1)


def test_workers_are_used():
    p = trained()

    def collate(rows):
        assert len(rows) != 12 or torch.utils.data.get_worker_info() is not None
        return p.train[rows]

    loader = DataLoader(range(24), collate_fn=collate, num_workers=1)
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

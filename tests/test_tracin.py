"""The TracIn classes against Captum's."""

import copy
import inspect

import captum.influence
import pytest
import torch
from architectures import build
from oracle import assert_close
from problems import trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg

EACH = nn.CrossEntropyLoss(reduction="none")


def load(model, path):
    content = torch.load(path)
    model.load_state_dict(content["weights"])
    return content["rate"]


@pytest.fixture
def setting(tmp_path):
    for step, rate in ((2, 0.5), (10, 0.1), (1, 1.5)):
        model, make = build("conv2d", seed=step)
        torch.save({"weights": model.state_dict(), "rate": rate}, tmp_path / f"step-{step}.pt")
    train = TensorDataset(*make(14), torch.arange(14) % 3)
    return model.eval(), train, str(tmp_path), (*make(4), torch.arange(4) % 3)


def compare(ours, theirs, test):
    assert_close(ours.influence(test), theirs.influence(test))
    assert_close(ours.self_influence(), theirs.self_influence())
    assert_close(
        ours.self_influence(test, outer_loop_by_checkpoints=True), theirs.self_influence(test)
    )
    for proponents in (True, False):
        found, expected = (each.influence(test, 3, proponents) for each in (ours, theirs))
        assert type(found) is type(expected) and torch.equal(found.indices, expected.indices)
        assert_close(found.influence_scores, expected.influence_scores)
    assert ours.checkpoints == theirs.checkpoints and ours.get_name() == theirs.get_name()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"loss_fn": EACH},
        {"loss_fn": EACH, "layers": ["5", "0"], "batch_size": 3},
        {"loss_fn": EACH, "test_loss_fn": nn.MultiMarginLoss(reduction="none")},
        {
            "loss_fn": nn.CrossEntropyLoss(),
            "sample_wise_grads_per_batch": True,
            "batch_size": 5,
            "layers": ["2", "5"],
        },
        {},
    ],
)
def test_tracincp(setting, options):
    model, train, folder, test = setting
    before = copy.deepcopy(model)
    theirs = captum.influence.TracInCP(copy.deepcopy(model), train, folder, load, **options)
    ours = cg.TracInCP(model, train, folder, load, **options)
    compare(ours, theirs, test)
    loader = DataLoader(TensorDataset(*test), 3)
    assert_close(ours.influence(loader, aggregate=True), theirs.influence(loader, aggregate=True))
    for aggregate in (False, True):
        assert_close(
            *(each.compute_intermediate_quantities(loader, aggregate) for each in (ours, theirs))
        )
    ours.checkpoints = theirs.checkpoints = theirs.checkpoints[:1]
    assert_close(ours.influence(test), theirs.influence(test))
    assert all(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_tracincp_fast(setting, reduction):
    model, train, folder, test = setting
    losses = {"loss_fn": nn.CrossEntropyLoss(reduction=reduction), "batch_size": 4}
    losses["test_loss_fn"] = nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.3)
    theirs = captum.influence.TracInCPFast(copy.deepcopy(model), "5", train, folder, load, **losses)
    compare(cg.TracInCPFast(model, model[5], train, folder, load, **losses), theirs, test)


def test_default_loader_reads_plain_and_data_parallel_files(setting, tmp_path_factory):
    model, train, _, test = setting
    folder = tmp_path_factory.mktemp("plain")
    torch.save(build("conv2d", 5)[0].state_dict(), folder / "a.pt")
    torch.save(nn.DataParallel(build("conv2d", 6)[0]).state_dict(), folder / "b.pt")
    ours = cg.TracInCP(model, train, str(folder), loss_fn=EACH)
    theirs = captum.influence.TracInCP(model, train, str(folder), loss_fn=EACH)
    for _ in range(2):  # Captum leaves the model at its last checkpoint, which must not matter
        assert_close(ours.influence(test), theirs.influence(test))


@pytest.mark.parametrize("name", ["TracInCP", "TracInCPFast"])
def test_constructors_take_captums_arguments(name):
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (cg, captum.influence))
    assert list(ours.parameters) == list(theirs.parameters)


def test_a_loader_that_assigns_and_one_that_is_set_later():
    def load(model, state):
        model.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
        return 2.0

    p = trained()
    before, tracin = (
        list(p.model.parameters()),
        cg.TracInCP(p.model, p.train, p.checkpoints, loss_fn=p.loss),
    )
    once = tracin.influence(p.test)
    tracin.checkpoints_load_func, tracin.checkpoints = load, p.checkpoints
    assert_close(tracin.influence(p.test), 2 * once)
    assert all(a is b for a, b in zip(before, p.model.parameters()))

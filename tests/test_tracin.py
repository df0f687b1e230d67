"""The TracIn classes against Captum's."""

import copy
import pickle
import re

import captum.influence
import pytest
import torch
import torch.nn.functional as F
from architectures import build
from oracle import assert_close
from problems import trained
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import captum_gpex as cg
from captum_gpex.explainers.tracin_projected import ExactNeighbors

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


def constructed(kind, p, **options):
    """Any of Captum's gradient classes on a trained problem."""
    layer = ["2"] * ("Fast" in kind.__name__)
    at = p.checkpoints[0] if "Function" in kind.__name__ else p.checkpoints
    return kind(p.model, *layer, p.train, at, **{"loss_fn": p.loss} | options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["TracInCP", "TracInCPFast", "NaiveInfluenceFunction"])
def test_progress_bars_end_as_captums_do(setting, name, capsys):
    model, train, folder, test = setting
    loader, layer = DataLoader(train, 3), ["5"] * (name == "TracInCPFast")
    options = {"loss_fn": nn.CrossEntropyLoss(reduction="sum") if layer else EACH, "batch_size": 4}
    calls = [("influence", test), ("influence", test, 2), ("influence", test, 2, False)]
    calls += [("self_influence",), ("self_influence", loader), ("self_influence", test)]
    if "Function" in name:
        folder, options = f"{folder}/step-1.pt", options | {"layers": ["5"], "show_progress": True}
        calls.append(("compute_intermediate_quantities", loader))

    def bars(package):
        kind = getattr(package, name)
        explainer = kind(copy.deepcopy(model), *layer, train, folder, load, **options)
        yield set(re.findall(r"(processing [^:]*): 100%.*?(\d+/\d+)", capsys.readouterr().err))
        more = [] if "Function" in name else [{"outer_loop_by_checkpoints": True}]
        for (method, *arguments), extra in [*zip(calls, [{}] * 9), *zip(calls[4:], more)]:
            quiet = getattr(explainer, method)(*arguments, **extra)
            assert capsys.readouterr().err == ""
            shown = getattr(explainer, method)(*arguments, show_progress=True, **extra)
            torch.testing.assert_close(shown, quiet)
            yield set(re.findall(r"(Using [^:]*): 100%.*?(\d+/\d+)", capsys.readouterr().err))

    assert list(bars(cg)) == list(bars(captum.influence))


def test_errors_have_captums_types_and_words(setting, tmp_path_factory):
    model, train, folder, _ = setting
    with pytest.raises(AssertionError, match="`inputs` argument is required"):
        cg.TracInCP(model, train, folder).influence(None)
    with pytest.raises(AssertionError, match="`layers` cannot be empty"):
        cg.TracInCP(model, train, folder, layers=[])
    with pytest.raises(ValueError, match='Invalid final_fc_layer str: "head" provided!'):
        cg.TracInCPFast(model, "head", train, folder)
    with pytest.raises(ValueError, match="Invalid checkpoints provided for TracIn class: "):
        cg.TracInCP(model, train, str(tmp_path_factory.mktemp("empty")))


def test_attributes_and_files_are_followed_between_calls(setting):
    model, train, folder, test = setting
    arguments = "5", train, folder, load, nn.CrossEntropyLoss(reduction="sum")
    pair = [p.TracInCPFast(copy.deepcopy(model), *arguments) for p in (cg, captum.influence)]
    smoothed = nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.5)
    other = {"weights": build("conv2d", 7)[0].state_dict(), "rate": 0.7}
    for change in (
        lambda each: None,
        lambda each: setattr(each, "test_loss_fn", smoothed),
        lambda each: setattr(each, "train_dataloader", DataLoader(TensorDataset(*train[:9]), 4)),
        lambda each: each.checkpoints.pop(),
        lambda each: torch.save(other, each.checkpoints[0]),
    ):
        for each in pair:
            change(each)
        assert_close(*(each.influence(test) for each in pair))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (cg.TracInCPFast, {}),
        (cg.TracInCPFastRandProj, {"projection_dim": 4, "test_loss_fn": F.multi_margin_loss}),
        (cg.NaiveInfluenceFunction, {"layers": ["0"], "projection_dim": 7}),
        (cg.ArnoldiInfluenceFunction, {}),
    ],
)
def test_every_gradient_class_saves_and_pickles(kind, options, tmp_path):
    p = trained()
    (explainer := constructed(kind, p, **options)).save(tmp_path / "file")
    losses = {"loss_fn": p.loss, "test_loss_fn": options.get("test_loss_fn")}
    loaded = cg.load(tmp_path / "file", p.model, p.train, **losses)
    for other in (loaded, pickle.loads(pickle.dumps(explainer))):
        assert type(other) is kind and repr(other)
        assert_close(other.influence(p.test, None), explainer.influence(p.test, None))
        assert_close(other.attribute(p.test[0]), explainer.attribute(p.test[0]))
        assert_close(other.neighbors(p.test[0])[1], explainer.neighbors(p.test[0])[1])


def test_load_takes_other_checkpoints(tmp_path):
    p = trained()
    constructed(cg.TracInCP, p).save(tmp_path / "file")
    p.checkpoints = p.checkpoints[:1]
    loaded = cg.load(tmp_path / "file", p.model, p.train, loss_fn=p.loss, checkpoints=p.checkpoints)
    assert_close(loaded.influence(p.test), constructed(cg.TracInCP, p).influence(p.test))


@pytest.mark.parametrize("search", [None, ExactNeighbors()])
def test_rand_proj_keeps_the_test_loss_to_the_queries(search):
    p, options = trained(), {"test_loss_fn": F.multi_margin_loss}
    found = constructed(cg.TracInCPFastRandProj, p, nearest_neighbors=search, **options)
    expected = constructed(cg.TracInCPFast, p, **options).influence(p.test, 5)
    torch.testing.assert_close(found.influence(p.test), expected)


def test_a_loader_gives_the_bits_that_its_data_set_does():
    p = trained(n=300)
    expected = constructed(cg.TracInCP, p, batch_size=5).influence(p.test)
    p.train = DataLoader(p.train, 5)
    assert torch.equal(constructed(cg.TracInCP, p, batch_size=None).influence(p.test), expected)


def test_batch_size_limits_large_passes():
    model, sizes = nn.Sequential(nn.Linear(1, 2**18), nn.Linear(2**18, 2)), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    data, state = TensorDataset(torch.randn(20, 1), torch.arange(20) % 2), [model.state_dict()]
    cg.TracInCPFast(model, "1", data, state, batch_size=7).self_influence()
    assert max(sizes) == 7


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def weighted(outputs, labels):
    return labels["weight"] * F.mse_loss(outputs, labels["value"], reduction="none").sum(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["TracInCP", "NaiveInfluenceFunction"])
@pytest.mark.parametrize("form", ["stream", "stream loader", "batches", "stream of batches"])
@pytest.mark.parametrize("labels", ["broadcast", "mapping"])
def test_forms_of_data_and_labels(name, form, labels, tmp_path):
    torch.manual_seed(0)
    model, loss_fn = nn.Linear(3, 1), nn.MSELoss(reduction="none")
    rows = [*zip(torch.randn(10, 3), torch.randn(10, 4))]
    if labels == "mapping":
        rows, loss_fn = [(x, {"value": y[:1], "weight": y[1].abs()}) for x, y in rows], weighted
    batches = list(DataLoader(rows, 4))
    train = {
        "stream": Stream(rows),
        "stream loader": DataLoader(Stream(rows), 3),
        "batches": DataLoader(batches, None),
        "stream of batches": DataLoader(Stream(batches), None),
    }[form]
    torch.save(model.state_dict(), path := str(tmp_path / "final.pt"))
    arguments = model, train, [path] if name == "TracInCP" else path
    ours, theirs = (getattr(p, name)(*arguments, loss_fn=loss_fn) for p in (cg, captum.influence))
    for test in (batches[0], DataLoader(Stream(batches), None)):
        assert_close(ours.influence(test, show_progress=True), theirs.influence(test))
        assert_close(ours.self_influence(test), theirs.self_influence(test))
    assert_close(ours.self_influence(), theirs.self_influence())


def test_without_a_loss_tuples_give_outputs_and_mappings_the_default():
    p = trained()
    (x, y), (rows, labels) = p.test, p.train.tensors
    plain = constructed(cg.TracInCP, p, loss_fn=None)
    summed = constructed(cg.TracInCP, p, loss_fn=lambda outputs, _: outputs.sum())
    assert_close(plain.influence((x, None)), summed.influence(p.test))
    expected = constructed(cg.TracInCP, p).influence(p.test)
    p.train = [{"input": row, "labels": label} for row, label in zip(rows, labels)]
    found = constructed(cg.TracInCP, p, loss_fn=None).influence({"input": x, "labels": y})
    assert_close(found, expected)

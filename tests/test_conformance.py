"""What is always true, for every explainer."""

import copy
import gc
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from problems import NAMES, every_call, explainers, trained
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import NumericalError, StaleError
from captum_gpex.gradients.store import Store


@pytest.mark.parametrize("name", NAMES)
def test_batch_size_budget_and_other_queries_change_nothing(name):
    p = trained()
    x, y = p.test
    expected = explainers(p)[name]().influence((x, y))
    for options in ({"batch_size": 1}, {"batch_size": 23}, {"memory_budget": 200_000}):
        explainer = explainers(p, **options)[name]()
        assert_close(explainer.influence((x.flip(0), y.flip(0))).flip(0), expected, 1e-3)
        assert_close(explainer.influence((x[2:3], y[2:3])), expected[2:3], 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_top_k_and_aggregate(name):
    p = trained()
    explainer = explainers(p, batch_size=5)[name]()
    scores = explainer.influence(p.test)
    for k, proponents in ((3, True), (4, False), (100, True)):
        found, best = (
            explainer.influence(p.test, k, proponents),
            scores.topk(min(k, 24), largest=proponents),
        )
        assert torch.equal(found.indices, best.indices)
        assert_close(found.influence_scores, best.values)
    assert_close(explainer.influence(p.test, aggregate=True), scores.sum(0, keepdim=True))
    assert not scores.requires_grad


def looks(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [
            (id(t), t.data_ptr(), t.tolist(), t.requires_grad, t.grad is None or t.grad.tolist())
            for t in tensors
        ],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        (torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled),
    )


def snapshot(model):
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    return looks(model), generators, torch.is_grad_enabled()


@pytest.mark.parametrize("stop", [None, 3, 9])
@pytest.mark.parametrize("name", NAMES)
def test_model_comes_back_as_it_came(name, stop):
    p = trained()
    p.model[0].bias.requires_grad_(False)
    p.model[2].eval()
    p.model.register_buffer("calls", torch.zeros(()))
    calls = []

    def meddle(module, inputs):
        calls.append(random.random() + np.random.rand() + torch.rand(()))
        module.calls += 1
        if len(calls) == stop:
            raise KeyboardInterrupt

    p.model.register_forward_pre_hook(meddle)
    before = snapshot(p.model)
    explainer = explainers(p, batch_size=4)[name]()
    if stop:
        with pytest.raises(KeyboardInterrupt):
            explainer.influence(p.test)
        assert snapshot(p.model) == before
    found = explainer.influence(p.test)
    explainer.neighbors(p.test[0], 2)
    assert snapshot(p.model) == before
    assert_close(found, explainers(p)[name]().influence(p.test), 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_callers_modes_change_nothing(name):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            found = explainers(p)[name]().influence(tuple(t.clone() for t in p.test))
        assert torch.equal(found, expected)


def test_reduced_matmul_precision_changes_nothing():
    torch.manual_seed(0)
    model, data = nn.Linear(512, 64), (torch.randn(300, 512), torch.arange(300) % 64)
    expected = cg.TargetDerivative(model, TensorDataset(*data)).influence(data)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(
            cg.TargetDerivative(model, TensorDataset(*data)).influence(data), expected
        )
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", NAMES)
def test_degenerate_data_gives_finite_scores_and_equal_duplicates(name):
    p = trained(n=4)
    x, y = p.train.tensors
    x[:, 1] = 0
    x[3], y[3] = x[0], y[0]
    p.tracker._ledger.totals().pop("labels")  # it saw the label before this edit
    explainer = explainers(p)[name]()
    scores = explainer.influence(p.test)
    assert scores.isfinite().all() and explainer.self_influence().isfinite().all()
    if "track" not in name:  # a record of training is each example's own
        assert_close(scores[:, 3], scores[:, 0], 1e-3)
    assert set(explainer.neighbors(x[:1], k=2).indices[0].tolist()) == {0, 3}


@pytest.mark.parametrize("name", [name for name in NAMES if name != "gpex"])  # see test_gpex.py
def test_removing_proponents_raises_the_loss(name):
    p = trained(n=60, epochs=30)
    x, y = p.train.tensors

    def loss_without(removed, row):
        torch.manual_seed(0)
        model, kept = copy.deepcopy(p.model), ~torch.isin(torch.arange(60), removed)
        for layer in (model[0], model[2]):
            layer.reset_parameters()
        optimizer = torch.optim.Adam(model.parameters(), 0.1, weight_decay=0.01)
        for _ in range(25):
            optimizer.zero_grad()
            F.cross_entropy(model(x[kept]), y[kept]).backward()
            optimizer.step()
        return F.cross_entropy(model(p.test[0][row]), p.test[1][row])

    order = explainers(p)[name]().influence(p.test).argsort(1)
    rises = [loss_without(order[i, -10:], i) > loss_without(order[i, :10], i) for i in range(5)]
    assert sum(rises) >= 4


def test_progress_bars(capsys):
    p = trained()
    cg.TargetDerivative(p.model, p.train).influence(p.test)
    assert not capsys.readouterr().err
    cg.TargetDerivative(p.model, p.train).influence(p.test, show_progress=True)
    assert "Scoring" in capsys.readouterr().err


@pytest.mark.parametrize(("options", "shown"), [({}, True), ({"show_progress": False}, False)])
def test_a_long_call_shows_progress_unless_told_not_to(options, shown, capsys, monkeypatch):
    monkeypatch.setattr("captum_gpex.problem.progress.PATIENCE", 0)
    p = trained()
    cg.TargetDerivative(p.model, p.train).influence(p.test, **options)
    assert bool(capsys.readouterr().err) == shown


FORMS = {
    "lists": lambda p: ([[x, int(y)] for x, y in zip(*p.train.tensors)], list(p.test)),
    "numpy": lambda p: (
        [(x.double().numpy(), np.int32(y)) for x, y in zip(*p.train.tensors)],
        (p.test[0].double().numpy(), p.test[1].numpy()),
    ),
    "python labels": lambda p: (list(zip(*p.train.tensors)), (p.test[0], p.test[1].tolist())),
    "column labels": lambda p: (
        [(x, y[None].byte()) for x, y in zip(*p.train.tensors)],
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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision(name, dtype):
    p = trained()
    expected = explainers(p)[name]().influence(p.test)
    p.model.to(dtype)
    found = explainers(p)[name]().influence(p.test)
    assert found.dtype == torch.float32
    assert_close(found, expected, 0.1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", NAMES)
def test_non_finite_data_names_the_example(name, value):
    p = trained(n=100, epochs=3)
    query = p.test[0].clone()
    query[3, 0] = value
    with pytest.raises(NumericalError, match="query 3"):
        explainers(p)[name]().attribute(query)
    p.train.tensors[0][41] = value
    with pytest.raises(NumericalError, match="training example 41"):
        explainers(p)[name]().influence(p.test)


@pytest.mark.parametrize("name", NAMES)
def test_features_are_freed_with_the_explainer(name):
    def stores():
        return sum(type(each) is Store for each in gc.get_objects())

    p = trained()
    gc.collect()
    before = stores()
    gc.disable()
    try:
        every_call(explainers(p)[name](), *p.test)
        assert stores() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("name", NAMES)
def test_a_fitted_explainer_can_be_copied_and_pickled(name):
    p = trained()
    p.train.tensors[0].add_(0)  # a copy does not inherit the count of edits
    explainer = explainers(p)[name]()
    expected = explainer.influence(p.test)
    explainer.neighbors(p.test[0], 2)
    for twin in (copy.deepcopy(explainer), pickle.loads(pickle.dumps(explainer))):
        assert twin._engine is not None
        assert_close(twin.influence(p.test), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_thread_that_serves_the_model_sees_no_change(name):
    p, seen = trained(), []
    p.model.insert(1, nn.Dropout(0.0)).train()
    for weights in (*p.checkpoints, *p.tracker.snapshots.values()):
        weights.update({f"3.{key}": weights.pop(f"2.{key}") for key in ("weight", "bias")})

    def look(*_):
        if threading.current_thread() is threading.main_thread() and len(seen) < 400:
            seen.append(
                server.submit(lambda: (looks(p.model), p.model(p.test[0]).tolist())).result()
            )

    p.model[2].register_forward_pre_hook(look)
    with ThreadPoolExecutor(1) as server:
        look()
        every_call(explainers(p, last="3")[name](), *p.test)
    assert len(seen) > 5 and all(each == seen[0] for each in seen)


@pytest.mark.parametrize("name", NAMES)
def test_threads_may_share_an_explainer(name):
    p = trained()
    expected, explainer = explainers(p)[name]().influence(p.test), explainers(p)[name]()
    before = snapshot(p.model)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(explainer.influence, [p.test] * 6):
            assert_close(found, expected)
    assert snapshot(p.model) == before


@pytest.mark.parametrize("name", NAMES)
def test_a_sampler_over_a_subset_gives_the_scores_of_that_subset(name, tmp_path):
    used = [1, 2, 3, 5, 8, 9, 10, 13, 14, 17, 19, 20, 22]
    p, small = trained(rows=used), trained(rows=used)
    small.train = Subset(small.train, used)
    small.tracker = cg.Tracker(small.model, None, small.train)
    state = p.tracker.state_dict()
    totals = {key: total[used] for key, total in state["totals"].items()}
    small.tracker.load_state_dict(state | {"examples": len(used), "totals": totals})
    p.train = DataLoader(p.train, 4, sampler=SubsetRandomSampler(used))
    explainer, alone = explainers(p)[name](), explainers(small)[name]()
    explainer.save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", p.model, p.train, loss_fn=explainer.loss_fn)
    for call in (lambda each: each.influence(p.test), lambda each: each.self_influence()):
        expected = torch.zeros(*call(alone).shape[:-1], 24)
        expected[..., used] = call(alone)
        assert_close(call(explainer), expected, 1e-3)
        assert torch.equal(call(loaded) == 0, expected == 0)
    for call in (
        lambda each: each.influence(p.test, k=20),
        lambda each: each.neighbors(p.test[0], 3),
    ):
        assert torch.equal(call(explainer).indices, torch.tensor(used)[call(alone).indices])


@pytest.mark.parametrize("listed", [False, True], ids=["tensors", "list"])
@pytest.mark.parametrize("name", [name for name in NAMES if "track" not in name])
def test_an_edit_after_fit_is_refused_until_the_next_fit(name, listed):
    p = trained()
    y = p.train.tensors[1].numpy()  # torch does not count the edits of this
    p.train = list(zip(*p.train.tensors)) if listed else p.train
    explainer = explainers(p)[name]().fit()
    for values in (y, p.model[0].weight.data):
        values[[0, 1]] = (values[[0, 1]] + 1) % 3 if values is y else -values[[0, 1]]
        if not name.startswith("tracin"):  # which follows its model and data, as Captum's does
            with pytest.raises(StaleError, match=r"fit\(\)"):
                explainer.influence(p.test)
            explainer.fit()
        assert_close(explainer.influence(p.test), explainers(p)[name]().influence(p.test))

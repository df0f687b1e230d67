"""`update` moves a fit to other examples, and `groups=` sums scores."""

import families
import numpy as np
import pytest
import torch
from oracle import assert_close
from problems import NAMES, explainers, trained
from test_index import EKFAC, counted
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError, StaleError

SOLVED_ANEW = ["surrogate", "surrogate ntk", "checkpoints", "descent"]


def changed(p):
    """Without the first 5 examples, with one relabelled, and with the 5 queries at the start."""
    x, y = (torch.cat([new, old[5:]]) for new, old in zip(p.test, p.train.tensors))
    y[9] = (y[9] + 1) % 3
    return TensorDataset(x[:-3], y[:-3])


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("name", sorted({*NAMES} - {*SOLVED_ANEW, "tracking", "gpex"}))
def test_unchanged_examples_keep_their_scores_also_after_saving(name, index, tmp_path):
    p = trained(n=40)
    explainer, data = explainers(p)[name](), changed(p)
    before = explainer.influence(p.test) * (1 if "tracin" in name else 40 / 37)
    after = (explainer.use_index(tmp_path / "index") if index else explainer).update(data)
    same = [i for i in range(5, 37) if i != 9]
    assert_close((found := after.influence(p.test))[:, same], before[:, same], 5e-3)
    assert (found.diagonal() > 0).all() and not torch.allclose(found[:, 9], before[:, 9])
    after.save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", p.model, data, loss_fn=after.loss_fn)
    assert_close(loaded.influence(p.test), found, 5e-3)


@pytest.mark.parametrize("name", [*SOLVED_ANEW, "tracin", "tracin fast"])
def test_without_a_curvature_the_scores_are_those_of_a_new_explainer(name, tmp_path):
    p = trained(n=40)
    explainer = explainers(p)[name]().use_index(tmp_path / "index").update(data := changed(p))
    p.train = data
    assert_close(explainer.influence(p.test), explainers(p)[name]().influence(p.test), 5e-3)


@pytest.mark.parametrize("curvature", ["exact", "ekfac", "low_rank"])
def test_a_pool_is_scored_under_the_training_sets_curvature(curvature, tmp_path):
    p = trained(n=40)
    explainer = explainers(p)[curvature]().use_index(tmp_path / "index")
    expected = explainers(p)[curvature]().influence(p.test).T * 40 / 5  # the kernel is symmetric
    assert_close(explainer.update(TensorDataset(*p.test)).influence(p.train[:]), expected, 5e-3)
    shards = {*(tmp_path / "index").glob("*.shard")}
    explainer.update(p.train)
    assert {*(tmp_path / "index").glob("*.shard")} < shards


@pytest.mark.parametrize("index", [False, True])
def test_only_changed_examples_are_computed(index, tmp_path):
    p = trained(n=1000, epochs=3)
    explainer = cg.TargetDerivative(p.model, p.train, kernel=EKFAC)
    explainer.use_index(tmp_path / "index") if index else explainer.fit()
    sizes = counted(p.model)
    explainer.update(changed(p)).influence(p.test)
    assert sum(sizes) < 80


@pytest.mark.parametrize("index", [False, True])
def test_labels_mended_in_place_after_loading(index, tmp_path):
    p = trained(n=40)
    explainers(p)["low_rank"]().save(tmp_path / "file")
    expected = cg.load(tmp_path / "file", p.model, p.train)
    expected = expected.update(TensorDataset(p.train.tensors[0], p.train.tensors[1].flip(0)))
    explainer = cg.load(tmp_path / "file", p.model, p.train)
    explainer = explainer.use_index(tmp_path / "index") if index else explainer
    p.train.tensors[1].copy_(p.train.tensors[1].flip(0))
    assert_close(explainer.update(p.train).influence(p.test), expected.influence(p.test), 5e-3)


def test_texts_keep_their_collator_and_equal_rows_count_each(tmp_path):
    model, rows = families.build("gpt2", 12)
    loader = DataLoader(rows[:9], collate_fn=families.padded)
    explainer = cg.TargetDerivative(model, loader).use_index(tmp_path / "index")
    new = [*rows[:3], rows[1], *rows[:4:-1], rows[1]]
    found = explainer.update(new).influence(rows[:3])
    assert_close(found, families.tangent_scores(model, new), 5e-3)


def test_tracked_importance_follows_its_examples_and_is_not_made_up():
    p, order = trained(n=40), torch.randperm(40)[:30]
    explainer = explainers(p)["tracking"]()
    before = explainer.influence(p.test)
    with pytest.raises(InputError, match="no record"):
        explainer.update(changed(p))
    assert torch.equal(explainer.influence(p.test), before)
    explainer.update(TensorDataset(*p.train[order]))
    assert_close(explainer.influence(p.test), before[:, order])


@pytest.mark.parametrize("inducing", [None, [3, 7, 8, 20, 30]])
def test_gpex_keeps_its_mapping_and_conditions_on_the_new_examples(inducing):
    p = trained(n=40)
    gpex, (x, _) = explainers(p, inducing=inducing)["gpex"](), p.test
    similarity = gpex.similarity(x, x.flip(0), 1)
    scores = gpex.update(TensorDataset(*p.train[5:])).attribute(x, 1)
    assert_close(gpex.similarity(x, x.flip(0), 1), similarity)
    assert_close(scores.sum(1), gpex.predict(x)[:, 1])
    assert scores[0].nonzero()[:, 0].tolist() == ([2, 3, 15, 25] if inducing else [*range(35)])


def test_update_refuses_a_changed_model_and_a_curvature_that_cannot_stay():
    p = trained()
    with pytest.raises(InputError, match="cannot stay"):
        cg.TargetDerivative(p.model, p.train, kernel=cg.kernels.Influence("cg")).update(p.train)
    explainer = cg.TargetDerivative(p.model, p.train).fit()
    p.model[0].bias.data += 1
    with pytest.raises(StaleError, match="model changed"):
        explainer.update(p.train)


@pytest.mark.parametrize("form", [torch.as_tensor, np.array, lambda ids: [f"{i:02}" for i in ids]])
def test_groups_sum_the_scores_in_the_order_of_their_ids(form, tmp_path):
    p, ids = trained(), [7, 2, 30] * 8
    loader = DataLoader(p.train, sampler=SubsetRandomSampler(range(3, 24)))
    explainer = cg.TargetDerivative(p.model, loader, batch_size=5)
    expected = explainer.influence(p.test).view(5, 8, 3).sum(1)[:, [1, 0, 2]]
    assert_close(explainer.influence(p.test, groups=form(ids)), expected)
    found = explainer.use_index(tmp_path / "index").influence(p.test, 1, False, groups=form(ids))
    assert torch.equal(found.indices[:, 0], expected.argmin(1))
    with pytest.raises(InputError, match="each of the 24"):
        explainer.influence(p.test, groups=form(ids[1:]))


@pytest.mark.parametrize("kind", [cg.NaiveInfluenceFunction, cg.ArnoldiInfluenceFunction])
def test_captums_influence_functions_keep_their_hessian(kind, tmp_path):
    p = trained(n=40)
    explainer = kind(p.model, p.train, p.checkpoints[-1], loss_fn=p.loss, batch_size=8)
    before = explainer.influence(p.test)
    explainer.use_index(tmp_path).update(TensorDataset(*p.train[5:]))
    assert_close(explainer.influence(p.test), before[:, 5:], 5e-3)

"""GPEX with the default mapping: its formulas, its quality and its guarantees."""

import copy
import random
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpex_problems import QUICK, digit_gpex, digits, own_mapping, table
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import BudgetError, InputError, NumericalError, StaleError

mappings = pytest.mark.parametrize("mapping", [None, own_mapping()], ids=["default", "own"])
LOOSE = {"atol": 1e-4, "rtol": 1e-3}


def kernel_matrix(gpex, a, b, head):
    """The kernel between all pairs, in float64, from the public pairwise similarity."""
    pairs = a.repeat_interleave(len(b), 0), b.repeat(len(a), 1)
    return gpex.similarity(*pairs, target=head).view(len(a), len(b)).double()


@mappings
@pytest.mark.parametrize("inducing", [None, [3, 50, 7, 21, 22, 40]])
def test_everything_follows_from_the_kernel_by_the_dense_formulas(mapping, inducing):
    model, train, (x, y) = table(60)
    gpex = cg.GPEX(model, train, mapping=mapping, noise=0.4, inducing=inducing, training=QUICK)
    at = torch.arange(60) if inducing is None else torch.tensor(inducing)
    points, scores = train.tensors[0][at], torch.zeros(8, 3, 60).double()
    values, (mean, variance) = model(points).detach().double(), gpex.posterior(x)
    for head in range(3):
        gram, cross = (kernel_matrix(gpex, a, points, head) for a in (points, x))
        weights = torch.linalg.solve(gram + 0.4 * torch.eye(len(at)), cross.T).T
        scores[:, head, at] = weights * values[:, head]
        assert_close(gram.diagonal(), torch.ones(len(at)).double(), **LOOSE)
        assert_close(variance[:, head], 1 - (weights * cross).sum(1).float(), **LOOSE)
        assert_close(gpex.attribute(x, target=head), scores[:, head].float(), **LOOSE)
        found = gpex.neighbors(x, k=4, target=head)
        assert torch.equal(found.indices, at[cross.topk(4).indices])
        assert_close(found.influence_scores, cross.topk(4).values.float())
    assert_close(mean, scores.sum(2).float(), **LOOSE)
    assert_close(gpex.predict(x), mean)
    descent = F.one_hot(y, 3) - model(x).detach().softmax(1)
    assert_close(gpex.influence((x, y)), (descent[..., None] * scores).sum(1).float(), **LOOSE)
    assert gpex.neighbors(x, k=1000).indices.shape == (8, len(at))


def test_defaults_match_a_digit_classifier():
    x, y = digits()[1].tensors
    fidelity = digit_gpex().fidelity(TensorDataset(x, y % 5))
    outputs, means = digit_gpex().model(x).detach(), digit_gpex().predict(x)
    expected = torch.corrcoef(torch.cat([outputs, means], 1).T).diagonal(5)
    assert_close(fidelity.correlation, expected)
    assert expected.min() > 0.99 and fidelity.agreement > 0.97
    assert abs(fidelity.model_accuracy - fidelity.surrogate_accuracy) < 0.01


def test_neighbours_show_the_digit_that_the_labels_hide():
    (x, y), gpex = digits()[1].tensors, digit_gpex()
    shown = digits()[0].tensors[1]
    by_outputs = torch.cdist(gpex.model(x), gpex.model(digits()[0].tensors[0])).topk(10, 1, False)
    ours, theirs = (
        (shown[found.indices] == y[:, None]).float().mean()
        for found in (gpex.neighbors(x), by_outputs)
    )
    assert ours > 0.85 and ours > theirs + 0.1


def test_variance_is_larger_on_inputs_unlike_the_training_data():
    x, generator = digits()[1].tensors[0], torch.Generator().manual_seed(0)
    usual = digit_gpex().posterior(x).variance
    assert usual.min() >= 0
    for unlike in (1 - x, torch.randn(x.shape, generator=generator), 5 * x):
        variance = digit_gpex().posterior(unlike).variance
        assert variance.min() >= 0 and variance.median() > 2 * usual.median()


def test_self_influence_points_at_wrong_labels():
    x, y = (tensor[:1000].clone() for tensor in digit_gpex().train_dataset.tensors)
    y[:50] = (y[:50] + 2) % 5
    values = cg.GPEX(digit_gpex().model, TensorDataset(x, y), training=QUICK).self_influence()
    assert (values[:50, None] > values[50:]).float().mean() > 0.95


@mappings
def test_the_model_and_the_random_state_are_untouched_and_the_seed_decides(mapping):
    model, train, (x, y) = table()
    model.train()[0].bias.requires_grad_(False)
    before, rng = copy.deepcopy((model, mapping)), (torch.get_rng_state(), random.getstate())

    def scores(seed=0):
        gpex = cg.GPEX(model, train, mapping=mapping, seed=seed, training=QUICK)
        cg.SimilarityMap(gpex).attribute(x, x.flip(0))
        return gpex.influence((x, y))

    first = scores()
    assert torch.equal(torch.get_rng_state(), rng[0]) and random.getstate() == rng[1]
    for now, then in zip((model, mapping or model), (before[0], before[1] or before[0])):
        assert_close(now.state_dict(), then.state_dict(), rtol=0, atol=0)
        for p, q in zip(now.parameters(), then.parameters()):
            assert p.grad is None and p.requires_grad == q.requires_grad
        assert all(m.training and not m._forward_hooks for m in now.modules())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(scores(), first)
    assert not torch.equal(scores(seed=1), first) and not first.requires_grad


@mappings
def test_saved_and_loaded_without_training_again(mapping, tmp_path, monkeypatch):
    model, train, (x, y) = table()
    gpex = cg.GPEX(model, train, mapping=mapping, dim=7, noise=0.5, inducing=90, training=QUICK)
    other = cg.TargetDerivative(model, train, kernel=gpex.fit().kernel.whitened() + 2 * gpex.kernel)
    gpex.save(tmp_path / "gpex")
    other.save(tmp_path / "other")
    monkeypatch.setattr("captum_gpex.gpex.learning.train", None)
    again = {} if mapping is None else {"mapping": own_mapping()}
    loaded = cg.load(tmp_path / "gpex", model, train, batch_size=7, **again)
    assert repr(loaded) == repr(gpex)
    assert_close(loaded.history, gpex.history)
    for call in ("attribute", "posterior", "neighbors"):
        assert_close(getattr(loaded, call)(x), getattr(gpex, call)(x))
    assert_close(
        cg.load(tmp_path / "other", model, train, **again).attribute(x), other.attribute(x)
    )
    assert cg.TargetDerivative(model, train, kernel=loaded.kernel).influence((x, y)).any()
    if mapping is not None:
        with pytest.raises(InputError, match="pass `mapping=` again"):
            cg.load(tmp_path / "gpex", model, train)
        with pytest.raises(InputError, match="architecture"):
            cg.load(tmp_path / "gpex", model, train, mapping=own_mapping(dim=5))


def test_the_kernel_serves_other_importances():
    model, train, (x, _) = table(40)
    (points, labels), gpex = train.tensors, cg.GPEX(model, train, noise=1)
    with pytest.raises(InputError, match="not learned yet"):
        cg.TargetDerivative(model, train, kernel=gpex.kernel).fit()
    kernel = gpex.fit().kernel
    alpha = (F.one_hot(labels, 3) - model(points).detach().softmax(1))[:, 1] / 40
    gram, cross = (kernel_matrix(gpex, a, points, 1) for a in (points, x))
    whitened = torch.linalg.solve(gram + torch.eye(40), cross.T).T
    for given, expected in ((kernel, cross), (kernel.whitened(), whitened)):
        scores = cg.TargetDerivative(model, train, kernel=given).attribute(x, target=1)
        assert_close(40 * scores, 40 * expected.float() * alpha, **LOOSE)
        surrogate = cg.SurrogateDerivative(model, train, kernel=given)
        assert_close(surrogate.attribute(x, 1).sum(1), surrogate.predict(x)[:, 1], **LOOSE)
    with pytest.raises(StaleError, match="another model"):
        cg.TargetDerivative(table(seed=1)[0], train, kernel=kernel).fit()


def test_a_small_budget_streams_to_the_same_answers(tmp_path):
    model, train, (x, _) = table(1500)
    roomy = cg.GPEX(model, train, training=QUICK)
    roomy.save(tmp_path / "gpex")
    tight = cg.load(tmp_path / "gpex", model, train, memory_budget=100_000)
    assert_close(tight.neighbors(DataLoader(TensorDataset(x), 3)), roomy.neighbors(x))
    assert_close(tight.attribute(x.flip(0)).flip(0), roomy.attribute(x))
    with pytest.raises(BudgetError, match="k="):
        tight.attribute(train.tensors[0])


def test_refitting_follows_the_model():
    model, train, (x, _) = table()
    gpex = cg.GPEX(model, train, noise=0.01, training=QUICK).fit()
    model[3].weight.data.neg_()
    with pytest.raises(StaleError):
        gpex.neighbors(x)
    assert gpex.fit().fidelity(x).correlation.min() > 0.99


@mappings
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_precisions(dtype, mapping):
    model, train, (x, _) = table(300)
    gpex = cg.GPEX(model.to(dtype), train, mapping=mapping, training=cg.Training(steps=20))
    scores = gpex.attribute(x, target=0)
    assert scores.dtype == torch.promote_types(dtype, torch.float32)
    assert_close(scores.sum(1), gpex.predict(x)[:, 0], **LOOSE)
    assert_close(cg.SimilarityMap(gpex).attribute(x, x[:1]).sum(1), gpex.similarity(x, x[:1]))
    assert gpex.fidelity(x).correlation.mean() > (0.99 if mapping is None else 0.7)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@mappings
def test_model_on_a_gpu_with_data_on_the_cpu(mapping, tmp_path):
    model, train, (x, y) = table()
    gpex = cg.GPEX(model.cuda(), train, mapping=mapping, inducing=100, training=QUICK)
    gpex.save(tmp_path / "gpex")
    on_cpu = cg.load(tmp_path / "gpex", copy.deepcopy(model).cpu(), train, mapping=mapping)
    for call in (
        lambda each: each.influence((x, y)),
        lambda each: each.neighbors(x).influence_scores,
        lambda each: cg.SimilarityMap(each).attribute(x, x.flip(0)),
    ):
        assert_close(call(gpex).cpu(), call(on_cpu), **LOOSE)


@mappings
@pytest.mark.parametrize("n", [1, 2, 9])
def test_a_handful_of_examples_and_duplicates(n, mapping):
    model, train, (x, _) = table(n)
    for data in (train, TensorDataset(*train[[0] * n])):
        gpex = cg.GPEX(model, data, mapping=mapping, training=QUICK)
        assert_close(gpex.attribute(x, target=2).sum(1), gpex.predict(x)[:, 2], **LOOSE)
        assert_close(gpex.neighbors(data.tensors[0]).influence_scores[:, 0], torch.ones(n))


@pytest.mark.parametrize("dim", [3, 4, 30])
def test_dim_is_the_rank_of_the_kernel(dim):
    model, train, _ = table(50)
    gpex, points = cg.GPEX(model, train, dim=dim, training=QUICK), train.tensors[0]
    rank = torch.linalg.matrix_rank(kernel_matrix(gpex, points, points, 0), atol=1e-5)
    assert min(dim, 10) <= rank <= dim


def answers(**options):
    model, train, (x, y) = table(101)
    results = []
    for mapping in (None, own_mapping()):
        gpex = cg.GPEX(model, train, mapping=mapping, inducing=range(40), training=QUICK, **options)
        results += [gpex.influence((x, y)), *gpex.neighbors(x), *gpex.posterior(x)]
    return [*results, gpex.self_influence(), gpex.constant_heads]


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(answers(distributed=True), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_give_the_scores_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    for rank in range(2):  # the second rank holds no inducing point
        assert_close(torch.load(tmp_path / f"{rank}.pt"), answers(), **LOOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 2}, "at least 3"),
        ({"dim": 4.5}, "dim is 4.5"),
        ({"noise": 0}, "noise is 0"),
        ({"layer": "33"}, "nearest names"),
        ({"inducing": 0}, "inducing is 0"),
        ({"inducing": [120]}, "from 0 to 119"),
        ({"inducing": 0.5}, "a number of examples"),
        ({"mapping": len}, "expected a torch.nn.Module"),
        ({"training": {"steps": 3}}, "captum_gpex.Training"),
        ({"training": cg.Training(mixing=False)}, "no mapping was given"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        cg.GPEX(*table()[:2], **options)


@mappings
def test_bad_data_is_named(mapping):
    model, train, (x, _) = table()
    gpex = cg.GPEX(model, train, mapping=mapping, training=QUICK)
    with pytest.raises(InputError, match="out of range"):
        gpex.neighbors(x, target=3)
    x[5, 0] = torch.nan
    for call in (gpex.neighbors, gpex.posterior, lambda x: gpex.similarity(x, x[:1], 0)):
        with pytest.raises(NumericalError, match="query 5"):
            call(x)
    train.tensors[0][77] = torch.nan
    with pytest.raises(NumericalError, match="training example 77"):
        gpex.fit()


def test_one_corrupt_row_does_not_spoil_the_fit():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(700, 6)
    x[5, 0] = -999
    gpex = cg.GPEX(model, TensorDataset(x[:500]))
    assert gpex.fidelity(x[500:]).correlation.min() > 0.99
    torch.testing.assert_close(gpex.attribute(x[-3:], 1).sum(1), gpex.predict(x[-3:])[:, 1])


def test_a_large_offset_is_matched_as_far_as_the_noise_allows():
    torch.manual_seed(0)
    model, x = nn.Linear(6, 1), torch.randn(1200, 6)
    model.bias.data += 290
    fidelity = cg.GPEX(model, TensorDataset(x[:1000])).fidelity(x[1000:])
    assert fidelity.error < 1.2 * 290 / 1000 and fidelity.correlation > 0.99
    difference = fidelity.outputs - fidelity.predictions
    torch.testing.assert_close(fidelity.error, difference.square().mean(0).sqrt())


def test_scores_have_the_sign_of_retraining():
    """They are too weak a guide for a few deletions to show it, so this takes random halves."""
    torch.manual_seed(0)
    x = torch.randn(320, 4)
    y = (x[:, :3] + 0.3 * torch.randn(320, 3)).argmax(1)
    train, data = (
        cg.metrics.Recipe(
            lambda: nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)),
            lambda parameters: torch.optim.SGD(parameters, 0.3),
            nn.CrossEntropyLoss(),
            epochs=20,
            batch_size=300,
        ),
        TensorDataset(x[20:], y[20:]),
    )
    report = cg.metrics.linear_datamodeling_score(
        {"gpex": cg.GPEX}, train, data, (x[:20], y[:20]), seeds=[0]
    )
    assert report.lds["gpex"].low > 0.1

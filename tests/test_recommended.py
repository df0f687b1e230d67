"""`recommended`: its kernel against the dense formula, its replicas, and real retraining."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, Net, build
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, contract, descent, jacobians, singles
from problems import trained
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.curvature.whitened import FLOOR, LEAST_SHARE, SIZE_POWER, Whitened
from captum_gpex.kernels.half import HalfInfluence
from captum_gpex.problem.data import TrainSet


def prior(model, rows, widest):
    """`P` as a function of flat gradients, from the flat rows of the curvature."""
    named = [p for p in model.parameters() if p.requires_grad] or list(model.parameters())

    def matrices(flat):
        parts = flat.split([p.numel() for p in named], 1)
        return [g.reshape(len(g), len(p) if p.ndim else 1, -1) for g, p in zip(parts, named)]

    def side(g):
        C = torch.einsum("nij,nkj->ik", g, g)
        C = C if len(C) <= widest else C.diag().diag()
        values, vectors = torch.linalg.eigh(C / (FLOOR * C.diag().mean() + 1e-300))
        return vectors / (1 + values) @ vectors.T

    traces = torch.stack([g.square().sum() for g in matrices(rows)])
    sizes = torch.tensor([p.numel() ** SIZE_POWER for p in named])
    gains = (traces / sizes * sizes[traces > 0].sum() / traces.sum()).clamp(min=LEAST_SHARE) ** -0.5
    sides = [(side(g) * gain, side(g.mT)) for g, gain in zip(matrices(rows), gains)]
    return lambda flat: torch.cat(
        [(left @ g @ right).flatten(1) for g, (left, right) in zip(matrices(flat), sides)], 1
    )


@pytest.mark.parametrize(("widest", "inducing"), [(1024, 100), (3, 4)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_kernel_of_a_half_is_the_dense_formula(name, widest, inducing, monkeypatch):
    monkeypatch.setattr("captum_gpex.curvature.whitened._WIDEST", widest)
    monkeypatch.setattr("captum_gpex.gradients.combination.LARGE", widest)
    monkeypatch.setattr("captum_gpex.curvature.whitened._DEAREST", 2**30)
    monkeypatch.setattr("captum_gpex.curvature.low_rank._RUN", 3)
    model, make = build(name)
    data, y = make(16), torch.arange(16) % 3
    train = TensorDataset(*data, y)
    kernel = HalfInfluence(3, 0.7, inducing, None)
    explainer = cg.TargetDerivative(model, train, kernel=kernel, batch_size=5).fit()

    f, J = jacobians(model, singles(*(t.clone() for t in data)))
    own, T = F.one_hot(y).double(), explainer._engine.terms[0].kernel.state["temperature"]
    rivals = f.masked_fill(own > 0, -torch.inf)
    r = ((rivals.logsumexp(1) - (f * own).sum(1)) / T).sigmoid()
    rows = contract((own - rivals.softmax(1)) * (r * (1 - r)).sqrt()[:, None], J)
    rows = rows[TrainSet(train).half(3, 0)]
    P = prior(model, rows, widest)
    lengths = (rows * P(rows)).sum(1)
    noise = 0.7 * lengths.mean()
    R = rows[
        lengths.topk(
            min(inducing, int((lengths >= lengths.mean() * Whitened.shortest).sum()))
        ).indices
    ]
    g = contract(descent(f, y), J)
    explained = g @ P(R).T @ (R @ P(R).T + noise * torch.eye(len(R))).inverse() @ P(R) @ g.T
    expected = (g @ P(g).T - explained) * len(rows) / noise / 16

    assert_close(explainer.influence((*data, y)), expected, 1e-3)
    assert_close(explainer.influence(train[:1]), expected[:1], 1e-3)
    assert_close(explainer.self_influence(), expected.diagonal(), 1e-3)


def test_large_dense_layers_are_whitened_by_their_diagonals(monkeypatch):
    model, make = build("conv1d")
    train = TensorDataset(*make(16), torch.arange(16) % 3)

    def scores(**limits):
        for name, limit in limits.items():
            monkeypatch.setattr(f"captum_gpex.curvature.whitened.{name}", limit)
        kernel = HalfInfluence(0, 1, 8, ["0", "1"])
        return cg.TargetDerivative(model, train, kernel=kernel).influence(train[:3])

    assert_close(scores(_DEAREST=0), scores(_DEAREST=2**30, _WIDEST=0))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(8, 99), st.integers(0, 9), st.integers(0, 2**40))
def test_halves_come_in_complementary_pairs(size, pair, seed):
    train = TrainSet(TensorDataset(torch.zeros(size)))
    first, second = train.half(2 * pair, seed), train.half(2 * pair + 1, seed)
    assert sorted([*first.tolist(), *second.tolist()]) == list(range(size))
    assert abs(len(first) - len(second)) <= 1


def replicas(explainer):
    kernels = [term.kernel for term in explainer.fit()._engine.terms]
    return [
        kernel.context.network.weights for kernel in kernels if vars(kernel).get("half", 0) >= 4
    ]


def test_a_replica_learns_from_its_half_alone():
    p = trained(n=60)
    x, y = p.train.tensors
    changed = y.clone()
    changed[TrainSet(p.train).half(5, 0)[:5]] = 0  # the second replica's
    before, after = (
        replicas(cg.recommended(p.model, TensorDataset(x, labels), replicas=2))
        for labels in (y, changed)
    )
    assert all(torch.equal(before[0][name], after[0][name]) for name in p.model.state_dict())
    assert not torch.allclose(before[1]["0.weight"], after[1]["0.weight"])


def test_replicas_follow_the_seed_and_leave_frozen_parameters():
    p = trained()
    p.model[0].requires_grad_(False)
    first, again, other = (
        replicas(cg.recommended(p.model, p.train, replicas=1, seed=seed))[0] for seed in (1, 1, 2)
    )
    assert set(first) == {"2.weight", "2.bias"}
    assert torch.equal(first["2.weight"], again["2.weight"])
    assert not torch.allclose(first["2.weight"], other["2.weight"])


@pytest.mark.parametrize("pretrained", [False, True])
def test_all_replicas_of_a_tracked_fine_tuning_start_where_it_did(pretrained):
    torch.manual_seed(0)
    x, y = (tensor[:64] for tensor in digits())
    model = recipe(10)(TensorDataset(*digits()), 0) if pretrained else recipe(1).model_fn()
    start, train = model[0].weight.detach().clone(), TensorDataset(x, (y + 1) % 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    tracker = cg.Tracker(model, optimizer, DataLoader(train, 16))
    for inputs, labels in (batch for _ in range(10) for batch in tracker):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    third = replicas(cg.recommended(model, train, tracker, replicas=3))[2]
    assert torch.allclose(third["0.weight"][:, 0], start[:, 0]) == pretrained  # a blank pixel's


def test_the_number_of_replicas():
    p = trained()
    assert len(replicas(cg.recommended(p.model, p.train, replicas=3))) == 3
    assert replicas(cg.recommended(p.model, p.train, replicas=0)) == []
    with pytest.raises(cg.errors.InputError, match="replicas is -1"):
        cg.recommended(p.model, p.train, replicas=-1)


@pytest.mark.parametrize("words", [8000, 600_000])
def test_a_large_table_is_explained_whole(words):
    model = Net(
        lambda m, x: m.out(m.words(x).mean(1)), words=nn.Embedding(words, 8), out=nn.Linear(8, 3)
    )
    train = TensorDataset(torch.randint(words, (20, 5)), torch.arange(20) % 3)
    explainer = cg.recommended(model, train, replicas=0)
    assert explainer.breakdown(train[:1], [0], by="layer")["words"] != 0
    assert "layers=all" in repr(explainer)


class Brittle(nn.Linear):
    """Gives NaN at any weights but those that it was made with."""

    def __init__(self):
        super().__init__(4, 3)
        self.made = self.weight.detach().clone()

    def forward(self, x):
        return super().forward(x) + (0 if torch.equal(self.weight, self.made) else torch.nan)


def test_a_model_that_cannot_be_trained_again_is_explained_at_its_own_weights():
    p = trained()
    explainer = cg.recommended(Brittle(), p.train, replicas=3)
    assert replicas(explainer) == [{}] * 3 and "3 failed to learn" in repr(explainer)
    assert explainer.influence(p.test).isfinite().all()


def test_a_faulty_example_is_named():
    p = trained(n=600, epochs=3)
    p.train.tensors[0][77, 1] = torch.nan
    with pytest.raises(cg.errors.NumericalError, match="training example 77"):
        cg.recommended(p.model, p.train, replicas=2).fit()


def test_the_loss_scale_and_the_loader_change_no_ranking():
    p = trained("regression")
    expected = cg.recommended(p.model, p.train, replicas=2).attribute(p.test[0], 0)
    loader = DataLoader(p.train, 5, shuffle=True)
    assert_close(cg.recommended(p.model, loader, replicas=2).attribute(p.test[0], 0), expected)
    small = cg.recommended(
        p.model, p.train, replicas=2, loss_fn=lambda f, y: F.mse_loss(f, y) / 1e6
    )
    assert_close(small.attribute(p.test[0], 0), expected, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_precision_changes_little(dtype):
    p = trained(n=60)
    expected = cg.recommended(p.model, p.train, replicas=2).influence(p.test)
    found = cg.recommended(p.model.to(dtype), p.train, replicas=2).influence(p.test)
    assert_close(found, expected.double(), 0.1)


@cache
def digits():
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    return x.float() / 16, y


def recipe(epochs):
    def model():
        return nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))

    return cg.metrics.Recipe(
        model, partial(torch.optim.Adam, lr=0.02), F.cross_entropy, epochs=epochs
    )


def test_replicas_predict_retraining_better_than_the_influence_function():
    x, y = digits()
    train, test = TensorDataset(x[:400], y[:400]), (x[-40:], y[-40:])
    model = recipe(20)(train, 9)
    explainers = {
        "recommended": cg.recommended(model, train),
        "alone": cg.recommended(model, train, replicas=0),
        "influence": cg.TargetDerivative(model, train, kernel=cg.kernels.Influence("ekfac")),
    }
    report = cg.metrics.linear_datamodeling_score(
        explainers, recipe(20), train, test, subsets=40, seeds=(0, 1), show_progress=False
    )
    assert report.lds["influence"].low > 0
    assert report.compare("recommended", "influence")["lds"].low > 0
    assert report.compare("recommended", "alone")["lds"].low > 0


def stiffness(explainer):
    return explainer.fit()._engine.terms[0].kernel.stiffness


def test_an_underfitted_model_is_recognised_without_its_history():
    x, y = digits()
    train, test = TensorDataset(x[:400], y[:400]), (x[-40:], y[-40:])
    brief = cg.metrics.Recipe(
        recipe(1).model_fn, partial(torch.optim.SGD, lr=0.1), F.cross_entropy, epochs=15
    )
    model = brief(train, 9)
    explainers = {
        "recommended": cg.recommended(model, train),
        "influence": cg.TargetDerivative(model, train, kernel=cg.kernels.Influence("ekfac")),
    }
    report = cg.metrics.linear_datamodeling_score(
        explainers, brief, train, test, subsets=30, seeds=(0,), show_progress=False
    )
    assert report.lds["recommended"].mean > 0.7
    assert report.compare("recommended", "influence")["lds"].low > 0
    converged = cg.recommended(recipe(40)(train, 9), train, replicas=4)
    assert stiffness(explainers["recommended"]) > 10 * stiffness(converged)


def test_stale_batch_norm_statistics_are_not_taken_for_underfitting():
    def model_fn():
        return nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 10))

    train = TensorDataset(*(tensor[:256] for tensor in digits()))
    adam = partial(torch.optim.Adam, lr=0.02)
    model = cg.metrics.Recipe(model_fn, adam, F.cross_entropy, epochs=20)(train, 0)
    fresh = stiffness(cg.recommended(model, train, replicas=2))
    model[1].running_var *= 100
    assert stiffness(cg.recommended(model, train, replicas=2)) < 2 * fresh


def test_memorised_wrong_labels_are_found_from_the_final_model():
    x, y = (tensor[:400] for tensor in digits())
    wrong = torch.arange(400) % 9 == 0
    y = torch.where(wrong, (y + 1 + torch.arange(400) % 7) % 10, y)
    train = TensorDataset(x, y)
    model = recipe(150)(train, 0)
    assert (model(x).argmax(1) == y)[wrong].float().mean() > 0.9
    found = cg.metrics.mislabel_detection({"it": cg.recommended(model, train)}, wrong)
    assert found.auroc["it"].mean > 0.97


def test_replicas_train_batch_norm_whatever_the_batch_size(tmp_path):
    p = trained(n=150)
    norm = nn.BatchNorm1d(5, momentum=None)
    model = p.model.insert(1, norm).double()
    model(p.train.tensors[0].double())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    explainer = cg.recommended(model, p.train, replicas=3)
    expected, cold = explainer.influence(p.test), replicas(explainer)[2]
    inputs = F.linear(p.train.tensors[0].double(), cold["0.weight"], cold["0.bias"])
    assert_close(cold["1.running_var"], inputs.var(0), 0.25)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert norm.training and norm.momentum is None
    small = cg.recommended(model, p.train, replicas=3, batch_size=7)
    assert_close(small.influence(p.test), expected)
    explainer.save(tmp_path / "file")
    assert_close(cg.load(tmp_path / "file", model, p.train).influence(p.test), expected)


def test_rounding_before_a_batch_norm_is_not_amplified():
    p = trained(n=48)
    model, (x, y) = p.model.insert(1, nn.BatchNorm1d(5)), p.train.tensors
    first, second = (
        cg.recommended(model, TensorDataset(inputs, y), replicas=3).influence(p.test)
        for inputs in (x, x * (1 + 1e-7 * torch.randn_like(x)))
    )
    assert_close(first, second, 1e-3)


def test_an_offset_of_the_targets_changes_nothing():
    p = trained("regression", n=60)
    model, (x, y), offset = p.model.double(), p.train.tensors, torch.tensor([100.0, 0])
    expected = cg.recommended(model, p.train, replicas=3).attribute(p.test[0], 1)
    model[2].bias.data += offset
    shifted = TensorDataset(x, y.double() + offset)
    assert_close(cg.recommended(model, shifted, replicas=3).attribute(p.test[0], 1), expected)


def test_a_loaded_explainer_is_fitted_anew_after_the_model_changes(tmp_path):
    p = trained()
    cg.recommended(p.model, p.train, replicas=1).save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", p.model, p.train)
    p.model[0].weight.data *= 1.1
    expected = cg.recommended(p.model, p.train).influence(p.test)
    assert_close(loaded.fit().influence(p.test), expected)


def test_a_late_checkpoint_is_no_start_for_a_replica():
    p = trained()
    late = cg.recommended(p.model, p.train, checkpoints=[p.model.state_dict()], replicas=2)
    expected = cg.recommended(p.model, p.train, replicas=2).influence(p.test)
    assert_close(late.influence(p.test), expected)


@pytest.mark.parametrize("tokens", [False, True], ids=["texts", "tokens"])
def test_padding_changes_nothing(tokens):
    torch.manual_seed(0)

    def forward(m, x):
        return m.out(m.words(x)).mT if tokens else m.out(m.words(x).sum(1))

    def collate(pairs):
        x, y = zip(*pairs)
        y = pad_sequence(y, True, -100) if tokens else torch.stack(y)
        return pad_sequence(x, True), y

    model = Net(forward, words=nn.Embedding(20, 6, padding_idx=0), out=nn.Linear(6, 3))
    texts = [torch.randint(1, 20, (2 + i // 6,)) for i in range(48)]
    pairs = [(text, text % 3 if tokens else text[0] % 3) for text in texts]
    loader = DataLoader(pairs, collate_fn=collate)
    first, second = (
        cg.recommended(model, loader, replicas=3, batch_size=size).influence(collate(pairs[:3]))
        for size in (48, 7)
    )
    assert_close(first, second, 1e-3)


def test_an_index_of_full_rank_gives_the_same_scores(tmp_path):
    x, y = digits()
    train, test = TensorDataset(x[:40], y[:40]), (x[-30:], y[-30:])
    explainer = cg.recommended(recipe(5)(train, 0), train, replicas=1)
    expected = explainer.influence(test)
    assert_close(explainer.use_index(tmp_path / "index", rank=64).influence(test), expected, 1e-3)


def test_a_small_budget_changes_no_score_or_is_refused():
    train, test = TensorDataset(*(t[:900] for t in digits())), tuple(t[-5:] for t in digits())
    make = partial(cg.recommended, recipe(3)(train, 0), train, replicas=0)
    assert_close(make(memory_budget=6e6).influence(test), make().influence(test), 1e-3)
    with pytest.raises(cg.errors.BudgetError, match="curvature of `recommended`"):
        make(memory_budget=3e6).fit()

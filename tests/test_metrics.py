"""The evaluators against closed-form ridge regression and other independent oracles."""

import csv
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch
from captum.influence import SimilarityInfluence, TracInCP
from matplotlib import pyplot as plt
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex import metrics
from captum_gpex.errors import InputError, NumericalError
from captum_gpex.metrics.estimate import estimate

N, D, RIDGE = 100, 4, 1.0
FRACTIONS = (0.05, 0.1)
deletion = partial(metrics.deletion_curves, fractions=FRACTIONS, show_progress=False)
lds = partial(metrics.linear_datamodeling_score, show_progress=False)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


X, QUERIES = randn(N, D), randn(6, D, seed=1)
Y = X @ randn(D, 1, seed=2) + randn(N, 1, seed=3)
DATA = TensorDataset(X, Y)
# Half of the labels lie above the prediction and half below, where the loss has the other sign.
INPUTS = QUERIES, QUERIES @ randn(D, 1, seed=2) + torch.tensor([[2.0], [-2.0]] * 3)
NOISE = randn(6, N, seed=4)


def linear(weight):
    model = nn.Linear(*weight.shape, bias=False).double()
    model.weight.data = weight.T.clone()
    return model


def solve(x, y):
    return torch.linalg.solve(x.T @ x + RIDGE * torch.eye(x.shape[1]), x.T @ y)


def ridge(dataset, seed=0):
    return linear(solve(*dataset[list(range(len(dataset)))]))


def true_scores():
    """The first-order fall of each query's output on removing each example."""
    return QUERIES @ torch.linalg.solve(
        X.T @ X + RIDGE * torch.eye(D), (X * (Y - X @ solve(X, Y))).T
    )


def woodbury_change(query, removed):
    """The change of a ridge prediction on removing some examples, with no refitting."""
    inverse = np.linalg.inv(X.numpy().T @ X.numpy() + RIDGE * np.eye(D))
    x, residuals = X[removed].numpy(), (Y - X @ solve(X, Y))[removed].numpy()
    step = inverse @ x.T @ np.linalg.solve(np.eye(len(x)) - x @ inverse @ x.T, residuals)
    return -(query.numpy() @ step).item()


def logistic(dataset, seed=0, outputs=3):
    """Softmax or, with one output, logistic regression with weight decay, by gradient descent."""
    x, y = dataset[list(range(len(dataset)))]
    wanted = y.reshape(-1, 1).double() if outputs == 1 else torch.eye(outputs).double()[y]
    weight = torch.zeros(D, outputs, dtype=torch.float64)
    for _ in range(40):
        fitted = (x @ weight).sigmoid() if outputs == 1 else (x @ weight).softmax(1)
        weight -= x.T @ (fitted - wanted) / N + 0.1 * weight
    return linear(weight)


def tracin(model, data, loss, weights=None):
    def load(model, state):
        model.load_state_dict(state)
        return 1.0

    state = {"weight": model.weight.detach().clone() if weights is None else weights}
    return TracInCP(model, data, [state], load, loss_fn=loss(reduction="none"), batch_size=10)


def test_deletion_equals_the_closed_form_of_ridge_regression():
    scores = true_scores()
    report = deletion({"true": scores}, ridge, DATA, INPUTS, seeds=(0, 1))
    for side, area, sign in ((0, report.auc_del_minus, 1), (1, report.auc_del_plus, -1)):
        expected = np.array(
            [
                [woodbury_change(q, (sign * s).argsort()[:k]) for q, s in zip(QUERIES, scores)]
                for k in (5, 10)
            ]
        )
        curve = [point.mean for point in report.curves["true"][side]]
        assert curve == pytest.approx(expected.mean(1), rel=1e-9)
        # The seeds agree, so that only the queries count towards the interval.
        interval = scipy.stats.ttest_1samp(expected.mean(0), 0).confidence_interval()
        assert area["true"] == pytest.approx((expected.mean(), *interval), rel=1e-6)
        assert sign * area["true"].mean > 0


@pytest.mark.parametrize("seeds", [(0,), (0, 1, 2)])
def test_random_scores_have_an_interval_around_zero(seeds):
    report = deletion({"noise": NOISE.numpy()}, ridge, DATA, INPUTS, seeds=seeds)
    for area in (report.auc_del_minus, report.auc_del_plus):
        assert all(area[name].low < 0 < area[name].high for name in ("noise", "random"))


def test_pairing_cancels_what_a_seed_adds_to_all_its_runs():
    def shifted(dataset, seed):
        return linear(ridge(dataset).weight.T + 3 * randn(D, 1, seed=seed))

    plain, noisy = (deletion({"s": NOISE}, train, DATA, INPUTS) for train in (ridge, shifted))
    assert noisy.auc_del_plus["s"] == pytest.approx(plain.auc_del_plus["s"])


def test_regression_signs_hold_on_both_sides_of_the_label():
    model = ridge(DATA)
    gradients = QUERIES @ (X * (Y - model(X).detach())).T
    explainers = {
        "oracle": gradients,
        "ours": cg.TargetDerivative(model, DATA),
        "captum": tracin(model, DATA, nn.MSELoss),
    }
    changes = deletion(explainers, ridge, DATA, INPUTS, seeds=(0,)).changes
    for name in explainers:
        torch.testing.assert_close(changes[name], changes["oracle"])
    assert (changes["oracle"][0] > 0).all() and (changes["oracle"][1] < 0).all()


def test_target_chooses_among_a_regression_s_outputs():
    data = TensorDataset(X, torch.cat([randn(N, 1, seed=7), Y], 1))
    inputs, model = (QUERIES, INPUTS[1].repeat(1, 2)), ridge(data)
    explainers = {
        "ours": cg.TargetDerivative(model, data),
        "captum": tracin(model, data, nn.MSELoss),
    }
    both = deletion(explainers, ridge, data, inputs, seeds=(0,), target=1)
    single = deletion(
        {"s": cg.TargetDerivative(ridge(DATA), DATA)}, ridge, DATA, INPUTS, seeds=(0,)
    )
    for name in explainers:
        torch.testing.assert_close(both.changes[name], single.changes["s"])
    with pytest.raises(InputError, match="target"):
        deletion(explainers, ridge, data, inputs)


@pytest.mark.parametrize("outputs", [1, 3])
def test_classification_signs_hold_for_misclassified_queries(outputs):
    labels = (X[:, 0] > 0).long() if outputs == 1 else X[:, :3].argmax(1)
    data, train = TensorDataset(X, labels), partial(logistic, outputs=outputs)
    model = train(data)
    logits = model(QUERIES).detach()
    predicted = (logits[:, 0] > 0).long() if outputs == 1 else logits.argmax(1)
    y = (predicted + torch.tensor([0, 1] * 3)) % max(outputs, 2)
    explainers = {"ours": cg.TargetDerivative(model, data)}
    if outputs > 1:
        explainers["captum"] = tracin(model, data, nn.CrossEntropyLoss)
    report = deletion(explainers, train, data, (QUERIES, y), seeds=(0,))
    for name in explainers:
        assert (report.changes[name][0] > 0).all() and (report.changes[name][1] < 0).all()

    def log_odds(model):
        logits = model(QUERIES[1]).detach()
        p = (torch.cat([0 * logits, logits]) if outputs == 1 else logits).softmax(0)[y[1]]
        return torch.logit(p)

    kept = explainers["ours"].influence((QUERIES, y))[1].argsort()[:-5]
    expected = log_odds(train(TensorDataset(*data[kept]))) - log_odds(model)
    torch.testing.assert_close(report.changes["ours"][1, 0, 0, 1], expected)


def test_scores_follow_the_margin_where_a_smoothed_loss_does_not():
    data = TensorDataset(X, X[:, :3].argmax(1))
    model, x, y = logistic(data), 6 * torch.eye(D).double()[:3], torch.arange(3)
    explainer = cg.TargetDerivative(model, data, loss_fn=nn.CrossEntropyLoss(label_smoothing=0.3))
    rivals = model(x).detach().scatter(1, y[:, None], -torch.inf).softmax(1)
    oracle = sum(rivals[:, [c]] * explainer.attribute(x, y, contrast=c) for c in range(3))
    assert ((oracle * explainer.influence((x, y))).sum(1) < 0).all()  # it is overconfident
    changes = deletion({"ours": explainer, "oracle": oracle}, logistic, data, (x, y)).changes
    torch.testing.assert_close(changes["ours"], changes["oracle"])


def test_float_flags_are_refused_until_the_measure_is_known():
    data, inputs = TensorDataset(X, (Y > 0).double()), (QUERIES, torch.zeros(6, 1))
    with pytest.raises(InputError, match='measure="margin"'):
        deletion({"s": NOISE}, ridge, data, inputs)
    margin, output = (
        deletion({"s": NOISE}, ridge, data, inputs, measure=m) for m in ("margin", "output")
    )
    torch.testing.assert_close(margin.changes["s"], -output.changes["s"])


def test_a_factory_explains_the_model_of_each_seed():
    seen = []

    def train(dataset, seed):
        seen.append((seed, len(dataset)))
        return linear(ridge(dataset).weight.T + randn(D, 1, seed=seed))

    by_seed = [cg.TargetDerivative(train(DATA, s), DATA).attribute(QUERIES) for s in (0, 1)]
    explainers = {
        "tensor": torch.stack(by_seed),
        "class": cg.TargetDerivative,
        "model": lambda model: cg.TargetDerivative(model, DATA),
        "seed": lambda model, seed: by_seed[seed],
    }
    seen.clear()
    changes = deletion(explainers, train, DATA, INPUTS, seeds=(0, 1)).changes
    assert all(torch.equal(changes[name], changes["tensor"]) for name in explainers)
    assert not torch.allclose(changes["tensor"][:, :, 0], changes["tensor"][:, :, 1])
    assert [seed for seed, size in seen if size == N] == [0, 1]


def test_captum_s_checkpoint_does_not_stay_in_the_model():
    model = ridge(DATA)
    before = model.weight.detach().clone()
    explainer = tracin(model, DATA, nn.MSELoss, weights=torch.ones(1, D))
    model.weight.data.copy_(before)  # its constructor may load one too
    deletion({"captum": explainer}, ridge, DATA, INPUTS, seeds=(0,))
    assert torch.equal(model.weight, before) and model.training


def never(dataset, seed):
    pytest.fail("a run was made before the arguments were checked")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"explainers": {}}, "mapping"),
        ({"explainers": {"random": NOISE}}, "baseline"),
        ({"explainers": {"s": NOISE.T}}, r"shape \(6, 100\)"),
        ({"explainers": {"s": NOISE.topk(3)}}, "without `k`"),
        ({"explainers": {"s": NOISE.to_sparse()}}, "dense"),
        ({"explainers": {"{s}": NOISE / 0}}, "row 0 of the scores of '{s}'"),
        ({"explainers": {"f": cg.TargetDerivative, "s": None}}, "NoneType"),
        ({"inputs": QUERIES}, "label"),
        ({"fractions": (0.001,)}, "is 0"),
        ({"fractions": (10,)}, "between 0 and 1"),
        ({"fractions": 0.1}, "sequence"),
        ({"seeds": (1, 1)}, "distinct"),
        ({"seeds": 3}, "distinct"),
        ({"measure": "loss"}, "margin"),
        ({"train_fn": nn.Linear(1, 1)}, "function"),
        ({"train_fn": lambda dataset, seed: None}, "returned a NoneType"),
    ],
)
def test_bad_arguments_are_refused_before_retraining(change, message):
    arguments = {"explainers": {"s": NOISE}, "train_fn": never, "inputs": INPUTS} | change
    with pytest.raises(ValueError, match=message):
        deletion(train_dataset=DATA, **arguments)


def test_captum_classes_without_ordered_signed_scores_are_refused(tmp_path):
    model = nn.Sequential(ridge(DATA))
    with pytest.raises(InputError, match="no signed score"):
        deletion({"s": SimilarityInfluence(model, "0", DATA, str(tmp_path))}, never, DATA, INPUTS)
    shuffled = tracin(ridge(DATA), DataLoader(DATA, 10, shuffle=True), nn.MSELoss)
    with pytest.raises(InputError, match="shuffle=False"):
        deletion({"s": shuffled}, never, DATA, INPUTS)


def test_ties_are_not_broken_by_position():
    removed = set()

    def train(dataset, seed):
        removed.add(frozenset(range(N)) - frozenset(dataset.indices))
        return ridge(dataset)

    with pytest.warns(UserWarning, match="same score"):
        deletion({"flat": torch.zeros(6, N)}, train, DATA, INPUTS)
    assert not removed & {frozenset(range(5)), frozenset(range(N - 5, N))}


@pytest.mark.parametrize(
    ("factor", "reason"), [(torch.nan, "NaN"), (1e6, "100 times"), (0, "same"), (None, "NaN")]
)
@pytest.mark.parametrize("explainer", [true_scores(), cg.TargetDerivative])
def test_a_seed_that_diverges_is_reported_and_left_out(factor, reason, explainer):
    def train(dataset, seed):
        if seed == 1 and factor is None:
            raise FloatingPointError
        return linear(ridge(dataset).weight.T * (factor if seed == 1 else 1))

    with pytest.warns(UserWarning, match="diverged"):
        report = deletion({"s": explainer}, train, DATA, INPUTS)
    sound = deletion({"s": explainer}, ridge, DATA, INPUTS, seeds=(0, 2))
    assert report.auc_del_plus["s"] == pytest.approx(sound.auc_del_plus["s"])
    assert all(run.seed == 1 and reason in run.reason for run in report.diverged)
    assert f"left out: {len(report.diverged)}" in repr(report)


def test_one_run_that_diverges_removes_only_its_query_and_seed():
    scores = true_scores()
    kept = sorted(scores[2].argsort()[:-10].tolist())

    def train(dataset, seed):
        return linear(ridge(dataset).weight.T / (dataset.indices != kept))

    with pytest.warns(UserWarning, match="1 of"):
        report = deletion({"s": scores}, train, DATA, INPUTS, seeds=(0,))
    others = deletion({"s": scores}, ridge, DATA, INPUTS, seeds=(0,)).changes["s"][1]
    assert report.auc_del_plus["s"].mean == pytest.approx(others[..., [0, 1, 3, 4, 5]].mean())
    assert report.diverged[0].kept.tolist() == kept


def test_nothing_is_reported_if_every_run_diverges():
    with pytest.raises(NumericalError, match="learning rate"):
        deletion({"s": NOISE}, lambda d, s: linear(torch.full((D, 1), torch.nan)), DATA, INPUTS)


def test_lds_is_scipy_s_spearman_correlation_on_refitted_subsets():
    scores = true_scores()
    report = lds(
        {"true": scores, "flipped": -scores}, ridge, DATA, INPUTS, subsets=40, fraction=0.7
    )
    assert report.masks.sum(1).tolist() == [70] * 40 and report.runs == 120
    refitted = torch.cat([QUERIES @ solve(X[mask], Y[mask]) for mask in report.masks], 1)
    summed = scores @ report.masks.double().T
    expected = np.mean([scipy.stats.spearmanr(*pair).statistic for pair in zip(summed, refitted)])
    assert report.lds["true"].mean == pytest.approx(expected) and expected > 0.9
    assert report.lds["flipped"].mean == pytest.approx(-expected)
    assert report.lds["random"].low < 0 < report.lds["random"].high
    assert report.compare("true", "random")["lds"].low > 0.5


def test_lds_leaves_out_subsets_that_diverge():
    def train(dataset, seed):
        return linear(ridge(dataset).weight.T / (0 in dataset.indices))

    with pytest.warns(UserWarning, match="diverged"):
        report = lds({"true": true_scores()}, train, DATA, INPUTS, seeds=(0,))
    assert report.masks[:, 0].all() and len(report.masks) + len(report.diverged) == 60
    assert report.lds["true"].mean > 0.8
    assert np.isnan(report.ceiling) and "limits" not in repr(report)


@pytest.mark.parametrize("noise", [0, 0.2, 0.4])
def test_the_ceiling_is_the_score_of_the_noiseless_truth(noise):
    def train(dataset, seed):
        shift = randn(D, 1, seed=hash((*dataset.indices, seed)) % 2**31)
        return linear(ridge(dataset).weight.T + noise * shift)

    report = lds({"true": true_scores()}, train, DATA, INPUTS, subsets=150)
    truth = torch.cat([QUERIES @ solve(X[mask], Y[mask]) for mask in report.masks], 1)
    best = [scipy.stats.spearmanr(*pair).statistic for pair in zip(truth, report.measured.T)]
    assert report.ceiling == pytest.approx(np.mean(best), abs=0.07)
    assert f"about {report.ceiling:.2f}" in repr(report)


@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_intervals_cover_whatever_rows_and_columns_share(rows, columns):
    tables = randn(400, 4, 8) + rows * randn(400, 4, 1, seed=1) + columns * randn(400, 1, 8, seed=2)
    covered = np.mean([value.low < 0 < value.high for value in map(estimate, tables)])
    assert 0.91 < covered < 0.999


def test_one_measurement_has_no_finite_interval():
    assert estimate(torch.ones(1, 1)) == (1, -np.inf, np.inf)


def test_mislabel_detection_equals_scikit_learn_s_auroc():
    wrong = torch.arange(N) % 10 == 0
    data = TensorDataset(X, (X[:, :3].argmax(1) + wrong) % 3)
    model, tied = logistic(data), (NOISE[0] + wrong).round()
    ours = cg.TargetDerivative(model, data)
    explainers = {"ours": ours, "captum": tracin(model, data, nn.CrossEntropyLoss), "tied": tied}
    report = metrics.mislabel_detection(explainers, wrong.numpy())
    values = ours.self_influence()
    for name, expected in (("ours", values), ("captum", values), ("tied", tied)):
        assert report.auroc[name].mean == pytest.approx(roc_auc_score(wrong, expected))
    assert report.found["ours"].mean == pytest.approx(wrong[values.topk(10).indices].sum() / 10)
    assert report.auroc["ours"].low > 0.5
    with pytest.raises(InputError, match="not indices"):
        metrics.mislabel_detection(explainers, wrong.nonzero()[:, 0])
    with pytest.raises(InputError, match=r"shape \(100,\)"):
        metrics.mislabel_detection({"short": tied[1:]}, wrong)


def test_top_overlap_counts_common_examples():
    labels, scores = torch.tensor([0, 0, 0, 1, 1, 2]), NOISE + 2 * (torch.arange(N) < 5)
    report = metrics.top_overlap({"s": scores}, (QUERIES, labels), k=8)
    tops = [set(row.tolist()) for row in scores.topk(8).indices]

    def mean_overlap(paired):
        shares = [
            [len(tops[i] & tops[j]) / 8 for j in range(6) if i != j and paired(i, j)]
            for i in range(6)
        ]
        return np.mean([np.mean(row) for row in shares if row])

    assert report.overlap["s"].mean == pytest.approx(mean_overlap(lambda i, j: True))
    alike = mean_overlap(lambda i, j: labels[i] == labels[j])
    assert report.same_label["s"].mean == pytest.approx(alike)


def test_names_stay_text_in_tables_files_and_plots(tmp_path):
    names = ["=1+1", "<b>x</b>", r"$\nosuch$", "_hidden", "two\nlines\x1b"]
    report = deletion(dict.fromkeys(names, true_scores()), ridge, DATA, INPUTS)
    assert "&lt;b&gt;x" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert len(repr(report).splitlines()) == len(names) + 3 and "\x1b" not in repr(report)
    assert str(report.auc_del_plus["=1+1"]) in repr(report)

    report.to_csv(tmp_path / "report.csv")
    with open(tmp_path / "report.csv", newline="", encoding="utf-8") as file:
        lines = {(row["explainer"], row["measure"]): row for row in csv.DictReader(file)}
    assert float(lines["'=1+1", "auc_del_plus"]["low"]) == report.auc_del_plus["=1+1"].low
    assert (
        float(lines["_hidden", "del_minus@0.1"]["mean"]) == report.curves["_hidden"].minus[1].mean
    )

    figure = report.plot(names[:4])
    with warnings.catch_warnings(action="error"):
        figure.canvas.draw()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names[:4]
    plotted = figure.axes[1].lines[0].get_ydata()
    assert list(plotted) == [0, *(point.mean for point in report.curves["=1+1"].plus)]
    plt.close(figure)
    with pytest.raises(InputError, match="no row 'other'"):
        report.compare("=1+1", "other")

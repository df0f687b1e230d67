"""All six of Captum's classes over its arguments, with Captum as the oracle."""

import copy
import inspect
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import captum.influence
import pytest
import torch
from captum.influence._core.arnoldi_influence_function import ArnoldiInfluenceFunction
from captum.influence._core.similarity_influence import cosine_similarity, euclidean_distance
from captum.influence._utils.nearest_neighbors import NearestNeighbors
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg

pytestmark = pytest.mark.filterwarnings("ignore")
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)
THEIRS = {name: getattr(captum.influence, name) for name in captum.influence.__all__}
THEIRS["ArnoldiInfluenceFunction"] = ArnoldiInfluenceFunction
COUNT = 12


class Net(nn.Module):
    """Takes one or two inputs of six numbers."""

    def __init__(self, convolves):
        super().__init__()
        self.shape = (-1, 2, 3, 1) if convolves else (-1, 6)
        self.first = nn.Conv2d(2, 2, (2, 1)) if convolves else nn.Linear(6, 4)
        self.act, self.last = nn.Tanh(), nn.Linear(4, 3)

    def forward(self, x, other=0.0):
        return self.last(self.act(self.first((x + other).view(self.shape))).flatten(1))


class Search(NearestNeighbors):
    def setup(self, data):
        self.data = data

    def get_nearest_neighbors(self, query, k):
        return tuple(reversed((query @ self.data.T).topk(k)))


def load(model, path):
    content = torch.load(path)
    model.load_state_dict(content["weights"])
    return content["rate"]


def one_of(*values):
    return st.sampled_from(values)


@contextmanager
def drawn_problem(draw, reductions):
    """A float64 model, its checkpoints and data, and the arguments that all classes take."""
    torch.manual_seed(draw(st.integers(0, 999)))
    convolves, inputs, classes = draw(st.booleans()), draw(one_of(1, 2)), draw(st.booleans())

    def examples(count):
        y = torch.randint(3, (count,)) if classes else torch.randn(count, 3).double()
        return *torch.randn(inputs, count, 6).double(), y

    reduction, size = draw(one_of(*reductions)), draw(one_of(1, 5, 20))
    data = draw(one_of(lambda d: d, list))(TensorDataset(*examples(COUNT)))
    loader = draw(st.booleans())
    loss, other = (nn.CrossEntropyLoss, nn.MultiMarginLoss) if classes else (nn.MSELoss, nn.L1Loss)
    options = {
        "train_dataset": DataLoader(data, size) if loader else data,
        "batch_size": None if loader else size,
        "loss_fn": loss(reduction=reduction),
        "test_loss_fn": draw(one_of(None, other(reduction=reduction))),
        "checkpoints_load_func": load,
    }
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/step-{step}" for step in (10, 2, 1)[: draw(st.integers(1, 3))]]
        for file in files:
            rate = draw(one_of(0.1, 1.0, 3.0))
            torch.save({"weights": Net(convolves).double().state_dict(), "rate": rate}, file)
        model, checkpoints = Net(convolves).double(), draw(one_of(folder, files))
        before = copy.deepcopy(model.state_dict())

        def both(name, **more):
            """Ours and Captum's."""
            theirs = THEIRS[name](copy.deepcopy(model), **options | copy.deepcopy(more))
            state = torch.get_rng_state()
            ours = getattr(cg, name)(model, **options | more)
            assert torch.equal(state, torch.get_rng_state())
            assert [n for n in dir(theirs) if n[0] != "_" and not hasattr(ours, n)] == []
            for attribute in ("batch_size", "reduction_type", "test_reduction_type", "loss_fn"):
                assert getattr(ours, attribute) == getattr(theirs, attribute)
            assert ours.test_loss_fn is theirs.test_loss_fn
            assert len(ours.train_dataloader) == len(theirs.train_dataloader)
            return ours, theirs

        test = examples(4)
        queries = draw(one_of(test, DataLoader(TensorDataset(*test), 3)))
        yield SimpleNamespace(**locals())
        assert all(map(torch.equal, model.state_dict().values(), before.values()))


def agree(pair, method, *arguments, **options):
    found, expected = (getattr(each, method)(*arguments, **options) for each in pair)
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        assert torch.equal(found.indices, expected.indices)
        found, expected = found.influence_scores, expected.influence_scores
    assert found.dtype == expected.dtype
    assert_close(found, expected, 1e-6)


LAYERS = one_of(None, ["first"], ["last", "first"])


@seeded
@given(st.data(), LAYERS, st.integers(1, 20), st.booleans(), st.booleans())
def test_tracincp(data, layers, k, proponents, aggregate):
    with drawn_problem(data.draw, ["none", "sum", "mean"]) as p:
        mode = {"sample_wise_grads_per_batch": p.reduction != "none"}
        pair = p.both("TracInCP", checkpoints=p.checkpoints, layers=layers, **mode)
        assert pair[0].checkpoints == pair[1].checkpoints
        agree(pair, "influence", p.queries, aggregate=aggregate)
        agree(pair, "influence", p.queries, k, proponents, aggregate=aggregate)
        agree(pair, "self_influence", data.draw(one_of(None, p.queries)), False, proponents)
        agree(pair, "compute_intermediate_quantities", p.queries, aggregate)


@seeded
@given(st.data(), st.integers(1, 20), st.booleans())
def test_tracincp_fast(data, k, flag):
    with drawn_problem(data.draw, ["sum", "mean"]) as p:
        pair = p.both("TracInCPFast", final_fc_layer="last", checkpoints=p.files, vectorize=flag)
        assert pair[0].final_fc_layer is p.model.last
        agree(pair, "influence", p.test)
        agree(pair, "influence", p.test, k, flag)
        agree(pair, "self_influence", data.draw(one_of(None, p.queries)), False, flag)


@seeded
@given(st.data(), one_of(None, 1, 5, 11, 12), st.integers(0, 99), st.integers(1, 9), st.booleans())
def test_tracincp_fast_rand_proj(data, size, seed, k, proponents):
    with drawn_problem(data.draw, ["sum", "mean"]) as p:
        p.options["test_loss_fn"] = None  # which Captum takes for the training set too
        options = {"final_fc_layer": "last", "checkpoints": p.files, "projection_dim": size}
        pair = p.both("TracInCPFastRandProj", **options, seed=seed, nearest_neighbors=Search())
        exact = cg.TracInCPFastRandProj(p.model, **p.options, **options, seed=seed)
        for ours in (pair[0], exact):
            agree((ours, pair[1]), "influence", p.test)
            agree((ours, pair[1]), "influence", p.test, None)
            agree((ours, pair[1]), "influence", p.test, k, proponents)
            agree((ours, pair[1]), "compute_intermediate_quantities", p.queries)
            assert_close(ours.src_intermediate_quantities, pair[1].src_intermediate_quantities)
            assert_close(ours.nearest_neighbors.data, pair[1].nearest_neighbors.data)
            agree((ours, pair[1]), "influence", p.test, k, not proponents)
            torch.testing.assert_close(ours.projection_quantities, pair[1].projection_quantities)
            with pytest.raises(NotImplementedError):
                ours.self_influence()


@pytest.mark.parametrize("name", ["NaiveInfluenceFunction", "ArnoldiInfluenceFunction"])
@seeded
@given(st.data(), LAYERS, one_of(1, 3), one_of(1e-3, 0.5), st.booleans())
def test_influence_functions(name, data, layers, size, damping, flag):
    with drawn_problem(data.draw, ["none", "sum", "mean"]) as p:
        others = TensorDataset(*p.examples(9))
        options = {
            "sample_wise_grads_per_batch": p.reduction != "none",
            "hessian_dataset": data.draw(one_of(None, DataLoader(others, 4))),
            "hessian_inverse_tol": data.draw(one_of(1e-4, 0.6)),
            "seed": data.draw(st.integers(0, 99)),
        }
        if name == "ArnoldiInfluenceFunction":
            options["arnoldi_dim"] = data.draw(one_of(4, 6))
            options["arnoldi_tol"] = data.draw(one_of(1e-3, 0.5))
        options |= {"layers": layers, "projection_dim": size, "hessian_reg": damping}
        pair = p.both(name, checkpoint=p.files[0], **options)
        agree(pair, "influence", p.queries)
        agree(pair, "self_influence", inputs_dataset=data.draw(one_of(None, p.queries)))
        if p.options["test_loss_fn"] is None:  # which Captum's top k leaves out
            agree(pair, "influence", p.test, 3, flag)
        agree(pair, "compute_intermediate_quantities", p.queries, flag, test=not flag)
        torch.testing.assert_close(pair[0].R, pair[1].R)


@seeded
@given(
    st.integers(0, 999),
    one_of(cosine_similarity, euclidean_distance, lambda a, b: a.flatten(1) @ b.flatten(1).T),
    one_of("max", "min"),
    one_of(1, 4, 6, 20),
    st.integers(1, 6),
    one_of(TensorDataset, lambda x: list(x), lambda x: [(row, "a name") for row in x]),
    one_of(None, 0.5),
    st.booleans(),
)
def test_similarity_influence(seed, metric, direction, size, k, kind, extra, convolves):
    torch.manual_seed(seed)
    model, data = Net(convolves).double(), kind(torch.randn(COUNT, 6).double())
    test, layers = torch.randn(3, 6).double(), ["last", "act", "first"]
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (
            each.SimilarityInfluence(model, layers, data, folder, "id", metric, direction, size)
            for each in (cg, captum.influence)
        )
        assert [n for n in dir(theirs) if n[0] != "_" and not hasattr(ours, n)] == []
        expected = theirs.influence(test, k, extra)
        for reuse in (True, True, False):
            torch.testing.assert_close(ours.influence(test, k, extra, reuse), expected)
        assert any(Path(folder).rglob("*.safetensors"))


@pytest.mark.parametrize("name", THEIRS)
def test_constructors_and_bases_are_captums(name):
    ours, theirs = getattr(cg, name), THEIRS[name]

    def defaults(function):
        parameters = inspect.signature(function).parameters
        return [(n, p.default) for n, p in parameters.items() if n != "checkpoints_load_func"]

    assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters]
    assert defaults(ours) == defaults(theirs) and ours.get_name() == theirs.get_name()
    assert all(issubclass(ours, base) for base in theirs.__mro__ if inspect.isabstract(base))

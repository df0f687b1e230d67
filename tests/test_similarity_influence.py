"""`SimilarityInfluence` where Captum's is no oracle: its files, and inputs that Captum fails on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2))


def check(found, queries, examples):
    expected = (F.normalize(queries) @ F.normalize(examples).T).topk(found[0].shape[1])
    torch.testing.assert_close(found, (expected.indices, expected.values))


@pytest.mark.parametrize("size", [None, 2000])
def test_files_are_reused_until_the_model_or_the_data_change(model, size, tmp_path):
    x, test, rows = torch.randn(30, 4), torch.randn(3, 4), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    def make():
        explainer = cg.SimilarityInfluence(model, "2", TensorDataset(x, x[:, 0]), tmp_path)
        explainer.memory_budget = size
        return explainer

    def computed(explainer, **options):
        rows.clear()
        check(explainer.influence(test, 5, **options)["2"], model[:2](test), model[:2](x))
        return sum(rows) - len(test)

    first = make()
    assert [computed(first), computed(first), computed(make())] == [30, 0, 0]
    assert computed(first, load_src_from_disk=False) == 30
    files = [*tmp_path.rglob("*.safetensors")]
    files[-1].write_bytes(files[-1].read_bytes()[:-4] + b"torn")
    assert computed(first) + computed(make()) > 0 and computed(make()) == 0
    x[29] = test[0]
    assert computed(first) > 0
    nn.init.normal_(model[0].weight)
    assert computed(first) == 30 and len([*tmp_path.rglob("*.safetensors")]) == len(files)
    assert model.training


@pytest.mark.parametrize("direction", ["max", "min"])
def test_zero_vectors_rank_last_and_are_listed(model, direction, tmp_path):
    x, test = torch.randn(9, 4), torch.randn(2, 4)
    x[7] = 0
    explainer = cg.SimilarityInfluence(
        model, ["1", "3"], x, tmp_path, "", similarity_direction=direction
    )
    explainer.memory_budget = 2000
    with pytest.warns(RuntimeWarning, match="zero-vector"):
        found = explainer.influence(test, 99)
    assert [*found] == ["1", "zero_acts-1", "3"]
    assert found["zero_acts-1"].tolist() == [[0, 7], [1, 7]]
    assert found["1"][0][:, -1].tolist() == [7, 7]
    assert found["1"][1][:, -1].tolist() == [explainer.replace_nan] * 2


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, y, scale):
        return self.layer(self.layer(x) * scale + y).relu_(), None


def test_several_inputs_and_a_layer_that_runs_twice(tmp_path):
    model, (x, y) = Twice(), torch.randn(2, 9, 4)
    explainer = cg.SimilarityInfluence(model, "layer", TensorDataset(x, y, x[:, 0]), tmp_path)
    for scale in (2.0, 3.0):
        values = model.layer(model.layer(x) * scale + y).detach()
        check(explainer.influence((x[:2], y[:2]), 3, scale)["layer"], values[:2], values)


def test_bad_arguments(model, tmp_path):
    x = torch.randn(5, 4)
    with pytest.raises(ValueError, match="Must be either 'max' or 'min'"):
        cg.SimilarityInfluence(model, "1", x, tmp_path, similarity_direction="up")
    with pytest.raises(AssertionError, match="does not meet required dimensions"):
        cg.SimilarityInfluence(model, "1", x, tmp_path, "", lambda a, b: a.sum()).influence(x)
    with pytest.raises(cg.errors.InputError, match="no layer 'one'"):
        cg.SimilarityInfluence(model, "one", x, tmp_path).influence(x)

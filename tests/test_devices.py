"""Everything runs on the model's device."""

import pytest
import torch
from architectures import ARCHITECTURES, build
from oracle import assert_close
from problems import NAMES, explainers, trained
from torch.utils.data import TensorDataset

import captum_gpex as cg

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@cuda
@pytest.mark.parametrize("name", NAMES)
def test_model_on_a_gpu_with_data_on_the_cpu(name, tmp_path):
    p = trained()
    expected = explainers(p)[name]()
    expected = [
        expected.influence(p.test),
        expected.self_influence(),
        expected.neighbors(p.test[0])[1],
    ]
    p.model.cuda()
    explainer = explainers(p)[name]()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            found = [
                explainer.influence(p.test),
                explainer.self_influence(),
                explainer.neighbors(p.test[0])[1],
            ]
    finally:
        torch.set_float32_matmul_precision("highest")
    for on_gpu, on_cpu in zip(found, expected):
        assert on_gpu.is_cuda
        assert_close(on_gpu.cpu(), on_cpu, 2e-3)
    explainer.save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", p.model.cpu(), p.train, loss_fn=explainer.loss_fn)
    assert_close(loaded.influence(p.test), expected[0], 2e-3)


@cuda
@pytest.mark.parametrize("name", sorted(set(ARCHITECTURES) - {"positions", "packed gru"}))
def test_rules_on_a_gpu(name):
    model, make = build(name)
    data = *make(9), torch.arange(9) % 3
    expected = cg.TargetDerivative(model, TensorDataset(*data)).influence(data)
    assert_close(
        cg.TargetDerivative(model.cuda(), TensorDataset(*data)).influence(data).cpu(),
        expected,
        1e-3,
    )

"""Everything runs on the model's device."""

import pytest
import torch
from architectures import ARCHITECTURES, build
from oracle import assert_close
from problems import NAMES, along_the_path, every_call, explainers, trained
from second_device import SecondDevice
from torch.utils.data import TensorDataset

import captum_gpex as cg

MOVABLE = sorted(set(ARCHITECTURES) - {"positions", "packed gru"})  # these make CPU tensors
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_second_device_catches_a_stray_tensor():
    weight = torch.ones(3)
    with SecondDevice():
        assert weight @ torch.ones(3, device=weight.device) == 3
        with pytest.raises(RuntimeError, match="on the CPU"):
            weight @ torch.ones(3)


@pytest.mark.parametrize("task", ["classes", "flags", "regression"])
@pytest.mark.parametrize("name", NAMES)
def test_no_tensor_is_on_the_wrong_device(name, task):
    p = trained(task)
    expected = every_call(explainers(p)[name](), *p.test)
    record = p.tracker.snapshots, list(p.tracker._ledger.totals().values())
    with SecondDevice(p.train.tensors, p.test, p.checkpoints, record):
        found = every_call(explainers(p)[name](), *p.test)
        assert not any(each.is_cpu for each in found)
    for pair in zip(found, expected):
        assert_close(*pair, 2e-3)


@pytest.mark.parametrize("task", ["classes", "flags", "regression"])
def test_nor_on_the_path_of_a_fine_tuned_model(task):
    p = trained(task)
    expected = every_call(along_the_path(p, loss_fn=p.loss), *p.test)
    with SecondDevice(p.train.tensors, p.test, p.checkpoints):
        found = every_call(along_the_path(p, loss_fn=p.loss), *p.test)
    for pair in zip(found, expected):
        assert_close(*pair, 2e-3)


@pytest.mark.parametrize("kernel", ["ntk", cg.kernels.Influence("ekfac")], ids=["ntk", "ekfac"])
@pytest.mark.parametrize("name", [name for name in MOVABLE if name != "checkpointed"])
def test_no_rule_makes_a_tensor_on_the_wrong_device(name, kernel):
    model, make = build(name)
    data = *make(9), torch.arange(9) % 3
    expected = cg.TargetDerivative(model, TensorDataset(*data), kernel=kernel).influence(data)
    with SecondDevice(data):
        found = cg.TargetDerivative(model, TensorDataset(*data), kernel=kernel).influence(data)
    assert_close(found, expected, 2e-3)


@pytest.mark.parametrize("name", ["target", "ekfac", "tracin"])
def test_the_host_waits_by_the_batch_not_by_the_example(name):
    waits = []
    for n in (40, 200):
        p = trained(n=n, epochs=3)
        with SecondDevice(p.train.tensors, p.test, p.checkpoints) as device:
            explainers(p)[name]().influence(p.test, k=3)
        waits.append(device.waits)
    assert waits[1] <= waits[0] + 10


@pytest.mark.parametrize("name", ["blend", "recommended", "gpex"])
def test_nor_does_the_index_or_an_update(name, tmp_path):
    def calls(folder):
        explainer = explainers(p)[name]().use_index(folder, 3).update(data)
        return explainer.influence(p.test, k=3)[1], explainer.influence(p.test, groups=[0, 1] * 12)

    p = trained()
    data = TensorDataset(*(torch.cat(pair) for pair in zip(p.train[5:], p.test)))
    expected = calls(tmp_path / "here")
    with SecondDevice(p.train.tensors, p.test, data.tensors):
        found = calls(tmp_path / "there")
    for pair in zip(found, expected):
        assert_close(*pair, 2e-2)


@pytest.mark.parametrize("name", ["ekfac", "surrogate", "gpex", "tracin"])
def test_a_default_device_reaches_the_model_alone(name):
    p, seen = trained(), set()
    expected = explainers(p)[name]().influence(p.test)
    explainer = explainers(p)[name]()
    p.model.register_forward_hook(lambda *_: seen.add(torch.empty(0).device.type))
    with torch.device("meta"):
        found = explainer.influence(p.test)
    assert torch.equal(found, expected) and seen == {"meta"}


@pytest.mark.parametrize("name", ["target", "ekfac", "tracin"])
def test_batches_are_halved_until_memory_suffices(name):
    def allocate(_, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    p, room = trained(n=200, epochs=3), 40
    expected = explainers(p)[name]().influence(p.test)
    p.model.register_forward_pre_hook(allocate)
    assert_close(explainers(p)[name]().influence(p.test), expected)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        explainers(p)[name]().influence(p.test)


def test_an_offloaded_model_is_refused():
    p = trained()
    p.model[2].to("meta")
    with pytest.raises(cg.errors.InputError, match="one device"):
        cg.TargetDerivative(p.model, p.train)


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
    top = explainer.use_index(tmp_path / "index").influence(p.test, k=3).influence_scores
    assert_close(top.cpu(), expected[0].topk(3).values, 2e-3)
    explainer.save(tmp_path / "file")
    loaded = cg.load(tmp_path / "file", p.model.cpu(), p.train, loss_fn=explainer.loss_fn)
    assert_close(loaded.influence(p.test), expected[0], 2e-3)


@cuda
@pytest.mark.parametrize("name", MOVABLE)
def test_rules_on_a_gpu(name):
    model, make = build(name)
    data = *make(9), torch.arange(9) % 3
    expected = cg.TargetDerivative(model, TensorDataset(*data)).influence(data)
    assert_close(
        cg.TargetDerivative(model.cuda(), TensorDataset(*data)).influence(data).cpu(),
        expected,
        1e-3,
    )

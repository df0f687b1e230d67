"""The paper's procedure, the training settings, stopping and resuming."""

import pytest
import torch
from gpex_problems import QUICK, digit_gpex, digits, own_mapping, table
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import BudgetError, InputError, StaleError
from captum_gpex.gpex import training


class Jittered(Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(6), 0


def fitted(mapping, **settings):
    return cg.GPEX(*table()[:2], mapping=mapping, training=cg.Training(**settings)).fit()


@pytest.mark.parametrize("detach_variance", [True, False])
def test_the_papers_procedure_learns_a_mapping(detach_variance):
    model, train, _ = table(1000)
    settings = cg.Training(steps=300, learning_rate=1e-2, detach_variance=detach_variance)
    gpex = cg.GPEX(model, train, mapping=own_mapping(), training=settings)
    assert gpex.fidelity(torch.randn(300, 6)).correlation.min() > 0.95
    assert gpex.history[0, 1] < 0.9 and gpex.history[:, 0].tolist() == [0, 100, 200, 300]


def test_the_papers_features_are_normalised_leaky_units():
    model, train, (x, _) = table()
    mapping = own_mapping().requires_grad_(False)  # nothing to train
    u = nn.functional.leaky_relu(nn.functional.normalize(mapping(x), dim=2), 0.1)[:, 2]
    similarity = cg.GPEX(model, train, mapping=mapping).similarity(x, x.flip(0), target=2)
    assert_close(similarity, torch.cosine_similarity(u, u.flip(0)))


@pytest.mark.parametrize(
    "setting",
    [
        {"steps": 6},
        {"learning_rate": 0.1},
        {"batch_size": 5},
        {"mixing": False},
        {"detach_variance": False},
        {"augmented": Jittered(torch.ones(9, 6))},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_every_setting_has_an_effect(setting):
    x = table()[2][0]
    plain, changed = (fitted(own_mapping(), **{"steps": 5} | each) for each in ({}, setting))
    assert not torch.allclose(plain.predict(x), changed.predict(x), atol=1e-6)


def test_tokens_mix_once_embedded_and_alike_in_model_and_mapping():
    def text_model(outputs):
        layers = nn.Embedding.from_pretrained(torch.eye(9)), nn.Flatten(), nn.Linear(9, outputs)
        return nn.Sequential(*layers)

    seen, model, mapping = [], text_model(2), text_model(40)
    for module in (model, mapping):
        module[1].register_forward_hook(lambda *a: seen.append(a[2].detach()))
    train = TensorDataset(torch.arange(90).view(-1, 1) % 9, torch.zeros(90))
    cg.GPEX(model, train, mapping=mapping, training=cg.Training(steps=1, batch_size=200)).fit()
    first, second = (each for each in seen if each.min() < 0)
    assert torch.equal(first, second)
    assert_close(first.sum(1), torch.ones(200))
    assert -1 <= first.min() < -0.8 and 1.8 < first.max() <= 2


def test_training_stops_when_held_out_fidelity_stops_rising():
    still = {"learning_rate": 1e-12, "batch_size": 4}
    assert fitted(own_mapping(), patience=1, **still).history[:, 0].tolist() == [0, 100]
    assert fitted(own_mapping(), patience=None, steps=110, **still).history[-1, 0] == 110
    assert_close(
        fitted(None, steps=9).history, torch.tensor([[0, 1.0]]).double(), atol=1e-4, rtol=0
    )


def test_an_interrupted_fit_resumes_to_the_same_result(tmp_path, monkeypatch):
    x, steps, reseed, mapping = table()[2][0], [], training.reseed, own_mapping()
    settings = {"steps": 110, "batch_size": 8}
    whole = fitted(mapping, **settings)

    def interrupt_once(seed, step):
        steps.append(step)
        if len(steps) == 105:
            raise KeyboardInterrupt
        reseed(seed, step)

    monkeypatch.setattr(training, "reseed", interrupt_once)
    settings["checkpoint"] = tmp_path / "fit"
    with pytest.raises(KeyboardInterrupt):
        fitted(mapping, **settings)
    resumed = fitted(mapping, **settings)
    assert steps[105:] == list(range(101, 111))
    assert torch.equal(resumed.predict(x), whole.predict(x))
    assert torch.equal(resumed.history, whole.history)
    with pytest.raises(StaleError, match="Delete it"):
        cg.GPEX(*table(seed=1)[:2], mapping=mapping, training=cg.Training(**settings)).fit()


def test_a_torchvision_backbone_by_name_is_stored_with_the_explainer(tmp_path):
    model, train = digit_gpex().model, TensorDataset(*digits()[0][:40])
    settings = cg.Training(steps=2, batch_size=4)
    gpex = cg.GPEX(model, train, mapping="shufflenet_v2_x0_5", dim=4, training=settings)
    with pytest.raises(InputError, match="resnet18"):
        cg.GPEX(model, train, mapping="resnet-18").fit()
    x = train.tensors[0][:5]
    gpex.save(tmp_path / "gpex")
    assert gpex.neighbors(x, k=1).indices.flatten().tolist() == [0, 1, 2, 3, 4]
    assert_close(cg.load(tmp_path / "gpex", model, train).predict(x), gpex.predict(x))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_a_torchvision_classifier_is_cut_before_its_pooling(name):
    from torchvision.models import get_model

    train = TensorDataset(torch.rand(6, 3, 64, 64), torch.zeros(6))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    gpex = cg.GPEX(
        model, train, mapping=get_model(name), training=cg.Training(steps=0, batch_size=4)
    )
    heat = cg.SimilarityMap(gpex).attribute(*train.tensors[0][:2, None])[0]
    assert torch.equal(heat[0], heat[1]) and heat[0, 0, 0] == heat[0, 15, 15] != heat[0, 63, 63]


def test_refusals():
    model, train, _ = table()
    for settings in ({"steps": -1}, {"patience": None}, {"batch_size": 1}, {"learning_rate": 0}):
        with pytest.raises(InputError, match=next(iter(settings))):
            cg.Training(**settings)
    with pytest.raises(InputError, match=r"\(examples, 3, any\)"):
        cg.GPEX(model, train, mapping=own_mapping(heads=2)).fit()
    with pytest.raises(BudgetError, match="inducing="):
        cg.GPEX(
            model, table(2000)[1], mapping=own_mapping(), memory_budget=10**5, training=QUICK
        ).fit()

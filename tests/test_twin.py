"""Models that refer to themselves in every way are run without being touched."""

import copy
import threading
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from captum.attr import LayerActivation
from oracle import assert_close, singles, tangent_influence
from problems import trained
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg

GLOBAL = {}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.drop, self.b = nn.Linear(4, 5), nn.Dropout(0.5), nn.Linear(5, 3)

    def forward(self, x):
        return self.b(self.drop(self.a(x).tanh()))


def closure(m):
    m.forward = lambda x: m.b(m.drop(m.a(x).tanh()))


def wrapped_method(m):
    inner = m.forward
    m.forward = torch.autocast("cpu", enabled=False)(lambda x: inner(x))


def bound_method(m):
    m.forward = types.MethodType(Plain.forward, m)


def bound_partial(m):
    m.forward = partial(Plain.forward, m)


def listed(m):
    m.steps = [m.a, torch.tanh, {"then": (m.drop, m.b)}]

    def forward(self, x):
        first, squash, rest = self.steps
        return rest["then"][1](rest["then"][0](squash(first(x))))

    m.forward = types.MethodType(forward, m)


def hooked(m):
    m.found = found = {}
    m.a.register_forward_hook(lambda _, inputs, output: found.update(a=output))

    def forward(self, x):
        self.a(x)
        return self.b(self.found.pop("a").tanh())

    m.forward = types.MethodType(forward, m)


def through_a_global(m):
    GLOBAL["model"] = m
    m.forward = types.MethodType(lambda self, x: self.b(GLOBAL["model"].a(x).tanh()), m)


def uncopyable(m):
    m.lock, m.kept = threading.Lock(), m.a.weight * 2


def compiled_part(m):
    m.b.compile(backend="eager")


KINDS = [closure, wrapped_method, bound_method, bound_partial, listed, hooked]
KINDS += [through_a_global, uncopyable, compiled_part]


def data():
    torch.manual_seed(0)
    return torch.randn(9, 4), torch.arange(9) % 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_refers_to_itself_runs_at_the_checkpoint(kind):
    (x, y), model, earlier = data(), Plain(), Plain()
    kind(model)
    explainer = cg.TracInCP(model, TensorDataset(x, y), [earlier], loss_fn=F.cross_entropy)
    expected = tangent_influence(earlier, singles(x), y, singles(x), y)
    assert_close(explainer.influence((x, y)), 9 * expected)
    assert model.drop.training and all(p.grad is None for p in model.parameters())


class Merging(nn.Linear):
    """Changes its weight on leaving training mode, as some adapters do."""

    def train(self, mode=True):
        if self.training != mode:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


def test_a_model_that_writes_to_its_weights_writes_to_copies():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), Merging(4, 3))
    x, y, before = torch.arange(9), torch.arange(9) % 3, copy.deepcopy(model.state_dict())
    found = cg.TargetDerivative(model, TensorDataset(x, y)).influence((x, y))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_close(found, tangent_influence(model, singles(x), y, singles(x), y))


def test_the_final_weights_are_not_copied():
    p, seen = trained(), set()
    p.model[0].register_forward_pre_hook(lambda layer, _: seen.add(layer.weight.data_ptr()))
    cg.TargetDerivative(p.model, p.train).influence(p.test)
    assert seen == {p.model[0].weight.data_ptr()}


def test_a_call_between_a_forward_and_a_backward_pass_breaks_neither():
    p = trained()
    loss = p.loss(p.model(p.test[0]), p.test[1])
    expected = torch.autograd.grad(loss, p.model[0].weight, retain_graph=True)[0]
    cg.recommended(p.model, p.train, p.tracker, replicas=1).influence(p.test)
    assert torch.equal(torch.autograd.grad(loss, p.model[0].weight)[0], expected)


def test_a_loader_that_writes_to_the_model_of_its_closure_writes_to_a_copy():
    def load(_, state):
        p.model.load_state_dict(state)
        return 1.0

    p = trained()
    before = copy.deepcopy(p.model.state_dict())
    found, expected = (
        cg.TracInCP(p.model, p.train, p.checkpoints[:1], *each, loss_fn=p.loss).influence(p.test)
        for each in ([load], [])
    )
    assert_close(found, expected)
    torch.testing.assert_close(p.model.state_dict(), before, rtol=0, atol=0)


def test_an_own_kernel_that_holds_the_model_sees_each_checkpoint():
    class Hidden(cg.kernels.Kernel):
        def __init__(self):
            self.squash = p.model[1]

        def features(self, batch, v):
            return v[:, :, None] * self.squash(p.model[0](batch.inputs[0]))[:, None]

    p = trained()
    found, expected = (
        cg.TargetDerivative(p.model, p.train, kernel=kernel.at(p.checkpoints[:1])).influence(p.test)
        for kernel in (Hidden(), cg.kernels.LastLayer("1"))
    )
    assert_close(found, expected)


def test_captums_layer_methods_see_a_fitted_explainers_passes():
    p = trained()
    gpex, x = cg.GPEX(p.model, p.train, training=cg.Training(steps=0)).fit(), p.test[0]
    method = LayerActivation(lambda x: gpex.similarity(x, x[:1], 0), p.model[0])
    assert_close(method.attribute(x[:1]), p.model[0](x[:1]).detach())


def test_hook_that_hands_the_model_to_another_thread_hands_over_the_users_own():
    torch.manual_seed(0)
    model, earlier = (nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(2))
    data, served = TensorDataset(torch.randn(8, 4), torch.arange(8) % 3), []
    expected = model(data.tensors[0])

    def serve(*_):
        if threading.current_thread().name != "server":
            thread = threading.Thread(None, lambda: served.append(model(data[:][0])), "server")
            thread.start()
            thread.join()

    model[1].register_forward_pre_hook(serve)
    cg.TracInCP(model, data, [earlier.state_dict()], loss_fn=F.cross_entropy).influence(data[:2])
    assert served and all(torch.equal(each, expected) for each in served)

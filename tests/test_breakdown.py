"""Which tokens of a training example, and which layers, carry its score."""

import copy

import pytest
import torch
from families import build, gradients, padded
from oracle import assert_close
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError

INDICES = torch.tensor([[0, 3, 6], [5, 3, 1]])


@pytest.mark.parametrize("kernel", ["ntk", cg.kernels.Influence("ekfac")])
@pytest.mark.parametrize("name", ["gpt2", "bert flags", "t5", "mixtral, balanced"])
def test_parts_sum_to_the_influence(name, kernel, monkeypatch):
    monkeypatch.setattr("captum_gpex.curvature.ekfac.EXACT_WORK", 0)  # as on a real model
    model, rows = build(name)
    explainer, queries = cg.TargetDerivative(model, rows, kernel=kernel), padded(rows[:2])
    expected = explainer.influence(queries).gather(1, INDICES)
    assert_close(explainer.breakdown(queries, INDICES).sum(2), expected, 1e-3)
    assert_close(sum(explainer.breakdown(queries, INDICES, by="layer").values()), expected, 1e-3)


@pytest.mark.parametrize(
    ("name", "layer"), [("llama", "mlp.up_proj"), ("t5", "EncDecAttention.v"), ("t5", "lm_head")]
)
def test_a_tokens_part_is_the_gradient_that_passes_the_layer_at_its_position(name, layer):
    model, rows = build(name, tie_word_embeddings=False)
    rows[3]["labels"] = rows[3]["input_ids"]  # so that an encoder and a decoder have one length
    path, module = next((n, m) for n, m in model.named_modules() if n.endswith(layer))
    model.requires_grad_(False)
    module.weight = nn.Parameter(module.weight.clone())
    length, query, parts = len(rows[3]["input_ids"]), gradients(model, rows[:1])[0], []
    for position in range(length):
        cut, here = copy.deepcopy(model), (torch.arange(length) == position)[:, None]
        cut.get_submodule(path).register_forward_hook(
            lambda _, args, out, here=here: torch.where(here, out, out.detach())
        )
        parts.append(query @ gradients(cut, rows[3:4])[0] / len(rows))
    parts, zeros = torch.stack(parts), torch.zeros(length * (name == "t5"))
    expected = torch.cat([zeros, parts] if layer == "lm_head" else [parts, zeros])
    found = cg.TargetDerivative(model, rows).breakdown(rows[:1], [[3]])
    assert_close(found[0, 0], expected, 1e-3)


def test_a_layers_part_is_the_score_under_that_layer_alone():
    model, rows = build("gpt2")
    found = cg.TargetDerivative(model, rows).breakdown(rows[:2], INDICES, by="layer")
    for name in "transformer.wte", "transformer.h.0.mlp.c_fc":
        alone = cg.TargetDerivative(model, rows, kernel=cg.kernels.NTK(name)).influence(rows[:2])
        assert_close(found[name], alone.gather(1, INDICES), 1e-4)


def test_what_has_no_tokens_or_no_such_example_is_refused():
    data = TensorDataset(torch.randn(6, 4), torch.arange(6) % 2)
    explainer = cg.TargetDerivative(nn.Linear(4, 2), data)
    with pytest.raises(InputError, match="no tokens"):
        explainer.breakdown(data[:2], [0])
    with pytest.raises(InputError, match="from 0 to 5"):
        explainer.breakdown(data[:2], [6], by="layer")

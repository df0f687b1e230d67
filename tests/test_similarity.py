"""Similarity maps: their sum, the paper's equation, Captum's tools, and a planted shortcut."""

import math

import pytest
import torch
import torch.nn.functional as F
from architectures import Net
from captum.attr import IntegratedGradients, NoiseTunnel
from captum.attr import visualization as viz
from captum.metrics import sensitivity_max
from families import build, padded
from gpex_problems import QUICK, digit_gpex, digits, table
from jobs import tokenizer
from matplotlib import pyplot as plt
from second_device import SecondDevice
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

import captum_gpex as cg
from captum_gpex import demo
from captum_gpex.errors import InputError


def pairs(count=4):
    x = digits()[1].tensors[0][:count]
    return x, digits()[0].tensors[0][digit_gpex().neighbors(x, k=1).indices[:, 0]]


def test_maps_sum_to_the_similarity_pair_by_pair():
    (x, z), gpex = pairs(), digit_gpex()
    explain = cg.SimilarityMap(gpex).attribute
    for target in (None, 3, [0, 1, 2, 4]):
        maps = explain(x, z, target)
        assert maps.shape == x.shape and not maps.requires_grad
        assert_close(maps.sum((1, 2, 3)), gpex.similarity(x, z, target))
    assert_close(gpex.similarity(x, z), gpex.neighbors(x, k=1).influence_scores[:, 0])
    assert_close(gpex.similarity(x, z, 1), gpex.similarity(z, x, 1))
    assert_close(explain(x, z)[2:3], explain(x[2:3], z[2:3]))
    assert_close(explain(x, z[:1]), explain(x, z[:1].expand_as(x)))
    assert not torch.allclose(explain(x, z, 0), explain(x, z, 1))


def test_the_papers_mapping_gives_equation_s30():
    torch.manual_seed(0)
    x = torch.randn(30, 1, 8, 8)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    backbone = nn.Sequential(nn.Conv2d(1, 5, 2, 2), nn.ReLU())
    gpex = cg.GPEX(model, TensorDataset(x), mapping=backbone, dim=6, training=QUICK).fit()
    module = gpex._learned.map.module
    z = module.branches[:-1](module.trunk(x[:2])).double()[:, 6:]  # the volumes of head 1
    slopes = torch.where(z.sum((2, 3)) > 0, 1, 0.1)
    z = z * (slopes / (slopes * z.sum((2, 3))).norm(dim=1, keepdim=True))[..., None, None]
    expected = F.interpolate(torch.einsum("cij,ckl->ij", *z)[None, None], 8, mode="bilinear") / 4
    assert_close(cg.SimilarityMap(gpex).attribute(x[:1], x[1:2], 1), expected.float())
    fine = cg.SimilarityMap(gpex, fine=True).attribute(x[:1], x[1:2], 1)
    assert_close(fine.sum(), expected.sum().float())
    assert not torch.allclose(fine, expected.float(), atol=1e-3)


def test_occluding_the_marked_pixels_lowers_the_similarity_most():
    (x, z), gpex = pairs(60), digit_gpex()
    heads, ink = gpex.model(x).argmax(1), x.flatten(1) > 0.5
    maps = cg.SimilarityMap(gpex).attribute(x, z).flatten(1)

    def drop(ranking):
        gone = ranking.where(ink, -torch.inf).topk(20).indices
        occluded = x.flatten(1).scatter(1, gone, 0).view_as(x)
        return (gpex.similarity(x, z, heads) - gpex.similarity(occluded, z, heads)).mean()

    chance = drop(torch.rand(maps.shape, generator=torch.Generator().manual_seed(0)))
    assert drop(maps) > 2 * chance and drop(maps) > 1.5 * drop(-maps)


def test_captums_tools():
    (x, z), gpex = pairs(), digit_gpex()
    method, heads = cg.SimilarityMap(gpex), torch.tensor([0, 1, 2, 3])
    maps, others = method.attribute(x, z, heads), {"additional_forward_args": z, "target": heads}
    for batch in (None, 2):
        smooth = NoiseTunnel(method).attribute(x, "smoothgrad", 3, batch, stdevs=1e-9, **others)
        assert_close(smooth, maps, atol=1e-4, rtol=0)
    small, large = (
        sensitivity_max(method.attribute, x, perturb_radius=radius, n_perturb_samples=3, **others)
        for radius in (1e-8, 0.2)
    )
    assert small.shape == (4,) and small.max() < 1e-3 < large.min()
    with pytest.raises(InputError, match="additional_forward_args"):
        NoiseTunnel(method).attribute(x, other=z)

    integrated = IntegratedGradients(gpex.similarity)
    parts = integrated.attribute(x, additional_forward_args=(z, heads), n_steps=300)
    change = gpex.similarity(x, z, heads) - gpex.similarity(0 * x, z, heads)
    assert_close(parts.sum((1, 2, 3)).float(), change, atol=0.02, rtol=0)
    assert all(parameter.requires_grad for parameter in gpex.model.parameters())

    heat, image = (each[0].permute(1, 2, 0).numpy() for each in (maps, x))
    figure, ax = viz.visualize_image_attr(heat, image, sign="all", use_pyplot=False)
    assert ax.images[0].get_array().flatten()[maps[0].argmax()] == ax.images[0].get_array().max()
    plt.close(figure)


def test_similarity_has_exact_gradients_on_both_sides():
    model, train, (x, _) = table()
    gpex = cg.GPEX(model.double(), train, training=QUICK)
    sides = [side.double().requires_grad_() for side in (x[:2], x[2:4])]
    assert torch.autograd.gradcheck(lambda a, b: gpex.similarity(a, b, 1), sides)


def test_several_inputs_share_the_similarity():
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(7, 3), "head": nn.Linear(5, 2)}
    model = Net(lambda m, x, t: m.head(torch.cat([x, m.table(t).mean(1)], 1).tanh()), **parts)
    x, tokens = torch.randn(60, 2), torch.randint(7, (60, 4))
    gpex = cg.GPEX(model, TensorDataset(x, tokens, torch.zeros(60)), training=QUICK)
    first, second = (x[:3], tokens[:3]), (x[3:6], tokens[3:6])
    numbers, words = cg.SimilarityMap(gpex).attribute(first, second)
    assert numbers.shape == (3, 2) and words.shape == (3, 4) and words.std(1).min() > 0
    assert_close(numbers.sum(1) + words.sum(1), gpex.similarity(first, second))


def test_neighbours_and_maps_point_at_a_planted_background():
    """Dogs and wolves in small: 4s against 9s, where the 9s of the training set have snow."""
    torch.manual_seed(0)
    snow = torch.zeros(28, 28)
    snow[:4] = snow[:, :4] = 1

    def images(split, snowy):
        x, y = split.tensors
        x, nine = x[(y == 4) | (y == 9)], y[(y == 4) | (y == 9)] == 9
        flakes = snow * (0.5 + 0.5 * torch.rand_like(x)) * snowy(nine).view(-1, 1, 1, 1)
        return torch.maximum(x, flakes), nine.long()

    train = TensorDataset(*images(digits()[0], lambda nine: nine))
    x, nine = images(digits()[1], lambda nine: ~nine)
    fours = x[nine == 0]  # on snow
    gpex = cg.GPEX(demo.train(demo.small_cnn(2), train, epochs=3), train)
    assert gpex.model(fours).argmax(1).float().mean() > 0.9  # the model took the shortcut

    found = gpex.neighbors(fours).indices
    assert train.tensors[1][found].float().mean() > 0.9  # the neighbours share snow, not the digit
    for sides in ((fours, train.tensors[0][found[:, 0]]), (train.tensors[0][found[:, 0]], fours)):
        maps = cg.SimilarityMap(gpex).attribute(*sides, target=1).flatten(1)
        assert (maps @ snow.flatten()).sum() > 0.5 * maps.sum()  # on a quarter of the pixels


def test_refusals():
    (x, z), method = pairs(), cg.SimilarityMap(digit_gpex())
    with pytest.raises(InputError, match="pass `other`"):
        method.attribute(x)
    with pytest.raises(InputError, match="3 rows for 4 inputs"):
        method.attribute(x, z[:3])
    with pytest.raises(InputError, match="one batch"):
        method.attribute(TensorDataset(x), z)
    with pytest.raises(InputError, match="expected a GPEX"):
        cg.SimilarityMap(digit_gpex().model)


LOOKUPS = {
    "columns": lambda m, t: m.table(t[:, 1]),
    "a slice, cast": lambda m, t: m.table(t[:, 1:].int()).sum(1),
    "time first": lambda m, t: m.table(t.T)[1],
    "offsets": lambda m, t: m.table(t + torch.tensor([1, 2]))[:, 1],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_category_gets_the_credit_however_it_is_looked_up(name):
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(9, 3), "head": nn.Linear(3, 2)}
    model = Net(lambda m, x, t: m.head(LOOKUPS[name](m, t) + 0 * x), **parts)
    x, tokens = torch.randn(60, 3), torch.randint(7, (60, 2))
    gpex = cg.GPEX(model, TensorDataset(x, tokens, torch.zeros(60)), training=QUICK)
    explain = cg.SimilarityMap(gpex).attribute
    numbers, columns = explain((x[:4], tokens[:4]), (x[:4], tokens[:4]))
    assert columns[:, 1].mean() > 0.5 and not columns[:, 0].any()
    assert_close(numbers.sum(1) + columns.sum(1), torch.ones(4))
    assert_close(explain((x[:1], tokens[:1]), (x[:1], tokens[:1]))[1], columns[:1])


def test_a_bag_of_embeddings_is_refused():
    parts = {"bag": nn.EmbeddingBag(9, 3), "head": nn.Linear(3, 2)}
    model = Net(lambda m, x, t: m.head(m.bag(t) + x), **parts)
    inputs = torch.randn(30, 3), torch.randint(7, (30, 2))
    gpex = cg.GPEX(model, TensorDataset(*inputs, torch.zeros(30)), training=QUICK)
    with pytest.raises(InputError, match="FeatureAblation"):
        cg.SimilarityMap(gpex).attribute(inputs, inputs)


def rank_correlation(a, b):
    return torch.corrcoef(torch.stack([a, b]).argsort().argsort().float())[0, 1]


def test_an_images_map_marks_the_regions_that_occlusion_finds():
    (x, z), gpex = pairs(12), digit_gpex()
    blocks = F.interpolate(torch.eye(16).view(16, 1, 4, 4), 28) > 0
    maps, found = cg.SimilarityMap(gpex).attribute(x, z), []
    for image, other, heat, head in zip(x, z, maps, gpex.model(x).argmax(1).tolist()):
        left = gpex.similarity(image.where(~blocks, image.mean()), other[None], head)
        found.append(rank_correlation((heat * blocks).sum((1, 2, 3)), -left))
    assert torch.stack(found).mean() > 0.6
    assert F.avg_pool2d(maps, 2).var() > 0.8 * maps.var()


@pytest.mark.parametrize("shape", [(3, 20, 30), (20, 30, 3), (2, 3, 20, 30), (28, 28), (784,)])
def test_the_region_that_a_model_reads_is_found_in_any_layout(shape):
    torch.manual_seed(0)
    height, width = (20, 30) if len(shape) > 2 else (28, 28)
    read = torch.zeros(height, width)
    read[: height // 2, width // 2 :] = 1
    read = read.flatten() if len(shape) == 1 else read[..., None] if shape[-1] == 3 else read
    model = Net(lambda m, x: m.head((x * read).flatten(1)), head=nn.Linear(math.prod(shape), 2))
    x = torch.randn(40, *shape)
    maps = cg.SimilarityMap(cg.GPEX(model, TensorDataset(x))).attribute(x[:3], x[:3])
    assert maps.shape == (3, *shape) and (maps * read).sum() > 0.7 * 3


def test_a_table_is_mapped_alike_wherever_its_zero_lies():
    model, train, (x, _) = table()
    model[0].weight.data[:, 4] = 0
    moved = Net(lambda m, x: m.model(x - 20), model=model)
    near, far = (
        cg.SimilarityMap(cg.GPEX(each, TensorDataset(train.tensors[0] + shift)))
        for each, shift in ((model, 0), (moved, 20))
    )
    maps = near.attribute(x, x)
    assert_close(far.attribute(x + 20, x + 20), maps, atol=1e-3, rtol=0)
    assert maps[:, 4].abs().max() < 1e-3


@pytest.mark.parametrize("kind", ["mapping", "left", "tuple", "float mask"])
def test_a_texts_map_marks_the_tokens_that_occlusion_finds(kind):
    model, rows = build("bert flags", 66, num_labels=2)
    keys, named = ("input_ids", "attention_mask"), kind in ("mapping", "left")

    def collate(rows, side="right"):
        ids, mask = map(padded(rows, side).get, keys)
        if named:
            return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return ids, mask.float() if kind == "float mask" else mask, 0 * ids

    def labelled(rows):
        return collate(rows) if named else (*collate(rows), torch.zeros(len(rows)))

    gpex = cg.GPEX(model.eval(), DataLoader(rows[:60], collate_fn=labelled))
    batch, explain = (
        collate(rows[60:], "left" if kind == "left" else "right"),
        cg.SimilarityMap(gpex),
    )
    maps = explain.attribute(batch, batch, 1)
    words, *others = maps.values() if named else maps
    real = padded(rows[60:], "left" if kind == "left" else "right")["attention_mask"] > 0
    assert not any(each.any() for each in others) and not words[~real].any()
    assert_close(words.sum(1), torch.ones(6))
    found = []
    for row, shares, kept in zip(rows[60:], words, real):
        one = collate([row])
        alone = explain.attribute(one, one, 1)["input_ids" if named else 0][0]
        assert_close(shares[kept], alone, atol=1e-3, rtol=0)
        hidden = row["input_ids"].repeat(len(alone), 1).fill_diagonal_(0)
        left = gpex.similarity(collate([{"input_ids": ids} for ids in hidden]), one, 1)
        found.append(rank_correlation(alone, -left))
    assert torch.stack(found).mean() > 0.7


def test_more_tokens_than_can_be_hidden_one_by_one():
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(9, 3), "head": nn.Linear(3, 2)}
    weights = (torch.arange(1100) < 100) + 0.001
    model = Net(lambda m, t: m.head(weights @ m.table(t)), **parts)
    tokens = torch.randint(9, (30, 1100))
    maps = cg.SimilarityMap(cg.GPEX(model, TensorDataset(tokens))).attribute(tokens[:1], tokens[:1])
    assert maps[0, :104].sum() > 0.95 and len(maps.unique()) <= 64


@pytest.mark.parametrize("name", ["vit", "gpt2", "table"])
def test_maps_and_their_pictures_stay_on_the_models_device(name):
    model, rows = table(20)[:2] if name == "table" else build(name, 20)
    x = rows[:1][0] if name == "table" else default_collate(rows[:1])
    expected = cg.SimilarityMap(cg.GPEX(model, rows)).attribute(x, x)
    with SecondDevice(rows.tensors if name == "table" else rows, x):
        gpex = cg.GPEX(model, rows)
        found = cg.SimilarityMap(gpex).attribute(x, x)
        plt.close(cg.visualization.plot_similarity(gpex, x, 1))
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_tokens_are_hidden_by_the_mask_token_of_the_models_own_tokenizer(tmp_path):
    def maps(folder=None, **options):
        own = model if folder is None else type(model).from_pretrained(folder)
        wrapped = Net(lambda m, ids: m.own(ids).logits, own=own)
        return cg.SimilarityMap(cg.GPEX(wrapped, TensorDataset(ids)), **options).attribute(ids, ids)

    model, ids, words = build("bert flags")[0], torch.randint(3, 9, (20, 5)), tokenizer()
    words.mask_token = "w11"
    for name in "with", "without":
        model.save_pretrained(tmp_path / name)
    words.save_pretrained(tmp_path / "with")
    masked, plain = maps(mask_token_id=11), maps()
    assert_close((maps(tmp_path / "with"), maps(tmp_path / "without")), (masked, plain))
    assert_close(maps(mask_token_id=0), plain)
    assert not torch.allclose(masked, plain, atol=0.05)
    with pytest.raises(InputError, match="below 23"):
        maps(mask_token_id=23)

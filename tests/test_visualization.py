"""The pictures show the right examples, numbers and marks, and keep text as text."""

import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from families import padded
from gpex_problems import digit_gpex, digits, table
from jobs import HOSTILE, texts, tokenizer
from matplotlib import pyplot as plt
from matplotlib.text import Text
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex import visualization as viz
from captum_gpex.errors import InputError
from captum_gpex.problem import read_batch
from captum_gpex.visualization.words import words as words_of

FOUND = torch.tensor([[2, 0], [1, 2]]), torch.tensor([[0.5, 0.25], [-1.0, 3e-5]])
MARKUP = r"$\broken{ and 100% <b>$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def pixels(ax, layer=0):
    return torch.as_tensor(ax.images[layer].get_array().data)


def words(figure):
    figure.savefig(io.BytesIO(), dpi=30)  # mathtext would fail here
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 4, 4), (4, 4, 3), (4, 4), (16,)])
def test_the_grid_shows_the_examples_that_were_found(shape):
    levels = torch.tensor([0.0, 0.5, 1.0])
    images = levels.view(3, *[1] * len(shape)).expand(3, *shape)
    for stored in (images, 8 * images - 3, (200 * images).byte()):
        train = TensorDataset(stored, torch.tensor([1, 0, 1]))
        axes = viz.plot_examples(stored[:2], train, FOUND).axes
        assert all(pixels(ax).shape == (4, 4, 3) for ax in axes)
        assert [pixels(ax).mean().item() for ax in axes] == [0, 0.5, 1, 0, 0.5, 1]
    assert [ax.get_title() for ax in axes[2:]] == ["1  #2", "1  #0", "0  #1", "1  #2"]
    assert [ax.get_xlabel() for ax in axes[2:]] == ["+0.5", "+0.25", "-1", "+3e-05"]


def test_the_grid_undoes_normalisation_and_keeps_text_plain():
    images, mean, std = torch.rand(3, 3, 4, 4), torch.tensor([0.1, 0.5, 0.9]), [0.2, 0.3, 0.4]
    stored = (images - mean.view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    train = [{"pixel_values": image, "label": 1} for image in stored]
    found = {MARKUP: FOUND, "opponents": FOUND}
    options = {"titles": [MARKUP + "?", "b"], "classes": ["cat", MARKUP], "mean": mean, "std": std}
    figure = viz.plot_examples(stored[:2], train, found, **options)
    assert_close(pixels(figure.axes[2]), images[2].permute(1, 2, 0))
    assert {MARKUP, MARKUP + "?", MARKUP + "  #2", "opponents"} <= set(words(figure))


def test_three_rows_of_similarity():
    gpex, x = digit_gpex(), digits()[1].tensors[0][:1]
    figure = viz.plot_similarity(gpex, x[0], k=2, target=3, classes="abcde", mean=0.5, std=0.5)
    index = gpex.neighbors(x, 2, 3).indices[0, 1]
    z, label = gpex.train_dataset[index]
    top, middle, bottom = figure.axes[2::3]
    assert_close(pixels(top)[..., 0], z[0] / 2 + 0.5)
    assert top.get_title() == f"{'abcde'[label]}  #{index}"
    for ax, sides in ((middle, (z[None], x)), (bottom, (x, z[None]))):
        heat = cg.SimilarityMap(gpex).attribute(*sides, target=3)[0, 0].flatten()
        image, shown = sides[0].flatten() / 2 + 0.5, pixels(ax)[3::7, 3::7, 2].flatten()
        lit = torch.isclose(shown, image)
        assert 0.02 < lit.float().mean() < 0.4 and heat[lit].mean() > heat.quantile(0.8)


def test_fine_maps_light_single_pixels():
    x, gpex = digits()[1].tensors[0][:1], digit_gpex()
    z = gpex.train_dataset[gpex.neighbors(x, 1).indices[0]][0]
    heat = cg.SimilarityMap(gpex, fine=True).attribute(x, z)[0, 0]
    shown = pixels(viz.plot_similarity(gpex, x, 1, fine=True).axes[5])[::7, ::7, 0]
    high, low = heat > heat.quantile(0.99), heat <= heat.median()
    assert_close((shown[high], shown[low]), (x[0, 0][high], 0.1 + x[0, 0][low] / 4))


def test_scatter_plots_and_heat_maps_mark_disagreements():
    model, train, test = table()
    fidelity = cg.SurrogateDerivative(model, train).fidelity(test)
    fidelity = replace(fidelity, agrees=torch.arange(8) % 5 != 1, constant=torch.arange(3) == 0)
    figure = viz.plot_fidelity(fidelity, names=["dead", MARKUP, "c"])
    marked = torch.as_tensor(figure.axes[0].collections[1].get_offsets().data).float()
    assert_close(marked, torch.stack([fidelity.outputs, fidelity.predictions], 2)[[1, 6], 1])
    assert len(figure.axes) == 2 and any(text.startswith(MARKUP) for text in words(figure))
    assert [ax.get_title() for ax in viz.plot_fidelity(fidelity, [0]).axes] == ["head 0: constant"]

    left, right, _ = viz.plot_outputs(fidelity).axes
    assert_close((pixels(left), pixels(right)), (fidelity.outputs, fidelity.predictions))
    assert [frame.get_y() for frame in right.patches] == [0.5, 5.5]
    assert [frame.get_y() for frame in viz.plot_outputs(fidelity, [6, 2]).axes[0].patches] == [-0.5]
    assert not viz.plot_outputs(replace(fidelity, agrees=None)).axes[0].patches


def test_the_table_of_texts():
    texts = [MARKUP, "word " * 100, "tab\tand\0nul"]
    figure = viz.plot_texts(["q1", "q2"], texts, {"for": FOUND}, labels=[0, 1, 0], classes="ab")
    shown = [text for text in words(figure) if text]
    assert shown[:11] == [
        "query",
        "q1",
        "for",
        "+0.5",
        "#2",
        "a",
        "tab and nul",
        "+0.25",
        "#0",
        "a",
        MARKUP,
    ]
    for lines in (1, 3):
        shown = words(viz.plot_texts(["q1", "q2"], texts, FOUND, lines=lines))
        assert max(text.count("\n") for text in shown) == lines - 1


def test_refusals():
    images = torch.rand(3, 1, 4, 4)
    train, fidelity = TensorDataset(images), digit_gpex().fidelity(digits()[1].tensors[0])
    for call, message in [
        (lambda: viz.plot_examples(images[:2], train, torch.ones(2, 3)), "Pass `k=`"),
        (lambda: viz.plot_examples(images, train, FOUND), "expected 3 rows"),
        (lambda: viz.plot_examples(images[:2], train, FOUND, titles=["a"]), "titles has 1"),
        (lambda: viz.plot_examples(torch.ones(2, 6), table()[1], FOUND), "plot_texts"),
        (lambda: viz.plot_texts(["a", "b"], ["c"], FOUND), "into 1 examples"),
        (lambda: viz.plot_similarity(digit_gpex(), digits()[1][:2][0]), "expected one"),
        (lambda: viz.plot_fidelity(fidelity, [5]), "from 0 to 4"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("kind", ["string", "mapping", "tuple"])
def test_the_words_of_both_texts_are_marked(kind):
    p, named = texts(), kind != "tuple"
    rows = [{key: torch.tensor(value) for key, value in row.items()} for row in p.train]

    def collate(rows):
        batch = padded(rows)
        return batch if named else (batch["input_ids"], batch["attention_mask"], batch["labels"])

    gpex, ids = cg.GPEX(p.model, DataLoader(rows, collate_fn=collate)), torch.tensor([20, 3, 6])
    one = {"input_ids": ids[None], "attention_mask": torch.ones(1, 3).long()}
    query = {"string": tokenizer().decode(ids), "mapping": one, "tuple": (ids, ids > 0)}[kind]
    figure = viz.plot_similarity(gpex, query, 1, 0, tokenizer=tokenizer())
    index, score = (part.item() for part in gpex.neighbors(one, 1, 0))
    other, label = padded([rows[index]]), p.model.config.id2label[p.train[index]["labels"]]
    shown = [text.get_text() for text in figure.axes[0].texts]
    assert shown[:6] == [
        *(f"{label}  #{index}  similarity {score:.3f}", "query"),
        *("w20", HOSTILE[0], HOSTILE[3], "neighbour"),
    ]
    assert shown[6:] == tokenizer().decode(other["input_ids"][0, 1:]).split() and words(figure)
    explain = cg.SimilarityMap(gpex).attribute
    sides = explain(one, other, 0)["input_ids"][0], explain(other, one, 0)["input_ids"][0, 1:]
    alphas = torch.tensor([patch.get_facecolor()[3] for patch in figure.axes[0].patches[1:]])
    expected = torch.cat([0.85 * shares.abs() / shares.abs().max() for shares in sides])
    assert_close(alphas.float(), expected, atol=1e-3, rtol=0)


def test_pieces_of_a_word_are_joined():
    parts = ["<s>", "un", "believ", "able", " news", "!", " 中", "文"]
    decoder = SimpleNamespace(
        decode=lambda ids: "".join(parts[i] for i in ids), all_special_ids=[0]
    )
    found, sums = words_of(decoder, read_batch(torch.arange(8)[None]), torch.arange(8.0))
    assert found == ["unbelievable", " news", "!", " 中", "文"] and sums.tolist() == [6, 4, 5, 6, 7]


def test_a_table_with_its_features_names():
    model, train, (x, _) = table()
    gpex, names = cg.GPEX(model, train), [MARKUP, *"bcdef"]
    figure = viz.plot_similarity(gpex, x[0], 1, 2, feature_names=names, mean=[10.0] * 6, std=2)
    z, ax = train.tensors[0][gpex.neighbors(x[:1], 1, 2).indices[0]], figure.axes[0]
    order = [names.index(label.get_text()) for label in ax.get_yticklabels()]
    values = torch.cat([x[0, order], z[0, order]]) * 2 + 10
    assert [text.get_text() for text in ax.texts] == [f"{value:.4g}" for value in values]
    shares = cg.SimilarityMap(gpex).attribute(z, x[:1], 2)[0, order].abs()
    assert_close(pixels(ax)[:, 1, 3].float(), 0.85 * shares / shares.max(), atol=1e-3, rtol=0)
    assert sorted(order) == [*range(6)] and MARKUP in words(figure)
    with pytest.raises(InputError, match="feature_names has 2"):
        viz.plot_similarity(gpex, x[0], feature_names=["a", "b"])
    with pytest.raises(InputError, match="`tokenizer=`"):
        viz.plot_similarity(gpex, "a text")

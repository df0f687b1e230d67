"""Results print, and their pages hold users' text as text and ask for nothing from outside."""

import base64
import csv
import io
import json
import re
import shutil
from functools import cache
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import transformers as hf
from families import GPT2
from jobs import HOSTILE, noisy, texts, tokenizer
from oracle import assert_close
from PIL import Image
from playwright.sync_api import sync_playwright
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg

TAGS = "html head meta link title body style div h1 h2 h3 p ol li header span img mark dl dt dd"


@cache
def pictures():
    torch.manual_seed(0)
    data = TensorDataset(torch.rand(40, 3, 8, 8), torch.arange(40) % 2)
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 2))
    return cg.GPEX(model, data), data


@cache
def result(name):
    p, words = texts(name == "tags"), tokenizer()
    options = {"base": p.base, "tokenizer": words}
    if name == "trace":
        ids = [torch.tensor([10 + i, 3, 4, 5, 6]) for i in range(4)]
        rows = [{"input_ids": each, "labels": each} for each in ids]
        explainer = cg.TargetDerivative(hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)), rows)
        return cg.trace(explainer, words, HOSTILE[0], " " + HOSTILE[2])
    if name == "report":
        return cg.report(cg.TargetDerivative(p.model, p.train), p.train[:3], tokenizer=words)
    if name == "gpex":
        return cg.report(pictures()[0], pictures()[1][:2][0], k=3, classes=HOSTILE)
    if name == "words":
        return cg.report(cg.GPEX(p.model, p.train), p.train[:3], k=2, tokenizer=words)
    if name == "select":
        return cg.select(p.model, p.train, p.train[-9:], 0.5, **options)
    return cg.audit(p.model, p.train, **options)


NAMES = "audit", "tags", "select", "trace", "report", "gpex", "words"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert all(value.startswith("data:") for key, value in attributes if key in ("src", "href"))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", NAMES)
def test_text_stays_text(name, tmp_path):
    result(name).save_html(path := tmp_path / "new folder" / "page.html")
    for page in map(Parsed, (path.read_text("utf-8"), result(name)._repr_html_())):
        assert page.tags <= set(TAGS.split()) and HOSTILE[0] in page.text
    assert "#" in repr(result(name)) and len(repr(result(name)).splitlines()) < 60


def test_csv_holds_every_row_and_no_formula(tmp_path):
    (found := result("audit")).to_csv(tmp_path / "labels.csv")
    with open(tmp_path / "labels.csv", newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert [int(line["index"]) for line in lines] == found.indices.tolist()
    assert {line["given"] for line in lines} == {"<b>even</b>", "'@odd"}
    ids = texts().train[found.indices[0]]["input_ids"]
    assert lines[0]["text"] == tokenizer().decode(ids[1:])


def test_a_report_holds_the_explainers_own_results():
    (gpex, data), found = pictures(), result("gpex")
    x = data[:2][0]
    assert_close(found.proponents[1], gpex.attribute(x, k=3)[1])
    assert_close(found.opponents[1], gpex.attribute(x, k=3, proponents=False)[1])
    assert torch.equal(torch.stack(found.predictions), gpex.model(x).argmax(1))
    assert_close(found.variance, gpex.posterior(x).variance[[0, 1], torch.stack(found.predictions)])
    assert_close(torch.stack(found.maps).flatten(2).sum(2), found.neighbors[1], 1e-3)
    neighbor = data[found.neighbors.indices[1, 2:]][0]
    theirs = cg.SimilarityMap(gpex).attribute(neighbor, x[1:], int(found.predictions[1]))
    assert_close(found.neighbor_maps[1][2], theirs[0], 1e-3)
    assert found._repr_html_().count('alt="What is alike"') == 2 * 2 * 3
    assert result("words")._repr_html_().count("in the query</p>") == 3 * 2
    first = re.search('base64,([^"]+)', found._repr_html_())[1]
    shown = np.array(Image.open(io.BytesIO(base64.b64decode(first))))
    assert np.abs(shown - 255 * x[0].permute(1, 2, 0).numpy()).max() <= 0.51


@pytest.mark.parametrize("task", ["flags", "values"])
def test_a_report_on_a_table(task):
    p = noisy(task)
    explainer, query = cg.TargetDerivative(p.model, p.train), tuple(t[:1] for t in p.test)
    found = cg.report(explainer, query, k=2, classes="abc")
    assert_close(found.proponents[1], explainer.influence(query, k=2)[1])
    outputs = p.model(query[0])[0].tolist()
    flags = ", ".join(name for name, logit in zip("abc", outputs) if logit > 0)
    shown = flags if task == "flags" else f"{outputs[0]:.6g}"
    assert f"predicted: {shown}" in repr(found) and f"{query[0][0, 0]:.4g}" in repr(found)


LOOK = """() => {
  const style = getComputedStyle(document.querySelector('.gpex'));
  return JSON.stringify({
    width: document.documentElement.scrollWidth, ink: style.color, paper: style.backgroundColor,
    broken: [...document.images].filter(image => !image.naturalWidth).length,
  });
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_pages_in_a_browser_on_a_phone(tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, asked = browser.new_page(viewport={"width": 360, "height": 700}, offline=True), []
        tab.on("request", lambda request: asked.append(request.url))
        for name in NAMES:
            result(name).save_html(path := tmp_path / f"{name}.html")
            tab.goto(path.as_uri())
            assert tab.title() != "run" and HOSTILE[0] in tab.inner_text("body")
            for scheme, sign in ("light", 1), ("dark", -1):
                tab.emulate_media(color_scheme=scheme)
                seen = json.loads(tab.evaluate(LOOK))
                ink, paper = (int(re.search(r"\d+", seen[key])[0]) for key in ("ink", "paper"))
                assert seen["width"] <= 360 and not seen["broken"] and sign * (paper - ink) > 180
    assert [url for url in asked if not url.startswith(("data:", tmp_path.as_uri()))] == []

"""The notebooks, and the code in the README and docs, run."""

import copy
import re
from functools import cache
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from matplotlib import pyplot as plt

import captum_gpex as cg
from captum_gpex import demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """A block marked `py` is a fragment, and is left out."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@cache
def readme_names():
    """What the docs take from the README's example, on fewer digits."""
    torch.manual_seed(0)
    train_set, test_set = (torch.utils.data.TensorDataset(*s[:600]) for s in demo.digits())
    model, (x, y) = demo.train(demo.small_cnn(), train_set), test_set[:4]
    return {"model": model, "train_set": train_set, "test_set": test_set, "x": x, "y": y}


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"torch": torch, "cg": cg} | copy.deepcopy(readme_names())
    names = {} if page.name == "README.md" else given
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_has_its_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert "image/png" in nbformat.writes(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

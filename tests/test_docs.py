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

from captum_gpex import demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FEW_DIGITS = [torch.utils.data.TensorDataset(*split[:400]) for split in demo.digits()]


def blocks(page):
    """A block marked `py` is a fragment, and is left out."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@cache
def common_start():
    torch.manual_seed(0)
    exec(blocks(ROOT / "docs/explaining.md")[0], names := {})
    modules = {name: names[name] for name in ("torch", "cg")}
    return modules, {name: names[name] for name in ("model", "train_set", "test_set", "x", "y")}


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "digits", lambda: FEW_DIGITS)
    modules, values = common_start()
    names = {} if page.name == "README.md" else modules | copy.deepcopy(values)
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_has_its_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert "image/png" in nbformat.writes(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

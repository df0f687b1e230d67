"""Imports run one way, and slow libraries wait until they are needed."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import captum_gpex as cg

ROOT = Path(cg.__file__).parent
DOWNWARDS = "demo __init__ jobs metrics visualization gpex ensemble explainers tracking engine"
DOWNWARDS += " kernels curvature gradients problem storage posterior tensors tuned errors"
LEVEL = {name: level for level, name in enumerate(DOWNWARDS.split())}


def imported(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted({path.stem for path in ROOT.glob("[a-z]*")} - {"py"}))
def test_imports_run_down_the_layout(part):
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/*.py")]:
        ours = [name.split(".") for name in imported(path) if name.split(".")[0] == "captum_gpex"]
        used = {(*name, "__init__")[1] for name in ours}
        assert [name for name in used if LEVEL[name] < LEVEL[part]] == [], path


def test_slow_and_optional_libraries_are_not_imported():
    slow = "scipy.stats scipy.optimize torchvision joblib transformers peft datasets lightning"
    code = f"import sys, captum_gpex; print([m for m in {slow.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

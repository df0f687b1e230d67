"""EK-FAC on pretrained transformers beside kronfluence, by the same layers. See docs/speed.md.

python -m benchmarks.curvature [--data FOLDER]
"""

import argparse
from functools import partial

import torch
from torch import nn

import captum_gpex as cg
from benchmarks.fine_tuning import BERT, MINILM, classifier, tokenized
from benchmarks.index import one_pass, timed
from benchmarks.peers import agreement
from benchmarks.pretrained_peers import kronfluence
from benchmarks.tables import by_rows


def race(name, size, folder):
    torch.manual_seed(0)
    model, (rows, queries) = (
        classifier(name).eval(),
        tokenized(name, "agnews2", 32, size, 100, folder),
    )
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    explainer = cg.TargetDerivative(
        model, rows, kernel=cg.kernels.Influence("ekfac", layers=layers)
    )
    floor = timed(partial(one_pass, model, rows))[1]
    ours, seconds = timed(partial(explainer.influence, queries))
    theirs, other = timed(partial(kronfluence, model, rows, queries))
    cells = {"Texts": f"{size:,}", "Ours (s)": f"{seconds:.1f}", "kronfluence (s)": f"{other:.1f}"}
    cells |= {"Ratio": f"**{other / seconds:.1f}×**", "Floors": f"{seconds / floor:.1f}"}
    return name, cells | {"Correlation": f"{agreement(ours, theirs):.2f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the data folder; see benchmarks/datasets.py")
    torch.set_num_threads(1)
    folder = parser.parse_args().data
    print(by_rows(race(name, size, folder) for name, size in ((BERT, 1000), (MINILM, 400))))

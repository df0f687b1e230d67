"""Trains a small CNN on digits and explains its predictions."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

import captum_gpex as cg

from . import digits, small_cnn, train


def main(arguments: Sequence[str] | None = None) -> None:
    """Prints GPEX's fidelity, and writes a picture of its explanations and a representer's."""
    parser = argparse.ArgumentParser(prog="python -m captum_gpex.demo", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default="explanations.png", help="the picture's file"
    )
    output = parser.parse_args(arguments).output
    torch.manual_seed(0)
    train_set, test_set = digits()
    print(f"Training a small CNN on {len(train_set):,} digits")
    model = train(small_cnn(), train_set)

    gpex = cg.GPEX(model, train_set).fit()
    fidelity = gpex.fidelity(test_set)
    print(f"GPEX fidelity on {len(test_set):,} held-out digits")
    print(f"  correlation with the network, worst head: {fidelity.correlation.min():.4f}")
    print(f"  same decision as the network:             {fidelity.agreement:.1%}")
    print(f"  accuracy of the network:                  {fidelity.model_accuracy:.1%}")
    print(f"  accuracy of the Gaussian processes:       {fidelity.surrogate_accuracy:.1%}")

    predicted, labels = fidelity.outputs.argmax(1), test_set.tensors[1]
    right = predicted == labels
    chosen = torch.cat([right.nonzero()[:2, 0], (~right).nonzero()[:2, 0]])
    x, y = test_set[chosen]
    representer = cg.TargetDerivative(model, train_set, kernel="influence", temperature="auto")
    rival = fidelity.outputs[chosen].topk(2).indices[:, 1]  # why this class, not the runner-up?
    found = {
        "GPEX: most alike": gpex.neighbors(x, k=5),
        "representer: for the prediction": representer.attribute(x, contrast=rival, k=3),
        "representer: against it": representer.attribute(x, contrast=rival, k=3, proponents=False),
    }
    titles = [f"{truth}, read as {guess}" for truth, guess in zip(y, predicted[chosen])]
    output.parent.mkdir(parents=True, exist_ok=True)
    cg.visualization.plot_examples(x, train_set, found, titles=titles).savefig(output, dpi=110)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()

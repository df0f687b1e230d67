"""The steps of Captum's tutorial on TracIn, with both imports: the second table of docs/captum.md.

python -m benchmarks.captum_tutorial [training examples]

The model is a pretrained ResNet-18, fine-tuned on CIFAR-10 with a tenth of the labels wrong.
"""

import copy
import sys
import tempfile
import warnings
from collections import defaultdict
from time import process_time

import captum.influence
import torch
import torchvision
from captum.influence._utils.nearest_neighbors import AnnoyNearestNeighbors
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader

import captum_gpex
from benchmarks.datasets import images
from benchmarks.tables import by_rows


def fine_tuned(train_set, folder):
    """The model, and a checkpoint from each of five epochs."""
    net = torchvision.models.resnet18()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    net.fc = nn.Linear(512, 10)
    optimizer, paths = torch.optim.AdamW(net.parameters(), 1e-3), []
    for epoch in range(5):
        for x, y in DataLoader(train_set, 100, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        paths.append(f"{folder}/checkpoint-{epoch}.pt")
        torch.save({"epoch": epoch, "model_state_dict": net.state_dict()}, paths[-1])
    optimizer.zero_grad()
    return net.eval(), paths


def load(net, path):
    net.load_state_dict(torch.load(path)["model_state_dict"])
    return 1.0


def steps(package, net, train_set, paths, test):
    """Yields each step's name and result. Only the search depends on `package`."""
    arguments = net, net.fc, train_set, paths, load, nn.CrossEntropyLoss(reduction="sum")
    fast = package.TracInCPFast(*arguments, batch_size=2048)
    yield "`TracInCPFast`: proponents", fast.influence(test, k=10)
    yield "`TracInCPFast`: opponents", fast.influence(test, k=10, proponents=False)
    search = AnnoyNearestNeighbors(100) if package is captum.influence else None
    options = {"batch_size": 128, "nearest_neighbors": search, "projection_dim": 100}
    projected = package.TracInCPFastRandProj(*arguments, **options)
    yield "`TracInCPFastRandProj`: constructor", None
    yield "`TracInCPFastRandProj`: proponents", projected.influence(test, k=10)
    yield "`TracInCPFastRandProj`: opponents", projected.influence(test, k=10, proponents=False)
    fast = package.TracInCPFast(*arguments, batch_size=2048)
    yield "Self-influence", fast.self_influence(outer_loop_by_checkpoints=True)


def agreement(ours, theirs, wrong):
    if isinstance(ours, tuple):
        same = (ours.indices[:, :, None] == theirs.indices[:, None]).any(2)
        return f"{same.float().mean():.0%} of the top ten"
    if ours is None:
        return ""
    return " / ".join(f"{roc_auc_score(wrong, s.detach()):.3f}" for s in (ours, theirs)) + " AUC"


def main(size="2000"):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, test_set = images("cifar10_small", int(size))
    (x, y), wrong = train.tensors, torch.rand(len(train)) < 0.1
    y = torch.where(wrong, (y + torch.randint_like(y, 1, 10)) % 10, y)
    train_set, rows, totals = list(zip(x, y.tolist())), defaultdict(dict), defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        net, paths = fine_tuned(train_set, folder)
        runs = {
            column: steps(package, copy.deepcopy(net), train_set, paths, test_set[:4])
            for column, package in (("Ours (s)", captum_gpex), ("Captum (s)", captum.influence))
        }
        for _ in range(6):
            results = []
            for column, run in runs.items():
                start = process_time()
                name, result = next(run)
                totals[column] += (seconds := process_time() - start)
                rows[name][column] = f"{seconds:.3g}"
                results.append(result)
            rows[name]["Agreement"] = agreement(*results, wrong)
    rows["All"] = {column: f"{total:.3g}" for column, total in totals.items()} | {"Agreement": ""}
    print(by_rows(rows.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])

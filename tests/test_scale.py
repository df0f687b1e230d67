"""The feature cache, the index on disk, and several ranks."""

import subprocess
import sys
from pathlib import Path

import torch
from architectures import build
from oracle import assert_close
from problems import NAMES, along_the_path, explainers, trained
from torch import nn
from torch.utils.data import TensorDataset

import captum_gpex as cg


def count_examples(model):
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_features_are_kept_as_far_as_the_budget_goes():
    p = trained(n=3000, epochs=3)
    sizes, passed, results = count_examples(p.model), [], []
    for budget in (None, 400_000, 20_000):
        explainer = cg.TargetDerivative(p.model, p.train, memory_budget=budget).fit()
        sizes.clear()
        results.append(explainer.influence(tuple(t[:1] for t in p.test), k=5))
        passed.append(sum(sizes))
    assert passed[0] == 1 < passed[1] < passed[2] <= 3001 and max(sizes) < 64
    for result in results[1:]:
        assert torch.equal(result.indices, results[0].indices)


def on_rank(rank, folder):
    """Run by each of two processes, on a training set of odd size."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    p = trained(n=25)
    results = {name: calls(make(), p) for name, make in explainers(p, distributed=True).items()}
    results["cg"] = cg.TargetDerivative(
        p.model, p.train, kernel=cg.kernels.Influence("cg"), distributed=True
    ).influence(p.test)
    indexed = explainers(p, distributed=True)["ekfac"]().use_index(f"{folder}/index", 2)
    results["index"] = indexed.influence(p.test), *indexed.influence(p.test, k=3)
    results["updated"] = indexed.update(TensorDataset(*p.train[4:])).influence(p.test)
    results["path"] = along_the_path(p, distributed=True).influence(p.test)
    results["norm"], results["brittle"] = with_batch_norm(True), brittle_on_one_shard(True)
    results["tracker"] = tracked(
        nn.parallel.DistributedDataParallel(p.model), p, slice(rank, 24, 2)
    )
    torch.save(results, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def with_batch_norm(distributed):
    p = trained(n=49)
    model = p.model.insert(1, nn.BatchNorm1d(5))
    return cg.recommended(model, p.train, replicas=2, distributed=distributed).influence(p.test)


def brittle_on_one_shard(distributed):
    """The replicas give NaN for the first two examples, which one rank alone trains on."""
    p = trained(n=25)
    made, marked = p.model[0].weight.detach().clone(), p.train.tensors[0][:2, 0]

    def spoil(model, inputs, outputs):
        spoilt = torch.isin(inputs[0][:, :1], marked) & (not torch.equal(model[0].weight, made))
        return outputs.masked_fill(spoilt, torch.nan)

    p.model.register_forward_hook(spoil)
    return cg.recommended(p.model, p.train, replicas=2, distributed=distributed).influence(p.test)


def calls(explainer, p):
    found = explainer.influence(p.test), explainer.self_influence()
    return [*found, *explainer.influence(p.test, k=15), *explainer.neighbors(p.test[0], 3)]


def tracked(model, p, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker, (x, y) = cg.Tracker(model, optimizer, p.train), p.train[rows]
    for _ in range(2):
        optimizer.zero_grad()
        tracker.record(torch.arange(25)[rows], outputs := model(x), y)
        p.loss(outputs, y).backward()
        optimizer.step()
    tracker.merge()
    return tracker.importance


def test_two_ranks_give_the_scores_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    code = f"import sys, test_scale; test_scale.on_rank(int(sys.argv[1]), {str(tmp_path)!r})"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, rank], cwd=Path(__file__).parent)
        for rank in "01"
    ]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for results in (torch.load(tmp_path / f"{rank}.pt") for rank in "01"):
        p = trained(n=25)
        for name in NAMES:
            for found, expected in zip(results[name], calls(explainers(p)[name](), p)):
                assert_close(found, expected, 1e-3)
        assert_close(results["cg"], explainers(p)["exact"]().influence(p.test), 1e-3)
        indexed = explainers(p)["ekfac"]().use_index(tmp_path / "alone", 2)
        alone = indexed.influence(p.test), *indexed.influence(p.test, k=3)
        updated = indexed.update(TensorDataset(*p.train[4:])).influence(p.test)
        for found, expected in zip([*results["index"], results["updated"]], [*alone, updated]):
            assert_close(found, expected, 1e-2)
        assert_close(results["path"], along_the_path(p).influence(p.test), 1e-3)
        assert_close(results["norm"], with_batch_norm(False), 1e-3)
        assert_close(results["brittle"], brittle_on_one_shard(False), 1e-3)
        assert_close(results["tracker"], tracked(p.model, p, slice(24)))


def test_many_queries_on_a_table_give_the_scores_of_few():
    model, make = build("large table")
    data = *make(300), torch.arange(300) % 3
    explainer = cg.TargetDerivative(model, TensorDataset(*(tensor[:20] for tensor in data)))
    few = [explainer.influence(part) for part in zip(*(tensor.split(50) for tensor in data))]
    assert_close(explainer.influence(data), torch.cat(few))

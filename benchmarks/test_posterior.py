"""The posterior against the paper's O(M) algorithm: `pytest benchmarks/test_posterior.py -s`."""

from statistics import median
from time import perf_counter

import pytest
import torch
import torch.nn.functional as F

from captum_gpex import LowRankPosterior

HEADS, DIM, BATCH = 10, 20, 32
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


def problem(rows, device):
    """Inducing rows and values, queries, and new features for the first rows."""
    torch.manual_seed(0)
    u, queries, new = (
        F.normalize(F.leaky_relu(torch.randn(n, HEADS, DIM, device=device), 0.1), dim=2)
        for n in (rows, BATCH, BATCH)
    )
    v = 10 * u[..., 0] + torch.randn(rows, HEADS, device=device)
    return u, v, queries.requires_grad_(), new.requires_grad_()


def papers_posterior(u, v, queries, new, noise=1.0):
    """Algorithms S1 and S5, with S5's eigenvectors normalised and its noise added once."""
    means, variances = [], []
    for head in range(HEADS):
        rows, q = torch.cat([new[:, head], u[BATCH:, head]]), queries[:, head]
        values, vectors = torch.linalg.eigh(rows.T @ rows)
        basis, cross = rows @ vectors / values.sqrt(), rows @ q.T
        along = basis.T @ cross
        solved = basis @ (along / (values + noise)[:, None]) + (cross - basis @ along) / noise
        means.append(v[:, head] @ solved)
        variances.append(q.square().sum(1) - (cross * solved).sum(0))
    return torch.stack(means, 1), torch.stack(variances, 1)


def step(posterior, *leaves):
    """One training step's posterior, objective and gradients."""
    mean, variance = posterior()
    gradients = torch.autograd.grad((mean**2 / variance.detach()).sum(), leaves)
    return gradients[0].sum().item()  # waits for a GPU


def seconds(call, rounds):
    times = []
    for _ in range(rounds + 1):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return median(times[1:])


@devices
@pytest.mark.parametrize("rows", [5000, 50_000, 500_000])
def test_step(benchmark, rows, device):
    u, v, queries, new = problem(rows, device)
    fitted = LowRankPosterior.fit(u, v)

    def ours():
        return fitted.replace(u[:BATCH], new, v[:BATCH]).predict(queries)

    with torch.no_grad():
        exact = papers_posterior(*(tensor.double() for tensor in (u, v, queries, new)))
        torch.testing.assert_close(
            [each.double() for each in ours()], list(exact), rtol=1e-5, atol=1e-7
        )
    benchmark(step, ours, queries, new)
    own = benchmark.stats["median"]
    report = {"ms": 1e3 * own}
    if rows <= 50_000 or device == "cuda":
        paper = seconds(lambda: step(lambda: papers_posterior(u, v, queries, new), queries, new), 5)
        report |= {"paper's ms": 1e3 * paper, "ratio": paper / own}
    benchmark.extra_info.update(report)
    print(f"\n{rows:,} rows:", ", ".join(f"{name} {value:.3g}" for name, value in report.items()))


@devices
def test_a_million_points_fitted_and_queried(benchmark, device):
    u, v, queries, _ = problem(1_000_000, device)

    def run():
        return LowRankPosterior.fit(u, v).predict(queries.detach()).variance.min().item()

    assert benchmark.pedantic(run, rounds=2) > 0

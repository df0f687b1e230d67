"""The posterior against the dense float64 formulas of a Gaussian process."""

import pytest
import torch
from torch.testing import assert_close

from captum_gpex.errors import InputError, NumericalError
from captum_gpex.posterior import LowRankPosterior

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
shapes = pytest.mark.parametrize(("rows", "dim"), [(40, 6), (6, 40), (1, 1)])


def problem(rows, dim, device="cpu", dtype=torch.float64, heads=3):
    generator = torch.Generator().manual_seed(0)
    sizes = [(rows, heads, dim), (rows, heads), (5, heads, dim)]
    return [torch.randn(size, generator=generator, dtype=dtype).to(device) for size in sizes]


def dense(features, targets, queries, noise):
    """Algorithm S1, with the M × M inverse."""
    u, v, q = features.transpose(0, 1), targets.T[..., None], queries.transpose(0, 1)
    inverse = torch.linalg.inv(u @ u.mT + noise * torch.eye(len(features)).to(u))
    cross = q @ u.mT
    variance = q.square().sum(2) - (cross @ inverse * cross).sum(2)
    return (cross @ inverse @ v)[..., 0].T, variance.T


@devices
@shapes
def test_matches_the_dense_process(rows, dim, device):
    u, v, q = problem(rows, dim, device)
    posterior = LowRankPosterior.fit(u, v, noise=0.3)
    assert_close(tuple(posterior.predict(q)), dense(u, v, q, 0.3))
    solved = posterior.solve(q)
    assert_close(torch.einsum("mhd,mhe,qhe->qhd", u, u, solved) + 0.3 * solved, q)
    mean = torch.einsum("qhd,mhd,mh->qh", q, u, posterior.dual_weights(u, v))
    assert_close(mean, posterior.predict(q).mean)


@devices
@shapes
def test_streams_shards_and_statistics_give_the_same_posterior(rows, dim, device):
    u, v, q = problem(rows, dim, device)
    stream = LowRankPosterior.empty(3, dim, 0.3, device)
    assert_close(stream.predict(q).variance, q.square().sum(2))
    for chunk in zip(u.split(4), v.split(4)):
        stream = stream.add(*chunk)
    first, rest = (LowRankPosterior.fit(u[s], v[s], 0.3) for s in (slice(2), slice(2, None)))
    summed = LowRankPosterior(first.outer + rest.outer, first.moment + rest.moment, 0.3)
    for posterior in (stream, first.merge(rest), rest.merge(first), summed):
        assert_close(tuple(posterior.predict(q)), dense(u, v, q, 0.3))


@devices
@shapes
def test_a_weight_counts_copies(rows, dim, device):
    u, v, q = problem(rows, dim, device)
    copies = (torch.arange(rows, device=device) + 2) % 3
    expected = dense(u.repeat_interleave(copies, 0), v.repeat_interleave(copies, 0), q, 1.0)
    for weights in (copies, copies[:, None].expand(-1, 3)):
        assert_close(tuple(LowRankPosterior.fit(u, v, weights=weights).predict(q)), expected)


@devices
@shapes
def test_replacing_rows_has_the_values_and_gradients_of_a_refit(rows, dim, device):
    u, v, q = problem(rows, dim, device)
    new = (u[:2].flip(2) + 1).requires_grad_()
    replaced = LowRankPosterior.fit(u, v).replace(u[:2], new, v[:2])
    with torch.inference_mode():  # the factor cached here must still carry gradients
        replaced.predict(q)
    actual, expected = replaced.predict(q), dense(torch.cat([new, u[2:]]), v, q, 1.0)
    assert_close(tuple(actual), expected)
    assert_close(*(torch.autograd.grad((m * s).sum(), new) for m, s in (actual, expected)))


def test_replaced_rows_keep_their_weights():
    u, v, q = problem(20, 4)
    weights = torch.arange(20.0) + 2
    replaced = LowRankPosterior.fit(u, v, weights=weights).replace(u[:2], q[:2], v[:2], weights[:2])
    refitted = LowRankPosterior.fit(torch.cat([q[:2], u[2:]]), v, weights=weights)
    assert_close(replaced.predict(q), refitted.predict(q))


@devices
def test_from_gram(device):
    u, v, q = problem(12, 30, device)
    gram, cross = torch.einsum("mhd,nhd->hmn", u, u), torch.einsum("qhd,mhd->qhm", q, u)
    posterior = LowRankPosterior.from_gram(gram, v, 0.5)
    assert_close(tuple(posterior.predict(cross, q.square().sum(2))), dense(u, v, q, 0.5))
    solved = posterior.solve(cross)
    assert_close(torch.einsum("hmn,qhn->qhm", gram, solved) + 0.5 * solved, cross)


def test_few_rows_never_form_the_large_matrix():
    u, v, q = problem(3, 300_000, heads=1)  # that matrix would take 720 GB
    posterior = LowRankPosterior.empty(1, 300_000).add(u[:1], v[:1]).add(u[1:], v[1:])
    assert_close(tuple(posterior.predict(q)), dense(u, v, q, 1.0))


@devices
def test_half_a_million_float32_points(device):
    u, v, q = problem(500_000, 20, device, torch.float32, heads=2)
    u, q = (torch.nn.functional.normalize(x + 10, dim=2) for x in (u, q))  # nearly parallel
    mean, variance = LowRankPosterior.fit(u, v + 3).predict(q)
    for head in range(2):  # least squares by QR, which never forms UᵀU
        eye = torch.eye(20, dtype=torch.float64, device=device)
        basis, triangle = torch.linalg.qr(torch.cat([u[:, head].double(), eye]))
        white = torch.linalg.solve(triangle.T, q[:, head].double().T)
        expected = white.T @ (basis[:-20].T @ (v[:, head] + 3).double())
        assert_close(mean[:, head].double(), expected, rtol=1e-6, atol=0)
        assert_close(variance[:, head].double(), white.square().sum(0), rtol=1e-6, atol=0)


@devices
@shapes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_duplicates_and_dead_features_in_low_precision(rows, dim, dtype, device):
    u, v, _ = problem(rows, dim, device, dtype)
    u = 100 * u[:1].expand(rows, -1, -1) * (torch.arange(dim, device=device) % 2)
    with torch.autocast(device):
        mean, variance = LowRankPosterior.fit(u, v, noise=1e-3).predict(u)
    assert mean.dtype == torch.float32 and mean.device == u.device
    assert mean.isfinite().all() and (variance >= 0).all()


def test_refusals():
    u, v, q = problem(10, 4)
    posterior = LowRankPosterior.fit(u, v)
    for call, message in [
        (lambda: LowRankPosterior.fit(u[:, 0], v), "features has shape"),
        (lambda: LowRankPosterior.fit(u, v[:, :1]), r"\(10, 3\) is expected"),
        (lambda: LowRankPosterior.fit(u, v, noise=0), "noise is 0"),
        (lambda: LowRankPosterior.fit(u, v, weights=-torch.ones(10)), "at least 0"),
        (lambda: LowRankPosterior.fit(u, v, weights=torch.ones(3)), "weights has shape"),
        (lambda: posterior.predict(q[:, :1]), r"\(any, 3, 4\)"),
        (lambda: posterior.merge(LowRankPosterior.fit(u, v, noise=2)), "same features and noise"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(NumericalError, match="replace only rows"):
        posterior.replace(100 * u, u, v).predict(q)
    u[7, 1, 2] = torch.nan
    with pytest.raises(NumericalError, match="Row 7"):
        LowRankPosterior.fit(u, v)

"""A mean with its 95% interval, from measurements that share rows and columns."""

import math
from typing import NamedTuple

import scipy.stats
from torch import Tensor


class Estimate(NamedTuple):
    """A mean and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.3g} [{self.low:.3g}, {self.high:.3g}]"


def estimate(table: Tensor) -> Estimate:
    """The mean of a table whose rows (seeds, say) and columns (queries) are both samples.

    Cells of one row or column are not independent. So the variance is that of crossed random
    effects, rows + columns − residual, with Satterthwaite's degrees of freedom. NaN is missing.
    """
    known = ~table.isnan()
    table = table[known.any(1)][:, known.any(0)].double()
    cells, mean = int(known.sum()), float(table.nanmean())
    if cells < 2:
        return Estimate(mean, mean - math.inf, mean + math.inf)
    centred = table - mean
    # Each term is a variance of the mean, and its degrees of freedom.
    terms = [
        (float(centred.nansum(1 - axis).square().sum()) / cells**2 * n / (n - 1), n - 1)
        for axis, n in enumerate(table.shape)
        if n > 1
    ]
    if (free := cells - sum(table.shape) + 1) > 0:
        residuals = centred - centred.nanmean(0) - centred.nanmean(1, keepdim=True)
        noise = float(residuals.square().nansum()) / free / cells
        terms = [term for term in terms if term[0] > noise]  # no effect has negative variance
        terms.append(((1 - len(terms)) * noise, free))
    variance = sum(value for value, _ in terms)
    if variance <= 0:
        return Estimate(mean, mean, mean)
    freedom = 1 / sum((value / variance) ** 2 / count for value, count in terms)
    half = float(scipy.stats.t.ppf(0.975, max(freedom, 1))) * math.sqrt(variance)
    return Estimate(mean, mean - half, mean + half)

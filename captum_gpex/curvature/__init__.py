"""Ways to apply the inverse of the damped Gauss-Newton matrix."""

from .._context import Context
from ..gradients.jacobian import Jacobian
from .base import Curvature
from .conjugate_gradients import ConjugateGradients
from .ekfac import EKFAC
from .exact import Exact
from .low_rank import LowRank

CURVATURES: dict[str, type[Curvature]] = {
    "exact": Exact,
    "cg": ConjugateGradients,
    "ekfac": EKFAC,
    "low_rank": LowRank,
}


def choose(context: Context, jacobian: Jacobian) -> str:
    """The exact matrix where it takes seconds, else the approximation that suits the data's size."""
    examples, outputs = len(context.train), context.outputs[0].numel()
    cheap = jacobian.size <= 4096 and examples * outputs * jacobian.size**2 <= 2e11
    if cheap and Exact.bytes(context, jacobian) <= context.budget.queries:
        return "exact"
    return "low_rank" if examples <= 10_000 else "ekfac"

"""Ways to apply the inverse of the damped Gauss-Newton matrix."""

from ..gradients import Jacobian
from ..problem import Problem
from .base import Curvature
from .blend import Blend
from .conjugate_gradients import ConjugateGradients
from .ekfac import EKFAC
from .exact import Exact
from .low_rank import LowRank

CURVATURES: dict[str, type[Curvature]] = {
    "exact": Exact,
    "cg": ConjugateGradients,
    "ekfac": EKFAC,
    "low_rank": LowRank,
    "blend": Blend,
}


def choose(problem: Problem, jacobian: Jacobian, damping: float | None) -> str:
    """The exact matrix where it takes seconds, else the blend.

    A given damping suggests a convex model, for which exactness is worth a minute.
    """
    work = len(problem.train) * problem.width * jacobian.size**2
    small = (
        jacobian.size <= 8192
        and problem.width <= 4096
        and work <= (2e11 if damping is None else 4e12)
    )
    return (
        "exact"
        if small and Exact.bytes(problem, jacobian) <= problem.budget.nominal.queries
        else "blend"
    )

"""Which training examples made this PyTorch model predict that?"""

from . import errors, kernels
from .explainers.base import Explainer
from .explainers.machine import Fidelity
from .explainers.target import TargetDerivative
from .posterior import LowRankPosterior

__all__ = [
    "Explainer",
    "Fidelity",
    "LowRankPosterior",
    "TargetDerivative",
    "errors",
    "kernels",
]

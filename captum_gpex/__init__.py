"""Which training examples made this PyTorch model predict that?"""

from . import errors, kernels
from .explainers.base import Explainer
from .explainers.machine import Fidelity
from .explainers.surrogate import SurrogateDerivative
from .explainers.target import TargetDerivative
from .explainers.tracin import TracInCP, TracInCPFast
from .explainers.tracker import Tracker
from .explainers.tracking import TrackingRepresenter
from .posterior import LowRankPosterior
from .storage import load

__all__ = [
    "Explainer",
    "Fidelity",
    "LowRankPosterior",
    "SurrogateDerivative",
    "TargetDerivative",
    "TracInCP",
    "TracInCPFast",
    "Tracker",
    "TrackingRepresenter",
    "load",
    "errors",
    "kernels",
]

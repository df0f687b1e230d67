"""Which training examples made this PyTorch model predict that?"""

from . import errors, kernels, metrics, visualization
from .explainers.base import Explainer
from .explainers.machine import Fidelity
from .explainers.recommended import recommended
from .explainers.surrogate import SurrogateDerivative
from .explainers.target import TargetDerivative
from .explainers.tracin import TracInCP, TracInCPFast
from .explainers.tracker import Tracker
from .explainers.tracking import TrackingRepresenter
from .gpex.explainer import GPEX
from .gpex.similarity_map import SimilarityMap
from .gpex.training import Training
from .posterior import LowRankPosterior
from .storage import load

__all__ = [
    "GPEX",
    "Explainer",
    "Fidelity",
    "LowRankPosterior",
    "SimilarityMap",
    "SurrogateDerivative",
    "TargetDerivative",
    "TracInCP",
    "TracInCPFast",
    "Tracker",
    "TrackingRepresenter",
    "Training",
    "errors",
    "kernels",
    "load",
    "metrics",
    "recommended",
    "visualization",
]

"""Which training examples made this PyTorch model predict that?"""

from . import errors, kernels, metrics, visualization
from .ensemble.recommended import recommended
from .explainers.base import Explainer
from .explainers.loading import load
from .explainers.machine import Fidelity
from .explainers.surrogate import SurrogateDerivative
from .explainers.target import TargetDerivative
from .explainers.tracin import TracInCP, TracInCPFast
from .explainers.tracking import TrackingRepresenter
from .gpex.explainer import GPEX
from .gpex.similarity_map import SimilarityMap
from .gpex.training import Training
from .posterior import LowRankPosterior
from .tracking.tracker import Tracker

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

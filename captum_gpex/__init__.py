"""Which training examples made this PyTorch model predict that?"""

# These two bring SciPy, joblib and Matplotlib's pyplot, which only their users should wait for.
__lazy_modules__ = ["captum_gpex.metrics", "captum_gpex.visualization"]

from captum.influence import DataInfluence, TracInCPBase

import captum_gpex.metrics as metrics
import captum_gpex.visualization as visualization

from . import errors, kernels
from .ensemble.recommended import recommended
from .ensemble.trainer import from_trainer
from .explainers.base import Explainer
from .explainers.influence_function import ArnoldiInfluenceFunction, NaiveInfluenceFunction
from .explainers.loading import load
from .explainers.machine import Fidelity
from .explainers.similarity import SimilarityInfluence
from .explainers.surrogate import SurrogateDerivative
from .explainers.target import TargetDerivative
from .explainers.tracin import TracInCP, TracInCPFast
from .explainers.tracin_projected import TracInCPFastRandProj
from .explainers.tracking import TrackingRepresenter
from .gpex.explainer import GPEX
from .gpex.similarity_map import SimilarityMap
from .gpex.training import Training
from .jobs.audit import audit
from .jobs.report import report
from .jobs.select import select
from .jobs.trace import trace
from .posterior import LowRankPosterior
from .tracking.tracker import Tracker

__all__ = [
    "GPEX",
    "ArnoldiInfluenceFunction",
    "DataInfluence",
    "Explainer",
    "Fidelity",
    "LowRankPosterior",
    "NaiveInfluenceFunction",
    "SimilarityInfluence",
    "SimilarityMap",
    "SurrogateDerivative",
    "TargetDerivative",
    "TracInCP",
    "TracInCPBase",
    "TracInCPFast",
    "TracInCPFastRandProj",
    "Tracker",
    "TrackingRepresenter",
    "Training",
    "audit",
    "errors",
    "from_trainer",
    "kernels",
    "load",
    "metrics",
    "recommended",
    "report",
    "select",
    "trace",
    "visualization",
]

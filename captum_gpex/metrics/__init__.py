"""Which explainer to trust: retraining tests, and checks that need no retraining."""

from .datamodeling import DatamodelingReport, linear_datamodeling_score
from .deletion import DeletionReport, deletion_curves
from .estimate import Estimate
from .mislabels import MislabelReport, mislabel_detection
from .overlap import OverlapReport, top_overlap
from .recipe import Recipe
from .report import Report
from .subsets import SubsetReport, compare_subset

__all__ = [
    "DatamodelingReport",
    "DeletionReport",
    "Estimate",
    "MislabelReport",
    "OverlapReport",
    "Recipe",
    "Report",
    "SubsetReport",
    "compare_subset",
    "deletion_curves",
    "linear_datamodeling_score",
    "mislabel_detection",
    "top_overlap",
]

"""Scores, ranks, caches and shards the terms of every explainer."""

from . import breakdown
from .engine import Engine, summed
from .fits import drop_large_fits, kept_in
from .index import Index, index_folder
from .neighbors import along, nearest
from .queries import Queries, Target, Targets
from .ranking import Groups, TopK
from .saving import described, named, restored
from .term import Importance, Site, Term, alpha, fitted, slope

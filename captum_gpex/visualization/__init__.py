"""Pictures of explanations. Each function returns its matplotlib figure."""

from .curves import plot_deletion_curves
from .examples import plot_examples
from .fidelity import plot_fidelity, plot_outputs
from .similarity import plot_similarity
from .texts import plot_texts

__all__ = [
    "plot_deletion_curves",
    "plot_examples",
    "plot_fidelity",
    "plot_outputs",
    "plot_similarity",
    "plot_texts",
]

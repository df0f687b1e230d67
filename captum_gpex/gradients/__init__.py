"""Per-example gradients: a small rule per operation, and the general route."""

from .combination import Combination, combined, is_thin
from .factors import Dense, Factor, Lookup, Outer, Tied
from .features import Features, Shapes, normalised
from .jacobian import Jacobian, Trace
from .rotated import Rotated
from .store import Chunk, Store, Weak

"""Moves fitted terms to another training set."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..engine import Engine
from ..problem import Problem, matched

# Takes the old engine, one with its importances on the new problem, and each example's old
# position or −1. Gives the engine with importances for the new examples.
type Carry = Callable[[Engine, Engine, Tensor], Engine]


def moved(old: Engine, problem: Problem, carry: Carry) -> Engine:
    """The engine for this problem, with the old one's fits, and its index if it has one."""
    new = Engine(problem, [term.moved(problem) for term in old.terms])
    known = "keys" in vars(old) or old.train.is_unchanged(thorough=True)
    engine = carry(old, new, matched(new.keys, old.keys if known else new.keys[:0]))
    engine.keys = new.keys
    if old.index is not None:
        engine.source = engine.index = old.index.following(engine)
    return engine


def carried(old: Engine, new: Engine, places: Tensor) -> Engine:
    """The `Carry` of importances that need not be found anew."""
    terms = [replace(t, importance=t.importance.carried(old.train, places)) for t in new.terms]
    return Engine(new.problem, terms).adopting(old, places)

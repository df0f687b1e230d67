"""Terms as JSON values and tensors, and back."""

from typing import Any

from ..errors import InputError
from ..kernels import Kernel
from ..problem import Problem
from ..storage.archive import class_name
from .fits import placed
from .term import Importance, Term


def described(term: Term) -> dict[str, Any]:
    """All that `restored` needs."""
    kernel, importance = term.kernel, term.importance
    return {
        "weights": dict(kernel.context.network.weights),
        "kernel": {
            "class": class_name(kernel),
            "settings": kernel.settings(),
            "state": kernel.state,
        },
        "importance": {"class": class_name(importance), "fields": vars(importance)},
        "scale": term.scale,
        "points": [(dict(at.context.network.weights), *shares) for at, *shares in term.points],
    }


def restored(problem: Problem, kernel: Kernel, saved: list[dict[str, Any]]) -> list[Term]:
    """The terms that were saved of this kernel, without fitting."""
    parts = [(part.bind(where), scale) for part, where, scale in kernel.parts(problem)]
    given = [(class_name(part), scale) for part, scale in parts]
    if given != (wanted := [(each["kernel"]["class"], each["scale"]) for each in saved]):
        raise InputError(f"`kernel` has the terms {given}; pass the one that was saved: {wanted}.")
    device, terms = problem.network.device, []
    for (part, scale), each in zip(parts, saved):
        part.restore(placed(each["kernel"]["state"], device))
        kind = named(Importance, each["importance"]["class"], "fit it again")
        term = Term(part, kind(**placed(each["importance"]["fields"], device)), scale)
        terms.append(term.along(problem, each.get("points", ())))
    return terms


def named(base: Any, name: str, remedy: str) -> Any:
    """This package's subclass of `base` that has this name. No other code can be reached."""
    kinds = [base]
    for kind in kinds:
        if kind.__name__ == name and kind.__module__.startswith("captum_gpex."):
            return kind
        kinds += kind.__subclasses__()
    raise InputError(f"The file was made with a {name}, whose code it does not hold; {remedy}.")

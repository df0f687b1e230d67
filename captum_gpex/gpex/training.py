"""The loop that trains a `mapping=`: it stops when held-out fidelity does, and can be resumed."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError, NumericalError, StaleError
from ..problem import Problem, integer, isolation, positive, progress
from ..storage import archive, format_1
from ..storage.digest import digest

if TYPE_CHECKING:
    from .paper_procedure import PaperProcedure


@dataclass(frozen=True, kw_only=True)
class Training:
    """How `GPEX` trains a `mapping=`. The default mapping has a closed form, and takes no steps.

    Attributes:
        steps: The most steps. By default, as many as raise the held-out fidelity.
        patience: Stop after this many checks without a clear rise. None: run all `steps`.
        learning_rate: Adam's. By default 1e-3; the paper has 1e-4.
        batch_size: Queries in a step, and as many inducing points. By default 32.
        checkpoint: A file written at every check. A fit that finds it goes on from there.
        mixing: Train on `λxᵢ + (1 − λ)xⱼ` with λ uniform in [−1, 2]; tokens mix once embedded.
        augmented: Where the queries come from, if not from the training set. It may be random.
        detach_variance: Let the variance only weigh the errors, as the authors' code does. If
            False, it is trained too, as equation S9 has it.
    """

    steps: int | None = None
    patience: int | None = 4
    learning_rate: float | None = None
    batch_size: int | None = None
    checkpoint: str | PathLike | None = None
    mixing: bool = True
    augmented: Dataset | DataLoader | None = None
    detach_variance: bool = True

    def __post_init__(self) -> None:
        for name, least in (("steps", 0), ("patience", 1), ("batch_size", 2)):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), least)
        if self.learning_rate is not None:
            positive("learning_rate", self.learning_rate)
        if self.steps is None and self.patience is None:
            raise InputError("steps and patience are both None, so training has no end. Set one.")

    def refuse_paper_settings(self) -> None:
        """Raises for a setting that shows that a `mapping=` was forgotten."""
        if not (self.mixing and self.detach_variance and self.augmented is None):
            raise InputError(
                "`mixing`, `augmented` and `detach_variance` belong to the paper's procedure, but "
                "no mapping was given. Pass `mapping=`, or leave them as they are."
            )


def train(
    procedure: PaperProcedure, settings: Training, problem: Problem, identity: dict
) -> Tensor:
    """Trains the procedure's mapping in place.

    Returns:
        A row for each check: the step, and the heads' mean held-out correlation.
    """
    state = procedure.mapping.state()
    moving = [tensor for tensor in state.values() if tensor.requires_grad]
    if not moving:
        return torch.tensor([[0, mean_correlation(*procedure.check())]], dtype=torch.float64)
    optimizer = torch.optim.Adam(moving, settings.learning_rate or 1e-3)
    path = None if settings.checkpoint is None else Path(settings.checkpoint)
    history = _resume(path, identity, state, optimizer) if path and path.exists() else []
    step, correlation = history[-1][0] if history else 0, mean_correlation(*procedure.check())
    history = history or [[0, correlation]]
    with progress.bar("Training", initial=step, total=settings.steps) as bar:
        while (steps := _steps_left(history, settings, procedure.interval)) > 0:
            for _ in range(steps):
                reseed(problem.seed, step := step + 1)
                optimizer.zero_grad()
                with torch.enable_grad():
                    procedure.loss().backward(inputs=moving)
                optimizer.step()
                bar.update()
            history.append([step, mean_correlation(*procedure.check())])
            bar.set_postfix(correlation=f"{history[-1][1]:.4f}")
            if path and problem.train.shard[0] == 0:
                moments = [optimizer.state[tensor] for tensor in moving]
                saved = {"identity": digest(identity), "state": state, "moments": moments}
                archive.write(path, saved | {"history": history})
    return torch.tensor(history, dtype=torch.float64)


def reseed(seed: int, step: int) -> None:
    """Seeds the CPU's global generators, which `isolated` puts back, anew for each step."""
    isolation.reseed((int(seed) * 1_000_003 + step) % 2**32)


def split(count: int) -> tuple[Tensor, Tensor]:
    """Random positions to train on and to hold out. A handful must serve as both."""
    order, held = torch.randperm(count), min(count // 8, 1000)
    return (order[held:], order[:held]) if held >= 4 else (order, order)


def varying(outputs: Tensor) -> Tensor:
    """Which heads of (examples, heads) vary by more than rounding."""
    return (outputs - outputs[:1]).abs().amax(0) > 1e-6 * outputs.abs().amax(0)


def mean_correlation(outputs: Tensor, means: Tensor) -> float:
    """The mean over the heads that vary."""
    if not means.isfinite().all():
        raise NumericalError("The mapping's training diverged. Lower `Training.learning_rate`.")
    own, other = (each - each.mean(0) for each in (outputs.cpu().double(), means.cpu().double()))
    each = torch.cosine_similarity(own, other, dim=0, eps=1e-300)[varying(outputs).cpu()]
    return float(each.mean()) if len(each) else 1.0


def _steps_left(history: list[list], settings: Training, interval: int) -> int:
    """The steps to the next check; none once the shortfall from 1 has stopped shrinking."""
    shortfalls, wait = [1 - correlation for _, correlation in history], settings.patience
    if (
        wait
        and len(history) > wait
        and min(shortfalls[-wait:]) > 0.9 * min(shortfalls[:-wait]) - 1e-4
    ):
        return 0
    return interval if settings.steps is None else min(interval, settings.steps - history[-1][0])


def read_checkpoint(path: Path, identity: dict, like: dict | None = None) -> dict[str, Any]:
    """What `train` wrote during the fit with this identity, whose state is shaped `like` this."""
    saved = archive.read(path)
    shapes = [{k: t.shape for k, t in s.items()} for s in (like or {}, saved.get("state", {}))]
    expected = (format_1.training_digest if saved["format"] == 1 else digest)(identity)
    if saved.get("identity") != expected or (like and shapes[0] != shapes[1]):
        raise StaleError(
            f"The checkpoint {str(path)!r} is of a fit with another model, training set or "
            "settings; expected one of this fit. Delete it, or name another file."
        )
    return saved


def _resume(
    path: Path, identity: dict, state: dict, optimizer: torch.optim.Optimizer
) -> list[list]:
    saved = read_checkpoint(path, identity, state)
    for name, tensor in state.items():
        tensor.copy_(saved["state"][name])
    moments = {place: each for place, each in enumerate(saved["moments"]) if each}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return saved["history"]

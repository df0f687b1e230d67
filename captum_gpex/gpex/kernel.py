"""The kernel that GPEX learns."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, StaleError
from ..gradients import Features, Trace, normalised
from ..kernels.base import Kernel, State, Traced
from ..posterior import Prediction, SharedPosterior
from ..problem import Batch, Network, Problem, state_of
from ..storage.digest import digest
from ..tensors import at_least_single, require_finite, wide
from .backbone import Branched
from .default_mapping import DefaultMapping
from .earlier_mapping import EarlierMapping
from .mappings import Mapping, ModuleMapping, require_heads
from .pipeline import Pipeline
from .vectors import Asked, Observations, Vectors, Weighted, spans

MAPPING = "mapping."  # the prefix of the mapping's tensors in the kernel's state
_CUSTOM = "custom"  # what a file holds in place of the user's module


class LearnedKernel(Traced):
    """`K(x, z) = diag(u_h(x)·u_h(z))`, with the mapping that a fitted `GPEX` learned.

    Take it from `gpex.kernel`. It serves any importance when its heads are the model's outputs.

    Attributes:
        layer, mapping, dim, noise: As `GPEX` was given them.
        whiten: Whether `A⁻¹` stands between the features; see `whitened`.
        prior: Whether each inducing point's score has an equal share of the prior's mean.
    """

    map: Mapping
    network: Network
    heads: int
    fitted_on: str

    def __init__(
        self,
        layer: str | None,
        mapping: nn.Module | str | None,
        dim: int,
        noise: float | None,
        whiten: bool = False,
        prior: bool = False,
    ) -> None:
        if mapping == _CUSTOM:
            raise InputError("The file was fitted with a custom mapping; pass `mapping=` again.")
        self.state: dict[str, Any] = {}  # shared with every copy, so that fitting one fits all
        self.layer, self.mapping, self.dim, self.noise = layer, mapping, dim, noise
        self.whiten, self.prior = whiten, prior

    def whitened(self) -> LearnedKernel:
        """The kernel `u_h(x)ᵀA⁻¹u_h(z)`, with `A = UᵀU + noise·I`, which GPEX's own scores use."""
        other = copy.copy(self)
        other.whiten = True
        return other

    def bind(self, problem: Problem) -> Kernel:
        network = problem.network
        model = digest([*state_of(network.given).values()])
        if network.weights or self.state.get("model", model) != model:
            raise StaleError(
                "This kernel was learned for another model or other weights; expected the ones "
                "explained. Fit a GPEX on this model, and use its kernel without checkpoints."
            )
        bound: Any = super().bind(problem)
        same = (network.layer or None) == self.layer
        bound.network = network if same else Network(network.given, self.layer)
        bound.heads, bound.fitted_on = len(self.state.get("moment", ())), model
        bound.heads = bound.heads or problem.width
        if bound.heads != problem.width:
            raise InputError(
                f"This kernel has the {bound.heads} heads of a layer or of a next token; expected "
                f"the model's {problem.width} outputs. Fit GPEX to a classifier, without `layer=`."
            )
        return bound

    def fit(self) -> State:
        if not self.state:
            raise InputError("This kernel is not learned yet. Use `gpex.fit().kernel`.")
        return self.state

    def restore(self, state: State) -> None:
        self.state.update(state, model=self.fitted_on)
        own = {k.removeprefix(MAPPING): v for k, v in state.items() if k.startswith(MAPPING)}
        if self.mapping is None:
            self.map = (EarlierMapping if "knots" in own else DefaultMapping)(own, self.network)
        else:
            self.map = ModuleMapping(self.module(), own)
        for tensor in self.map.state().values():
            tensor.requires_grad_(False)
        like = at_least_single(self.context.probe.outputs)
        self.limits = [state.get("offset", torch.zeros(self.heads)).to(like)]
        self.limits += own["bounds"].to(like) if "bounds" in own else []
        if "outer" in state:
            self.condition(state)

    def condition(self, sums: State) -> None:
        """Takes on the inducing points' statistics; see `SharedPosterior`."""
        like = torch.empty(0, device=self.network.device)
        names = SharedPosterior.zeros(
            self.heads, sums["moment"].shape[1], 0, like
        )  # where no part is shared
        sums = {name: sums.get(name, zeros).to(zeros) for name, zeros in names.items()}
        self.state.update(sums)
        self.posterior = SharedPosterior(sums, self.noise or float(self.state["noise"]))

    @cached_property
    def pipeline(self) -> Pipeline:
        """The model around the explained layer."""
        return Pipeline(self.context)

    def module(self) -> Branched:
        """A new copy of the `mapping`, with its branches."""
        probe = self.network.place(self.context.probe.batch)
        return Branched(self.mapping, probe, self.heads, self.dim)  # type: ignore[arg-type]

    def run(self, batch: Batch) -> tuple[Tensor, Vectors]:
        """The explained outputs, and the vectors."""
        outputs, vectors = self.map.run(self.network, self.network.place(batch))
        require_heads(self.network.checked(outputs, batch), self.heads)
        return outputs, _finite(vectors, batch)

    def differentiable(self, batch: Batch, linear: bool = False) -> Vectors:
        """The vectors, with gradients by the batch's tensors if they are on, but by no weights."""
        network = self.network

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(
                network.device, network.dtype if tensor.is_floating_point() else None, copy=True
            )

        return _finite(self.map.run(network, batch.map(place), linear)[1], batch)

    def predict(self, vectors: Vectors) -> Prediction:
        """The posterior of every head."""
        runs = spans(self.heads, 3 * (len(vectors) + self.dim))
        parts = (self.posterior.predict(h, vectors.own(h), vectors.shared) for h in runs)
        mean, variance = (torch.cat(each, 1) for each in zip(*parts))
        return Prediction(mean + self.limits[0], variance)

    def observed(self, vectors: Vectors, marks: Tensor) -> Features:
        """The features of training examples, of which the marked ones are inducing points."""
        marks = marks[:, None].to(vectors.shared)
        factor = Observations(vectors, marks, self._shifts, self.limits)
        return Features({"heads": factor}, wide(torch.ones_like(marks[:, 0])))

    def head_features(self, batch: Batch) -> Tensor | None:
        return None if self.whiten else self.run(batch)[1].u()

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        outputs, vectors = self.run(batch)
        if self.network.layer != self.context.network.layer:
            outputs = self.context.network(batch)

        def features(v: Tensor) -> Features:
            if v.dtype == torch.bool:  # GPEX's own importance; see `Observed`
                return self.observed(vectors, v)
            v, scale = normalised(v)
            return Features({"heads": Weighted(vectors, v.to(vectors.shared), self._shifts)}, scale)

        yield Trace(outputs, features)

    def precondition(self, features: Features) -> Features:
        if not self.whiten:
            return features
        values = features.factors["heads"].dense()
        asked, dim = values.any(2).any(0).nonzero()[:, 0], values.shape[2] - self._shifts
        solved = values / float(self.state["count"]) if self._shifts else torch.zeros_like(values)
        for heads in (asked[run] for run in spans(len(asked), (len(values) + 3) * dim)):
            solved[:, heads, :dim] = self.posterior.solve(heads, values[:, heads, :dim]).to(values)
        return Features({"heads": Asked(solved)}, features.scale)

    def diagonal(self, features: Features) -> Tensor:
        if not self.whiten:
            return features.squared_norms()
        factor: Any = features.factors["heads"]
        total = torch.zeros_like(features.scale)
        for heads in spans(self.heads, 3 * (len(features) + self.dim)):
            own, shared = wide(factor.vectors.own(heads)), factor.vectors.shared
            forms = self.posterior.predict(heads, own, shared).variance / self.posterior.noise
            total += (forms * wide(factor.weights(heads)) ** 2).sum(1)
        return total * features.scale**2

    def example_bytes(self) -> int:
        own = 0 if self.mapping is None else self.dim  # the default mapping's heads share a part
        return 16 * (self.heads * (own + 4) + self.dim + 24)

    def query_bytes(self) -> int:
        return 16 * self.heads * (self.dim + 4)

    @property
    def _shifts(self) -> bool:
        return self.prior and "offset" in self.state

    def settings(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in ("layer", "dim", "noise", "whiten", "prior")}
        return named | {"mapping": _CUSTOM if isinstance(self.mapping, nn.Module) else self.mapping}

    def __repr__(self) -> str:
        return f"LearnedKernel(dim={self.dim}){'.whitened()' if self.whiten else ''}"


def _finite(vectors: Vectors, batch: Batch) -> Vectors:
    for tensor in vectors.tensors:
        require_finite(tensor.detach(), batch.indices, f"the features of {batch.role} {{}}")
    return vectors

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
from ..gradients import Factor, Features, Trace, normalised
from ..kernels.base import Kernel, State, Traced
from ..posterior import LowRankPosterior, Prediction
from ..problem import Batch, Network, Problem, state_of
from ..storage.digest import digest
from ..tensors import require_finite, wide
from .backbone import Branched
from .mappings import FrozenMapping, Mapping, ModuleMapping, require_heads
from .pipeline import Pipeline

MAPPING = "mapping."  # the prefix of the mapping's tensors in the kernel's state
_CUSTOM = "custom"  # what a file holds in place of the user's module


class Weighted(Factor):
    """`v_h u_h` for each head, with `u` kept apart: one store serves scores and neighbours."""

    def __init__(self, u: Tensor, v: Tensor) -> None:
        self.u, self.v, self.tensors, self.shape = u, v, (v, u), (u.shape[1], u.shape[2])

    def __getitem__(self, index: Any) -> Weighted:
        return Weighted(self.u[index], self.v[index])

    def dense(self) -> Tensor:
        return self.v[..., None] * self.u

    def compact(self) -> Weighted:
        return self


class LearnedKernel(Traced):
    """`K(x, z) = diag(u_h(x)·u_h(z))`, with the mapping that a fitted `GPEX` learned.

    Take it from `gpex.kernel`. It serves any importance when its heads are the model's outputs.

    Attributes:
        layer, mapping, dim, noise: As `GPEX` was given them.
        whiten: Whether `A⁻¹` stands between the features; see `whitened`.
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
        noise: float,
        whiten: bool = False,
    ) -> None:
        if mapping == _CUSTOM:
            raise InputError("The file was fitted with a custom mapping; pass `mapping=` again.")
        self.state: dict[str, Any] = {}  # shared with every copy, so that fitting one fits all
        self.layer, self.mapping, self.dim, self.noise = layer, mapping, dim, noise
        self.whiten = whiten

    def whitened(self) -> LearnedKernel:
        """The kernel `u_h(x)ᵀA⁻¹u_h(z)`, with `A = UᵀU + noise·I`, which GPEX's own scores use."""
        other = copy.copy(self)
        other.whiten = True
        return other

    def bind(self, problem: Problem) -> Kernel:
        network, probe = problem.network, problem.probe
        model = digest([*state_of(network.given).values()])
        if network.weights or self.state.get("model", model) != model:
            raise StaleError(
                "This kernel was learned for another model or other weights; expected the ones "
                "explained. Fit a GPEX on this model, and use its kernel without checkpoints."
            )
        bound: Any = super().bind(problem)
        bound.network = (
            network if network.layer == self.layer else Network(network.given, self.layer)
        )
        bound.heads, bound.fitted_on = bound.network(probe.batch)[0].numel(), model
        if bound.heads != probe.outputs[0].numel():
            raise InputError(
                f"This kernel has the {bound.heads} heads of the layer {self.layer!r}; expected "
                f"the model's {probe.outputs[0].numel()} outputs. Fit GPEX without `layer=`."
            )
        return bound

    def fit(self) -> State:
        if not self.state:
            raise InputError("This kernel is not learned yet. Use `gpex.fit().kernel`.")
        return self.state

    def restore(self, state: State) -> None:
        self.state.update(state, model=self.fitted_on)
        device = self.network.device
        own = {k.removeprefix(MAPPING): v for k, v in state.items() if k.startswith(MAPPING)}
        self.map = (
            FrozenMapping(own, device)
            if self.mapping is None
            else ModuleMapping(self.module(), own)
        )
        for tensor in self.map.state().values():
            tensor.requires_grad_(False)
        if "outer" in state:
            self.condition(state)

    def condition(self, sums: State) -> None:
        """Takes on the inducing points' statistics, `outer` and `moment`."""
        like = wide(torch.empty(0, device=self.network.device))
        self.state.update({name: sums[name].to(like) for name in ("outer", "moment")})
        self.posterior = LowRankPosterior(self.state["outer"], self.state["moment"], self.noise)

    @cached_property
    def pipeline(self) -> Pipeline:
        """The model around the explained layer."""
        return Pipeline(self.context)

    def module(self) -> Branched:
        """A new copy of the `mapping`, with its branches."""
        probe = self.network.place(self.context.probe.batch)
        return Branched(self.mapping, probe, self.heads, self.dim)  # type: ignore[arg-type]

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The explained outputs, and `u` (examples, heads, dim)."""
        outputs, u = self.map.run(self.network, self.network.place(batch))
        require_heads(self.network.checked(outputs, batch), self.heads)
        return outputs, require_finite(u, batch.indices, f"the features of {batch.role} {{}}")

    def predict(self, u: Tensor) -> Prediction:
        """The posterior at these features."""
        mean, variance = self.posterior.predict(u)
        return Prediction(mean + self.offset(mean), variance)

    def offset(self, like: Tensor) -> Tensor | float:
        """The prior's mean."""
        return self.state["offset"].to(like) if "offset" in self.state else 0.0

    def differentiable(self, batch: Batch, linear: bool = False) -> Tensor:
        """`u`, with gradients by the batch's tensors if they are on, but by no weights."""
        network = self.network

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(
                network.device, network.dtype if tensor.is_floating_point() else None, copy=True
            )

        u = self.map.features(network, batch.map(place), linear)
        require_finite(u.detach(), batch.indices, f"the features of {batch.role} {{}}")
        return u

    def head(self, batch: Batch, heads: Tensor, linear: bool = False) -> Tensor:
        """`differentiable`, for each example's own head: (examples, dim)."""
        return self.differentiable(batch, linear)[torch.arange(len(batch)), heads]

    def head_features(self, batch: Batch) -> Tensor | None:
        return None if self.whiten else self.run(batch)[1]

    @contextmanager
    def trace(self, batch: Batch) -> Iterator[Trace]:
        outputs, u = self.run(batch)
        if self.network.layer != self.context.network.layer:
            outputs = self.context.network(batch)

        def features(v: Tensor) -> Features:
            v, scale = normalised(v)
            return Features({"heads": Weighted(u, v.to(u))}, scale)

        yield Trace(outputs, features)

    def precondition(self, features: Features) -> Features:
        if not self.whiten:
            return features
        values = features.factors["heads"].dense()
        solved = self.posterior.solve(values).flatten(1)
        return Features.unflatten(solved, features.shapes, values) * features.scale

    def diagonal(self, features: Features) -> Tensor:
        if not self.whiten:
            return features.squared_norms()
        values = wide(features.factors["heads"].dense())
        return (values * self.posterior.solve(values)).sum((1, 2)) * features.scale**2

    def example_bytes(self) -> int:
        return 16 * self.heads * (self.dim + 24)

    def settings(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in ("layer", "dim", "noise", "whiten")}
        return named | {"mapping": _CUSTOM if isinstance(self.mapping, nn.Module) else self.mapping}

    def __repr__(self) -> str:
        return f"LearnedKernel(dim={self.dim}){'.whitened()' if self.whiten else ''}"

"""GPEX: a Gaussian process for each output of a module, with a kernel learned to match it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import ranking
from ..engine.queries import Queries, Target, Targets
from ..engine.ranking import TopK
from ..errors import InputError
from ..explainers.machine import KernelMachine
from ..kernels.base import Kernel, State
from ..posterior import LowRankPosterior, Prediction
from ..problem.batch import Batch
from ..problem.network import Layer, Network
from ..problem.problem import integer, positive
from ..tensors import at_least_single, rows, wide
from .joint import JointLoss
from .kernel import LearnedKernel
from .learning import inducing_points, learn
from .neighbors import nearest, paired
from .pipeline import Pipeline, substituted
from .training import Training, varying


class GPEX(KernelMachine):
    """Gaussian processes whose posterior means match a module's outputs, one for each output.

    Head `h` has the kernel `u_h(x)·u_h(z)` for a learned unit vector `u_h`, and is conditioned on
    the module's own outputs `v` for the training set. With `A = UᵀU + noise·I`,

        attribute(x, h)[i] = u_h(x)ᵀ A⁻¹ u_h(x_i) · v_ih

    These scores sum to the posterior mean. The paper's explanation is `neighbors`.

    Args:
        layer: The submodule to explain, by name or as a module; by default the whole model. Each
            entry of its output is a head.
        mapping: What computes `u`. By default, small heads on the model's own frozen features,
            which train in seconds. For the paper's procedure, a torchvision classifier or its
            name, or any module that takes the model's inputs and returns (examples, heads, any),
            (examples, channels) or (examples, channels, height, width). A copy of it is trained.
        dim: The length of `u_h`.
        noise: The variance of the observation noise. Lower it if there are few inducing points.
        inducing: How many training examples to condition on, or which; by default all. The others
            score zero and are nobody's neighbours.
        training: How the mapping is trained; see `Training`.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.

    Attributes:
        kernel: Once fitted, the learned kernel, which other explainers can use.
    """

    kernel: LearnedKernel
    _saved = ("inducing",)

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        *,
        layer: Layer | None = None,
        mapping: nn.Module | str | None = None,
        dim: int = 20,
        noise: float = 1.0,
        inducing: int | Sequence[int] | Tensor | None = None,
        training: Training | None = None,
        **options: Any,
    ) -> None:
        integer("dim", dim, 3 if mapping is None else 1)
        if not isinstance(mapping, nn.Module | str | None):
            raise InputError(
                f"mapping is a {type(mapping).__name__}; expected a torch.nn.Module, the name of a "
                "torchvision classifier, or None."
            )
        if not isinstance(training, Training | None):
            raise InputError(f"training is {training!r}; expected a `captum_gpex.Training`.")
        self.training = training or Training()
        if mapping is None:
            self.training.refuse_paper_settings()
        self._layer = None if layer is None else Network(model).name(layer) or None
        self.mapping, self.dim = mapping, int(dim)
        self.noise = positive("noise", noise)
        super().__init__(model, train_dataset, self._new_kernel(None), **options)
        self.inducing = inducing_points(inducing, len(self._train), self.seed)

    def posterior(self, inputs: Any) -> Prediction:
        """The posterior `(mean, variance)`, each (queries, heads), for inputs as in `attribute`.

        The variance is that of the function, without the noise. It is never negative, and grows
        where the model's features are unlike those of the training set.
        """
        with self._session():
            queries = Queries(self._context, inputs, labelled=False)
            self._prepare()
            return Prediction(*map(torch.cat, zip(*map(self._posterior, queries.batches()))))

    def neighbors(self, inputs: Any, k: int = 10, target: Target = None) -> TopK:
        """The inducing points with the largest `u_h(x)·u_h(x_i)`, which is 1 at most.

        Args:
            inputs: As in `attribute`.
            k: How many to return.
            target: The head `h`, as in `attribute`.
        """
        ranking.check_k(k)
        with self._session():
            queries = Queries(self._context, inputs, labelled=False)
            wanted, k = Targets(target, queries.count), min(k or 2**62, len(self._points()))
            self._require_room(queries.count, k)
            self._prepare(queries, lambda term, batch, outputs: wanted.one_hot(batch, outputs))
            return nearest(self._term, queries, wanted, self._store, self._mask, k)

    def similarity(self, inputs: Any, other: Any, target: Target = None) -> Tensor:
        """`u_h(x)·u_h(z)` for each row `x` of `inputs` and the same, or only, row `z` of `other`.

        It is differentiable by both, so any Captum method can explain it. `target` is the head,
        by default the largest output for `x`.
        """
        differentiable = torch.is_grad_enabled()
        with self._session():
            self._prepare()
            values = []
            with torch.set_grad_enabled(differentiable):
                for batch, heads, partner in paired(self._term, inputs, other, target):
                    values.append((self._term.head(batch, heads) * partner).sum(1))
                return torch.cat(values)

    def substituted(self) -> AbstractContextManager[None]:
        """A context in which the model runs with the posterior mean as `layer`'s output."""
        return substituted(self._ready()._network, self.predict)

    def joint_loss(self) -> JointLoss:
        """A loss that draws the module towards the processes as they are now; see `JointLoss`."""
        return JointLoss(self._ready()._term)

    @property
    def history(self) -> Tensor:
        """A row for each check in training: the step, and the mean held-out correlation."""
        return self._ready()._term.state["history"].clone()

    @property
    def constant_heads(self) -> Tensor:
        """The heads whose value is the same for every inducing point."""
        return (~varying(self._ready()._state["range"])).nonzero()[:, 0]

    def __repr__(self) -> str:
        mapping = (
            self.mapping if isinstance(self.mapping, str | None) else type(self.mapping).__name__
        )
        return (
            f"GPEX(layer={self._layer!r}, mapping={mapping!r}, dim={self.dim}, "
            f"noise={self.noise:g}, inducing={len(self._points())})"
        )

    def _ready(self) -> Self:
        """Fits if that is still to do, and refuses a model that has changed since."""
        with self._session():
            self._prepare()
        return self

    def _points(self) -> Tensor:
        return torch.arange(len(self._train)) if self.inducing is None else self.inducing

    def _new_kernel(self, fitted_on: str | None) -> LearnedKernel:
        return LearnedKernel(self._layer, self.mapping, self.dim, self.noise, fitted_on=fitted_on)

    def _bind(self) -> list[Kernel]:
        self.kernel = self._new_kernel(self._network.fingerprint())
        self._term: LearnedKernel = self.kernel.whitened().bind(self._context)[0]  # type: ignore[assignment]
        self._term.learn = partial(learn, self._term, self._points(), self.training)
        self._mask = torch.zeros(len(self._train), dtype=torch.bool).index_fill(
            0, self._points(), 1
        )
        self._pipeline = Pipeline(self._context)
        return [self._term]

    def _importance(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        values = rows(at_least_single(outputs))
        if (bounds := self._term.state.get("mapping.bounds")) is not None:
            values = values.clamp(*bounds.to(values))  # a gross outlier would tilt every prediction
        return values * self._mask[batch.indices, None].to(outputs.device)

    def _fit(self) -> State:
        """Conditions on the inducing points, in the pass that also keeps their features."""
        dim, device = self._term.sample.shapes["heads"][1], self._network.device
        posterior = LowRankPosterior.empty(self._term.heads, dim, self.noise, device)
        posterior = LowRankPosterior(posterior.outer, posterior.moment, self.noise)
        top = torch.full_like(posterior.moment[:, :1].T, -torch.inf).repeat(2, 1)
        for indices, (features,) in self._store:
            kept, factor = self._mask[indices], features.factors["heads"]
            v = (wide(factor.v) * features.scale[:, None])[kept]  # type: ignore[attr-defined]
            posterior = posterior.add(factor.u[kept], v.to(factor.u))  # type: ignore[attr-defined]
            top = torch.cat([top[None], torch.stack([-v, v], 1)]).amax(0)
        sums = {name: self._train.total(getattr(posterior, name)) for name in ("outer", "moment")}
        self._term.condition(sums)
        low, high = self._train.gather(top[None]).amax(0)
        return {"range": torch.stack([-low, high])}

    def _posterior(self, batch: Batch) -> Prediction:
        return self._term.posterior.predict(self._term.run(batch)[1])

    def _predict(self, batch: Batch) -> Tensor:
        return self._posterior(batch).mean

    def _compared(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        outputs, u = self._term.run(batch)
        mean = self._term.posterior.predict(u).mean
        if self._layer is None:
            return rows(outputs), mean, outputs, mean.view(outputs.shape)
        if not self._pipeline.listens:
            return rows(outputs), mean, None, None
        return rows(outputs), mean, self._pipeline(batch), self._pipeline(batch, mean)

    def _test_descent(self, term: Kernel, batch: Batch, outputs: Tensor) -> Tensor:
        if self._layer is None:
            return super()._test_descent(term, batch, outputs)
        return self._pipeline.descent(batch, at_least_single(outputs))

    @classmethod
    def _rebuild(
        cls, model: nn.Module, data: Dataset | DataLoader, settings: dict[str, Any], **options: Any
    ) -> Self:
        kernel = options.pop("kernel")
        own = {name: getattr(kernel, name) for name in ("layer", "mapping", "dim", "noise")}
        return cls(model, data, **own, **settings, **options)

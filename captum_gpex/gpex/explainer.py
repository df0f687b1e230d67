"""GPEX: a Gaussian process for each output of a module, with a kernel learned to match it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..engine import Engine, Importance, Queries, Site, Target, Targets, Term, TopK
from ..errors import InputError
from ..explainers.machine import KernelMachine
from ..posterior import Prediction, SharedPosterior
from ..problem import Batch, Layer, Network, Problem, TrainSet, integer, positive
from ..tensors import at_least_single, rows
from .default_mapping import DIM, Sample
from .joint import JointLoss
from .kernel import LearnedKernel
from .learning import inducing_points, learn
from .neighbors import nearest, paired
from .next_token import NextToken
from .pipeline import substituted
from .training import Training, mean_correlation, varying
from .vectors import Observations, spans


@dataclass(frozen=True, eq=False)
class Observed(Importance):
    """The explained outputs of the `inducing` examples, by index or all, and zero for the rest.

    `alpha` only marks those. Their outputs stay with their vectors, and are read head by head.
    """

    is_mean = False
    inducing: Tensor | None

    def alpha(self, at: Site) -> Tensor:
        return self.marks(at.batch.indices)

    def slope(self, at: Site) -> Tensor:
        kernel: Any = at.term.kernel
        _require_all_outputs(kernel.network, "A query's loss")
        if kernel.layer is None:
            return at.slope()
        return kernel.pipeline.descent(at.batch, at_least_single(at.outputs))

    def own(self, at: Site) -> tuple[Tensor, Tensor]:
        return (both := self.slope(at) / len(at.problem.train) ** 0.5), both

    def by_position(self, train: TrainSet) -> Tensor | None:
        return None if self.inducing is None else self.marks(train.rows)

    def marks(self, indices: Tensor) -> Tensor:
        """Which of these examples are inducing ones."""
        return indices >= 0 if self.inducing is None else torch.isin(indices, self.inducing)


class GPEX(KernelMachine):
    """Gaussian processes whose posterior means match a module's outputs, one for each output.

    Head `h` has the kernel `u_h(x)·u_h(z)` for a learned unit vector `u_h`, and is conditioned on
    the module's own outputs `v` for the training set. With `A = UᵀU + noise·I`,

        attribute(x, h)[i] = u_h(x)ᵀ A⁻¹ u_h(x_i) · v_ih

    These scores sum to the posterior mean. Where an output lies far from zero, its mean is the
    prior's: it is taken from `v`, and shared evenly among the scores. The paper's explanation is
    `neighbors`, which ranks the inducing points by `u_h(x)·u_h(x_i)`.

    The heads of a language model are the logits of the token that follows each text.

    Args:
        layer: The submodule to explain, by name or as a module; by default the whole model. Each
            entry of its output is a head.
        mapping: What computes `u`. By default a closed form of the model's own features, which
            takes one pass. For the paper's procedure, a torchvision classifier or its name, or any
            module that takes the model's inputs and returns (examples, heads, any), (examples,
            channels) or (examples, channels, height, width). A copy of it is trained.
        dim: The length of `u_h`: by default 64, or 20 with a `mapping`.
        noise: The variance of the observation noise. By default as much, up to 1, as shrinks no
            output visibly; with a `mapping`, 1.
        inducing: How many training examples to condition on, or which; by default all. The others
            score zero and are nobody's neighbours.
        training: How a `mapping` is trained; see `Training`.
        **options: `loss_fn`, `batch_size`, `seed`, `memory_budget` and `distributed`; see
            `Explainer`, also for the other arguments.

    Attributes:
        kernel: Once fitted, the learned kernel, which other explainers can use.
    """

    kernel: LearnedKernel
    _settings = ("inducing",)

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Dataset | DataLoader,
        *,
        layer: Layer | None = None,
        mapping: nn.Module | str | None = None,
        dim: int | None = None,
        noise: float | None = None,
        inducing: int | Sequence[int] | Tensor | None = None,
        training: Training | None = None,
        **options: Any,
    ) -> None:
        dim = (DIM if mapping is None else 20) if dim is None else dim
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
        self.layer = None if layer is None else Network(model, live=True).name(layer) or None
        self.mapping, self.dim = mapping, int(dim)
        self._noise = None if noise is None else positive("noise", noise)
        super().__init__(model, train_dataset, self._new_kernel(), **options)
        self.inducing = inducing_points(inducing, TrainSet(train_dataset), self.seed)

    def posterior(self, inputs: Any) -> Prediction:
        """The posterior `(mean, variance)`, each (queries, heads), for inputs as in `attribute`.

        The variance is that of the function, without the noise. It is never negative, and grows
        where the model's features are unlike those of the training set.
        """
        with self._session() as problem:
            queries, engine = Queries(problem, inputs, labelled=False), self._fitted(problem)
            return Prediction(*map(torch.cat, zip(*map(self._posterior, engine.batches(queries)))))

    def similarity(self, inputs: Any, other: Any, target: Target = None) -> Tensor:
        """The cosine of `u_h(x)` and `u_h(z)`, for each row `x` and the same, or only, row `z`.

        It is differentiable by both, so any Captum method can explain it. `target` is the head,
        by default the largest output for `x`.
        """
        differentiable = torch.is_grad_enabled()
        with self._session() as problem:
            pairs = paired(self._fitted(problem), inputs, other, target)
            with torch.set_grad_enabled(differentiable):
                own = self._learned.differentiable
                return torch.cat([(own(b).directions(heads) * u).sum(1) for b, heads, u in pairs])

    def substituted(self) -> AbstractContextManager[None]:
        """A context in which the model runs with the posterior mean as `layer`'s output."""
        _require_all_outputs(self._ready().network, "Substitution")
        return substituted(self.model, self.layer or "", self.predict)

    def joint_loss(self) -> JointLoss:
        """A loss that draws the module towards the processes as they are now; see `JointLoss`."""
        return JointLoss(self._ready())

    @property
    def noise(self) -> float | None:
        """As given, or once fitted as chosen."""
        return self._noise if self._engine is None else self._learned.posterior.noise

    @property
    def history(self) -> Tensor:
        """A row for each check in training: the step, and the mean held-out correlation.

        The default mapping takes no step. Its one check is on a few training examples.
        """
        if "history" in (kernel := self._ready()).state:
            return kernel.state["history"].clone()
        found = self.fidelity(kernel.context.probe.sample)
        return torch.tensor([[0, mean_correlation(found.outputs, found.predictions)]]).double()

    @property
    def constant_heads(self) -> Tensor:
        """The heads whose value is the same for every inducing point."""
        return (~varying(self._ready().state["range"])).nonzero()[:, 0]

    def __repr__(self) -> str:
        mapping = (
            self.mapping if isinstance(self.mapping, str | None) else type(self.mapping).__name__
        )
        points = TrainSet(self.train_dataset) if self.inducing is None else self.inducing
        return (
            f"GPEX(layer={self.layer!r}, mapping={mapping!r}, dim={self.dim}, "
            f"noise={self.noise and float(f'{self.noise:g}')}, inducing={len(points)})"
        )

    @property
    def _learned(self) -> LearnedKernel:
        return self._engine.terms[0].kernel  # type: ignore[union-attr,return-value]

    def _ready(self) -> LearnedKernel:
        """Fits if that is still to do, and refuses a model that has changed since."""
        with self._session() as problem:
            self._fitted(problem)
            return self._learned

    def _heads(self, inputs: Any, target: Target) -> list[int]:
        """The head that `target` names for each query."""
        with self._session() as problem:
            queries = Queries(problem, inputs, labelled=False)
            batches = self._fitted(problem).batches(queries)
            wanted = Targets(problem.network, target, queries.count)
            return torch.cat([wanted.positions(b, problem.network(b)) for b in batches]).tolist()

    def _new_kernel(self) -> LearnedKernel:
        return LearnedKernel(self.layer, self.mapping, self.dim, self._noise)

    def _pose(self, layer: Layer | None = None, **fields: Any) -> Problem:
        if self.layer is None and not self._format_1 and NextToken.suits(self.model):
            return super()._pose("", network=NextToken)
        return super()._pose(self.layer)

    def _build(self, problem: Problem) -> Engine:
        """Learns the mapping, then conditions it in the pass that also keeps the features."""
        importance, train, self.kernel = Observed(self.inducing), problem.train, self._new_kernel()
        if not (marked := importance.marks(train.rows)).any():
            raise InputError("The loader's sampler gives none of `inducing`; choose some it gives.")
        kernel: Any = self.kernel.whitened().bind(problem)
        state, sample = learn(kernel, marked.nonzero()[:, 0], self.training)
        kernel.prior = True
        kernel.restore(state)
        return self._conditioned(problem, kernel, marked, sample)

    def _updated(self, old: Engine, new: Engine, places: Tensor) -> Engine:
        """The mapping stays, and the posterior is that of the new examples."""
        marked = Observed(self.inducing).marks(old.train.rows)[places]
        if self.inducing is not None:
            self.inducing = new.train.rows[marked := marked & (places >= 0)]
        if not marked.any():
            raise InputError("The new set has none of `inducing`; pass a copy that keeps some.")
        self.kernel = self._new_kernel()
        kernel: Any = self.kernel.whitened().bind(new.problem)
        kernel.prior = self._learned.prior
        kernel.restore(self._learned.state)
        return self._conditioned(new.problem, kernel, marked)

    def _conditioned(
        self, problem: Problem, kernel: Any, marked: Tensor, sample: Sample | None = None
    ) -> Engine:
        engine, train = Engine(problem, [Term(kernel, Observed(self.inducing))]), problem.train
        parts = (part.split(engine.train.batch_size) for part in sample or ())
        engine.store.keep(
            (positions, [kernel.observed(kernel.map.vectors(*reading), marked[positions])])
            for positions, *reading in zip(*parts)
        )
        sums: Any = None
        top = torch.full((2, kernel.heads), -torch.inf, device=problem.network.device)
        for positions, (features,) in engine.store:
            points: Any = features.factors["heads"]
            if sums is None:
                own, shared = points.vectors.own(slice(1)), points.vectors.shared
                sums = SharedPosterior.zeros(kernel.heads, own.shape[2], shared.shape[1], own)
            if (kept := marked[positions]).any():
                top = _add(sums, top, points if kept.all() else points[kept])
        kernel.condition({name: train.total(value) for name, value in sums.items()})
        low, high = train.gather(top[None]).amax(0)
        kernel.state.update(range=torch.stack([-low, high]), count=marked.sum())
        return engine

    def _neighbors(self, engine: Engine, queries: Queries, targets: Targets, k: int) -> TopK:
        marked = Observed(self.inducing).marks(engine.train.rows)
        return nearest(engine, queries, targets, marked, min(k, int(marked.sum())))

    def _posterior(self, batch: Batch) -> Prediction:
        return self._learned.predict(self._learned.run(batch)[1])

    def _predict(self, engine: Engine, batch: Batch) -> Tensor:
        return self._posterior(batch).mean

    def _compared(
        self, engine: Engine, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        outputs, vectors = self._learned.run(batch)
        mean = self._learned.predict(vectors).mean
        if engine.problem.network.next_only:
            return rows(outputs), mean, rows(outputs), mean
        if self.layer is None:
            return rows(outputs), mean, outputs, mean.view(outputs.shape)
        if not (pipeline := self._learned.pipeline).listens:
            return rows(outputs), mean, None, None
        return rows(outputs), mean, pipeline(batch), pipeline(batch, mean)

    @classmethod
    def _blank(
        cls, model: nn.Module, data: Any, kernel: Any, settings: dict[str, Any], **options: Any
    ) -> Self:
        saved = kernel.kernels[0].kernels[0]
        own = {name: getattr(saved, name) for name in ("layer", "mapping", "dim", "noise")}
        explainer = cls(model, data, **own, **settings, **options)
        explainer.kernel.state = saved.state
        return explainer


def _add(sums: dict[str, Tensor], top: Tensor, points: Observations) -> Tensor:
    """Adds inducing points to the sums. Returns the greatest `−v` and `v` so far."""
    vectors, greatest = points.vectors, []
    for heads in spans(points.shape[0], len(points) * (vectors.own(slice(1)).shape[2] + 1)):
        v = points.weights(heads)
        SharedPosterior.add(sums, heads, vectors.own(heads), vectors.shared, v)
        greatest.append(torch.stack([-v.amin(0), v.amax(0)]))
    return top.maximum(torch.cat(greatest, 1))


def _require_all_outputs(network: Network, what: str) -> None:
    if network.next_only:
        raise InputError(
            f"{what} needs every position, and GPEX explains a language model's next token alone. "
            "Use `attribute` or `neighbors`, or for whole answers `recommended`."
        )

"""Gets dense, signed scores from ours, from Captum's classes and from plain tensors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from captum.influence import DataInfluence, SimilarityInfluence
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from ..errors import InputError
from ..explainers.base import Explainer
from ..problem import Network, Objective, device_of, isolated, seeded_globally
from ..tensors import at_least_single, require_finite, rows, seeded
from ._measure import Measure

_FAR = 100.0  # times the outputs' size: a label so far off that the loss's slope is constant


def measured_scores(name: str, source: Any, measure: Measure) -> Any:
    """Scores that are positive where a training example raises the measured quantity."""
    if not isinstance(source, DataInfluence):
        return source
    _check(name, source, "influence")
    queries = measure.queries
    # `attribute` is by the outputs, unless a layer is explained.
    ours = isinstance(source, Explainer) and not getattr(source, "layer", None)
    loss_fn = getattr(source, "test_loss_fn", None) or getattr(source, "loss_fn", None)
    if measure.by_class and not (ours and loss_fn):  # cross-entropy falls as the margin rises
        return ask(name, source, "influence", measure.inputs)
    with isolated(device_of(source.model)):
        outputs = Network(source.model)(queries)
    slopes = measure.slopes(outputs)
    if not ours:
        if measure.labels.shape != slopes.shape:
            raise InputError(
                f"{name!r} scores only the loss, which class labels cannot aim at one output. "
                "Measure the margin, or pass a tensor of scores for that output."
            )
        # Captum scores the loss, which falls as an output rises only below the label. So set the
        # label far above this output, and at the other outputs.
        far = rows(outputs) + _FAR * (measure.scale + outputs.abs().max()) * slopes.abs().to(
            outputs
        )
        labelled = *queries.inputs, far.reshape(queries.require_labels().shape)
        scores = dense(name, ask(name, source, "influence", labelled), (len(queries), None))
        return scores * slopes.sum(1, keepdim=True).to(scores)
    if measure.by_class and _follows(loss_fn, outputs, queries.require_labels(), slopes):
        return ask(name, source, "influence", measure.inputs)
    return sum(
        slopes[:, [c]] * source.attribute(queries.kwargs or queries.inputs, target=c).cpu()
        for c in slopes.any(0).nonzero()[:, 0].tolist()
    )


def _follows(loss_fn: Any, outputs: Tensor, labels: Tensor, slopes: Tensor) -> bool:
    """Whether the loss falls along the measure. With label smoothing, say, it does not."""
    with torch.inference_mode(False):
        descent = -rows(Objective(loss_fn, outputs, labels).gradient(outputs, labels)).cpu()
    return bool((torch.cosine_similarity(descent, slopes, eps=1e-300) > 1 - 1e-6).all())


def ask(name: str, source: Any, method: str, *args: Any) -> Any:
    """Calls an explainer's method. Anything else is returned as it is."""
    if not isinstance(source, DataInfluence):
        return source
    _check(name, source, method)
    with seeded_globally(0), _weights_kept(source):
        return getattr(source, method)(*args)


def _check(name: str, source: DataInfluence, method: str) -> None:
    if isinstance(source, SimilarityInfluence) or not hasattr(source, method):
        raise InputError(
            f"{name!r} is a {type(source).__name__}, which gives no signed score for every "
            f"training example from `{method}`. Leave it out, or pass a tensor of scores."
        )
    if isinstance(getattr(getattr(source, "train_dataloader", None), "sampler", 0), RandomSampler):
        raise InputError(
            f"{name!r} reads a shuffling loader, so its scores are in a random order; expected the "
            "order of the training set. Build it with the data set, or with shuffle=False."
        )


def dense(name: str, scores: Any, *shapes: tuple[int | None, ...]) -> Tensor:
    """Finite scores on the CPU, in one of these shapes. None stands for any length."""
    if isinstance(scores, np.ndarray):
        scores = torch.from_numpy(scores.copy())
    found = tuple(scores.shape) if isinstance(scores, Tensor) else None
    if found is None or scores.layout != torch.strided or not any(_fits(found, s) for s in shapes):
        expected = str(shapes[0]).replace("None", "training examples")
        raise InputError(
            f"{name!r} gave a {type(scores).__name__}{f' of shape {found}' if found else ''}; "
            f"expected a dense tensor of shape {expected}. Pass an explainer built on this "
            "training set, or its scores for all of it, without `k`."
        )
    scores = at_least_single(scores.detach().cpu())
    escaped = repr(name).replace("{", "{{").replace("}", "}}")
    return require_finite(scores, torch.arange(len(scores)), f"row {{}} of the scores of {escaped}")


def ranking(name: str, scores: Tensor) -> Tensor:
    """Positions by rising score. Ties fall at random, as data sets are often sorted by class."""
    if (scores == scores[..., :1]).all(-1).any():
        warnings.warn(
            f"{name!r} gives all training examples the same score, for one query at least, so "
            "their order is random. In float32 a confident prediction has no gradient.",
            stacklevel=3,
        )
    shuffle = torch.randperm(scores.shape[-1], generator=seeded(0))
    return shuffle[scores[..., shuffle].argsort(dim=-1, stable=True)]


def _fits(found: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    return len(found) == len(shape) and all(b in (a, None) for a, b in zip(found, shape))


@contextmanager
def _weights_kept(explainer: Any) -> Iterator[None]:
    """Captum's classes leave a checkpoint in the model, and run it in whatever mode it is in."""
    model = getattr(explainer, "model", None)
    if isinstance(explainer, Explainer) or not isinstance(model, nn.Module):
        yield
        return
    copies = [(tensor, tensor.data.clone()) for tensor in (*model.parameters(), *model.buffers())]
    modes = [(module, module.training) for module in model.modules()]
    try:
        with isolated(device_of(model.eval())), torch.enable_grad():
            yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode
        for tensor, values in copies:
            tensor.data.copy_(values)

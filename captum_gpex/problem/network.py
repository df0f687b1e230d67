"""Runs the user's model on a batch, at its own weights or at a checkpoint's."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..tensors import require_finite
from .batch import Batch, map_tensors
from .isolation import as_called
from .plain import PlainNorms, unfuse
from .readout import Readout, output_tensor
from .twin import Twin

type Layer = str | nn.Module
type Weights = Mapping[str, Tensor]
type Mode = Callable[[int], AbstractContextManager]  # entered for a pass over that many examples

_FOUND = ("overwrites", "channels_last", "leaks", "_ndim", "readout", "keyword", "feeds", "decodes")
UNKNOWN_FORM = (
    "The model's own loss is no known function of its outputs, and this method needs one. Pass it "
    'as `loss_fn`, or use TargetDerivative with the kernel "ntk" or "influence".'
)


class Network:
    """A model as a function from a batch to a tensor with one row per example.

    It runs a `Twin` in evaluation mode, so nothing that it does shows in the user's model.

    Args:
        model: The user's model. `torch.compile` and data-parallel wrappers are looked through.
        layer: A submodule whose output stands for the model's.
        weights: Other values for some parameters and buffers.
        live: Run the model itself, in whatever mode it is in: for training it.
        singles: Copies in float32 that stand for the model's tensors, by `id`. By default those of
            `in_single_precision`.

    Attributes:
        model: The twin.
        weights: The twin's tensors that have other values than the model's.
        overwrites: Whether a pass may work on its inputs in place.
        channels_last: Whether images are run in that layout.
        leaks: Whether a pass may reach the user's own tensors, as through a global variable.
        readout: What the outputs hold of the model's result, if not just its prediction.
        offset: Is subtracted from each example's flat outputs.
        keyword: The name under which the model takes labels.
        feeds: Whether every pass gives it the labels.
        decodes: Whether it makes a decoder's input of labels that are tokens.
        next_only: Whether the outputs are a language model's at the last real token alone.
    """

    overwrites, channels_last, leaks, _ndim = True, False, True, 0
    readout: Any = None
    offset: Tensor | None = None
    keyword, feeds, next_only = "labels", False, False

    def __init__(
        self,
        model: nn.Module,
        layer: Layer | None = None,
        weights: Weights | None = None,
        live: bool = False,
        singles: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.given, self.model = model, unwrap(model)
        self.weights: Weights = {}
        if live:
            self.leaks = False
        else:
            self.singles = in_single_precision(model) if singles is None else singles
            own, values = state_of(model) if weights else {}, dict(self.singles)
            for name, value in (weights or {}).items():
                values[id(own[name])] = value.to(values.get(id(own[name]), own[name]))
            self.twin = Twin(self.model, values)
            self.model = self.twin.model
            _evaluate(self.model)
            own = state_of(self.model) if weights else {}
            self.weights = {name: own[name].detach() for name in weights or ()}
        self.layer = None if layer is None else self.name(layer)
        self.base = getattr(self.model, "get_base_model", lambda: self.model)()  # inside PEFT's
        self.config = getattr(self.base, "config", None)
        self.decodes = getattr(self.config, "is_encoder_decoder", False) is True
        self.generates = getattr(self.base, "can_generate", bool)()
        self.named = dict(self.model.named_parameters())
        self.trainable = [name for name, p in self.named.items() if p.requires_grad]
        floating = [p for p in self.named.values() if p.is_floating_point()]
        self.device = floating[0].device if floating else torch.device("cpu")
        self.dtype = floating[0].dtype if floating else torch.get_default_dtype()

    def __call__(self, batch: Batch) -> Tensor:
        """The outputs, (examples, ...), checked to be finite."""
        with torch.no_grad():
            return self.checked(self.forward(batch), batch)

    def at(self, weights: Weights) -> Network:
        """The same model at other values of these parameters and buffers."""
        other = type(self)(self.given, self.layer, weights, singles=self.singles)
        for name in _FOUND:
            setattr(other, name, getattr(self, name))
        return other

    @contextmanager
    def tracking(self, names: Collection[str]) -> Iterator[None]:
        """Gradients on, and by these parameters alone."""
        with ExitStack() as stack, torch.enable_grad():
            for name, parameter in self.named.items():
                if parameter.requires_grad != (name in names):
                    stack.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(name in names)
            yield

    def place(self, batch: Batch, copy: bool = True) -> Batch:
        """The batch on the model's device and in its precision; as a copy, safe to overwrite."""

        def move(tensor: Tensor) -> Tensor:
            dtype = self.dtype if tensor.is_floating_point() else None
            anew, ahead = copy or tensor.is_inference(), self.device.type == "cuda"
            return tensor.detach().to(self.device, dtype, copy=anew, non_blocking=ahead)

        return batch.map(move)

    def forward(self, batch: Batch, place: bool = True, mode: Mode | None = None) -> Tensor:
        """One pass in whatever gradient mode is in force."""
        batch = self.place(batch, self.overwrites) if place else batch
        outputs = None
        if place and self.channels_last:
            try:
                outputs = self._outputs(batch.map(_channels_last), mode).contiguous()
            except RuntimeError:  # a `view` after a convolution; any other fault comes up again
                self.channels_last = False
        outputs = self._outputs(batch, mode) if outputs is None else outputs
        if len(batch) == 1 and (outputs.ndim < self._ndim or outputs.shape[:1] != (1,)):
            outputs = outputs[None]  # the model squeezed the batch axis away
        if len(batch) and outputs.shape[:1] != (len(batch),):
            raise InputError(
                f"Outputs of shape {tuple(outputs.shape)} for {len(batch)} examples; expected one "
                "row per example. Check that inputs have a batch axis and as many rows as labels."
            )
        if len(batch) > 1:
            self._ndim = outputs.ndim
        return outputs if self.offset is None else outputs - self.offset.view(outputs.shape[1:])

    def checked(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The outputs without their graph, or an error that names an example that is not finite."""
        for data in batch.tensors()[:1]:  # later inputs may be masks that hold infinities
            if data.is_floating_point() and data.shape[:1] == (len(batch),):
                require_finite(data, batch.indices, f"the input of {batch.role} {{}}")
        what = f"the model's output for {batch.role} {{}}"
        return require_finite(outputs.detach(), batch.indices, what)

    def prediction(self, outputs: Tensor) -> Tensor:
        """The part of the outputs that `attribute` explains, which leads each row."""
        return outputs if self.readout is None else self.readout.prediction(outputs)

    def by_outputs(self, v: Tensor) -> Tensor:
        """Flat directions without the channels, for a kernel that is not made of gradients."""
        readout: Readout | None = self.readout
        if readout is not None and readout.opaque:
            raise InputError(UNKNOWN_FORM)
        return v if readout is None else v[:, : v.shape[1] - len(readout.channels)]

    @cached_property
    def signature(self) -> inspect.Signature:
        """That of the model's `forward`."""
        return inspect.signature(self.model.forward)

    @cached_property
    def arguments(self) -> Collection[str]:
        """Their names in the model, or the one that it adapts. "kwargs" stands for any other."""
        parameters = inspect.signature(self.base.forward).parameters.values()
        return {"kwargs" if p.kind is p.VAR_KEYWORD else p.name for p in parameters}

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the model's signature takes these arguments."""
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def module(self, layer: Layer) -> nn.Module:
        """The twin's submodule that has this name, or stands for this module."""
        return self.model.get_submodule(self.name(layer))

    def name(self, layer: Layer) -> str:
        """A submodule's name within the unwrapped model."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        for name, module in (*modules.items(), *unwrap(self.given).named_modules()):
            if module is layer or name == layer:
                return name
        if isinstance(layer, str) and layer.startswith(("module.", "_orig_mod.")):
            return self.name(layer.partition(".")[2])
        near = difflib.get_close_matches(str(layer), list(filter(None, modules)), n=5, cutoff=0.0)
        raise InputError(f"The model has no layer {layer!r}. The nearest names are {near}.")

    def parameter_names(
        self, layers: Sequence[Layer] | None = None, frozen: bool = False
    ) -> list[str]:
        """The trainable parameters of the model or of each of `layers`; all where none is."""
        name_of = {id(parameter): name for name, parameter in self.named.items()}
        names: list[str] = []
        for layer in [self.model] if layers is None else layers:
            found = [self.named[layer]] if layer in self.named else self.module(layer).parameters()
            own = [parameter for parameter in found if parameter.is_floating_point()]
            names += [name_of[id(p)] for p in [p for p in own if p.requires_grad or frozen] or own]
        if not names:
            raise InputError(f"No parameters in layers={layers!r}; choose layers that have some.")
        return list(dict.fromkeys(names))

    def _outputs(self, batch: Batch, mode: Mode | None) -> Tensor:
        with ExitStack() as modes:
            if self.leaks:
                modes.enter_context(self.twin.redirected())
            if torch.is_grad_enabled() and len(batch) == 1:
                modes.enter_context(PlainNorms())
            if mode is not None:
                modes.enter_context(mode(len(batch)))
            layer = None if self.layer is None else self.model.get_submodule(self.layer)
            calls = [] if layer is None else modes.enter_context(capture(layer))
            result = self.run(batch)
        if layer is not None:
            return only_call(calls, layer)[1]
        return output_tensor(result) if self.readout is None else self.readout(self, result, batch)

    def run(self, batch: Batch, feed: bool = False) -> Any:
        """What the model returns for a placed batch; with `feed`, given the labels too."""
        inputs, kwargs = batch.inputs, batch.keywords
        if kwargs is not batch.kwargs:  # (tokenizer output, labels), or a model of a mapping
            first = next(iter(self.signature.parameters), None)
            spread = (first in kwargs or first == "args") and self.accepts(**kwargs)
            inputs, kwargs = ((), kwargs) if spread else (inputs, {})
        if kwargs and "kwargs" not in self.arguments:
            kwargs = {key: value for key, value in kwargs.items() if key in self.arguments}
        if batch.labelled and (feed or self.feeds or self.lacks_decoder_input(batch)):
            kwargs = kwargs | self._labels(batch)
        try:
            with as_called():
                return self.model(*inputs, **kwargs)
        except TypeError as error:
            if self.accepts(*inputs, **kwargs):
                raise
            raise InputError(
                f"The batch gives {len(inputs)} positional inputs and the keywords "
                f"{list(batch.kwargs)}; the model takes {self.signature}. "
                'Expected (*features, labels), or a mapping of its keywords and "labels".'
            ) from error

    def lacks_decoder_input(self, batch: Batch) -> bool:
        """Whether the model must make it from this batch's labels."""
        labels = batch.labels
        tokens = labels is not None and labels.ndim == 2 and not labels.is_floating_point()
        return self.decodes and tokens and "decoder_input_ids" not in batch.keywords

    def _labels(self, batch: Batch) -> dict[str, Any]:
        def move(tensor: Tensor) -> Tensor:
            dtype = self.dtype if tensor.is_floating_point() else None
            return tensor.to(self.device, dtype, copy=True)

        labels = map_tensors(move, batch.parts if batch.labels is None else batch.labels)
        spans = isinstance(labels, dict) and all(key in self.arguments for key in labels)
        return labels if spans else {self.keyword: labels}


def _evaluate(twin: nn.Module) -> None:
    with suppress(NotImplementedError):  # an exported model keeps the mode it was exported in
        if any(module.training for module in twin.modules()):
            twin.train(False)
    if "_original_forward" in vars(twin):  # Accelerate's mixed precision, left from training
        vars(twin)["forward"] = vars(twin)["_original_forward"]
    unfuse(twin)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; expected a torch.nn.Module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model  # type: ignore[arg-type]


def require_whole(model: nn.Module) -> None:
    """Refuses a model whose weights are sharded, offloaded or on several devices."""
    parameters = list(model.parameters())
    homes = sorted({str(parameter.device) for parameter in parameters})
    sharded = any(type(p).__name__ in ("DTensor", "FlatParameter") for p in parameters)
    sharded |= any(type(m).__name__ == "FullyShardedDataParallel" for m in model.modules())
    if sharded or len(homes) > 1 or any(parameter.is_meta for parameter in parameters):
        raise InputError(
            f"The model's weights are {'sharded' if sharded else f'on {homes}'}; expected all of "
            "them on one device. Load it without FSDP or `device_map`. To use several GPUs, put a "
            "copy on each and pass `distributed=True`."
        )


def in_single_precision(model: nn.Module) -> dict[int, Tensor]:
    """Copies of its half-precision tensors on a CPU, where those are inexact and often slow."""
    tensors = (t for t in (*model.parameters(), *model.buffers()) if t.is_cpu)
    return {id(t): t.detach().float() for t in tensors if t.dtype in (torch.half, torch.bfloat16)}


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The unwrapped model's parameters and persistent buffers themselves, by name."""
    state = unwrap(model).state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def device_of(model: nn.Module) -> torch.device:
    """Where the model's first parameter is."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


@contextmanager
def capture(module: nn.Module) -> Iterator[list[tuple[Any, Tensor]]]:
    """Collects the positional inputs and a copy of the output of each call of `module`."""
    calls: list[tuple[Any, Tensor]] = []

    def keep(_: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((inputs, output_tensor(output).clone()))  # the next layer may work in place

    with module.register_forward_hook(keep):
        yield calls


def only_call(calls: list[tuple[Any, Tensor]], module: nn.Module) -> tuple[Any, Tensor]:
    """The call of a layer that must run exactly once."""
    if len(calls) != 1:
        raise InputError(
            f"The layer {type(module).__name__} ran {len(calls)} times in one pass; expected once. "
            "Choose a layer that the model calls once."
        )
    return calls[0]

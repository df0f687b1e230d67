"""Runs the user's model on a batch, at its own weights or at a checkpoint's."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..tensors import require_finite
from .batch import Batch
from .plain import PlainNorms, unfuse
from .twin import Twin

type Layer = str | nn.Module
type Weights = Mapping[str, Tensor]
type Mode = Callable[[int], AbstractContextManager]  # entered for a pass over that many examples


class Network:
    """A model as a function from a batch to a tensor with one row per example.

    It runs a `Twin` in evaluation mode, so nothing that it does shows in the user's model.

    Args:
        model: The user's model. `torch.compile` and data-parallel wrappers are looked through.
        layer: A submodule whose output stands for the model's.
        weights: Other values for some parameters and buffers.
        live: Run the model itself, in whatever mode it is in: for training it.

    Attributes:
        model: The twin.
        weights: The twin's tensors that have other values than the model's.
        overwrites: Whether a pass may work on its inputs in place.
        channels_last: Whether images are run in that layout.
        leaks: Whether a pass may reach the user's own tensors, as through a global variable.
    """

    overwrites, channels_last, leaks, _ndim = True, False, True, 0

    def __init__(
        self,
        model: nn.Module,
        layer: Layer | None = None,
        weights: Weights | None = None,
        live: bool = False,
    ) -> None:
        self.given, self.model = model, unwrap(model)
        self.weights: Weights = {}
        if live:
            self.leaks = False
        else:
            own = state_of(model) if weights else {}
            values = {id(own[name]): value.to(own[name]) for name, value in (weights or {}).items()}
            self.twin = Twin(self.model, values)
            self.model = self.twin.model
            _evaluate(self.model)
            own = state_of(self.model) if weights else {}
            self.weights = {name: own[name].detach() for name in weights or ()}
        self.layer = None if layer is None else self.name(layer)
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
        other = Network(self.given, self.layer, weights)
        for name in ("overwrites", "channels_last", "leaks", "_ndim"):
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
            return tensor.detach().to(self.device, dtype, copy=copy or tensor.is_inference())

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
        return outputs

    def checked(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The outputs without their graph, or an error that names an example that is not finite."""
        for data in batch.tensors()[:1]:  # later inputs may be masks that hold infinities
            if data.is_floating_point() and data.shape[:1] == (len(batch),):
                require_finite(data, batch.indices, f"the input of {batch.role} {{}}")
        what = f"the model's output for {batch.role} {{}}"
        return require_finite(outputs.detach(), batch.indices, what)

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the model's signature takes these arguments."""
        try:
            inspect.signature(self.model.forward).bind(*args, **kwargs)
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
            if self.layer is None:
                return output_tensor(self.run(batch))
            with capture(layer := self.model.get_submodule(self.layer)) as calls:
                self.run(batch)
        return only_call(calls, layer)[1]

    def run(self, batch: Batch) -> Any:
        """What the model returns for a placed batch."""
        if len(batch.inputs) == 1 and isinstance(mapping := batch.inputs[0], dict):
            first = next(iter(inspect.signature(self.model.forward).parameters), None)
            if (first in mapping or first == "args") and self.accepts(**mapping):
                batch = replace(batch, inputs=(), kwargs=mapping)  # (tokenizer output, labels)
        try:
            return self.model(*batch.inputs, **batch.kwargs)
        except TypeError as error:
            if self.accepts(*batch.inputs, **batch.kwargs):
                raise
            raise InputError(
                f"The batch gives {len(batch.inputs)} positional inputs and the keywords "
                f"{list(batch.kwargs)}; the model takes {inspect.signature(self.model.forward)}. "
                'Expected (*features, labels), or a mapping of its keywords and "labels".'
            ) from error


def _evaluate(twin: nn.Module) -> None:
    with suppress(NotImplementedError):  # an exported model keeps the mode it was exported in
        if any(module.training for module in twin.modules()):
            twin.train(False)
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


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The unwrapped model's parameters and persistent buffers themselves, by name."""
    state = unwrap(model).state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def device_of(model: nn.Module) -> torch.device:
    """Where the model's first parameter is."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def output_tensor(result: Any) -> Tensor:
    """The prediction in what a module returned: a tensor, its `logits`, or its first tensor."""
    if isinstance(result, Tensor):
        return result
    if (logits := getattr(result, "logits", None)) is not None:
        return logits
    if isinstance(result, Mapping):
        result = [result["logits"]] if "logits" in result else list(result.values())
    if isinstance(result, tuple | list):
        for item in result:
            if isinstance(item, Tensor) and (item.ndim or len(result) == 1):  # not a leading loss
                return item
    raise InputError(
        f"The model returned a {type(result).__name__}; expected a tensor, or an object, mapping "
        "or tuple with logits. Wrap the model in a module that returns the prediction."
    )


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

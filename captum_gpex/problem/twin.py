"""A private copy of a model that shares the memory of its weights."""

from __future__ import annotations

import copy
from collections import ChainMap, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TABLES = {name for name in vars(nn.Module()) if "hook" in name}
_FORWARD = {name for name in _TABLES if name.startswith("_forward")}
_CONTAINERS = (dict, OrderedDict, list)


class Twin:
    """Flags, hooks, buffers and tensors can be set on `model` without the original seeing it.

    The original's hooks run on the twin, even those that are added later. Methods and closures that
    are bound to parts of the original are bound to the twin's.

    Args:
        values: For some of the original's tensors, by `id`, what the twin holds in their place.
    """

    def __init__(self, original: nn.Module, values: Mapping[int, Tensor]) -> None:
        modules = list(original.modules())
        self._pairs: list[tuple[Any, Any]] = [(m, object.__new__(type(m))) for m in modules]
        self._pairs += _tensors(modules, values)
        # Closures may hold a module's lists and dicts, so these exist before any is filled.
        held = (v for m in modules for name, v in vars(m).items() if name not in _TABLES)
        containers = {id(v): (v, type(v)()) for v in held if type(v) in _CONTAINERS}
        memo = {id(old): new for old, new in chain(self._pairs, containers.values())}
        # transformers writes the task into a model's `config` when it is first given labels.
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "problem_type")}
        memo |= {key: copy.copy(config) for key, config in configs.items()}
        for old, new in containers.values():
            if isinstance(old, list):
                new.extend(_rebound(item, memo) for item in old)
            else:
                new.update((key, _rebound(item, memo)) for key, item in old.items())
        for module in modules:
            state = vars(memo[id(module)])
            for name, value in vars(module).items():
                if name in _FORWARD:
                    hooks = {k: _hook(v, memo, original) for k, v in value.items()}
                    own = {k: new for k, new in hooks.items() if new is not value[k]}
                    state[name] = ChainMap(own, value)
                else:
                    state[name] = value if name in _TABLES else _rebound(value, memo)
            state.pop("_compiled_call_impl", None)
            if "_orig_mod" in module._modules:
                state["forward"] = state["_modules"]["_orig_mod"]
        self.model: nn.Module = memo[id(original)]

    def counterparts(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values, with the twin's modules and tensors in place of the original's."""
        return _rebound(values, {id(old): new for old, new in self._pairs})

    def redirected(self) -> Redirect:
        """In this block, and this thread, torch gets the twin's tensors for the original's."""
        return Redirect({id(old): new for old, new in self._pairs if isinstance(old, Tensor)})


class Redirect(TorchFunctionMode):
    """Replaces some tensors, by `id`, in the arguments of every call. `used` has those it met."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        super().__init__()
        self.tensors, self.used = tensors, set[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._swap(args), **{k: self._swap(v) for k, v in (kwargs or {}).items()})

    def _swap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._swap, value))
        if id(value) in self.tensors:
            self.used.add(id(value))
        return self.tensors.get(id(value), value)


def _tensors(modules: list[nn.Module], values: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor with its twin: an alias, or a copy of one that the model may write to."""
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    for module in modules:
        # An embedding with `max_norm` renormalises its rows, and `train` may merge an adapter.
        writes = vars(module).get("max_norm") or type(module).train is not nn.Module.train
        for old in chain(module._parameters.values(), module._buffers.values()):
            if old is not None and (writes or id(old) not in pairs):
                new = values.get(id(old), old).data
                if isinstance(old, nn.Parameter):
                    new = new.clone() if writes else new
                    new = Tensor._make_subclass(type(old), new, old.requires_grad)
                    vars(new).update(vars(old))
                else:
                    new = new.clone()
                pairs[id(old)] = old, new
    return list(pairs.values())


def _hook(hook: Any, memo: dict[int, Any], original: nn.Module) -> Any:
    """A hook from outside the model keeps the model that it names: it may hand it to others."""
    outside = isinstance(hook, FunctionType) and "self" not in hook.__code__.co_freevars
    return _rebound(hook, memo | {id(original): original} if outside else memo)


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """The value with its references looked up in `memo`; the very same one if it has none."""
    if id(value) in memo:
        return memo[id(value)]
    kind = type(value)
    if kind in (*_CONTAINERS, tuple):
        old = list(value.values() if isinstance(value, dict) else value)
    elif kind is MethodType:
        old = [value.__func__, value.__self__]
    elif kind is partial:
        old = [value.func, value.args, value.keywords]
    elif kind is FunctionType:
        old = [value.__defaults__, *map(_contents, value.__closure__ or ())]
    else:
        return value
    memo[id(value)] = value  # it may refer to itself
    # A container in a closure is the user's own record, unless a module holds it too.
    new = [
        memo.get(id(item), item)
        if kind is FunctionType and type(item) in _CONTAINERS
        else _rebound(item, memo)
        for item in old
    ]
    if any(a is not b for a, b in zip(old, new)):
        memo[id(value)] = _rebuilt(value, new)
    return memo[id(value)]


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, dict | list | tuple):
        return type(value)(zip(value, parts) if isinstance(value, dict) else parts)
    if isinstance(value, MethodType):
        return MethodType(*parts)
    if isinstance(value, partial):
        built: Any = partial(parts[0], *parts[1], **parts[2])
    else:
        pairs = zip(value.__closure__ or (), parts[1:])
        cells = tuple(cell if _contents(cell) is new else CellType(new) for cell, new in pairs)
        built = FunctionType(value.__code__, value.__globals__, value.__name__, parts[0], cells)
        built.__kwdefaults__ = value.__kwdefaults__
    vars(built).update(vars(value))
    return built


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # not yet assigned
        return cell.cell_contents

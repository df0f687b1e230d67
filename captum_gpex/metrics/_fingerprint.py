"""A digest of a Python value, and of all the user's code and data that it can reach.

Pickles will not do: they name an importable function without its code, and differ from one
process to the next.
"""

import copyreg
import dis
import functools
import hashlib
import importlib
import io
import os
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")),
    *(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages())),
    str(Path(__file__).parents[1]) + os.sep,
    "<frozen ",
)
_HANDLES = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
_PLAIN = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))


def fingerprint(value: Any) -> str:
    """A digest that changes with code, defaults, closures, globals, attributes and imports.

    Installed libraries count by their version and source file alone.
    """
    try:
        return _Walk().digest(value).hex()[:32]
    except Exception as error:  # whatever an object's own pickling raises
        raise InputError(
            f"Cannot tell whether the results in cache_dir are still valid: {error}. Keep such "
            "objects out of the function's reach, or pass a `cache_key` that you change whenever "
            "the training changes."
        ) from error


class _Walk:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, bytes]] = {}  # holds the value, so its id is not reused

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) in (bytes, bytearray, memoryview):
            return hashlib.sha256(value).digest()
        if id(value) not in self.seen:
            self.seen[id(value)] = value, f"cycle {type(value).__name__}".encode()
            total = hashlib.sha256(type(value).__name__.encode())
            for part in self.parts(value):
                total.update(self.digest(part))
            self.seen[id(value)] = value, total.digest()
        return self.seen[id(value)][1]

    def parts(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return value
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if type(value) in (set, frozenset):
            return sorted(map(self.digest, value))
        match value:
            case Tensor():
                dense = value.detach().cpu().to_dense().resolve_conj().flatten().contiguous()
                bits = dense.clone().view(torch.uint8).numpy().data if dense.numel() else b""
                return str(value.dtype), tuple(value.shape), value.requires_grad, bits
            case FunctionType():
                return self.function(value)
            case CodeType():
                shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
                return (
                    value.co_code,
                    value.co_exceptiontable,
                    value.co_consts,
                    value.co_names,
                    shape,
                )
            case type():
                return self.members(value)
            case ModuleType():
                return _release(value.__name__) if _is_library(value) else _public(vars(value))
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return value.fget, value.fset
            case functools.cached_property():
                return [value.func]
            case weakref.ref():
                return [value()]
        return [] if isinstance(value, _HANDLES) else self.state(value)

    def function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        closure = [_contents(cell) for cell in function.__closure__ or ()]
        if code.co_filename.startswith(_LIBRARIES):  # it may wrap or be set up by the user's
            yield from (*_release(function.__module__), code.co_qualname, closure)
            return
        yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
        steps = list(_instructions(code))
        scope = function.__globals__
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        yield from (closure, [(name, scope[name]) for name in sorted(names) if name in scope])
        yield from _imports(steps, scope.get("__package__"))
        texts = [s.argval for s in steps if s.opname == "LOAD_CONST" and isinstance(s.argval, str)]
        yield [os.environ.get(text) for text in texts if text.isidentifier()]

    def members(self, cls: type) -> Any:
        if _is_library(sys.modules.get(cls.__module__)):
            return *_release(cls.__module__), cls.__qualname__
        special = [v for k, v in vars(cls).items() if k.startswith("__") and callable(v)]
        return cls.__name__, cls.__bases__, special, _public(vars(cls))

    def state(self, value: Any) -> Any:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a global, such as a cached function
            return reduced, type(value), getattr(value, "__wrapped__", None)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_library(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    if path := vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None):
        return path.startswith(_LIBRARIES)
    top = module.__name__.partition(".")[0]
    within = top != module.__name__ and _is_library(sys.modules.get(top))
    return within or top in sys.stdlib_module_names


@functools.cache
def _release(name: str | None) -> tuple[Any, ...]:
    top, module = (sys.modules.get(n) for n in (str(name).partition(".")[0], str(name)))
    path = Path(getattr(module, "__file__", None) or "")
    source = path.read_bytes() if path.suffix == ".py" and path.is_file() else b""
    return name, str(getattr(top, "__version__", "")), hashlib.sha256(source).digest()


def _public(members: Any) -> list[Any]:
    hidden = ("__", "_abc_")
    return [(name, value) for name, value in members.items() if not name.startswith(hidden)]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    yield from steps
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imports(steps: list[dis.Instruction], package: str | None) -> Iterator[ModuleType]:
    """The modules that the code imports when it runs."""
    for level, names, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            scope = {"__package__": package}
            try:
                yield importlib.__import__(
                    step.argval, scope, None, names.argval or (), level.argval
                )
            except ImportError:  # an optional import
                continue

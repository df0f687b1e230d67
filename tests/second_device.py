"""A pretend accelerator, so that a CPU run catches tensors on the wrong device."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

ACCELERATOR, HOST = torch.device("meta"), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "unique"}
INDEXING = {"__getitem__", "__setitem__"}
FIRST_DECIDES = {*INDEXING, "copy_", "view_as", "expand_as", "reshape_as", "grad"}


class SecondDevice(TorchFunctionMode):
    """Every tensor claims to be on the accelerator, except `on_host` and those made for the CPU.

    Mixing the two raises, by CUDA's rules. All values are real.

    Attributes:
        waits: The transfers and reads that would have made the host wait.
    """

    def __init__(self, *on_host):
        super().__init__()
        self.host, self.waits = set(), 0
        self.mark(on_host)

    def mark(self, values):
        self.host |= {StorageWeakRef(t.untyped_storage()) for t in _tensors(values)}

    def is_host(self, tensor):
        return bool(_tensors(tensor)) and StorageWeakRef(tensor.untyped_storage()) in self.host

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            host = self.is_host(args[0])
            return host if func.__self__.__name__ == "is_cpu" else HOST if host else ACCELERATOR
        if name in ("to", "cpu"):
            return self._move(*args, *[HOST] * (name == "cpu"), **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        there = [t for t in tensors if not self.is_host(t)]
        here = [t for t in tensors if self.is_host(t) and t.ndim]
        if there and name in ("numpy", "__array__"):
            raise TypeError("can't convert a tensor on the accelerator to numpy")
        first_there = bool(there) and there[0] is tensors[0]
        allowed = name in FIRST_DECIDES and (first_there or name != "__getitem__")
        if there and here and not allowed:
            raise RuntimeError(f"{name} got tensors on the accelerator and on the CPU")
        self.waits += bool(there) and name in READS
        on_host = not (first_there if name in FIRST_DECIDES else there)
        if kwargs.get("device") is not None:
            on_host, kwargs["device"] = torch.device(kwargs["device"]) == HOST, HOST
            args = [a.clone() if isinstance(a, Tensor) else a for a in args]
        result = func(*args, **kwargs)
        self.mark(result if on_host else ())
        return result

    def _move(self, tensor, *args, device=None, **kwargs):
        for given in args:
            if isinstance(given, Tensor):
                device = HOST if self.is_host(given) else ACCELERATOR
            elif isinstance(given, str | torch.device):
                device = given
        args = [HOST if isinstance(a, str | torch.device) else a for a in args]
        on_host = self.is_host(tensor) if device is None else torch.device(device) == HOST
        result = tensor.to(*args, **kwargs)
        if on_host != self.is_host(tensor):
            result, self.waits = result.clone(), self.waits + 1
        self.mark(result if on_host else ())
        return result


def _tensors(values):
    """Those with a storage, which the wrappers of `torch.vmap` lack."""
    leaves = tree_leaves(values)
    return [
        t
        for t in leaves
        if isinstance(t, Tensor)
        and torch._C._has_storage(t)
        and not torch._C._functorch.is_functorch_wrapped_tensor(t)
    ]

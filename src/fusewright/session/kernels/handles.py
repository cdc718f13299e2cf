"""Names by which a graph of PyTorch's can hold a kernel. None of this imports PyTorch."""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakValueDictionary

from fusewright.language.definition import unique_name

Handle = tuple[str, str, bool]  # a kernel's unique name, its target, and whether it is simulated

_kernels: WeakValueDictionary[str, Any] = WeakValueDictionary()
_modules = sys.modules


def new_handle(kernel: object, name: str, target: str = "auto", simulate: bool = False) -> Handle:
    unique = unique_name(name)
    _kernels[unique] = kernel
    return unique, target, simulate


def kernel_of(name: str, target: str, simulate: bool) -> Any:
    return _kernels[name].on(target, simulate=simulate)


def is_compiling() -> bool:
    """Whether `torch.compile` is following the caller's code."""
    return "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling()

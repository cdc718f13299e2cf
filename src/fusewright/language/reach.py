"""What a user's Python code can reach: its helpers, and the objects that they name."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from argparse import Namespace
from collections.abc import Hashable, Iterator
from contextlib import suppress
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

MISSING = object()

# After these, code has learnt nothing of a container's contents.
_BLIND = {"shape", "dtype", "ndim", "size", "device", "nbytes", "strides", "append", "extend"}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # all that it may use, of anything
    read: frozenset[str]  # the globals, cells and attributes whose contents it may look at


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """Those of the functions inside it too."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    texts = {each for each in code.co_consts if isinstance(each, str)}  # for `getattr`
    read = {
        load.argval
        for load, then in itertools.pairwise(steps)
        if load.opname in _LOADS and not (then.opname in _LOADS[2:] and then.argval in _BLIND)
    }
    loaded = {each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    own = loaded, {*code.co_names, *texts}, read | texts
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


def is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    libraries = "fusewright", "numpy", "torch", "cupy"
    return package not in sys.stdlib_module_names and package not in libraries


def has_users_attributes(thing: object) -> bool:
    if isinstance(thing, ModuleType | type):
        return is_users(thing.__name__ if isinstance(thing, ModuleType) else thing.__module__)
    return is_users(type(thing).__module__) or isinstance(thing, SimpleNamespace | Namespace)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def contents(cell: CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return MISSING


def slots_of(thing: object) -> Iterator[str]:
    """The attributes that its classes list in `__slots__`."""
    for kind in type(thing).__mro__:
        if "__slots__" in vars(kind):
            yield from (n for n, each in vars(kind).items() if type(each) is MemberDescriptorType)


def parts_of(thing: object) -> list[object]:
    """Where helpers and their state may be found, apart from in items and attributes."""
    if isinstance(thing, FunctionType):
        return [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType | staticmethod | classmethod):
        return [thing.__func__, getattr(thing, "__self__", None)]
    if isinstance(thing, property):
        return [thing.fget, thing.fset]
    kinds = thing.__mro__[1:] if isinstance(thing, type) else type(thing).__mro__
    return [kind for kind in kinds if is_users(kind.__module__)]


def is_buffer(thing: object) -> bool:
    """Whether it is an array of some library's, whose elements can change in place."""
    return isinstance(thing, np.ndarray | bytearray) or any(
        isinstance(thing, getattr(sys.modules.get(module), name, ()))
        for module, name in (("array", "array"), ("torch", "Tensor"), ("cupy", "ndarray"))
    )


def fingerprint(thing: Any) -> Hashable:
    """Equal for as long as a buffer or a set holds the same."""
    if isinstance(thing, set):
        return frozenset(thing)
    if hasattr(thing, "detach"):  # PyTorch's
        flat = thing.detach().cpu().reshape(-1).contiguous()
        return thing.shape, thing.dtype, flat.view(sys.modules["torch"].uint8).numpy().tobytes()
    if hasattr(thing, "dtype"):
        return thing.shape, thing.dtype, thing.tobytes()
    return bytes(thing)

"""The compiled part of a file: plans and their machine code, for the build that wrote them.

It is the compiler's plain records as JSON. An object is an entry in a list, after its parts, so
objects that were one stay one. A file can name only types that this package defines.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import pkgutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, cast

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.interning import Interned
from fusewright.frontend.inputs import InputSpec
from fusewright.kernel import ir
from fusewright.runtime.cpu import pool
from fusewright.session.executable import Executable, Snapshot
from fusewright.session.saved.blocks import Blocks, restored
from fusewright.target.chip import Chip, Family
from fusewright.target.compile import Code


@dataclass(frozen=True)
class Compiled:
    """All that a run needs besides weights, so that loading reads no model and starts no LLVM."""

    chip: Chip
    inputs: tuple[InputSpec, ...]
    snapshot: Snapshot
    thread_pool: bytes | None

    @property
    def kernels(self) -> list[ir.Kernel]:
        return [kernel for each in self.snapshot.plans.values() for kernel in each.code]

    def restore(self, executable: Executable) -> None:
        if self.thread_pool:
            pool.adopt_object(self.thread_pool)
        for each in self.snapshot.plans.values():
            each.chip = executable.compiler.target.chip
        executable.restore(self.snapshot)


_COLLECTIONS: dict[str, type] = {each.__name__: each for each in (tuple, list, set, frozenset)}
_PACKAGE = "fusewright."


class _Encoder:
    def __init__(self, blocks: Blocks) -> None:
        self.entries: list[list[Any]] = []
        self._blocks = blocks
        self._places: dict[int, tuple[int, object]] = {}  # holds the object, so its id is its own

    def encode(self, value: object) -> Any:
        """A number, a string or None is itself. All else is `[place]`."""
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._places:
            self.entries.append(self._entry(_outline(value)))
            self._places[id(value)] = len(self.entries) - 1, value
        return [self._places[id(value)][0]]

    def _entry(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, np.ndarray):
            return ["array", self._blocks.describe(value)]
        if kind is bytes:
            return ["bytes", value.decode("latin-1")]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self.encode(each) for each in value]]
        if isinstance(value, Mapping):
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if not (name := f"{kind.__module__}:{kind.__qualname__}").startswith(_PACKAGE):
            raise TypeError(f"a {kind.__qualname__} cannot be saved")
        if isinstance(value, Enum):
            return [name, value.name]
        return [name, {each: self.encode(getattr(value, each)) for each in _field_names(value)}]


def encode(compiled: Compiled, blocks: Blocks) -> bytes:
    encoder = _Encoder(blocks)
    encoder.encode(compiled)
    return zlib.compress(json.dumps(encoder.entries, separators=(",", ":")).encode())


def decode(data: Array, blocks: Sequence[Array]) -> Compiled:
    made: list[Any] = []

    def part(encoded: Any) -> Any:
        return made[encoded[0]] if type(encoded) is list else encoded

    for name, contents in json.loads(zlib.decompress(data.data)):
        if name in _COLLECTIONS:
            made.append(_COLLECTIONS[name](map(part, contents)))
        elif name == "dict":
            made.append({part(key): part(item) for key, item in contents})
        elif name == "bytes":
            made.append(contents.encode("latin-1"))
        elif name == "array":
            made.append(restored(contents, blocks))
        elif issubclass(kind := _type_named(name), Enum):
            made.append(kind[contents])
        else:
            made.append(_record(kind, {key: part(item) for key, item in contents.items()}))
    return cast(Compiled, made[-1])


@functools.cache
def _type_named(name: str) -> type:
    kind = pkgutil.resolve_name(name) if name.startswith(_PACKAGE) else None
    if not (isinstance(kind, type) and kind.__module__.startswith(_PACKAGE)):
        raise KeyError(name)
    return kind


def _field_names(record: Any) -> Iterable[str]:
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record)]
    return list(getattr(record, "_fields", None) or vars(record))


def _record(kind: type, fields: dict[str, Any]) -> Any:
    if issubclass(kind, Interned | tuple):
        return kind(*fields.values())
    record: object = object.__new__(kind)
    vars(record).update(fields)
    return record


def compiled_part(executable: Executable, inputs: Sequence[InputSpec]) -> Compiled | None:
    """None if there is no machine code to keep."""
    snapshot, target = executable.snapshot(), executable.compiler.target
    if target.simulate or not snapshot.plans:
        return None
    threads = pool.pool_object() if target.chip.family is Family.CPU else None
    return Compiled(target.chip, tuple(inputs), snapshot, threads)


def _outline(value: object) -> object:
    """What a run needs of it. A device asks only which kinds of statement a kernel uses."""
    if isinstance(value, Code):
        return replace(value, llvm_ir="")
    if not isinstance(value, ir.Kernel):
        return value
    first: dict[type, ir.Statement] = {}
    for statement in ir.walk(value.body):
        if not isinstance(statement, ir.If | ir.Loop):
            first.setdefault(type(statement), statement)
    return replace(value, body=tuple(replace(each, line="") for each in first.values()))

"""The compiled part of a file: plans and their machine code, for the build that wrote them.

It is the compiler's plain records as JSON. An object is an entry in a list, after its parts, so
objects that were one stay one. A file can name only the types of a given table.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from fusewright.core import extents, formulas, index, strides
from fusewright.core.dtypes import Array, DType
from fusewright.core.interning import Interned
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op
from fusewright.frontend import steps
from fusewright.frontend.inputs import InputSpec
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel import atom, ir
from fusewright.kernel.arguments import Collective
from fusewright.kernel.outline import outline
from fusewright.plan.arena import Arena
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.cpu import pool
from fusewright.runtime.device import CompiledPlan
from fusewright.schedule.gpu import estimates, wgmma_estimate
from fusewright.session import snapshot
from fusewright.session.coverage import Coverage
from fusewright.session.executable import Executable
from fusewright.session.history import History
from fusewright.session.patterns import Pattern
from fusewright.session.saved.blocks import Blocks, restored
from fusewright.session.snapshot import Snapshot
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
        return [kernel for each in self.snapshot.plans for kernel in each.code]

    def restore(self, executable: Executable) -> None:
        if self.thread_pool:
            pool.adopt_object(self.chip.triple, self.thread_pool)
        for each in self.snapshot.plans:
            each.chip = executable.compiler.chip
        self.snapshot.restore(executable)


_COLLECTIONS: dict[str, type] = {each.__name__: each for each in (tuple, list, set, frozenset)}


def _table(modules: Iterable[ModuleType], *others: type) -> dict[str, type]:
    """The dataclasses, named tuples and enumerations that the modules define, and `others`."""
    types = [
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__.startswith(module.__name__)
        if dataclasses.is_dataclass(each) or issubclass(each, Enum | tuple)
    ]
    return {f"{each.__module__}.{each.__qualname__}": each for each in (*types, *others)}


class _Encoder:
    def __init__(self, types: Mapping[str, type], array: Callable[[Array], Any]) -> None:
        self.entries: list[list[Any]] = []
        self._names, self._array = {each: name for name, each in types.items()}, array
        self._places: dict[int, tuple[int, object]] = {}  # holds the object, so its id is its own

    def encode(self, value: object) -> Any:
        """A number, a string or None is itself. All else is `[place]`."""
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._places:
            self.entries.append(self._entry(value))
            self._places[id(value)] = len(self.entries) - 1, value
        return [self._places[id(value)][0]]

    def _entry(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, np.ndarray):
            return ["array", self._array(value)]
        if kind is bytes:
            return ["bytes", value.decode("latin-1")]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self.encode(each) for each in value]]
        if isinstance(value, Mapping):
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if kind not in self._names:
            raise TypeError(f"a {kind.__qualname__} cannot be saved")
        if isinstance(value, Enum):
            return [self._names[kind], value.name]
        fields = {name: self.encode(getattr(value, name)) for name in _field_names(value)}
        return [self._names[kind], fields]


def decode_records(
    entries: Sequence[Sequence[Any]], types: Mapping[str, type], array: Callable[[Any], Array]
) -> Any:
    """The object of the last entry."""
    made: list[Any] = []

    def part(encoded: Any) -> Any:
        return made[encoded[0]] if type(encoded) is list else encoded

    for name, contents in entries:
        if name in _COLLECTIONS:
            made.append(_COLLECTIONS[name](map(part, contents)))
        elif name == "dict":
            made.append({part(key): part(item) for key, item in contents})
        elif name == "bytes":
            made.append(contents.encode("latin-1"))
        elif name == "array":
            made.append(array(contents))
        elif issubclass(kind := types[name], Enum):
            made.append(kind[contents])
        else:
            made.append(_record(kind, {key: part(item) for key, item in contents.items()}))
    return made[-1]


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


_TYPES = _table(
    (ir, atom, index, extents, strides, estimates, wgmma_estimate, formulas, snapshot, steps),
    *(Compiled, Pattern, CompiledPlan, Arena, Chip, Family, Code, InputSpec, DType, Op, Layout),
    *(Plan, Launch, Buffer, Role, History, Coverage, Collective),
)


def compiled_part(executable: Executable, inputs: Sequence[InputSpec]) -> Compiled | None:
    """None if there is no machine code to keep."""
    kept, target = Snapshot.of(executable), executable.compiler.target
    if target.simulate or not kept.plans:
        return None
    kept = kept.rewritten(lambda plan: replace(plan, compiled=_outlined(plan.compiled)))
    threads = pool.pool_object(target.chip.triple) if target.chip.family is Family.CPU else None
    return Compiled(target.chip, tuple(inputs), kept, threads)


def encode(compiled: Compiled, blocks: Blocks) -> bytes:
    encoder = _Encoder(_TYPES, blocks.describe)
    encoder.encode(compiled)
    return zlib.compress(json.dumps(encoder.entries, separators=(",", ":")).encode())


def decode(data: Array, blocks: Sequence[Array]) -> Compiled:
    entries = json.loads(zlib.decompress(data.data))
    compiled: Compiled = decode_records(entries, _TYPES, lambda each: restored(each, blocks))
    return compiled


def _outlined(compiled: CompiledPlan) -> CompiledPlan:
    outlines = {kernel: outline(kernel) for kernel in compiled.code}

    def outlined(launches: Sequence[Launch]) -> tuple[Launch, ...]:
        return tuple(
            replace(each, kernel=outlines[each.kernel], others=outlined(each.others))
            for each in launches
        )

    saved, plan = copy.copy(compiled), compiled.plan
    saved.plan = replace(plan, setup=outlined(plan.setup), launches=outlined(plan.launches))
    saved.code = {
        outlines[kernel]: replace(each, llvm_ir="") for kernel, each in compiled.code.items()
    }
    return saved

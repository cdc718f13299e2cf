"""Traces a user's function for one choice of chip, block, tensors and constants."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.errors import FusewrightError, KernelError
from fusewright.kernel import ir
from fusewright.kernel.arguments import TensorType, Traced, alignments, written
from fusewright.language.annotations import Formal, FormalKind
from fusewright.language.definition import Definition
from fusewright.language.indices import assume_within
from fusewright.language.memory import Array, BoundsGuard, parameter
from fusewright.language.threads import grid_dependency_wait, launch_dependents
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import MOST_COUNT, OWN_MODULES, Trace, tracing
from fusewright.language.values import RunTimeValueError, Value, spread
from fusewright.target.chip import Chip, Family
from fusewright.target.cpu.chips import MOST_THREADS

MOST_BLOCKS = MOST_COUNT
_NO_SOURCE = "the source of {} cannot be read, so its `if`, `for` and `while` are Python's own"


class _Rows(Tensor):
    """Its layout has room for any number of rows, and its edge is where they really end."""

    def __init__(self, array: Array, layout: Layout, rows: Value) -> None:
        super().__init__(array, layout)
        self._rows, self._rest = rows, tuple(mode.size for mode in layout.modes[1:])
        self.view = self._whole = self.view.windowed(0, 0, rows)

    @property
    def shape(self) -> Any:
        return (self._rows, *self._rest) if self.view is self._whole else super().shape

    @property
    def size(self) -> Any:
        return self._rows * Layout(self._rest).size if self.view is self._whole else super().size


def specialise(
    definition: Definition,
    chip: Chip,
    arguments: Sequence[Any],
    threads: int,
    grid: Sequence[int | None],
    *,
    is_guarded: bool = False,
    launched_count: int = MOST_COUNT,
) -> Traced:
    """A tensor comes as its `TensorType`. A scalar or an extent of the grid that is None is left
    to the launch. With none left, the kernel is for a plan, and waits for the launch before it.

    `launched_count` is the most blocks or dynamic rows in the launch at hand.
    """
    if chip.family is Family.CPU:
        chip = replace(chip, max_threads=MOST_THREADS)
    is_planned = None not in grid
    blocks = math.prod(n or 0 for n in grid) if is_planned else MOST_BLOCKS
    with tracing(definition.name, chip, blocks=blocks, threads=threads) as trace:
        trace.launched_count = launched_count
        guard = BoundsGuard() if is_guarded else None
        pairs = list(zip(definition.formals, arguments, strict=True))
        given = {f.name: argument for f, argument in pairs}
        for formal, argument in pairs:
            if isinstance(formal.kind, DType):
                given[formal.name] = _scalar(trace, formal.name, formal.kind, argument)
        given |= {f.name: _tensor(trace, f, a, is_planned) for f, a in pairs if f.is_tensor}
        trace.grid = [_count(trace, f"blocks{a}", n, MOST_BLOCKS).ir for a, n in enumerate(grid)]
        tensors = list(trace.parameters)
        if is_planned:
            grid_dependency_wait()
            launch_dependents()
        with at_users_line(definition, trace):
            by_place = list(given.values())
            count = definition.function.__code__.co_argcount
            by_name = {f.name: given[f.name] for f in definition.formals[count:]}
            if definition.function(*by_place[:count], **by_name) is not None:
                raise KernelError(
                    f"{definition.name} returns something; a kernel stores its results"
                )
        if guard:
            trace.parameters.append(guard.flag)
    kernel, stored = trace.kernel, written(trace.kernel)
    for tensor in tensors:
        if tensor not in stored:  # known only now, when statements already name the parameter
            object.__setattr__(tensor, "access", ir.Access.READ)
    names = [tensor.name for tensor in tensors]
    owners = [p for p in kernel.parameters if not (guard and p is guard.flag)]
    if strangers := [p.name for p in owners if p.name not in names]:
        raise KernelError(f"{definition.name} declares {strangers[0]}, which is not an argument")
    sources = tuple(names.index(each.name) for each in owners)
    needs = alignments(kernel)
    aligned = tuple(max(needs[p] for p in owners if p.name == name) for name in names)
    accesses = tuple(guard.accesses) if guard else ()
    return Traced(kernel, sources, aligned, accesses, trace.most_count)


def _scalar(trace: Trace, name: str, dtype: DType, known: Any) -> Any:
    if known is not None:
        return spread(known, dtype)
    scalar = ir.Scalar(name, DType.I32 if dtype is DType.BOOL else dtype)
    trace.scalars.append(scalar)
    return Value(trace.define(ir.Argument, ir.Type(scalar.dtype), scalar)).to(dtype)


def _count(trace: Trace, name: str, known: int | None, most: int) -> Value:
    count: Value = _scalar(trace, name, DType.I32, known)
    if known is None:
        count = assume_within(count, 0, most)
        trace.counts[count.ir] = len(trace.scalars) - 1
    return count


def _tensor(trace: Trace, formal: Formal, type_: TensorType, is_planned: bool) -> Tensor:
    array = parameter(formal.name, type_.dtype, type_.span, ir.Access.WRITE, type_.varies)
    if formal.kind is FormalKind.TENSOR:
        return Tensor(array, Layout(type_.shape or (1,), type_.strides or (0,)))
    room = type_.with_most_rows()
    known = type_.shape[0] if is_planned else None
    rows = _count(trace, f"{formal.name}_rows", known, room.shape[0])
    if guard := trace.kept.get(BoundsGuard):
        last = (rows - 1).to(DType.I64) * type_.strides[0] + type_.row_span
        guard.sizes[array.memory] = last * (rows > 0).to(DType.I64)
    return _Rows(array, Layout(room.shape, room.strides), rows)


@contextmanager
def at_users_line(definition: Definition, trace: Trace) -> Iterator[None]:
    """Whatever goes wrong in the function becomes a `KernelError` that begins with its line."""
    try:
        yield
    except Exception as failure:
        frames = reversed(list(traceback.walk_tb(failure.__traceback__)))
        own = (*OWN_MODULES, "fusewright.")
        users = ((f, n) for f, n in frames if not f.f_globals.get("__name__", "").startswith(own))
        code = definition.function.__code__
        lines = (f"{frame.f_code.co_filename}:{number}" for frame, number in users)
        line = next(lines, f"{code.co_filename}:{code.co_firstlineno}")
        message = str(failure)
        if isinstance(failure, RunTimeValueError):
            unread = trace.unread + [definition.name] * (not definition.has_source)
            message += f"; {_NO_SOURCE.format(unread[0])}" if unread else ""
        elif isinstance(failure, NameError):
            name = message.partition("'")[2].partition("'")[0]
            message = trace.lost_names.get(name, f"NameError: {message}")
        elif not isinstance(failure, FusewrightError):
            message = f"{type(failure).__name__}: {message}"
        located = message if re.match(r"[^\n`]*?:\d+: ", message) else f"{line}: {message}"
        raise KernelError(located).with_traceback(failure.__traceback__) from failure.__cause__

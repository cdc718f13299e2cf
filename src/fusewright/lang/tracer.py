"""The tracer: collects the statements that a Python function makes into a kernel."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.barriers import insert_barriers
from fusewright.target.chip import Chip

_current: ContextVar[Trace] = ContextVar("trace")


class Trace:
    """A kernel in the making. `kernel` is set when its `tracing` block ends."""

    kernel: ir.Kernel

    def __init__(self, chip: Chip, blocks: int, threads: int) -> None:
        self.chip, self.blocks, self.threads = chip, blocks, threads
        self.parameters: list[ir.Parameter] = []
        self.shared: list[ir.Shared] = []
        self.statements: list[ir.Statement] = []
        self._known: ChainMap[Hashable, ir.Value] = ChainMap()
        self._visible: dict[ir.Value, None] = {}  # in the order of their definitions

    def add(self, kind: Callable[..., ir.Statement], *fields: Any) -> None:
        self._check_visible(fields)
        self.statements.append(kind(*fields, line=source_line()))

    def _check_visible(self, fields: tuple[Any, ...]) -> None:
        for field in fields:
            if isinstance(field, ir.Value):
                if field not in self._visible:
                    raise error(
                        "this value was made in a `when`, a `loop` or a kernel that has ended: "
                        "keep it in a `Variable`"
                    )
            elif isinstance(field, ir.Transfer):
                self._check_visible((field.to, field.start))
            elif isinstance(field, tuple):
                self._check_visible(field)

    def new_value(self, type_: ir.Type) -> ir.Value:
        """A value that is visible to the end of the current body."""
        value = ir.Value(type_)
        self._visible[value] = None
        return value

    def define(self, kind: Callable[..., ir.Statement], type_: ir.Type, *fields: Any) -> ir.Value:
        result = self.new_value(type_)
        self.add(kind, result, *fields)
        return result

    def define_pure(
        self, kind: Callable[..., ir.Statement], type_: ir.Type, *fields: Any
    ) -> ir.Value:
        """Like `define`, but reuses an equal value that is still visible."""
        # -0.0 == 0.0, so literals are told apart by their text.
        key = (kind, type_, repr(fields) if kind is ir.Literal else fields)
        result = self._known.get(key)
        if result is None:
            result = self._known[key] = self.define(kind, type_, *fields)
        return result

    @contextmanager
    def nested(self) -> Iterator[list[ir.Statement]]:
        """Collects the body of an `If` or a `For`."""
        outer, visible = (self.statements, self._known), len(self._visible)
        self.statements, self._known = [], self._known.new_child()
        try:
            yield self.statements
        finally:
            self.statements, self._known = outer
            while len(self._visible) > visible:
                self._visible.popitem()


def current() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise error("this works only while a kernel is traced") from None


def source_line() -> str:
    """The innermost line outside the language's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith((__package__, "contextlib")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def error(message: str) -> KernelError:
    return KernelError(f"{source_line()}: {message}")


@contextmanager
def tracing(
    name: str, chip: Chip, *, blocks: int, threads: int, resident_blocks: int = 1
) -> Iterator[Trace]:
    """Traces the body of the `with` statement as one thread's work. Barriers are derived."""
    if not 0 < threads <= chip.max_threads or threads % chip.lanes:
        raise error(
            f"a block on {chip.name} is a multiple of {chip.lanes} threads, "
            f"up to {chip.max_threads}, not {threads}"
        )
    trace = Trace(chip, blocks, threads)
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)
    memories = tuple(trace.parameters), tuple(trace.shared)
    body = tuple(trace.statements)
    kernel = ir.Kernel(name, *memories, body, blocks, threads, chip.lanes, resident_blocks)
    if chip.shared_bytes and kernel.shared_bytes > chip.shared_bytes:
        raise error(
            f"{name} needs {kernel.shared_bytes} bytes of shared memory, "
            f"and {chip.name} has {chip.shared_bytes}"
        )
    trace.kernel = insert_barriers(kernel)

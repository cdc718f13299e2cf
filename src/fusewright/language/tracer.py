"""The tracer: collects the statements that a Python function makes into a kernel."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.widths import fits_int32
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.barriers import insert_barriers
from fusewright.kernel.roles import with_roles
from fusewright.target.chip import Chip

_current: ContextVar[Trace] = ContextVar("trace")
_T = TypeVar("_T")
MOST_COUNT = 2**31 - 1
OWN_MODULES = ("fusewright.language", "fusewright.kernel", "fusewright.core", "contextlib")


class TracedBody(list[ir.Statement]):
    """The statements of a branch or a loop, and the values that only they see."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[ir.Ssa] = []


class Scopes(ChainMap[Hashable, Any]):
    """Most of its look-ups fail, which a ChainMap is slow to find."""

    def get(self, key: Hashable, default: Any = None) -> Any:
        for scope in self.maps:
            if key in scope:
                return scope[key]
        return default


class Trace:
    """A kernel in the making. `kernel` is set when its `tracing` block ends."""

    kernel: ir.Kernel

    def __init__(self, chip: Chip, blocks: int, threads: int) -> None:
        self.chip, self.blocks, self.threads = chip, blocks, threads
        self.parameters: list[ir.Parameter] = []
        self.shared: list[ir.Shared] = []
        self.overlays: tuple[int, ...] = ()
        self.scalars: list[ir.Scalar] = []
        self.statements: list[ir.Statement] = []
        self.grid: Sequence[ir.Ssa] = ()  # the blocks along each axis, if the launch says
        self.first_block: Index | None = None  # of the range that this part of a kernel has
        self.own_blocks: Index | None = None  # how many that range has
        self.added_warps = 0  # by roles other than that of its `threads`
        self.resident_blocks, self.most_registers = 1, 0
        self.fast_math, self.derives_barriers = False, True
        self.lost_names: dict[str, str] = {}  # why control flow left a Python name unbound
        self.unread: list[str] = []  # the functions called whose source could not be rewritten
        self._outermost = self.statements
        self.definitions: dict[ir.Ssa, ir.Statement] = {}  # a counter's is its empty loop
        # What `ranges.py` cannot read from definitions.
        self.ranges: dict[ir.Ssa, tuple[int, int]] = {}
        self.counters: dict[ir.Ssa, tuple[ir.Ssa, ...]] = {}  # start, stop and step
        # The blocks and dynamic rows that a launch gives, each with its place among the scalars.
        self.counts: dict[ir.Ssa, int] = {}
        # The largest of those in this launch, and in any that the kernel is right for.
        self.launched_count = self.most_count = MOST_COUNT
        # What the language's own parts remember: to the end of the body, and of the kernel.
        self.known = Scopes()
        self.kept: dict[Hashable, Any] = {}
        self._pure = Scopes()
        self._visible: dict[ir.Ssa, None] = {}  # in the order of their definitions

    def add(self, kind: Callable[..., ir.Statement], *fields: Any) -> None:
        self._check_visible(fields)
        self.statements.append(kind(*fields, line=source_line()))

    def add_shared(self, array: ir.Shared) -> None:
        self.shared.append(array)
        needed = ir.Kernel(
            "", (), tuple(self.shared), (), 1, 1, 1, overlays=self.overlays
        ).shared_bytes
        if self.chip.shared_bytes and needed > self.chip.shared_bytes:
            raise error(
                f"with {array.name}, the kernel needs {needed} bytes of shared memory, "
                f"and {self.chip.name} has {self.chip.shared_bytes}"
            )

    def zero_at_start(self, variable: ir.Register) -> None:
        zero = ir.Literal(ir.Ssa(variable.type), (0,) * variable.type.width)
        self._outermost[:0] = zero, ir.Set(variable, zero.result)

    def scalar_for(self, extent: Index) -> ir.Scalar:
        """The argument in which each launch passes a run-time extent."""
        scalar = next((each for each in self.scalars if each.extent is extent), None)
        if scalar is None:
            dtype = DType.I32 if fits_int32(extent) else DType.I64
            self.scalars.append(scalar := ir.Scalar(f"n{len(self.scalars)}", dtype, extent))
        return scalar

    def extent_value(self, extent: Index) -> ir.Ssa:
        if not extent.terms:
            return self.define_pure(ir.Literal, ir.Type(DType.I32), (extent.constant,))
        scalar = self.scalar_for(extent)
        value = self.define_pure(ir.Argument, ir.Type(scalar.dtype), scalar)
        least, most = map(int, scalar.dtype.limits)
        self.ranges[value] = max(extent.bounds[0], least), min(extent.bounds[1], most)
        return value

    def sees(self, value: ir.Ssa) -> bool:
        return value in self._visible

    def _check_visible(self, fields: tuple[Any, ...]) -> None:
        for field in fields:
            if isinstance(field, ir.Ssa):
                if field not in self._visible:
                    raise error(
                        "this value was made in a branch, a loop or a kernel that has ended: "
                        "keep it in a `Variable`"
                    )
            elif isinstance(field, tuple):
                self._check_visible(field)
            elif type(field) is not int and isinstance(field, ir.Part):
                self._check_visible(tuple(vars(field).values()))

    def new_value(self, type_: ir.Type) -> ir.Ssa:
        """A value that is visible to the end of the current body."""
        value = ir.Ssa(type_)
        self._visible[value] = None
        return value

    def define(self, kind: Callable[..., ir.Statement], type_: ir.Type, *fields: Any) -> ir.Ssa:
        result = self.new_value(type_)
        self.add(kind, result, *fields)
        self.definitions[result] = self.statements[-1]
        return result

    def define_pure(
        self, kind: Callable[..., ir.Statement], type_: ir.Type, *fields: Any
    ) -> ir.Ssa:
        """Like `define`, but reuses an equal value that is still visible."""
        # -0.0 == 0.0, so literals are told apart by their text.
        key = kind, type_.dtype, type_.width, repr(fields) if kind is ir.Literal else fields
        result: ir.Ssa | None = self._pure.get(key)
        if result is None:
            result = self._pure[key] = self.define(kind, type_, *fields)
        return result

    @contextmanager
    def nested(self, resumed: TracedBody | None = None) -> Iterator[TracedBody]:
        """Collects the body of a branch or a loop, or adds to the end of one."""
        outer, visible = (self.statements, self._pure, self.known), len(self._visible)
        body = TracedBody() if resumed is None else resumed
        self.statements = body
        self._pure, self.known = self._pure.new_child(), self.known.new_child()
        self._visible.update(dict.fromkeys(body.values))
        try:
            yield body
        finally:
            self.statements, self._pure, self.known = outer
            body.values = [self._visible.popitem()[0] for _ in range(len(self._visible) - visible)]

    @contextmanager
    def apart(self, threads: int) -> Iterator[TracedBody]:
        """Collects a body for other threads, which have numbers of their own."""
        outer = self.threads
        with self.nested() as body:
            self.threads = threads
            number = self.define(ir.Position, ir.Type(DType.I32), ir.Coordinate.THREAD)
            self._pure[ir.Position, DType.I32, 1, (ir.Coordinate.THREAD,)] = number
            self.ranges[number] = 0, threads - 1
            try:
                yield body
            finally:
                self.threads = outer

    def inline(self, body: TracedBody) -> None:
        """Makes a body's statements unconditional."""
        self.statements += body
        self._visible.update(dict.fromkeys(body.values))


def current() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise error("this works only while a kernel is traced") from None


def source_line() -> str:
    """The innermost line outside the language's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(OWN_MODULES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def error(message: str) -> KernelError:
    return KernelError(f"{source_line()}: {message}")


def require(is_present: object, feature: str) -> None:
    if not is_present:
        raise error(f"{current().chip.name} has no {feature}")


def expect(thing: object, kind: type[_T]) -> _T:
    if not isinstance(thing, kind):
        raise error(f"expected {kind.__name__}, got {type(thing).__name__}")
    return thing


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
    trace.resident_blocks = resident_blocks
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)
    memories = tuple(trace.parameters), tuple(trace.shared)
    body = tuple(trace.statements)
    kernel = ir.Kernel(
        name,
        *memories,
        body,
        blocks,
        threads,
        chip.lanes,
        resident_blocks=trace.resident_blocks,
        scalars=tuple(trace.scalars),
        most_registers=trace.most_registers,
        overlays=trace.overlays,
    )
    if trace.added_warps:
        warps = threads // chip.lanes + trace.added_warps
        resident = max(min(trace.resident_blocks, chip.resident_warps // warps), 1)
        pool = (
            chip.registers // resident if chip.moves_registers and not trace.most_registers else 0
        )
        kernel = with_roles(kernel, pool, chip.thread_registers)
    trace.kernel = insert_barriers(kernel) if trace.derives_barriers else kernel

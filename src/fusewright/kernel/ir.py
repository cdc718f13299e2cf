"""The kernel IR: what one thread does, as typed operations in structured control flow.

A kernel runs as `blocks` blocks of `threads` threads, in warps of `lanes`. On a CPU both
`threads` and `lanes` are 1. A value is defined once, and is visible to the end of the body that
defines it; state that outlives a body is kept in a `Variable`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

from fusewright.dtypes import DType
from fusewright.kernel.atom import GroupAtom, MmaAtom, ScaledAtom, ScaleSet
from fusewright.scalar import Op


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of any `width` within one thread."""

    dtype: DType
    width: int = 1

    def __str__(self) -> str:
        return str(self.dtype) if self.width == 1 else f"{self.dtype}x{self.width}"


@dataclass(frozen=True, eq=False)
class Value:
    type: Type


@dataclass(frozen=True, eq=False)
class Variable:
    """A thread's own mutable register."""

    type: Type


class Access(Enum):
    CONSTANT = "constant"  # never changes once the program is loaded
    READ = "read"
    WRITE = "write"  # and read
    FLAG = "flag"  # any thread may store to it at any time, but all store the same value


@dataclass(frozen=True, eq=False)
class Memory:
    """A flat array of `size` elements. A bool takes a byte, which is 0 or 1."""

    name: str
    dtype: DType
    size: int


@dataclass(frozen=True, eq=False)
class Parameter(Memory):
    """Global memory, passed as a pointer: aligned to 16 bytes on a GPU, an element on a CPU."""

    access: Access


@dataclass(frozen=True, eq=False)
class TileSource(Parameter):
    """A buffer as the copy engine sees it: an array of up to five dimensions, cut into boxes.

    The kernel's argument is the engine's description of it, which the runtime makes from the
    buffer's address. Only a `TileTransfer` uses one. Dimensions are innermost first, and may
    overlap. The first stride is 1, the others are multiples of 16 bytes, and a box is one swizzle
    row wide and at most 256 long.
    """

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


SWIZZLE_ROW, SWIZZLE_UNIT, SWIZZLE_ROWS = 128, 16, 8
"""In a swizzled array, the 16-byte unit `u` of the 128-byte row `r` lies at unit `u ^ r % 8`."""


@dataclass(frozen=True, eq=False)
class Shared(Memory):
    """A block's own memory, aligned to 128 bytes. It starts uninitialised."""

    per_warp: bool  # no element is used by two warps, so a warp's barrier orders its accesses
    disjoint: bool = False  # between two barriers, no element is stored twice
    swizzled: bool = False  # aligned to 1,024 bytes. A `Load` or `Store` gives the true offset


@dataclass(frozen=True, eq=False)
class Signals(Shared):
    """Shared uint64 slots that count completed bulk copies. Only the signal operations use them."""


@dataclass(frozen=True, eq=False)
class Scalar:
    """A 32- or 64-bit number that each launch passes by value."""

    name: str
    dtype: DType


class Cache(Enum):
    DEFAULT = "default"
    STREAM = "stream"  # read once: the first to be evicted
    COHERENT = "coherent"  # past any cache that another block's stores do not reach


class CacheLevel(Enum):
    L1 = "L1"
    L2 = "L2"


class Crossing(Enum):
    """What may still move across a scheduling barrier. A chip may let less through."""

    NOTHING = "nothing"
    ARITHMETIC = "arithmetic"  # matrix instructions are not included
    MEMORY = "memory"  # loads and stores, global and shared


class AtomicOp(Enum):
    ADD = "add"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"
    XOR = "xor"
    EXCHANGE = "exchange"
    COMPARE_EXCHANGE = "compare_exchange"


class Place(Enum):
    THREAD = "thread"  # within its block
    BLOCK = "block"


@dataclass(frozen=True, eq=False)
class Statement:
    line: str = field(default="", kw_only=True)  # "file:line" of the source that traced it


Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Definition(Statement):
    result: Value


@dataclass(frozen=True, eq=False)
class Literal(Definition):
    elements: tuple[float, ...]  # one for each of the width; each is exact in the type


@dataclass(frozen=True, eq=False)
class Position(Definition):
    """The number of this thread or block, as an int32."""

    place: Place


@dataclass(frozen=True, eq=False)
class Argument(Definition):
    """The value of one of the kernel's `scalars`."""

    scalar: Scalar


@dataclass(frozen=True, eq=False)
class Compute(Definition):
    """An elementwise operation, in just its operands' type: never widened, fused or reordered.

    Operands have the result's width, except that BITCAST keeps the number of bits instead.
    A `fast` one on floats may be fused or reordered with other fast ones, or approximated.
    """

    op: Op
    operands: tuple[Value, ...]
    fast: bool = False


@dataclass(frozen=True, eq=False)
class MergeBits(Definition):
    """`(word & mask) ^ fill` on a uint32, which is one instruction on most GPUs."""

    word: Value
    mask: int
    fill: int


@dataclass(frozen=True, eq=False)
class Permute(Definition):
    """Picks elements from the concatenation of `sources`: splat, extract, join and shuffle."""

    sources: tuple[Value, ...]
    picks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Get(Definition):
    variable: Variable


@dataclass(frozen=True, eq=False)
class Set(Statement):
    variable: Variable
    value: Value


@dataclass(frozen=True, eq=False)
class Load(Definition):
    """Reads consecutive elements from a scalar `offset`, or one from each of a vector of offsets.

    Offsets count elements, and are 32- or 64-bit integers that are not negative.
    """

    memory: Memory
    offset: Value
    alignment: int  # a power of two that divides a scalar offset
    cache: Cache


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """Addresses memory as `Load` does."""

    memory: Memory
    offset: Value
    alignment: int
    value: Value
    cache: Cache = Cache.DEFAULT  # a hint, for global memory


@dataclass(frozen=True, eq=False)
class Atomic(Definition):
    """Combines the scalar `value` into one element as one step, and gives the element as it was.

    It is atomic among all threads that reach the memory, and relaxed: it orders no other access.
    Elements have 32 or 64 bits, or 16 for ADD, MIN and MAX of floats. Floats take no AND, OR or
    XOR, and may lose subnormals in ADD. COMPARE_EXCHANGE stores only if the element has the bits
    of `expected`.
    """

    op: AtomicOp
    memory: Memory
    offset: Value
    value: Value
    expected: Value | None = None
    cache: Cache = Cache.DEFAULT  # STREAM only for global memory, where `Chip.streams_atomics`


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """Hints that global memory at `offset` is read soon. The offset may be out of bounds."""

    memory: Parameter
    offset: Value
    level: CacheLevel = CacheLevel.L2


@dataclass(frozen=True, eq=False)
class SchedulingBarrier(Statement):
    """Hints that the compiler moves no instruction across it, but those of `crossing`."""

    crossing: Crossing


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """C's `printf`. Each value is a scalar: int64 for `%lld`, uint64 `%llu`, and float64 `%g`."""

    format: str
    values: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Value
    then: Body
    otherwise: Body


@dataclass(frozen=True, eq=False)
class For(Statement):
    """Counts from `start` while below `stop`. The bounds may differ between threads."""

    counter: Value
    start: Value
    stop: Value
    step: int
    unroll: int  # how many iterations to unroll; 1 forbids it
    body: Body


@dataclass(frozen=True, eq=False)
class While(Statement):
    """Runs `body` for as long as the scalar bool `going` is true, which it reads before each trip.

    The number of trips may differ between threads.
    """

    going: Variable
    body: Body


Loop = For | While


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Every thread of the block, or of the warp, waits here; it orders their memory accesses."""

    warp_only: bool


@dataclass(frozen=True, eq=False)
class LaneRead(Definition):
    """The scalar `value` of another lane. The whole warp takes part."""

    value: Value
    lane: Value


@dataclass(frozen=True, eq=False)
class LaneReduce(Definition):
    """Combines a scalar by ADD, MUL, MAX or MIN within each aligned group of `lanes` lanes.

    The whole warp takes part, `lanes` is a power of two, and a group's lanes get the same bits.
    """

    op: Op
    value: Value
    lanes: int


@dataclass(frozen=True, eq=False)
class Mma(Definition):
    """`c + a @ b.T` on fragments in the atom's layouts. The whole warp takes part."""

    atom: MmaAtom
    a: Value
    b: Value
    c: Value


@dataclass(frozen=True, eq=False)
class ScaledMma(Definition):
    """An `Mma` with scales for `a` and for `b`, each four uint8. The whole warp takes part."""

    atom: ScaledAtom
    a: Value
    b: Value
    c: Value
    scales: tuple[Value, Value]
    sets: tuple[ScaleSet, ScaleSet]


@dataclass(frozen=True, eq=False)
class Dot2(Definition):
    """`c + a[0]*b[0] + a[1]*b[1]` of 16-bit floats into a float32. Subnormals may be lost."""

    a: Value
    b: Value
    c: Value


@dataclass(frozen=True, eq=False)
class LoadMatrices(Definition):
    """A warp reads 1, 2 or 4 matrices of 8 rows of 16 bytes from shared memory.

    Lane `8*i + r` gives the aligned `offset` of row `r` of matrix `i`. From each matrix in turn,
    lane `4*r + c` gets the 4 bytes at place `c` of row `r`: of the transpose, if `transposed`,
    which takes 16-bit elements. The result is a vector of the memory's type.
    """

    memory: Shared
    offset: Value
    transposed: bool


@dataclass(frozen=True)
class SharedOperand:
    """One instruction's operand in a swizzled array. `offset` is before swizzling, and uniform.

    With `w` elements in a swizzle row, element `(mn, k)` is at `offset + mn*w + k`, or if
    `transposed`, at `offset + mn // w * panel + k*w + mn % w`. The offset lies in a row that is a
    multiple of 8, a multiple of 32 bytes into it; at its start, if `transposed`.
    """

    memory: Shared
    offset: Value
    transposed: bool = False
    panel: int = 0


@dataclass(frozen=True)
class GroupProduct:
    accumulator: Variable  # its width gives the number of columns
    a: Value | SharedOperand
    b: SharedOperand
    overwrites: bool = False  # the accumulator's old value is ignored, and need not be set


@dataclass(frozen=True, eq=False)
class GroupMma(Statement):
    """A group of warps starts a batch of products, which run in order, after earlier batches.

    Until the batch is awaited, its shared operands are being read, and only another batch may
    touch its accumulators.
    """

    atom: GroupAtom
    products: tuple[GroupProduct, ...]


@dataclass(frozen=True, eq=False)
class AwaitMma(Statement):
    """Waits until at most the latest `pending` of this warp's batches are unfinished."""

    pending: int


@dataclass(frozen=True, eq=False)
class AsyncCopy(Statement):
    """This thread starts to copy 4, 8 or 16 aligned bytes, or to write zeros unless `valid`.

    The source's offset is in bounds even then. Other threads need a barrier after the wait.
    If `in_order`, the whole warp takes part, and lane `l` writes `l` copies' length after lane 0.
    """

    transfer: Transfer
    valid: Value | None
    in_order: bool = False


@dataclass(frozen=True, eq=False)
class CommitCopies(Statement):
    """Closes a batch of this thread's `AsyncCopy`s, which may be empty."""


@dataclass(frozen=True, eq=False)
class AwaitCopies(Statement):
    """Waits until at most the latest `pending` of this thread's batches are unfinished."""

    pending: int


@dataclass(frozen=True, eq=False)
class TensorCopy(Statement):
    """A whole warp, whose lanes agree on every operand, starts to copy one box of rows.

    The transfer gives the first row. The others lie `stride` elements apart in the source, and are
    followed by a gap of `padding` in the destination. Only the first `inside` rows and columns,
    two int32, are read: the rest arrive as zeros. Lane 0 counts as the thread that copies.
    """

    transfer: Transfer
    rows: int
    stride: int
    padding: int
    inside: tuple[Value, Value]

    @property
    def columns(self) -> int:
        return self.transfer.count


@dataclass(frozen=True, eq=False)
class AwaitTensorCopies(Statement):
    """Waits until at most the latest `pending` of this warp's `TensorCopy`s are unfinished."""

    pending: int


@dataclass(frozen=True, eq=False)
class InitSignal(Statement):
    """One thread prepares a slot, and may use it at once. Others need a barrier first."""

    signals: Signals
    slot: Value


@dataclass(frozen=True)
class Transfer:
    """`count` elements. In a bulk copy, both offsets and the count are multiples of 16 bytes."""

    destination: Shared
    to: Value
    source: Parameter
    start: Value
    count: int


@dataclass(frozen=True)
class TileTransfer:
    """The box at int32 `corner`, to a swizzled array from a row that is a multiple of 8.

    Elements outside the source's extents arrive as zeros. The corner's first coordinate is a
    multiple of 16 bytes.
    """

    destination: Shared
    to: Value
    source: TileSource
    corner: tuple[Value, ...]

    @property
    def count(self) -> int:
        return math.prod(self.source.box)


@dataclass(frozen=True, eq=False)
class BulkCopy(Statement):
    """One thread starts transfers that together complete the next phase of a signal slot.

    A thread may touch their destinations only after it has awaited that phase.
    """

    signals: Signals
    slot: Value
    transfers: tuple[Transfer | TileTransfer, ...]
    cache: Cache


@dataclass(frozen=True, eq=False)
class AwaitSignal(Statement):
    """Waits for a slot's `phase`, counted from 0, which is its current phase or the one before."""

    signals: Signals
    slot: Value
    phase: Value


@dataclass(frozen=True, eq=False)
class Arrive(Definition):
    """Counts this thread in at a uint32 counter, and gives true to the last of `expected`.

    That one resets the counter to zero, and its COHERENT loads see what each arriving thread
    stored before it arrived. A barrier passes this on to other threads.
    """

    counters: Parameter
    offset: Value
    expected: int


@dataclass(frozen=True, eq=False)
class AwaitProducer(Statement):
    """Waits until the launch before this one has finished, and its stores are visible."""


@dataclass(frozen=True, eq=False)
class ReleaseConsumer(Statement):
    """The next launch may start once every block has come here or finished."""


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str  # a C identifier
    parameters: tuple[Parameter, ...]
    shared: tuple[Shared, ...]
    body: Body
    blocks: int  # a launch that is not part of a plan may have fewer
    threads: int
    lanes: int
    resident_blocks: int = 1  # how many should fit one processor at a time, which caps registers
    scalars: tuple[Scalar, ...] = ()  # passed after the parameters, each aligned to its size
    most_registers: int = 0  # a cap for each thread, or 0 for none

    @property
    def shared_offsets(self) -> dict[Shared, int]:
        """Where each shared array starts in the block's memory, in bytes."""
        offsets, end = {}, 0
        for array in sorted(self.shared, key=lambda each: not each.swizzled):
            offsets[array] = end
            end += _footprint(array)
        return offsets

    @property
    def shared_bytes(self) -> int:
        return sum(map(_footprint, self.shared))


def _footprint(array: Shared) -> int:
    unit = SWIZZLE_ROW * SWIZZLE_ROWS if array.swizzled else 128
    return -(-array.size * array.dtype.bytes // unit) * unit


def shared_operands(mma: GroupMma) -> list[SharedOperand]:
    operands = (operand for product in mma.products for operand in (product.a, product.b))
    return [operand for operand in operands if isinstance(operand, SharedOperand)]


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too, in source order."""
    for statement in body:
        yield statement
        if isinstance(statement, If):
            yield from walk(statement.then)
            yield from walk(statement.otherwise)
        elif isinstance(statement, Loop):
            yield from walk(statement.body)


Part = Transfer | TileTransfer | GroupProduct | SharedOperand


def values_in(holder: Statement | Part) -> Iterator[Value]:
    """Those that it uses or defines, apart from in its bodies."""
    for held in vars(holder).values():
        for part in held if isinstance(held, tuple) else (held,):
            if isinstance(part, Value):
                yield part
            elif isinstance(part, Part):
                yield from values_in(part)

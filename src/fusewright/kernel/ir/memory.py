"""Global and shared memory, and one thread's accesses to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.kernel.ir.values import Producer, Ssa, Statement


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
    varies: bool = field(default=False, kw_only=True)  # `size` is only the most that a run has


@dataclass(frozen=True, eq=False)
class TensorMapped(Parameter):
    """A buffer as TMA sees it: an array of up to five dimensions, cut into boxes.

    The kernel's argument is a tensor map, which the runtime makes from the buffer's address. Only
    a `TmaTransfer` uses one. Dimensions are innermost first, and may overlap. The first stride is
    1, the others are multiples of 16 bytes, and a box is at most 256 long each way. Its width is
    in `SWIZZLE_WIDTHS` if it arrives `swizzled`, and otherwise any multiple of 16 bytes.

    In im2col mode there are `windows`, one for each dimension between the first and the last. One
    is `(lower, upper, step)`: its positions go from `lower` to `upper` past the last element, by
    `step`. A box's lines are then the positions that follow its corner, through all dimensions.
    """

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    live: tuple[tuple[int, int], ...] = ()  # dimensions whose extent is the launch's nth scalar
    swizzled: bool = True
    windows: tuple[tuple[int, int, int], ...] = ()
    rounded: bool = False  # from float32 to the nearest TF32

    def extents_for(self, scalars: Sequence[float]) -> tuple[int, ...]:
        """Those of one launch. None can be 0, so a kernel must keep out of an empty tensor."""
        given = {dimension: max(int(scalars[number]), 1) for dimension, number in self.live}
        return tuple(given.get(n, extent) for n, extent in enumerate(self.extents))


SWIZZLE_ROW, SWIZZLE_UNIT, SWIZZLE_ROWS = 128, 16, 8
"""In a swizzled array, the 16-byte unit `u` of the 128-byte row `r` lies at unit `u ^ r % 8`."""

SWIZZLE_WIDTHS = SWIZZLE_ROW, 64, 32
"""Tiles may have shorter lines, of 4 or 2 units. That number then takes the place of the 8."""

LONGEST_STEP, TAP_BITS = 8, (16, 8, 5)  # of im2col's corners and taps, for one to three windows
BOX_ALIGNMENT = 128  # in bytes, of where a box that is not swizzled arrives


@dataclass(frozen=True, eq=False)
class Shared(Memory):
    """A block's own memory, aligned to 128 bytes. It starts uninitialised."""

    per_warp: bool  # no element is used by two warps, so a warp's barrier orders its accesses
    disjoint: bool = False  # between two barriers, no element is stored twice
    swizzled: bool = False  # aligned to 1,024 bytes. A `Load` or `Store` gives the true offset


@dataclass(frozen=True, eq=False)
class Mbarriers(Shared):
    """Shared uint64 slots, which no load or store may touch.

    A slot completes a phase once it has had so many `arrivals`, and the copies they announced.
    """

    arrivals: int = 1


class Cache(Enum):
    DEFAULT = "default"
    STREAM = "stream"  # read once: the first to be evicted
    COHERENT = "coherent"  # past any cache that another block's stores do not reach


class CacheLevel(Enum):
    L1 = "L1"
    L2 = "L2"


class AtomicOp(Enum):
    ADD = "add"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"
    XOR = "xor"
    EXCHANGE = "exchange"
    COMPARE_EXCHANGE = "compare_exchange"


@dataclass(frozen=True, eq=False)
class Load(Producer):
    """Reads consecutive elements from a scalar `offset`, or one from each of a vector of offsets.

    Offsets count elements, and are 32- or 64-bit integers that are not negative. Only the CPU takes
    a `mask`: where that is false an element is zero, and its offset may be anything.
    """

    memory: Memory
    offset: Ssa
    alignment: int  # a power of two that divides a scalar offset
    cache: Cache
    mask: Ssa | None = None


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """Addresses memory as `Load` does."""

    memory: Memory
    offset: Ssa
    alignment: int
    value: Ssa
    cache: Cache = Cache.DEFAULT  # a hint, for global memory
    mask: Ssa | None = None


@dataclass(frozen=True, eq=False)
class Atomic(Producer):
    """Combines the scalar `value` into one element as one step, and gives the element as it was.

    It is atomic among all threads that reach the memory, and relaxed: it orders no other access.
    Elements have 32 or 64 bits, or 16 for ADD, MIN and MAX of floats. Floats take no AND, OR or
    XOR, and may lose subnormals in ADD. COMPARE_EXCHANGE stores only if the element has the bits
    of `expected`.
    """

    op: AtomicOp
    memory: Memory
    offset: Ssa
    value: Ssa
    expected: Ssa | None = None
    cache: Cache = Cache.DEFAULT  # STREAM only for global memory, where `Chip.streams_atomics`


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """Hints that global memory at `offset` is read soon. The offset may be out of bounds."""

    memory: Parameter
    offset: Ssa
    level: CacheLevel = CacheLevel.L2


@dataclass(frozen=True, eq=False)
class Arrive(Producer):
    """Counts this thread in at a uint32 counter, and gives true to the last of `expected`.

    That one resets the counter to zero, and its COHERENT loads see what each arriving thread
    stored before it arrived. A barrier passes this on to other threads.
    """

    counters: Parameter
    offset: Ssa
    expected: int

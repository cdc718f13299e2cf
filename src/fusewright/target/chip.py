"""The facts about a chip that schedules may use."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.kernel.atom import MmaAtom, ScaledAtom, WgmmaAtom


class Family(Enum):
    CPU = "cpu"
    NVIDIA = "nvidia"
    AMD = "amd"


@dataclass(frozen=True)
class Chip:
    name: str  # "sm_90", or LLVM's name for a CPU
    family: Family
    lanes: int  # threads in a warp
    max_threads: int  # in a block
    processors: int  # SMs, CUs, or a CPU's cores
    vector_bytes: int  # one thread's widest memory access
    arithmetic_bytes: int  # one thread's widest arithmetic
    shared_bytes: int = 0  # the most that a block can have
    pooled_shared_bytes: int = 0  # that an AMD CU's or WGP's resident blocks divide
    banks: int = 32  # of shared memory, each 4 bytes wide
    # If not neighbours, the lanes whose 16-byte reads are served together: any XOR of these.
    read_together: tuple[int, ...] = ()
    chiplets: int = 1  # each has its own L2 cache, and block `b` runs on chiplet `b % chiplets`
    registers: int = 0  # of 32 bits, that an SM's resident threads share
    thread_registers: int = 0  # the most that one thread can have
    resident_warps: int = 0  # the most on one SM or CU
    execution_units: int = 4  # in an SM or CU, among which its warps are divided
    cache_bytes: int = 0  # of a core's largest cache that it does not share
    memory_bytes: int = field(default=0, compare=False)  # of a CPU that is present
    atoms: tuple[MmaAtom, ...] = ()
    group_atoms: tuple[WgmmaAtom, ...] = ()  # wgmma
    scaled_atoms: tuple[ScaledAtom, ...] = ()
    packed_dots: tuple[DType, ...] = ()  # the types whose `Dot2` is one instruction
    integer_dots: tuple[tuple[DType, DType, DType], ...] = ()  # each `IntegerDot`'s a, b and c
    buffer_accesses: bool = False  # a guarded access to global memory needs no branch
    matrix_loads: bool = False
    transposing_loads: bool = False  # from shared memory, as `ir.LoadTransposed` has them
    async_copy: bool = False  # by each thread
    async_copy_bytes: tuple[int, ...] = (4, 8, 16)  # the sizes that such a copy can have
    async_copy_in_order: bool = False  # lane `l` of a whole warp writes the `l`th run of a row
    bulk_copy: bool = False  # by TMA: runs, and boxes of a tensor map
    warp_roles: bool = False  # warps may part ways, and meet at mbarriers and named barriers
    moves_registers: bool = False  # from one warpgroup to another, by setmaxnreg
    tensor_copy: bool = False  # by AMD's TDM, which each warp instructs: padded boxes
    streams_atomics: bool = False  # an atomic can have a cache policy
    dependent_launch: bool = False  # programmatic: a kernel may start before the last has ended
    quick_subnormals: bool = False  # a multiply-add takes a subnormal factor at full speed
    features: str = ""  # as LLVM spells them
    triple: str = ""  # LLVM's name for the architecture and system

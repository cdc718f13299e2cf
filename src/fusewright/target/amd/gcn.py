"""How LLVM spells AMD's address spaces, intrinsics and operands. Products are in `products`."""

from __future__ import annotations

from enum import IntEnum

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import (
    Atomic,
    Cache,
    CacheLevel,
    Coordinate,
    Crossing,
    Load,
    Statement,
    Store,
    Type,
)
from fusewright.target.amd.chips import Isa

BUFFER = "ptr addrspace(8)"
STACK_SPACE = 5
CODE_OBJECT_VERSION = (
    '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
)

POSITIONS = {
    Coordinate.THREAD: "llvm.amdgcn.workitem.id.x",
    Coordinate.BLOCK: "llvm.amdgcn.workgroup.id.x",
}

EXP2 = "llvm.amdgcn.exp2"  # within 1 ulp; a subnormal result is zero
RECIPROCAL = "llvm.amdgcn.rcp"  # within 1 ulp
QUICK_FUNCTIONS = {op: f"llvm.{op.value}" for op in (Op.EXP, Op.LOG, Op.SQRT, Op.SIN, Op.COS)}
FROM_FLOAT8_PAIR = "llvm.amdgcn.cvt.pk.f32.{type}"
TO_FLOAT8_PAIR = "llvm.amdgcn.cvt.pk.{type}.f32"

READ_LANE = "llvm.amdgcn.readlane"
READ_FIRST_LANE = "llvm.amdgcn.readfirstlane"
GATHER_LANES = "llvm.amdgcn.ds.bpermute"  # takes four times the lane's number
SWIZZLE = "llvm.amdgcn.ds.swizzle"
SWIZZLE_OTHER_ROW = 16 << 10 | 0b11111  # lane ^ 16
OTHER_ROW = "llvm.amdgcn.permlanex16"
SAME_PLACES = 0x76543210, 0xFEDCBA98
DPP = "llvm.amdgcn.update.dpp"
# Each pairs a lane with one in the other half of its group of 2, 4, 8 and 16.
DPP_PARTNERS = 0b10_11_00_01, 0b01_00_11_10, 0x141, 0x140
DPP_BROADCASTS = 0x142, 0x143  # on CDNA: lane 15 to the next row, and lane 31 to the last two

TRANSPOSING_LOADS = {  # by the bits of an element, with the type that each gives
    8: ("llvm.amdgcn.ds.read.tr8.b64", Type(DType.I32, 2)),
    16: ("llvm.amdgcn.ds.read.tr16.b64", Type(DType.I16, 4)),
}

MAKE_BUFFER = "llvm.amdgcn.make.buffer.rsrc.p8.p1"
BUFFER_LOAD = "llvm.amdgcn.raw.ptr.buffer.load"
BUFFER_STORE = "llvm.amdgcn.raw.ptr.buffer.store"
BUFFER_ATOMIC = "llvm.amdgcn.raw.ptr.buffer.atomic.{}"
BUFFER_TO_LDS = "llvm.amdgcn.raw.ptr.buffer.load.lds"
GLOBAL_TO_LDS = "llvm.amdgcn.global.load.lds"
ASYNC_TO_LDS = "llvm.amdgcn.global.load.async.to.lds.b{bits}"
TENSOR_TO_LDS = "llvm.amdgcn.tensor.load.to.lds.d2"
PREFETCH = "llvm.amdgcn.global.prefetch"
PREFETCH_SCOPES = {CacheLevel.L1: 0, CacheLevel.L2: 1 << 3}

NON_TEMPORAL = ", !nontemporal !{i32 1}"
DEVICE, WORK_GROUP, WAVE = (f'syncscope("{name}")' for name in ("agent", "workgroup", "wavefront"))
LDS_ONLY = ', !mmra !{!"amdgpu-synchronize-as", !"local"}'
# Without these promises, most atomics become loops of compare-and-swap.
IN_DEVICE_MEMORY = ", !amdgpu.no.fine.grained.memory !{}, !amdgpu.no.remote.memory !{}"
MAY_LOSE_SUBNORMALS = ", !amdgpu.ignore.denormal.mode !{}"

BLOCK_BARRIER = "llvm.amdgcn.s.barrier"
WAVE_BARRIER = "llvm.amdgcn.wave.barrier"
SCHEDULING_BARRIER = "llvm.amdgcn.sched.barrier"
CROSSINGS = {  # a bit for each kind of instruction that may cross it
    Crossing.NOTHING: 0,
    Crossing.ARITHMETIC: 0x002 | 0x004 | 0x400,  # vector, scalar and transcendental
    Crossing.MEMORY: 0x070 | 0x380,  # vector memory and LDS, reads and writes
}
SCHEDULING_GROUP = "llvm.amdgcn.sched.group.barrier"
USE = "llvm.fake.use"  # it makes no instruction
WAIT = "llvm.amdgcn.s.waitcnt"
WAIT_FOR_ASYNC = "llvm.amdgcn.s.wait.asynccnt"
WAIT_FOR_TENSORS = "llvm.amdgcn.s.wait.tensorcnt"
WAIT_FOR_LDS = "llvm.amdgcn.s.wait.dscnt"
MOST_PENDING = 63  # that a wait can name

_NT, _SC1 = 2, 16
_GLC, _SLC, _DLC = 1, 2, 4
_TH_NT, _TH_ATOMIC_NT, _SCOPE_DEV = 1, 2, 16
# A buffer instruction's cache operand, unless it is 0. An atomic is one among the whole device.
CACHE_BITS: dict[Isa, dict[type[Statement], dict[Cache, int]]] = {
    Isa.GFX90A: {
        Load: {Cache.STREAM: _GLC | _SLC, Cache.COHERENT: _GLC},
        Store: {Cache.STREAM: _GLC | _SLC},
        Atomic: {Cache.STREAM: _SLC},
    },
    Isa.GFX9: {
        Load: {Cache.STREAM: _NT, Cache.COHERENT: _SC1},
        Store: {Cache.STREAM: _NT, Cache.COHERENT: _SC1},
        Atomic: {Cache.STREAM: _NT},
    },
    Isa.GFX10: {
        Load: {Cache.STREAM: _SLC, Cache.COHERENT: _GLC | _DLC},
        Store: {Cache.STREAM: _GLC | _SLC},
        Atomic: {Cache.STREAM: _SLC},
    },
    Isa.GFX11: {
        Load: {Cache.STREAM: _SLC | _DLC, Cache.COHERENT: _GLC},
        Store: {Cache.STREAM: _GLC | _SLC | _DLC},
        Atomic: {Cache.STREAM: _SLC},
    },
    Isa.GFX12: {
        Load: {Cache.STREAM: _TH_NT, Cache.COHERENT: _SCOPE_DEV},
        Store: {Cache.STREAM: _TH_NT, Cache.COHERENT: _SCOPE_DEV},
        Atomic: dict.fromkeys(Cache, _SCOPE_DEV) | {Cache.STREAM: _SCOPE_DEV | _TH_ATOMIC_NT},
    },
}


class InstructionKind(IntEnum):
    """The kinds of instruction that a `SCHEDULING_GROUP` takes."""

    MATRIX = 0x008
    GLOBAL_READ = 0x020
    LDS_WRITE = 0x200


def cdna_wait(*, memory: int = MOST_PENDING, lds: int = 15) -> int:
    """The operand of `WAIT`: how many operations of each kind may stay in flight."""
    no_wait_for_exports = 7 << 4
    return memory >> 4 << 14 | lds << 8 | no_wait_for_exports | memory & 15


def buffer_flags(isa: Isa, *, has_long_descriptors: bool) -> int:
    """A descriptor's last word: 32-bit data, with offsets checked against its size in bytes."""
    if has_long_descriptors:
        return 0
    if isa in (Isa.GFX90A, Isa.GFX9):
        return 4 << 15
    return 3 << 28 | 1 << 24 | (20 if isa is Isa.GFX10 else 4) << 12

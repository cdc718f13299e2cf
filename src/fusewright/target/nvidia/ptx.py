"""PTX that is written as inline assembly, and the names of LLVM's NVVM intrinsics."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Cache, Coordinate, Type
from fusewright.target.llvm.builder import Alloca, Builder, LlvmValue, Typed, listed, spell
from fusewright.target.llvm.gpu import GLOBAL, SHARED

GENERIC = "ptr"
TENSOR_MAP_BYTES = 128
TENSOR_MAP = f'{GENERIC} byval([{TENSOR_MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
LLVM_OPTIONS = ("--nvptx-short-ptr",)  # shared memory has 32-bit addresses

POSITIONS = {
    Coordinate.THREAD: "llvm.nvvm.read.ptx.sreg.tid.x",
    Coordinate.BLOCK: "llvm.nvvm.read.ptx.sreg.ctaid.x",
}
SHUFFLE_FROM = "llvm.nvvm.shfl.sync.idx.i32"
SHUFFLE_BUTTERFLY = "llvm.nvvm.shfl.sync.bfly.i32"
REDUX = "llvm.nvvm.redux.sync.{}"
PICK_BYTES = "llvm.nvvm.prmt"
EXP2 = "llvm.nvvm.ex2.approx.f32"
QUICK_EXP2 = "llvm.nvvm.ex2.approx.ftz.f32"
QUICK_DIVIDE = "llvm.nvvm.div.approx.ftz.f"
QUICK_RECIPROCAL = "llvm.nvvm.rcp.approx.ftz.f"
FULL_RANGE_DIVIDE = "llvm.nvvm.div.full.ftz"
QUICK_LOG2 = "llvm.nvvm.lg2.approx.ftz.f"
QUICK_FUNCTIONS = {
    Op.SQRT: "llvm.nvvm.sqrt.approx.ftz.f",
    Op.SIN: "llvm.nvvm.sin.approx.ftz.f",
    Op.COS: "llvm.nvvm.cos.approx.ftz.f",
}
QUICK_TANH = "tanh.approx.f32 $0, $1;"
BLOCK_SCOPE, DEVICE_SCOPE = 'syncscope("block")', 'syncscope("device")'
ATOMIC = "atom.relaxed.{space}.{op}{hint}.{type} $0, [$1], $2{policy};"

MERGE_BITS = "lop3.b32 $0, $1, {mask:#x}, {fill:#x}, 0x6a;"  # the truth table of (a & b) ^ c
CACHE_OPERATORS = {Cache.STREAM: ".cs", Cache.COHERENT: ".cg"}
PREFETCH = "prefetch.global.{level} [$0];"
COUNT_IN = "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
BLOCK_BARRIER = "bar.sync 0;"
NAMED_BARRIER = "bar.{action} {number}, {threads};"
SET_REGISTERS = "setmaxnreg.{change}.sync.aligned.u32 {count};"
WARP_BARRIER = "bar.warp.sync 0xffffffff;"
GRID_DEPENDENCY_WAIT = "griddepcontrol.wait;"
LAUNCH_DEPENDENTS = "griddepcontrol.launch_dependents;"
PROXY_FENCE = "fence.proxy.async;"
SHARED_PROXY_FENCE = "fence.proxy.async.shared::cta;"
INIT_MBARRIER = "mbarrier.init.shared::cta.b64 [$0], {arrivals};"
ARRIVE = "mbarrier.arrive.shared::cta.b64 _, [$0];"
ARRIVE_IN_LANE_ZERO = f"{{ .reg .pred first; setp.eq.u32 first, $1, 0; @first {ARRIVE} }}"
ARRIVE_AFTER_COPIES = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"
EXPECT_BYTES = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
EVICT_FIRST_POLICY = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
BULK_COPY = "cp.async.bulk.{space}.global.mbarrier::complete_tx::bytes"
TILE_COPY = "cp.async.bulk.tensor.{rank}d.{space}.global{mode}.mbarrier::complete_tx::bytes"
PREFETCH_TENSOR_MAP = "prefetch.tensormap [$0];"
AWAIT_MBARRIER = (
    "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
    "@!done bra again; }"
)

THREAD_COPIES = {  # only the widest can bypass L1
    4: "cp.async.ca.shared.global",
    8: "cp.async.ca.shared.global",
    16: "cp.async.cg.shared.global",
}
COMMIT_COPIES = "cp.async.commit_group;"
AWAIT_COPIES = "cp.async.wait_group {pending};"
LOAD_MATRICES = "ldmatrix.sync.aligned.m8n8.x{count}{transpose}.shared.b16"
WGMMA_FENCE = "wgmma.fence.sync.aligned;"
COMMIT_PRODUCTS = "wgmma.commit_group.sync.aligned;"
AWAIT_PRODUCTS = "wgmma.wait_group.sync.aligned {pending};"
SCHEDULING_FENCE = "pmevent 0;"  # only a profiler sees it, but ptxas moves no work across it
TO_FOUR_FLOAT8 = (
    "{ .reg .b16 a, b; cvt.rn.satfinite.%(type)sx2.f32 a, $2, $1; "
    "cvt.rn.satfinite.%(type)sx2.f32 b, $4, $3; mov.b32 $0, {a, b}; }"
)
TO_FOUR_BYTES = (
    "{ .reg .b32 a, b, c, d; cvt.rzi.s32.f32 a, $1; cvt.rzi.s32.f32 b, $2; "
    "cvt.rzi.s32.f32 c, $3; cvt.rzi.s32.f32 d, $4; cvt.pack.sat.%(type)s.s32.b32 c, d, c, 0; "
    "cvt.pack.sat.%(type)s.s32.b32 $0, b, a, c; }"
)
FROM_FLOAT8_PAIR = "cvt.rn.f16x2.{type}x2 $0, $1;"

_REGISTER_CLASSES = {"i16": "h", "i32": "r", "i64": "l", "float": "f"}
_REGISTER_CLASSES |= {GLOBAL: "l", GENERIC: "l", SHARED: "r"}


def registers(first: int, count: int) -> str:
    """A braced list of an instruction's operands."""
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def pure(
    builder: Builder, text: str, result: Type, *arguments: Typed, warp_wide: bool = False
) -> list[LlvmValue]:
    """Assembly that only computes, so that LLVM may move, share or drop it.

    It writes `result.width` registers, which are its first operands.
    """
    attributes = "nounwind willreturn memory(none)" + (" convergent" if warp_wide else "")
    return _assembly(builder, text, result, arguments, attributes, is_ordered=False)


def ordered(
    builder: Builder, text: str, result: Type, *arguments: Typed, warp_wide: bool = False
) -> list[LlvmValue]:
    """Assembly that keeps its place among all accesses to memory that may change."""
    attributes = "nounwind" + (" convergent" if warp_wide else "")
    return _assembly(builder, text, result, arguments, attributes, is_ordered=True)


def effect(builder: Builder, text: str, *arguments: Typed) -> None:
    """Ordered assembly with no result, which threads that reach it together also run together."""
    ordered(builder, text, Type(DType.U32, 0), *arguments, warp_wide=True)


def update(
    builder: Builder,
    text: str,
    slots: Sequence[Alloca],
    arguments: Sequence[Typed],
    unset: Collection[Alloca] = (),
) -> None:
    """An effect on registers of one type, its first operands. It reads all but the `unset`."""
    kept = {index: slot.get() for index, slot in enumerate(slots) if slot not in unset}
    result, attributes = Type(slots[0].type.dtype, len(slots)), "nounwind convergent"
    updated = _assembly(builder, text, result, arguments, attributes, is_ordered=True, tied=kept)
    for slot, value in zip(slots, updated, strict=True):
        slot.set(value)


def _assembly(
    builder: Builder,
    text: str,
    result: Type,
    arguments: Sequence[Typed],
    attributes: str,
    *,
    is_ordered: bool,
    tied: Mapping[int, LlvmValue] | None = None,
) -> list[LlvmValue]:
    """If it updates its results in place, `tied` has what some of them start as."""
    element = spell(Type(result.dtype))
    # Early clobbers. Otherwise an argument of equal value, such as zero, may share a register
    # that an earlier instruction of the text has changed.
    mark, tied = ("=", {}) if tied is None else ("=&", tied)
    outputs = [mark + _REGISTER_CLASSES[element]] * result.width
    inputs = [_REGISTER_CLASSES[each.typed.rpartition(" ")[0]] for each in arguments]
    constraints = ",".join([*outputs, *inputs, *map(str, tied), *(["~{memory}"] * is_ordered)])
    kind = "asm sideeffect" if is_ordered else "asm"
    call = f'{kind} "{text}", "{constraints}"({listed([*arguments, *tied.values()])}) {attributes}'
    if result.width == 0:
        builder.emit(f"call void {call}")
        return []
    if result.width == 1:
        return [builder.define(result, f"call {element} {call}")]
    aggregate = builder.structure(element, result.width)
    made = builder.raw(aggregate, f"call {aggregate} {call}")
    return builder.fields(made, result.dtype, result.width)

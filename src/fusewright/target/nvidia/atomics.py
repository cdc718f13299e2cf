"""The atomic updates that LLVM cannot spell: those with a cache policy, and 16-bit additions."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Atomic, AtomicOp, Cache, Type
from fusewright.target.llvm import atomics
from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.gpu import SHARED
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.nvidia import ptx
from fusewright.target.nvidia.chips import Generation


def update(lowering: Lowering, atomic: Atomic, generation: Generation) -> LlvmValue:
    address, value = lowering.address(atomic.memory, atomic.offset), lowering.values[atomic.value]
    instruction = _instruction(generation, atomic.op, value.dtype)
    is_shared = address.spelling == SHARED
    streams = atomic.cache is Cache.STREAM and not is_shared
    if instruction is None or not (streams or value.dtype.bits == 16):
        scope = ptx.BLOCK_SCOPE if is_shared else ptx.DEVICE_SCOPE
        return atomics.update(lowering, atomic, address, scope)
    builder, bits = value.builder, value.bits()
    policy = ptx.pure(builder, ptx.EVICT_FIRST_POLICY, Type(DType.U64)) if streams else []
    text = ptx.ATOMIC.format(
        space="cta.shared" if is_shared else "gpu.global",
        op=instruction[0],
        hint=".L2::cache_hint" * streams,
        type=instruction[1],
        policy=", $3" * streams,
    )
    return ptx.ordered(builder, text, bits.type, address, bits, *policy)[0].view(value.dtype)


def _instruction(generation: Generation, op: AtomicOp, dtype: DType) -> tuple[str, str] | None:
    """PTX's operation and type, if one instruction does it and can take a policy."""
    if op is AtomicOp.EXCHANGE:
        return "exch", f"b{dtype.bits}"
    if dtype.is_float:
        if op is not AtomicOp.ADD or (dtype is DType.BF16 and not generation.is_hopper_or_later):
            return None
        return "add" + ".noftz" * (dtype.bits == 16), str(dtype)
    if op in (AtomicOp.MIN, AtomicOp.MAX):
        return op.value, f"{'s' if dtype.is_signed else 'u'}{dtype.bits}"
    if op is AtomicOp.COMPARE_EXCHANGE:
        return None
    return op.value, f"{'u' if op is AtomicOp.ADD else 'b'}{dtype.bits}"

"""The atomic updates that LLVM cannot spell: those with a cache policy, and 16-bit additions."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import AtomicOp, Cache, Type
from fusewright.target.llvm import atomics
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import LlvmValue, Raw
from fusewright.target.llvm.gpu import SHARED
from fusewright.target.nvidia import ptx
from fusewright.target.nvidia.chips import Generation


def update(
    generation: Generation,
    arithmetic: Arithmetic,
    op: AtomicOp,
    address: Raw,
    operands: tuple[LlvmValue, LlvmValue | None],
    cache: Cache,
) -> LlvmValue:
    (value, expected), is_shared = operands, address.spelling == SHARED
    instruction = _instruction(generation, op, value.dtype)
    streams = cache is Cache.STREAM and not is_shared
    if instruction is None or not (streams or value.dtype.bits == 16):
        scope = ptx.BLOCK_SCOPE if is_shared else ptx.DEVICE_SCOPE
        return atomics.update(arithmetic, op, address, value, expected, scope)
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

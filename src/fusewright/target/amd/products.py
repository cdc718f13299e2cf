"""The operands of the matrix and dot-product intrinsics, which differ with each generation."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.atom import Format, MmaAtom
from fusewright.target.amd import gcn
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.builder import LlvmValue, Typed
from fusewright.target.llvm.conversions import to_native

_FORMATS = {Format.E4M3: 0, Format.E5M2: 1, Format.E2M1: 4}
_E8M0 = 0  # the format of gfx1250's scales


def mma(
    architecture: Architecture, atom: MmaAtom, a: LlvmValue, b: LlvmValue, c: LlvmValue
) -> LlvmValue:
    if architecture.is_cdna:
        return _mfma(atom, a, b, c)
    builder = c.builder
    off, plain_sum = builder.flag(False), builder.int16(0)
    arguments: list[Typed]
    if atom.operand.is_integer:
        signs = [builder.flag(dtype.is_signed) for dtype in atom.operands]
        # Then comes "clamp", which gfx1250 puts after "reuse a" and "reuse b".
        flags = [off] * (3 if architecture.is_gfx1250 else 1)
        arguments = [signs[0], a.view(DType.I32), signs[1], b.view(DType.I32), c, *flags]
    elif not architecture.is_gfx1250:
        arguments = [*(_fragment(x, has_bf16=False) for x in (a, b)), c]
    elif atom.operand.bits == 8:
        arguments = [a.view(DType.I32), b.view(DType.I32), plain_sum, c, off, off]
    else:
        left, right = (_fragment(x, has_bf16=True) for x in (a, b))
        arguments = [off, left, off, right, plain_sum, c, off, off]
    return builder.call(c.type, _intrinsic(atom.name), *arguments)


def _mfma(atom: MmaAtom, a: LlvmValue, b: LlvmValue, c: LlvmValue) -> LlvmValue:
    name, size = _intrinsic(atom.name), a.width * a.dtype.bytes
    if atom.operand.bits > 8 and size <= 8 and not atom.is_tf32:  # named in an older way
        name = "".join(name.rsplit(".", 1)) + (".1k" if atom.operand is DType.BF16 else "")
    fragments = [
        x.view(DType.I64) if x.dtype.bits == 8 and size == 8 else _fragment(x, has_bf16=size > 8)
        for x in (a, b)
    ]
    no_broadcasts = [c.builder.int32(0)] * 3
    return c.builder.call(c.type, name, *fragments, c, *no_broadcasts)


def scaled_mma(
    architecture: Architecture, product: ir.ScaledMma, values: Mapping[ir.Ssa, LlvmValue]
) -> LlvmValue:
    atom, c = product.atom, values[product.c]
    builder = c.builder
    a, b, *scales = (
        values[each].view(DType.I32) for each in (product.a, product.b, *product.scales)
    )
    formats = [builder.int32(_FORMATS[each]) for each in atom.formats]
    sets = [builder.int32(each.value) for each in product.sets]
    if architecture.is_cdna:
        arguments = [a, b, c, *formats, sets[0], scales[0], sets[1], scales[1]]
    else:
        kind, no_reuse = builder.int32(_E8M0), builder.flag(False)
        arguments = [formats[0], a, formats[1], b, builder.int16(0), c]
        arguments += [sets[0], kind, scales[0], sets[1], kind, scales[1], no_reuse, no_reuse]
    return builder.call(c.type, _intrinsic(atom.name), *arguments)


def packed_dot(a: LlvmValue, b: LlvmValue, c: LlvmValue) -> LlvmValue:
    no_clamp = c.builder.flag(False)
    return c.builder.call(c.type, gcn.PACKED_DOTS[a.dtype], to_native(a), to_native(b), c, no_clamp)


def _intrinsic(mnemonic: str) -> str:
    return "llvm.amdgcn." + mnemonic.removeprefix("v_").replace("_", ".")


def _fragment(x: LlvmValue, *, has_bf16: bool) -> Typed:
    """The older intrinsics take bf16 as integers."""
    if x.dtype is DType.F16 or (x.dtype is DType.BF16 and has_bf16):
        return to_native(x)
    return x.view(DType.I32) if x.dtype.bits == 8 else x

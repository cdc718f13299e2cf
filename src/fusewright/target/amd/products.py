"""The operands of the matrix and dot-product intrinsics, which differ with each generation."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.atom import Format, MmaAtom
from fusewright.target.amd.atoms import CDNA2_ATOMS, older_name
from fusewright.target.amd.chips import Architecture
from fusewright.target.llvm.builder import LlvmValue, Typed
from fusewright.target.llvm.conversions import to_native
from fusewright.target.llvm.vectors import join

_FORMATS = {Format.E4M3: 0, Format.E5M2: 1, Format.E2M1: 4}
_OLDER_NAMES = {each.name for each in CDNA2_ATOMS}
_PACKED_DOTS = {
    DType.F16: "llvm.amdgcn.fdot2",
    DType.BF16: "llvm.amdgcn.fdot2.f32.bf16",
    DType.I8: "llvm.amdgcn.sdot4",
}
_E8M0 = 0  # the format of gfx1250's scales


def mma(
    architecture: Architecture, atom: MmaAtom, a: LlvmValue, b: LlvmValue, c: LlvmValue
) -> LlvmValue:
    if atom.is_fma:
        return _dots(a, b, c)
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
    older, size = older_name(atom), a.width * a.dtype.bytes
    name = _intrinsic(older if older in _OLDER_NAMES and not atom.is_tf32 else atom.name)
    fragments = [
        x.view(DType.I64) if x.dtype.bits == 8 and size == 8 else _fragment(x, has_bf16=size > 8)
        for x in (a, b)
    ]
    no_broadcasts = [c.builder.int32(0)] * 3
    return c.builder.call(c.type, name, *fragments, c, *no_broadcasts)


def _dots(a: LlvmValue, b: LlvmValue, c: LlvmValue) -> LlvmValue:
    """A lane has two rows and two columns. Its sums take turns, so none waits for itself."""
    rows, columns = ([word.view(x.dtype) for word in x.view(DType.U32).elements()] for x in (a, b))
    sums, words = c.elements(), len(rows) // 2
    for k, row, column in itertools.product(range(words), range(2), range(2)):
        at = 2 * row + column
        sums[at] = packed_dot(rows[row * words + k], columns[column * words + k], sums[at])
    return join(sums)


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
    factors = (to_native(x) if x.dtype.is_float else x.view(DType.I32) for x in (a, b))
    return c.builder.call(c.type, _PACKED_DOTS[a.dtype], *factors, c, no_clamp)


def _intrinsic(mnemonic: str) -> str:
    return "llvm.amdgcn." + mnemonic.removeprefix("v_").replace("_", ".")


def _fragment(x: LlvmValue, *, has_bf16: bool) -> Typed:
    """The older intrinsics take bf16 as integers."""
    if x.dtype is DType.F16 or (x.dtype is DType.BF16 and has_bf16):
        return to_native(x)
    return x.view(DType.I32) if x.dtype.bits == 8 else x

"""Products of narrow floats: with a scale for each block, and of packed pairs."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.atom import ScaledAtom, ScaleSet
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, fma, join, spread


def scaled_mma(
    atom: ScaledAtom,
    a: Value,
    b: Value,
    c: Value | float,
    scales: tuple[Value | int, Value | int],
    sets: tuple[ScaleSet, ScaleSet] = (ScaleSet.FIRST, ScaleSet.FIRST),
) -> Value:
    """Like `mma`, with four uint8 of scales for `a` and for `b`, of which `sets` pick a part."""
    trace = current()
    if atom not in trace.chip.scaled_atoms:
        raise error(f"{trace.chip.name} has no {atom.name}")
    if len(scales) != 2 or len(sets) != 2 or any(each not in atom.scale_sets for each in sets):
        known = ", ".join(map(str, atom.scale_sets))
        raise error(f"each operand of {atom.name} takes scales and one of {known}, not {sets}")
    lanes = trace.chip.lanes
    operands = [
        spread(fragment, kind.dtype, layout.size * kind.bits // 8 // lanes).ir
        for fragment, kind, layout in zip((a, b), atom.formats, (atom.a, atom.b), strict=True)
    ]
    total = spread(c, DType.F32, atom.c.size // lanes).ir
    registers = tuple(spread(each, DType.U8, 4).ir for each in scales)
    return Value(trace.define(ir.ScaledMma, total.type, atom, *operands, total, registers, sets))


def dot2(a: Value, b: Value, c: Value | float) -> Value:
    """`c[i] + a[2*i] * b[2*i] + a[2*i + 1] * b[2*i + 1]` in float32, from float16 or bfloat16.

    It is one instruction for each pair of a type in `chip.packed_dots`, which may lose subnormals,
    and two multiply-adds otherwise.
    """
    if a.dtype not in (DType.F16, DType.BF16) or a.width % 2:
        raise error(f"dot2 takes pairs of float16 or bfloat16, not {a.ir.type}")
    trace, b, c = current(), spread(b, a.dtype, a.width), spread(c, DType.F32, a.width // 2)
    if a.dtype not in trace.chip.packed_dots:
        for first in (0, 1):
            picks = list(range(first, a.width, 2))
            c = fma(a[picks].to(DType.F32), b[picks].to(DType.F32), c)
        return c
    pairs = ([2 * at, 2 * at + 1] for at in range(c.width))
    operands = [(a[pair].ir, b[pair].ir, c[at].ir) for at, pair in enumerate(pairs)]
    return join([Value(trace.define(ir.Dot2, ir.Type(DType.F32), *each)) for each in operands])

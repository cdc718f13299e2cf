"""The matrix instructions. An atom's name is its PTX, and its values are in register order."""

from __future__ import annotations

import itertools

from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.kernel.atom import MmaAtom, WgmmaAtom

TYPE_NAMES = {
    DType.F16: "f16",
    DType.BF16: "bf16",
    DType.F32: "f32",
    DType.I8: "s8",
    DType.U8: "u8",
    DType.I32: "s32",
    DType.F8E4M3: "e4m3",
    DType.F8E5M2: "e5m2",
}


def _names(*operands: DType) -> str:
    return ".".join("tf32" if dtype is DType.F32 else TYPE_NAMES[dtype] for dtype in operands)


def _warp_atom(a: DType, b: DType) -> MmaAtom:
    """A register holds a run along `k`, and eight registers make a row of 32 bytes."""
    run, total = 4 // a.bytes, DType.F32 if a.is_float else DType.I32
    sums = TYPE_NAMES[total]
    return MmaAtom(
        name=f"mma.sync.aligned.m16n8k{8 * run}.row.col.{sums}.{_names(a, b)}.{sums}",
        m=16,
        n=8,
        k=8 * run,
        operand=a,
        accumulator=total,
        a=Layout(((4, 8), (run, 2, 2)), ((16 * run, 1), (16, 8, 64 * run))),
        b=Layout(((4, 8), (run, 2)), ((8 * run, 1), (8, 32 * run))),
        c=Layout(((4, 8), (2, 2)), ((32, 1), (16, 8))),
        other_operand=None if b is a else b,
        is_tf32=a is DType.F32,
    )


def _wgmma_atom(warp: MmaAtom) -> WgmmaAtom:
    """The `N` in its name stands for the number of columns."""
    types = f"{TYPE_NAMES[warp.accumulator]}.{_names(*warp.operands)}"
    return WgmmaAtom(
        name=f"wgmma.mma_async.sync.aligned.m64nNk{warp.k}.{types}",
        warp=warp,
        warps=4,
        widths=tuple(n for n in range(8, 257, 8) if warp.operand.is_float or n < 32 or n % 16 == 0),
        transposes=warp.operand.bits == 16,
    )


def _every_pairing(*dtypes: DType) -> tuple[MmaAtom, ...]:
    return tuple(itertools.starmap(_warp_atom, itertools.product(dtypes, repeat=2)))


AMPERE_ATOMS = (
    _warp_atom(DType.F16, DType.F16),
    _warp_atom(DType.BF16, DType.BF16),
    *_every_pairing(DType.I8, DType.U8),
)
ADA_ATOMS = AMPERE_ATOMS + _every_pairing(DType.F8E4M3, DType.F8E5M2)
WGMMA_ATOMS = tuple(map(_wgmma_atom, ADA_ATOMS))
TF32_ATOM = _warp_atom(DType.F32, DType.F32)
TF32_WGMMA_ATOM = _wgmma_atom(TF32_ATOM)

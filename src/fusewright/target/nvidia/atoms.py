"""The matrix instructions. An atom's name is its PTX, and its values are in register order."""

from __future__ import annotations

from fusewright.dtypes import DType
from fusewright.kernel.atom import MmaAtom
from fusewright.kernel.layout import Layout


def _m16n8k16(operand: DType) -> MmaAtom:
    return MmaAtom(
        name=f"mma.sync.aligned.m16n8k16.row.col.f32.{operand}.{operand}.f32",
        m=16,
        n=8,
        k=16,
        operand=operand,
        accumulator=DType.F32,
        a=Layout(((4, 8), (2, 2, 2)), ((32, 1), (16, 8, 128))),
        b=Layout(((4, 8), (2, 2)), ((16, 1), (8, 64))),
        c=Layout(((4, 8), (2, 2)), ((32, 1), (16, 8))),
    )


WARP_ATOMS = (_m16n8k16(DType.F16), _m16n8k16(DType.BF16))

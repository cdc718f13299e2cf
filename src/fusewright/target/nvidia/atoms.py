"""The matrix instructions. An atom's name is its PTX, and its values are in register order.

Turing's atoms have Ampere's shapes, so that one ldmatrix fills a fragment. Each is two or four of
the smaller instruction that it is named for.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.kernel.atom import SCALE_BLOCK, Format, MmaAtom, ScaledAtom, WgmmaAtom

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
_SUMS = Layout(((4, 8), (2, 2)), ((32, 1), (16, 8)))


def _names(*operands: DType) -> str:
    return ".".join("tf32" if dtype is DType.F32 else TYPE_NAMES[dtype] for dtype in operands)


def _operand_layouts(run: int) -> tuple[Layout, Layout]:
    """A register holds a run along `k`, and eight registers make a row of 32 bytes."""
    return (
        Layout(((4, 8), (run, 2, 2)), ((16 * run, 1), (16, 8, 64 * run))),
        Layout(((4, 8), (run, 2)), ((8 * run, 1), (8, 32 * run))),
    )


def _warp_atom(a: DType, b: DType) -> MmaAtom:
    run, total = 4 // a.bytes, DType.F32 if a.is_float else DType.I32
    sums, (left, right) = TYPE_NAMES[total], _operand_layouts(run)
    return MmaAtom(
        name=f"mma.sync.aligned.m16n8k{8 * run}.row.col.{sums}.{_names(a, b)}.{sums}",
        m=16,
        n=8,
        k=8 * run,
        operand=a,
        accumulator=total,
        a=left,
        b=right,
        c=_SUMS,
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


def _turing_atom(whole: MmaAtom) -> MmaAtom:
    piece = "m16n8k8" if whole.operand.is_float else "m8n8k16"
    return replace(whole, name=whole.name.replace(f"m16n8k{whole.k}", piece))


def _scaled_atom(a: Format, b: Format) -> ScaledAtom:
    """One lane of a quad has a column's scales, and two have those of the quad's two rows.

    Beside 8-bit floats, the instruction wants a byte for each 4-bit one, so the lowering spreads
    a word of them over two. There is one block, in which the order of `k` is free, so each lane
    takes a run of eight.
    """
    run = 32 // max(a.bits, b.bits)
    k, (left, right) = 8 * run, _operand_layouts(run)
    if a.bits != b.bits:
        left, right = (
            Layout(((4, 8), (8, 2)), ((128, 1), (16, 8))),
            Layout(((4, 8), 8), ((64, 1), 8)),
        )
    blocks = k // SCALE_BLOCK
    scales = (
        Layout(((8, 2), blocks, 4 // blocks), ((16, 4), 1, blocks)),
        Layout((8, blocks, 4 // blocks), (16, 1, blocks)),
    )
    kind = f"kind::{'mxf4' if blocks == 2 else 'mxf8f6f4'}.block_scale.scale_vec::{blocks}X"
    name = f"mma.sync.aligned.m16n8k{k}.row.col.{kind}.f32.{a.value}.{b.value}.f32.ue8m0"
    return ScaledAtom(name, 16, 8, k, (a, b), left, right, _SUMS, scales)


def _every_pairing(*dtypes: DType) -> tuple[MmaAtom, ...]:
    return tuple(itertools.starmap(_warp_atom, itertools.product(dtypes, repeat=2)))


AMPERE_ATOMS = (
    _warp_atom(DType.F16, DType.F16),
    _warp_atom(DType.BF16, DType.BF16),
    *_every_pairing(DType.I8, DType.U8),
)
TURING_ATOMS = tuple(_turing_atom(each) for each in AMPERE_ATOMS if each.operand is not DType.BF16)
ADA_ATOMS = AMPERE_ATOMS + _every_pairing(DType.F8E4M3, DType.F8E5M2)
WGMMA_ATOMS = tuple(map(_wgmma_atom, ADA_ATOMS))
SCALED_ATOMS = tuple(itertools.starmap(_scaled_atom, itertools.product(Format, repeat=2)))
TF32_ATOM = _warp_atom(DType.F32, DType.F32)
TF32_WGMMA_ATOM = _wgmma_atom(TF32_ATOM)

"""The matrix instructions. An atom's name is its mnemonic, and its values are in register order.

Without scales, `a` and `b` share one layout, so the order of `k` cannot change a product. gfx12
may interleave the half-waves more finely than is said here, where a run is one 16-byte load.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.kernel.atom import SCALE_BLOCK, Format, MmaAtom, ScaledAtom, fma_atom

OCP = (DType.F8E4M3, DType.F8E5M2)
FNUZ = (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)
# One mnemonic serves both flavours, and the chip decides what the bits mean.
FLOAT8_NAMES = dict(zip((*OCP, *FNUZ), ("fp8", "bf8") * 2, strict=True))

_Pair = tuple[DType, DType]  # the types of `a` and `b`
_HALVES = (DType.F16, DType.F16), (DType.BF16, DType.BF16)
_SINGLE, _SIGNED_BYTES = (DType.F32, DType.F32), (DType.I8, DType.I8)
_BYTES, _OCP, _FNUZ = (
    tuple(itertools.product(each, each)) for each in ((DType.I8, DType.U8), OCP, FNUZ)
)
_RUN_BYTES = 16


def fragment_layout(rows: int, k: int, lanes: int, run: int) -> Layout:
    """Neighbouring lanes have neighbouring rows, and the groups of lanes take turns along `k`."""
    groups = lanes // rows
    turns = k // (groups * run)
    if turns == 1:
        return Layout(((rows, groups), run), ((1, rows * run), rows))
    return Layout(((rows, groups), (run, turns)), ((1, rows * run), (rows, rows * run * groups)))


def sum_layout(size: int, lanes: int, run: int) -> Layout:
    """Neighbouring lanes have neighbouring columns, and the groups take turns along the rows."""
    groups = lanes // size
    turns = size // (groups * run)
    if turns == 1:
        return Layout(((size, groups), run), ((size, run), 1))
    if run == 1:
        return Layout(((size, groups), turns), ((size, 1), groups))
    return Layout(((size, groups), (run, turns)), ((size, run), (1, run * groups)))


def _atom(kind: str, size: int, k: int, a: DType, b: DType, inputs: Layout, c: Layout) -> MmaAtom:
    total = a.wide if a.is_float else DType.I32
    if a in FLOAT8_NAMES:
        types = f"{FLOAT8_NAMES[a]}_{FLOAT8_NAMES[b]}"
    else:
        types = "iu8" if kind == "wmma" and a.is_integer else str(a)
    name = f"v_{kind}_{total}_{size}x{size}x{k}_{types}"
    return MmaAtom(name, size, size, k, a, total, inputs, inputs, c, None if b is a else b)


def _mfma(k: int, *pairs: _Pair) -> Iterator[MmaAtom]:
    """The 16x16 instruction of depth `k`, then the 32x32 one, which is half as deep."""
    for (a, b), (size, depth) in itertools.product(pairs, ((16, k), (32, k // 2))):
        inputs = fragment_layout(size, depth, 64, k // 4)
        yield _atom("mfma", size, depth, a, b, inputs, sum_layout(size, 64, 4))


def _double_mfma() -> MmaAtom:
    """Its groups of lanes take turns at each row of the sum."""
    inputs = fragment_layout(16, 4, 64, 1)
    return _atom("mfma", 16, 4, DType.F64, DType.F64, inputs, sum_layout(16, 64, 1))


def _wmma(k: int, *pairs: _Pair) -> Iterator[MmaAtom]:
    for a, b in pairs:
        inputs = fragment_layout(16, k, 32, min(k // 2, _RUN_BYTES // a.bytes))
        yield _atom("wmma", 16, k, a, b, inputs, sum_layout(16, 32, 8))


def _replicated_wmma(*pairs: _Pair) -> Iterator[MmaAtom]:
    """Both half-waves hold all of `a` and `b`, and they share the sum by even and odd rows."""
    inputs = Layout(((16, 2), 16), ((1, 0), 16))
    return (_atom("wmma", 16, 16, a, b, inputs, sum_layout(16, 32, 1)) for a, b in pairs)


def _scaled(
    name: str, size: int, k: int, lanes: int, c: Layout, scales: Layout
) -> list[ScaledAtom]:
    """One for each pair of formats. Here the order of `k` matters, and is the hardware's own."""
    inputs = {each: fragment_layout(size, k, lanes, 8 * _RUN_BYTES // each.bits) for each in Format}
    return [
        ScaledAtom(name, size, size, k, (a, b), inputs[a], inputs[b], c, (scales, scales))
        for a, b in itertools.product(Format, repeat=2)
    ]


def _scaled_mfma(size: int, k: int) -> list[ScaledAtom]:
    """A lane has one block's scale, and a selector picks the byte."""
    scales = Layout((size, k // SCALE_BLOCK, 4), (4, 4 * size, 1))
    name = f"v_mfma_scale_f32_{size}x{size}x{k}_f8f6f4"
    return _scaled(name, size, k, 64, sum_layout(size, 64, 4), scales)


def _scaled_wmma() -> list[ScaledAtom]:
    """A lane has all four scales of its row, and a selector picks the half-wave."""
    scales = Layout((16, 4, 2), (4, 1, 64))
    return _scaled("v_wmma_scale_f32_16x16x128_f8f6f4", 16, 128, 32, sum_layout(16, 32, 8), scales)


def older_name(atom: MmaAtom) -> str:
    """What gfx90a calls an MFMA, as LLVM's intrinsic for it still does."""
    suffix = "_1k" if atom.operand is DType.BF16 else ""
    return f"v_mfma_{atom.accumulator}_{atom.m}x{atom.n}x{atom.k}{atom.operand}{suffix}"


def _dots(dtype: DType, name: str) -> MmaAtom:
    """Multiply-adds, of which one instruction does a register's worth."""
    return replace(fma_atom(dtype, 32), name=name)


def _xf32() -> Iterator[MmaAtom]:
    """AMD's name for TF32."""
    for atom in _mfma(8, _SINGLE):
        yield replace(atom, name=atom.name.removesuffix("f32") + "xf32", is_tf32=True)


def _cdna(*float8: _Pair) -> tuple[MmaAtom, ...]:
    return (
        *_mfma(16, *_HALVES),
        *_mfma(4, _SINGLE),
        *_mfma(32, _SIGNED_BYTES, *float8),
        _double_mfma(),
    )


CDNA2_ATOMS = tuple(
    replace(each, name=older_name(each))
    for each in (
        *_mfma(16, *_HALVES),
        *_mfma(4, _SINGLE),
        *_mfma(16, _SIGNED_BYTES),
        _double_mfma(),
    )
)
CDNA3_ATOMS = _cdna(*_FNUZ)
TF32_ATOMS = {"gfx942": tuple(_xf32())}
CDNA4_ATOMS = (*_mfma(32, *_HALVES), *_mfma(64, _SIGNED_BYTES), *_cdna(*_OCP))
RDNA2_ATOMS = _dots(DType.F16, "v_dot2_f32_f16"), _dots(DType.I8, "v_dot4_i32_i8")
RDNA3_ATOMS = tuple(_replicated_wmma(*_HALVES, *_BYTES))
RDNA4_ATOMS = tuple(_wmma(16, *_HALVES, *_BYTES, *_OCP))
GFX1250_ATOMS = (*_wmma(32, *_HALVES), *_wmma(4, _SINGLE), *_wmma(64, *_BYTES, *_OCP))
CDNA4_SCALED_ATOMS = (*_scaled_mfma(16, 128), *_scaled_mfma(32, 64))
GFX1250_SCALED_ATOMS = tuple(_scaled_wmma())

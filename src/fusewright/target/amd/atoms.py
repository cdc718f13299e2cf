"""The matrix instructions. An atom's name is its mnemonic, and its values are in register order.

`a` and `b` always share one layout, so the order of `k` cannot change a product. RDNA 4 and
gfx1250 interleave the half-waves more finely than is said here, where a run is one 16-byte load.
"""

from __future__ import annotations

import itertools

from fusewright.dtypes import DType
from fusewright.kernel.atom import MmaAtom
from fusewright.kernel.layout import Layout

OCP = (DType.F8E4M3, DType.F8E5M2)
FNUZ = (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)
# One mnemonic serves both flavours, and the chip decides what the bits mean.
FLOAT8_NAMES = dict(zip((*OCP, *FNUZ), ("fp8", "bf8") * 2, strict=True))

_HALVES = (DType.F16, DType.BF16)
_BYTES = (DType.I8, DType.U8)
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
    total = DType.F32 if a.is_float else DType.I32
    if a in FLOAT8_NAMES:
        types = f"{FLOAT8_NAMES[a]}_{FLOAT8_NAMES[b]}"
    else:
        types = "iu8" if kind == "wmma" and a.is_integer else str(a)
    name = f"v_{kind}_{total}_{size}x{size}x{k}_{types}"
    return MmaAtom(name, size, size, k, a, total, inputs, inputs, c, None if b is a else b)


def _mfma(k: int, a: DType, b: DType | None = None) -> tuple[MmaAtom, ...]:
    """The 16x16 instruction of depth `k`, then the 32x32 one, which is half as deep."""
    return tuple(
        _atom(
            "mfma",
            size,
            depth,
            a,
            b or a,
            fragment_layout(size, depth, 64, k // 4),
            sum_layout(size, 64, 4),
        )
        for size, depth in ((16, k), (32, k // 2))
    )


def _wmma(k: int, a: DType, b: DType | None = None) -> tuple[MmaAtom]:
    inputs = fragment_layout(16, k, 32, min(k // 2, _RUN_BYTES // a.bytes))
    return (_atom("wmma", 16, k, a, b or a, inputs, sum_layout(16, 32, 8)),)


def _replicated_wmma(a: DType, b: DType | None = None) -> tuple[MmaAtom]:
    """Both half-waves hold all of `a` and `b`, and they share the sum by even and odd rows."""
    inputs = Layout(((16, 2), 16), ((1, 0), 16))
    return (_atom("wmma", 16, 16, a, b or a, inputs, sum_layout(16, 32, 1)),)


def _pairings(dtypes: tuple[DType, DType]) -> list[tuple[DType, DType]]:
    return list(itertools.product(dtypes, repeat=2))


def _joined(*groups: tuple[MmaAtom, ...]) -> tuple[MmaAtom, ...]:
    return tuple(itertools.chain(*groups))


def _cdna(float8: tuple[DType, DType]) -> tuple[MmaAtom, ...]:
    return _joined(
        *(_mfma(16, dtype) for dtype in _HALVES),
        _mfma(4, DType.F32),
        _mfma(32, DType.I8),
        *(_mfma(32, a, b) for a, b in _pairings(float8)),
    )


CDNA3_ATOMS = _cdna(FNUZ)
CDNA4_ATOMS = _joined(*(_mfma(32, dtype) for dtype in _HALVES), _mfma(64, DType.I8), _cdna(OCP))
RDNA3_ATOMS = _joined(
    *map(_replicated_wmma, _HALVES), *itertools.starmap(_replicated_wmma, _pairings(_BYTES))
)
RDNA4_ATOMS = _joined(
    *(_wmma(16, dtype) for dtype in _HALVES),
    *(_wmma(16, a, b) for a, b in _pairings(_BYTES) + _pairings(OCP)),
)
GFX1250_ATOMS = _joined(
    *(_wmma(32, dtype) for dtype in _HALVES),
    _wmma(4, DType.F32),
    *(_wmma(64, a, b) for a, b in _pairings(_BYTES) + _pairings(OCP)),
)

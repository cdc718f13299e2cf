"""What a whole warp computes together, and the other products that hardware has."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op, evaluate
from fusewright.kernel import ir
from fusewright.kernel.atom import SCALE_BLOCK, Format, MmaAtom, ScaledAtom
from fusewright.simulator.tf32 import truncated

_MATRIX_ROWS = 8
_MATRIX_LANES = 32
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)


def _every_lane(value: Array, lanes: int) -> Array:
    if value.shape[1] == lanes:
        return value
    return np.broadcast_to(value, (len(value), lanes, value.shape[2]))


def lane_read(value: Array, lane: Array) -> Array:
    if value.shape[1] == 1:
        return value
    # Blocks that take no part may name any lane.
    return np.take_along_axis(value, lane.astype(np.int64) % value.shape[1], axis=1)


def lane_reduce(op: Op, value: Array, dtype: DType, group: int, lanes: int) -> Array:
    """Combines in a butterfly's order: lanes half a group apart first."""
    groups = _every_lane(value, lanes).reshape(len(value), lanes // group, group)
    while (half := groups.shape[2] // 2) > 0:
        groups = evaluate(op, [groups[..., :half], groups[..., half:]], dtype)
    return groups if group == lanes else np.repeat(groups, group, axis=1)


def distribute_matrices(rows: Array, *, transposed: bool) -> Array:
    """Hands out `[blocks, rows, elements]` as `LoadMatrices` does."""
    blocks, count = len(rows), rows.shape[1] // _MATRIX_ROWS
    matrices = rows.reshape(blocks, count, _MATRIX_ROWS, -1)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    words = matrices.reshape(blocks, count, _MATRIX_LANES, -1)
    return words.swapaxes(1, 2).reshape(blocks, _MATRIX_LANES, -1)


def mma(atom: MmaAtom, a: Array, b: Array, c: Array, lanes: int) -> Array:
    a, b = matrix(a, atom.a, atom.m, lanes), matrix(b, atom.b, atom.n, lanes)
    return multiply_add(atom, a, b, c, lanes)


def unlike_copies(fragment: Array, layout: Layout, lanes: int) -> Array | None:
    """The lanes that disagree with an element's first holder, if the layout has copies."""
    if layout.size == layout.cosize:
        return None
    bits = _every_lane(fragment, lanes).view(f"u{fragment.itemsize}")
    firsts = _holders(layout, lanes)[_elements(layout, lanes)]
    return np.asarray((bits != bits.reshape(len(bits), -1)[:, firsts]).any(axis=2))


def matrix(fragment: Array, layout: Layout, rows: int, lanes: int) -> Array:
    """An operand's fragments as `[blocks, rows, k]`."""
    flat = _every_lane(fragment, lanes).reshape(len(fragment), -1)
    return flat.take(_holders(layout, lanes), axis=1).reshape(len(flat), -1, rows).swapaxes(1, 2)


def multiply_add(
    atom: MmaAtom | ScaledAtom, a: Array, b: Array, c: Array | None, lanes: int
) -> Array:
    """`c + a @ b.T` as a run of `c` fragments. Floats round once, and integers wrap around."""
    if isinstance(atom, MmaAtom) and atom.is_tf32:
        a, b = truncated(a), truncated(b)
    with np.errstate(all="ignore"):
        # Sums of products of 8-bit integers are exact in float64 too.
        product = b.astype(np.float64) @ a.astype(np.float64).swapaxes(1, 2)
        elements = _run_elements(atom.c, b.shape[1] // atom.n, lanes)
        total = product.reshape(len(product), -1).take(elements, axis=1)
        if not atom.accumulator.is_float:
            total = total.astype(np.int64)
        if c is not None:
            total = total + c.astype(total.dtype)
        return np.asarray(total.astype(atom.accumulator.numpy))


@cache
def _elements(layout: Layout, lanes: int) -> Array:
    """Which element of the matrix each lane has in each place of its fragment."""
    lane, value = np.indices((lanes, layout.size // lanes))
    return np.asarray(layout(lane, value))


@cache
def _run_elements(layout: Layout, count: int, lanes: int) -> Array:
    """The same for `count` matrices side by side."""
    return np.hstack([_elements(layout, lanes) + n * layout.cosize for n in range(count)])


@cache
def _holders(layout: Layout, lanes: int) -> Array:
    """Where each element of the matrix is in the warp's fragments. Of copies, the first counts."""
    return np.unique(_elements(layout, lanes), return_index=True)[1]


def scaled_mma(product: ir.ScaledMma, values: Mapping[ir.Ssa, Array], lanes: int) -> Array:
    atom, operands = product.atom, []
    for side, (fragment, layout) in enumerate(((product.a, atom.a), (product.b, atom.b))):
        rows, registers = layout.size // atom.k, values[product.scales[side]]
        elements = matrix(_decoded(values[fragment], atom.formats[side]), layout, rows, lanes)
        row, k = np.indices((rows, atom.k))
        place = atom.scales[side](row, k // SCALE_BLOCK, product.sets[side].value)
        lane, byte = np.divmod(place, 4)
        with np.errstate(invalid="ignore"):
            operands.append(elements * _SCALES[registers[:, lane % registers.shape[1], byte]])
    return multiply_add(atom, operands[0], operands[1], values[product.c], lanes)


def _decoded(fragment: Array, kind: Format) -> Array:
    if kind is not Format.E2M1:
        return fragment.astype(np.float64)
    nibbles = np.stack([fragment & 15, fragment >> 4], axis=-1)
    return np.asarray(_E2M1[nibbles.reshape(*fragment.shape[:2], -1)])


def integer_dot(a: Array, b: Array, c: Array) -> Array:
    products = a.astype(np.int64) * b
    sums = products.reshape(*products.shape[:2], c.shape[2], -1).sum(axis=3)
    if c.dtype == np.int16:
        sums = sums.clip(*DType.I16.limits)
    return np.asarray(sums + c).astype(c.dtype)


def dot2(a: Array, b: Array, c: Array) -> Array:
    with np.errstate(all="ignore"):
        products = a.astype(np.float64) * b.astype(np.float64)
        return np.asarray((products.sum(axis=2, keepdims=True) + c).astype(np.float32))

"""Products with a scale for each block, and of packed pairs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.kernel import ir
from fusewright.kernel.atom import SCALE_BLOCK, Format
from fusewright.simulator.collectives import matrix

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)


def scaled_mma(product: ir.ScaledMma, values: Mapping[ir.Ssa, Array], lanes: int) -> Array:
    atom, operands = product.atom, []
    for side, (fragment, layout) in enumerate(((product.a, atom.a), (product.b, atom.b))):
        rows, registers = layout.size // atom.k, values[product.scales[side]]
        elements = matrix(_decoded(values[fragment], atom.formats[side]), layout, rows, lanes)
        row, k = np.indices((rows, atom.k))
        lane, byte = np.divmod(atom.scales(row, k // SCALE_BLOCK, product.sets[side].value), 4)
        with np.errstate(invalid="ignore"):
            operands.append(elements * _SCALES[registers[:, lane % registers.shape[1], byte]])
    n, m = np.divmod(atom.c(*np.indices((lanes, atom.c.size // lanes))), atom.m)
    with np.errstate(all="ignore"):
        total = (operands[0] @ operands[1].swapaxes(1, 2))[:, m, n] + values[product.c]
        return np.asarray(total.astype(np.float32))


def _decoded(fragment: Array, kind: Format) -> Array:
    if kind is not Format.E2M1:
        return fragment.astype(np.float64)
    nibbles = np.stack([fragment & 15, fragment >> 4], axis=-1)
    return np.asarray(_E2M1[nibbles.reshape(*fragment.shape[:2], -1)])


def dot2(a: Array, b: Array, c: Array) -> Array:
    with np.errstate(all="ignore"):
        products = a.astype(np.float64) * b.astype(np.float64)
        return np.asarray((products.sum(axis=2, keepdims=True) + c).astype(np.float32))

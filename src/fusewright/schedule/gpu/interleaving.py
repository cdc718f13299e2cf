"""Weights in the order that gives each lane whole vectors of a product's results.

A lane's sums are pairs of neighbours, one pair in each 8 columns, so an epilogue turns them around
in shared memory. A product of bytes is over too soon to afford that. If its columns are constants,
they are dealt out beforehand, so that a lane's pairs follow one another in the result.
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.core.extents import is_dynamic
from fusewright.core.index import has_runs
from fusewright.fusion import expr as e
from fusewright.fusion.matmul import Dot
from fusewright.kernel.atom import run_in
from fusewright.schedule.gpu.atoms import as_operand
from fusewright.schedule.gpu.operands import Operand, packed
from fusewright.schedule.gpu.tiling import Product

_LEAST_WIDTH = 8


def interleaved(product: Product) -> Product:
    matmul, atom, column = product.matmul, product.atom.warp, product.matmul.column
    if not product.is_asynchronous or atom.operand.bits != 8 or is_dynamic(column.size):
        return product
    run = run_in(atom.c, atom.m)
    lanes = atom.n // run
    widest = product.chip.vector_bytes // e.apart(matmul.value)[0].dtype.bytes
    widths = (n for n in (2 * _LEAST_WIDTH, _LEAST_WIDTH) if n <= max(widest, _LEAST_WIDTH))
    fitting = (n for n in widths if column.size % (n * lanes) == 0)
    if not (width := next((n for n in fitting if has_runs(matmul.place, column, n)), 0)):
        return product
    at, group = column.index, width * lanes
    dealt = at // group * group + at // run % lanes * width + at % group // atom.n * run + at % run

    def reordered(dot: Dot) -> Operand | None:
        value = as_operand(e.substitute(dot.right, {column: dealt}), atom.operands[1])
        return packed(Operand(value, column, matmul.depth), value.dtype)

    rights = zip(product.operands, map(reordered, matmul.dots), strict=True)
    pairs = [(left, right) for (left, _), right in rights if right]
    if len(pairs) < len(product.operands):
        return product
    return replace(product, operands=tuple(pairs), lane_width=width, outlines={})

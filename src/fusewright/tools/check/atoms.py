"""Each matrix instruction in a chip's table, alone, on operands in the layouts that it declares."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import Array, DType
from fusewright.core.layout import Layout
from fusewright.kernel import ir
from fusewright.kernel.atom import SCALE_BLOCK, Format, MmaAtom, ScaledAtom, ScaleSet, WgmmaAtom
from fusewright.language.matrices import await_wgmma, descriptor, wgmma
from fusewright.language.tracer import tracing
from fusewright.target.chip import Chip
from fusewright.target.chips import with_tf32
from fusewright.tools.check.case import Case
from fusewright.tools.check.kernels import (
    Exercise,
    keep,
    kernel_case,
    own_part,
    sink,
    small_integers,
    source,
    swizzled,
)

_PANEL = 64


class OperandForm(StrEnum):
    """Where wgmma finds an operand."""

    ROWS = "rows"
    PANELS = "panels"  # of the transpose
    REGISTERS = "registers"


def atom_cases(plain: Chip) -> Iterator[Case]:
    chip = with_tf32(plain)
    for atom in chip.atoms:
        name = f"atom/{atom.m}x{atom.n}x{atom.k}-{operand_names(atom)}"
        yield kernel_case(name, warp_product, chip, atom)
    for group in chip.group_atoms:
        for form in _group_forms(group):
            name = "atom/wgmma-{}-n{}-{}-{}-{}".format(operand_names(group.warp), *form)
            yield kernel_case(name, group_product, chip, group, *form)
    for scaled in chip.scaled_atoms:
        formats = "-".join(each.value for each in scaled.formats)
        name = f"atom/scaled-{scaled.m}x{scaled.n}x{scaled.k}-{formats}"
        yield kernel_case(name, scaled_product, chip, scaled)
    for dtype in chip.packed_dots:
        yield kernel_case(f"atom/dot2-{dtype}", packed_dot, chip, dtype)
    for dtypes in chip.integer_dots:
        yield kernel_case("atom/dot-{}-{}-{}".format(*dtypes), byte_dot, chip, *dtypes)


def operand_names(atom: MmaAtom) -> str:
    return "tf32" if atom.is_tf32 else "-".join(map(str, atom.operands))


def fragments(matrix: Array, layout: Layout, lanes: int) -> Array:
    """Each lane's values."""
    return np.asarray(matrix.T.ravel()[layout(*np.indices((lanes, layout.size // lanes)))])


def _product(a: Array, b: Array) -> Array:
    return a.astype(np.float64) @ b.astype(np.float64).T


def warp_product(chip: Chip, atom: MmaAtom) -> Exercise:
    dtypes, layouts = (*atom.operands, atom.accumulator), (atom.a, atom.b, atom.c)
    with tracing("product", chip, blocks=1, threads=chip.lanes) as trace:
        keep(lang.mma(atom, *map(own_part, dtypes, (x.size // chip.lanes for x in layouts))))
    shapes = (atom.m, atom.k), (atom.n, atom.k), (atom.m, atom.n)
    a, b, c = map(small_integers, dtypes, shapes, range(3))
    inputs = [fragments(*each, chip.lanes) for each in zip((a, b, c), layouts, strict=True)]
    wanted = fragments(c + _product(a, b), atom.c, chip.lanes)
    # AMD's dot products have a shorter encoding too, with a `c` in its name.
    instruction = re.sub(r"dot\d", r"\g<0>c?", re.escape(atom.name))
    return Exercise(trace.kernel, inputs, [wanted], instruction)


def packed_dot(chip: Chip, dtype: DType) -> Exercise:
    with tracing("dot", chip, blocks=1, threads=chip.lanes) as trace:
        keep(lang.dot2(own_part(dtype, 4), own_part(dtype, 4), own_part(DType.F32, 2)))
    a, b = (small_integers(dtype, (2 * chip.lanes, 2), seed) for seed in (1, 2))
    c = small_integers(DType.F32, 2 * chip.lanes)
    wanted = c + (a.astype(float) * b.astype(float)).sum(1)
    return Exercise(trace.kernel, [a, b, c], [wanted], rf"dot2\w*_f32_{dtype}")


def byte_dot(chip: Chip, *dtypes: DType) -> Exercise:
    widths = [chip.arithmetic_bytes // each.bytes for each in dtypes]
    with tracing("dot", chip, blocks=1, threads=chip.lanes) as trace:
        keep(lang.integer_dot(*map(own_part, dtypes, widths)))
    a, b, c = map(small_integers, dtypes, [chip.lanes * each for each in widths], range(3))
    wanted = c + (a.astype(np.int64) * b).reshape(len(c), -1).sum(1)
    return Exercise(trace.kernel, [a, b, c], [wanted], "pdp|pmadd|[su]dot")


def scaled_kernel(chip: Chip, atom: ScaledAtom, *sets: tuple[ScaleSet, ScaleSet]) -> ir.Kernel:
    """It takes both operands and then their scales, and adds 1 to a product for each of `sets`."""
    with tracing("scaled", chip, blocks=1, threads=chip.lanes) as trace:
        a, b = (
            own_part(kind.dtype, layout.size * kind.bits // 8 // chip.lanes)
            for kind, layout in zip(atom.formats, (atom.a, atom.b), strict=True)
        )
        scales = own_part(DType.U8, 4), own_part(DType.U8, 4)
        for each in sets:
            keep(lang.scaled_mma(atom, a, b, 1, scales, each))
    return trace.kernel


def scaled_product(chip: Chip, atom: ScaledAtom) -> Exercise:
    """Every byte of the scales' registers has a value of its own, whether or not it counts."""
    rng, every = np.random.default_rng(0), atom.scale_sets
    sets = list(zip(every, (*every[1:], every[0]), strict=True))
    a, b = (rng.choice([-3, -1.5, 0, 0.5, 1, 2, 4], (rows, atom.k)) for rows in (atom.m, atom.n))
    registers = rng.integers(126, 130, (2, 4 * chip.lanes))

    def stored(matrix: Array, layout: Layout, kind: Format) -> Array:
        values = fragments(matrix, layout, chip.lanes)
        if kind is not Format.E2M1:
            return values
        nibbles = values.astype(DType.F4E2M1.numpy).view(np.uint8)
        return nibbles[:, ::2] | nibbles[:, 1::2] << 4

    def scaled(side: int, matrix: Array, chosen: ScaleSet) -> Array:
        row, k = np.indices(matrix.shape)
        at = atom.scales[side](row, k // SCALE_BLOCK, chosen.value)
        return np.asarray(matrix * 2.0 ** (registers[side, at] - 127))

    inputs = [*map(stored, (a, b), (atom.a, atom.b), atom.formats), *registers]
    products = (1 + _product(*map(scaled, (0, 1), (a, b), each)) for each in sets)
    wanted = [fragments(each, atom.c, chip.lanes) for each in products]
    return Exercise(scaled_kernel(chip, atom, *sets), inputs, wanted, re.escape(atom.name))


def _group_forms(atom: WgmmaAtom) -> Iterator[tuple[int, OperandForm, OperandForm, int]]:
    """Columns, the form of each operand, and the bytes of a line."""
    rows, panels, registers = OperandForm
    whole, *shorter = ir.SWIZZLE_WIDTHS
    yield 16, rows, rows, whole
    if atom.warp.other_operand is None:
        yield 48, registers, rows, whole
        yield from ((32, rows, rows, each) for each in shorter)
    if atom.transposes:
        yield max(atom.widths), rows, panels, whole
        yield 40, panels, rows, whole


def staged(dtype: DType, size: int) -> lang.Array:
    """The next parameter, copied to shared memory as it is."""
    x, run = source(dtype, size), ir.SWIZZLE_UNIT // dtype.bytes
    tile = lang.shared("tile", dtype, size, swizzled=True)
    with lang.loop(lang.thread() * run, size, lang.threads_per_block() * run) as at:
        tile.store(at, x.load(at, run, alignment=run), alignment=run)
    return tile


def _places(layout: Layout, count: int, stride: int) -> list[lang.Value]:
    """Where `count` fragments, side by side, lie in rows of `stride`. A warp has 16 rows."""
    found = [layout(lang.lane(), value) for value in range(layout.size // 32)]
    first = lang.join([(lang.warp() * 16 + at % 16) * stride + at // 16 for at in found])
    return [first + each * layout.size // 16 for each in range(count)]


def store_sums(atom: WgmmaAtom, total: lang.Variable, columns: int, rows: int) -> None:
    y, values = sink(atom.warp.accumulator, rows * columns), total.get()
    for index, at in enumerate(_places(atom.warp.c, columns // atom.warp.n, columns)):
        y.store(at, values[4 * index : 4 * index + 4])


def group_product(
    chip: Chip,
    atom: WgmmaAtom,
    columns: int,
    a_form: OperandForm,
    b_form: OperandForm,
    row_bytes: int = ir.SWIZZLE_ROW,
) -> Exercise:
    warp, depth, forms = atom.warp, row_bytes // atom.warp.operand.bytes, (a_form, b_form)
    a, b = map(small_integers, warp.operands, [(atom.m, depth), (columns, depth)], [1, 2])

    def stored(matrix: Array, form: OperandForm) -> Array:
        if form == OperandForm.PANELS:
            padded = np.pad(matrix, ((0, -len(matrix) % _PANEL), (0, 0)))
            matrix = padded.reshape(-1, _PANEL, depth).swapaxes(1, 2)
        return matrix.ravel() if form == OperandForm.REGISTERS else swizzled(matrix, row_bytes)

    def operands(data: Array, form: OperandForm) -> list[Any]:
        dtype = DType.of(data.dtype)
        if form == OperandForm.REGISTERS:
            array = source(dtype, data.size)
            return [array.load(each).ir for each in _places(warp.a, depth // warp.k, depth)]
        tile, starts = staged(dtype, data.size), range(0, depth, warp.k)
        if form == OperandForm.PANELS:
            return [descriptor(tile, k * _PANEL, True, _PANEL * depth) for k in starts]
        return [descriptor(tile, k, row_bytes=row_bytes) for k in starts]

    inputs = list(map(stored, (a, b), forms))
    with tracing("product", chip, blocks=1, threads=atom.warps * chip.lanes) as trace:
        pairs = enumerate(zip(*map(operands, inputs, forms), strict=True))
        total = lang.Variable(lang.spread(99, warp.accumulator, columns // 2))
        wgmma(atom, [ir.Wgmma(total.ir, x, y, overwrites=k == 0) for k, (x, y) in pairs])
        await_wgmma()
        store_sums(atom, total, columns, atom.m)
    instruction = re.escape(atom.name.replace("N", str(columns)))
    return Exercise(trace.kernel, inputs, [_product(a, b)], instruction)

"""Matrix instructions of every kind, and the loads that feed them."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.atom import MmaAtom, ScaledAtom, ScaleSet, WgmmaAtom
from fusewright.language.memory import Array, as_offset
from fusewright.language.tracer import current, error, require
from fusewright.language.values import Value, fma, join, spread


def mma(atom: MmaAtom, a: Value, b: Value, c: Value | float) -> Value:
    """`c + a @ b.T`, on fragments in the atom's layouts. The whole warp takes part."""
    chip = current().chip
    require(atom in chip.atoms, atom.name)
    fragments = (
        spread(a, atom.operand, atom.a.size // chip.lanes).ir,
        spread(b, atom.operands[1], atom.b.size // chip.lanes).ir,
        spread(c, atom.accumulator, atom.c.size // chip.lanes).ir,
    )
    return Value(current().define(ir.Mma, fragments[2].type, atom, *fragments))


def load_matrices(array: Array, offset: Value, count: int, *, transposed: bool = False) -> Value:
    """Reads 1, 2 or 4 matrices of 8 rows of 16 bytes; lane `8*i + r` names row `r` of the ith."""
    trace = current()
    require(trace.chip.matrix_loads, "matrix loads")
    if not isinstance(array.memory, ir.Shared) or count not in (1, 2, 4):
        raise error("a matrix load reads 1, 2 or 4 matrices from shared memory")
    if transposed and array.dtype.bits != 16:
        raise error(f"only 16-bit elements can be transposed, not {array.dtype}")
    type_ = ir.Type(array.dtype, count * 4 // array.dtype.bytes)
    return Value(trace.define(ir.LoadMatrices, type_, array.memory, offset.ir, transposed))


def load_transposed(array: Array, offset: Value) -> Value:
    """Each 16 lanes name the rows of a matrix, 8 bytes at a time, and each gets a column."""
    trace = current()
    require(trace.chip.transposing_loads, "transposing loads")
    if not isinstance(array.memory, ir.Shared) or array.dtype.bits not in (8, 16):
        raise error("a transposing load reads 8-bit or 16-bit elements from shared memory")
    type_ = ir.Type(array.dtype, ir.TRANSPOSED_BYTES // array.dtype.bytes)
    return Value(trace.define(ir.LoadTransposed, type_, array.memory, offset.ir))


def descriptor(
    array: Array,
    offset: Value | int,
    transposed: bool = False,
    panel: int = 0,
    row_bytes: int = ir.SWIZZLE_ROW,
) -> ir.MatrixDescriptor:
    """An operand in a swizzled array: rows of `k`, or if `transposed`, panels of rows of `mn`."""
    if not (isinstance(array.memory, ir.Shared) and array.memory.swizzled):
        raise error(f"wgmma reads a swizzled shared array, unlike {array.memory.name}")
    return ir.MatrixDescriptor(array.memory, as_offset(offset).ir, transposed, panel, row_bytes)


def wgmma(atom: WgmmaAtom, products: Sequence[ir.Wgmma]) -> None:
    """A group of warps starts a batch of products. `await_wgmma` makes their results readable."""
    trace, warp = current(), atom.warp
    require(atom in trace.chip.group_atoms, atom.name)
    if trace.threads % (atom.warps * trace.chip.lanes):
        raise error(f"{atom.name} needs whole groups of {atom.warps} warps")
    for product in products:
        total = product.accumulator.type
        columns = total.width * warp.n // warp.c.modes[1].size
        if total.dtype is not warp.accumulator or columns not in atom.widths:
            raise error(f"{total} is not an accumulator of {atom.name}")
        for operand, dtype in zip((product.a, product.b), warp.operands, strict=True):
            if isinstance(operand, ir.Ssa):
                if operand.type != (wanted := ir.Type(dtype, warp.a.modes[1].size)):
                    raise error(f"expected {wanted}, got {operand.type}")
            elif operand.memory.dtype is not dtype:
                raise error(f"this operand of {atom.name} is a swizzled shared array of {dtype}")
            elif operand.transposed and not atom.transposes:
                raise error(f"{atom.name} cannot transpose an operand")
    trace.add(ir.WgmmaBatch, atom, tuple(products))


def await_wgmma(pending: int = 0) -> None:
    """Waits for all but the latest `pending` batches of products."""
    current().add(ir.AwaitWgmma, pending)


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
    require(atom in trace.chip.scaled_atoms, atom.name)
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

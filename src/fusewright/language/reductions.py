"""Combines values across the threads of a block."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.scalar import Op
from fusewright.language.control import when
from fusewright.language.indices import IndexEmitter
from fusewright.language.memory import Array, shared
from fusewright.language.threads import lane_reduce
from fusewright.language.tracer import current, error, expect
from fusewright.language.values import Value, compute, fold, join

_FRESH_BYTES = 16 << 10
_FEW_PARTS = 4  # which every thread reads sooner than it passes another barrier


def block_reduce(
    op: Op,
    value: Value,
    threads: int | None = None,
    *,
    interleaved: bool = False,
    elementwise: bool = False,
) -> Value:
    """Combines all elements of all threads, which all take part and get the same bits.

    With `threads`, each team of so many has its own result. They are neighbours, unless the teams
    are `interleaved`. If `elementwise`, each element of a vector has its own too.
    """
    trace, indices = current(), IndexEmitter.current()
    size = trace.threads if threads is None else threads
    if op not in (Op.ADD, Op.MUL, Op.MAX, Op.MIN):
        raise error(f"threads are combined by ADD, MUL, MAX or MIN, not {op}")
    lanes = 1 if interleaved else min(size, trace.chip.lanes)
    if size < 1 or trace.threads % size or size % lanes:
        raise error(f"teams of {size} do not divide a block of {trace.threads} along its warps")
    value = expect(value, Value) if elementwise else fold(op, expect(value, Value))
    if lanes > 1:
        value = join([lane_reduce(op, element, lanes) for element in value])
    teams, parts, width = trace.threads // size, size // lanes, value.width
    if parts == 1:
        return value
    # 8- and 16-bit values widen, so that neighbours do not share a bank.
    narrow = DType.F32 if value.dtype.is_float else DType.I32
    dtype = value.dtype if value.dtype.bytes >= 4 else narrow
    scratch = _scratch(dtype, parts * teams * width)
    thread = indices.thread
    rank, team = (
        (thread // teams, thread % teams) if interleaved else (thread % size, thread // size)
    )
    across, down = (1, teams) if interleaved else (parts, 1)

    def place(part: Index | int) -> Index:
        return (team * across + Index.of(part) * down) * width

    with when(indices.below(rank % lanes, 1)):
        at = indices.index(place(rank // lanes))
        scratch.store(at, value.to(dtype), alignment=width & -width)
    if down == width == 1:
        return fold(op, indices.load(scratch, place(0), parts)).to(value.dtype)
    if interleaved and parts > _FEW_PARTS and teams * width <= trace.threads:
        return _by_columns(op, scratch, parts, teams * width, team * width, width).to(value.dtype)
    total = indices.load(scratch, place(0), width)
    for part in range(1, parts):
        total = compute(op, total, indices.load(scratch, place(part), width))
    return total.to(value.dtype)


def _by_columns(op: Op, table: Array, rows: int, columns: int, own: Index, width: int) -> Value:
    """One thread combines each column of a table, and then all read the results that they want."""
    indices, totals = IndexEmitter.current(), _scratch(table.dtype, columns, table)
    with when(indices.below(indices.thread, columns)):
        column = indices.thread % columns
        terms = [indices.load(table, column + row * columns) for row in range(rows)]
        totals.store(indices.index(column), fold(op, join(terms)))
    return indices.load(totals, own, width)


def _scratch(dtype: DType, size: int, busy: Array | None = None) -> Array:
    """Shared memory for one exchange. A fresh array spares a barrier, while they are few."""
    earlier: list[Array] = current().kept.setdefault(_scratch, [])
    taken = sum(each.memory.size * each.dtype.bytes for each in earlier)
    if taken + size * dtype.bytes > _FRESH_BYTES:
        for each in earlier:
            if each.dtype is dtype and each.memory.size >= size and each is not busy:
                return each
    earlier.append(shared("partials", dtype, size))
    return earlier[-1]

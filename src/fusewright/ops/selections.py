"""Results whose size depends on data. Each comes padded to its largest size, with a count."""

from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.progressions import keeps_below
from fusewright.ops.scans import cumulative


def true_positions(flags: Proxy) -> tuple[Proxy, Proxy]:
    """The positions along a vector that hold true and then the others, and how many hold true."""
    if not flags.size:
        return b.full((0,), 0, DType.I64), b.full((), 0, DType.I64)
    dtype = DType.I32 if keeps_below(flags.size, 2**31) else DType.I64
    steps = b.positions(flags.shape, 0).cast(dtype)
    before = cumulative(Op.ADD, flags.cast(dtype), 0, exclusive=True)
    # The others fill up from the end, which they can do without waiting for the count.
    places = b.where(flags, before, flags.size - 1 - (steps - before))
    count = b.reduce(Op.ADD, flags.cast(dtype), 0)
    return _permuted(steps, places).cast(DType.I64), count.cast(DType.I64)


@dataclass(frozen=True)
class Distinct:
    """The groups of equal rows. All but `groups` are padded."""

    firsts: Proxy  # the earliest row of each group
    groups: Proxy  # the group of each row
    sizes: Proxy
    count: Proxy


def distinct_rows(rows: Proxy, in_order: bool) -> Distinct:
    """Groups come in ascending order, or else as they first appear. All NaNs are one last value."""
    length, steps = rows.shape[0], b.positions(rows.shape[:1], 0)
    if not length:
        return Distinct(steps, steps, steps, b.full((), 0, DType.I64))
    order, is_first = (b.reshape(each, (length,)) for each in _sorted_runs(_row_keys(rows)))
    starts, count = true_positions(is_first)
    sizes = b.where(steps + 1 < count, b.pad(starts, 0, -1, 1), length) - starts
    groups, firsts = _run_numbers(order, is_first), b.gather(order, starts)
    if in_order:
        return Distinct(firsts, groups, sizes, count)
    appears = b.gather(firsts, groups).equals(steps)
    earliest, _ = true_positions(appears)
    numbers = cumulative(Op.ADD, appears.cast(DType.I64), 0, exclusive=True)
    sizes = b.gather(sizes, b.gather(groups, earliest))
    return Distinct(earliest, b.gather(numbers, b.gather(firsts, groups)), sizes, count)


def _row_keys(rows: Proxy) -> Proxy:
    """One integer for each row that sorts as the row does. Each round joins pairs of columns."""
    length = rows.shape[0]
    keys = b.order_keys(rows) if rows.size else b.full((length, 1), 0, DType.I32)
    while keys.shape[1] > 1:
        ranks = b.pad(_run_numbers(*_sorted_runs(keys)), 1, 0, keys.shape[1] % 2)
        keys = b.slice_axis(ranks, 1, 0, None, 2) * length + b.slice_axis(ranks, 1, 1, None, 2)
    return keys


def _sorted_runs(keys: Proxy) -> tuple[Proxy, Proxy]:
    """The order of each column, and where a new value begins in that order."""
    _, order = b.top_k(keys, keys.shape[0], 0, largest=False)
    ordered = b.take_along(keys, order, 0)
    differs = ~ordered.equals(b.pad(ordered, 0, 1, -1))
    return order, differs | (b.positions(keys.shape, 0) < 1)


def _run_numbers(order: Proxy, is_first: Proxy) -> Proxy:
    """How many distinct values are less than each, in the order before the sort."""
    return _permuted(cumulative(Op.ADD, is_first.cast(DType.I64), 0) - 1, order)


def _permuted(values: Proxy, places: Proxy) -> Proxy:
    return b.scatter(b.full(values.shape, 0, values.dtype), values, 0, places)

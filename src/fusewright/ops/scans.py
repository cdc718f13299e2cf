"""Running totals along an axis: by a routine on a GPU, and otherwise from masked reductions.

For those, a row is cut into chunks. Each element folds the earlier ones of its own chunk, and takes
the rest from a scan of the chunks' totals. So the work is linear, and a sum's order never varies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fusewright.core.dtypes import DType
from fusewright.core.extents import ORIGIN, greatest, is_dynamic, likely
from fusewright.core.index import Index
from fusewright.core.scalar import Op, identity
from fusewright.core.strides import clamped
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Scan
from fusewright.ops.progressions import keeps_below
from fusewright.ops.routines.launch import MOST_ELEMENTS
from fusewright.ops.routines.scan import scanned
from fusewright.target.chip import Chip

_CHUNK = 16
_LONGEST_DIRECT = 32  # a row this short is one chunk
_MOST_TOTALS = 256  # a run-time number of totals stays one chunk up to this, which spares plans
_MANY_ELEMENTS = 1 << 12
_FEW_TERMS, _WORTH_A_LAUNCH = 4, 1 << 18


@dataclass(frozen=True)
class _Monoid:
    neutral: float
    fold: Callable[[Proxy], Proxy]  # the last axis
    combine: Callable[[Proxy, Proxy], Proxy]


def cumulative(
    op: Op, x: Proxy, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Proxy:
    """The running ADD, MUL, MAX or MIN. It is carried in a wide type, and rounded once."""
    if x.dtype is DType.BOOL:
        op, codes = Op.MAX if op is Op.ADD else op, x.cast(DType.U8)
        return cumulative(op, codes, axis, exclusive=exclusive, reverse=reverse).cast(x.dtype)
    axis, node = b.resolve_axis(axis, x.rank), x.node
    if not x.size:
        return x
    return Proxy(Scan(x.dtype, node.extents, ORIGIN.get(), op, node, axis, exclusive, reverse))


def lowered_scan(node: Scan, chip: Chip) -> Proxy:
    """Masked reductions fuse with their neighbours, which suits short rows."""
    x, axis = Proxy(node.source), node.axis
    is_large = likely(x.shape[axis]) > _FEW_TERMS and likely(x.size) >= _WORTH_A_LAUNCH
    is_long = likely(x.shape[axis]) > _LONGEST_DIRECT
    if chip.lanes > 1 and (is_large or is_long) and keeps_below(x.size, MOST_ELEMENTS + 1):
        return scanned(node, chip, partial(lowered_scan, chip=chip))
    monoid = _monoid(node.op, x.dtype.wide)
    return _directed(monoid, x.widened(), axis, node.exclusive, node.reverse).cast(x.dtype)


def cumulative_log_sum_exp(
    x: Proxy, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Proxy:
    if not x.dtype.is_float:
        raise ModelError(f"a log-sum-exp is not defined for {x.dtype}")
    monoid = _Monoid(-math.inf, _log_sum_exp, _log_add_exp)
    return _directed(monoid, x.widened(), axis, exclusive, reverse).cast(x.dtype)


def segmented(op: Op, x: Proxy, keys: Proxy, axis: int) -> Proxy:
    """A running total that starts again at each new key. `keys` are sorted, and may broadcast."""
    return _scan(_monoid(op, x.dtype), x, axis, exclusive=False, keys=keys)


def _monoid(op: Op, dtype: DType) -> _Monoid:
    return _Monoid(identity(op, dtype), lambda x: b.reduce(op, x, -1), partial(b.apply, op))


def _log_sum_exp(x: Proxy) -> Proxy:
    peak = b.reduce(Op.MAX, x, -1, keep=True)
    return b.squeeze(peak + b.log_sum_of_powers(x - peak, x.equals(peak), -1), -1)


def _log_add_exp(x: Proxy, y: Proxy) -> Proxy:
    peak = b.maximum(x, y)
    return peak + b.log1p(b.exp(b.where(x.equals(y), 0, b.minimum(x, y) - peak)))


def _directed(monoid: _Monoid, x: Proxy, axis: int, exclusive: bool, reverse: bool) -> Proxy:
    axis, step = b.resolve_axis(axis, x.rank), -1 if reverse else 1
    if not x.size:
        return x
    totals = _scan(monoid, b.slice_axis(x, axis, step=step), axis, exclusive)
    return b.slice_axis(totals, axis, step=step)


def _along(x: Proxy, axis: int, extents: tuple[int, ...], place: Callable[..., Index]) -> Proxy:
    """`x` with `extents[0]` along the axis and any others appended, read at a place of those.

    What lies outside the row is some other element, for the caller to mask.
    """
    shape = (*b.with_extent(x.shape, axis, extents[0]), *extents[1:])
    indices, length = b.indices_of(shape), x.shape[axis]
    at = place(indices[axis], *indices[x.rank :])
    indices[axis] = clamped(at, length)
    return b.read(x, shape, indices[: x.rank])


def _is_one_chunk(x: Proxy, axis: int, are_totals: bool) -> bool:
    """Assuming that a row stays short can cost a plan, which only many rows are worth."""
    if not is_dynamic(length := x.shape[axis]) or greatest(length) <= _LONGEST_DIRECT:
        return greatest(length) <= _LONGEST_DIRECT
    if are_totals:
        return likely(length) <= _CHUNK and length <= _MOST_TOTALS
    is_short = likely(length) <= _LONGEST_DIRECT
    return is_short and likely(x.size) >= _MANY_ELEMENTS and length <= _LONGEST_DIRECT


def _scan(
    monoid: _Monoid,
    x: Proxy,
    axis: int,
    exclusive: bool,
    keys: Proxy | None = None,
    are_totals: bool = False,
) -> Proxy:
    length = x.shape[axis]
    is_direct = _is_one_chunk(x, axis, are_totals)
    chunk = length if is_direct else _CHUNK

    def within(i: Index) -> Index:
        return i if is_direct else i % chunk

    def peers(each: Proxy) -> Proxy:
        return _along(
            each, axis, (length, chunk), lambda i, k: k if is_direct else i // chunk * chunk + k
        )

    terms = peers(x)
    at = b.indices_of(terms.shape)
    counts = b.iota(terms.shape, at[-1] - within(at[axis])) < (0 if exclusive else 1)
    if keys is not None:
        counts &= peers(keys).equals(_along(keys, axis, (length, chunk), lambda i, _: i))
    own = monoid.fold(b.where(counts, terms, monoid.neutral))
    if is_direct:
        return own

    # The last chunk carries into none, so only whole ones are folded.
    chunks = (length - 1) // chunk if not is_dynamic(length) else (length + chunk - 1) // chunk

    def in_chunks(each: Proxy) -> Proxy:
        return _along(each, axis, (chunks, chunk), lambda c, k: c * chunk + k)

    def before(each: Proxy) -> Proxy:
        return _along(each, axis, (length,), lambda i: i // chunk - 1)

    terms, last_keys = in_chunks(x), None
    continues = b.iota(x.shape, b.indices_of(x.shape)[axis]) >= chunk
    if keys is not None:
        ends = b.slice_axis(in_chunks(keys), -1, chunk - 1)
        terms, last_keys = (
            b.where(in_chunks(keys).equals(ends), terms, monoid.neutral),
            b.squeeze(ends, -1),
        )
        continues &= before(last_keys).equals(keys)
    carried = _scan(
        monoid, monoid.fold(terms), axis, exclusive=False, keys=last_keys, are_totals=True
    )
    return b.where(continues, monoid.combine(before(carried), own), own)

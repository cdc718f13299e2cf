"""Asynchronous copies from global to shared memory: a thread's, TMA's, and gfx1250's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import ArrivalKind, Cache
from fusewright.language.memory import Array, as_offset
from fusewright.language.tracer import current, error, expect, require
from fusewright.language.values import Value, spread

Counts = Sequence[int]
Live = Sequence[tuple[int, int]]  # dimensions, each with the scalar that is its extent

_LONGEST_SIDE = 2**16 - 1
_PADDED_ROW_BYTES = [8 << doublings for doublings in range(8)]
_WIDEST_GAP_BYTES = 512
_MOST_ARRIVALS = 2**20 - 1


@dataclass(frozen=True)
class Transfer:
    """`count` elements from global to shared memory, aligned to 16 bytes or to their size."""

    destination: Array
    to: Value | int
    source: Array
    start: Value | int
    count: int

    def _traced(self, unit: int = 16) -> ir.RangeTransfer:
        to, source = self.destination.memory, self.source.memory
        if not (isinstance(to, ir.Shared) and isinstance(source, ir.Parameter)):
            raise error("an asynchronous copy goes from global to shared memory")
        if to.dtype is not source.dtype or self.count * to.dtype.bytes % unit:
            raise error(f"this copy moves a multiple of {unit} bytes between arrays of one type")
        return ir.RangeTransfer(
            to, as_offset(self.to).ir, source, as_offset(self.start).ir, self.count
        )


class PlainBox(tuple[int, ...]):
    """The sizes of a box that arrives unswizzled. It needs a tensor map of its own."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlainBox) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash((PlainBox, *self))


class RoundedBox(tuple[int, ...]):
    """The sizes of a box of float32 that arrives rounded to TF32, and swizzled."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RoundedBox) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash((RoundedBox, *self))


def tensor_map(
    memory: ir.Parameter,
    extents: Counts,
    strides: Counts,
    box: Counts,
    live: Live = (),
    windows: Sequence[tuple[int, int, int]] = (),
) -> Array:
    """Declares the kernel's next argument: the same memory, as TMA cuts it into boxes."""
    dtype, shape = memory.dtype, (tuple(extents), tuple(strides), tuple(box))
    if strides[0] != 1 or any(stride <= 0 or stride * dtype.bytes % 16 for stride in strides[1:]):
        raise error(f"strides {tuple(strides)} are not 1 and then multiples of 16 bytes")
    swizzled, width = not isinstance(box, PlainBox), box[0] * dtype.bytes
    if (width not in ir.SWIZZLE_WIDTHS if swizzled else width % ir.SWIZZLE_UNIT) or max(box) > 256:
        wide = "32, 64 or 128" if swizzled else f"a multiple of {ir.SWIZZLE_UNIT}"
        raise error(f"a box is {wide} bytes wide and at most 256 long, not {tuple(box)}")
    fields = memory.name, dtype, memory.size, memory.access, *shape, tuple(live), swizzled
    source = ir.TensorMapped(
        *fields, tuple(windows), isinstance(box, RoundedBox), varies=memory.varies
    )
    current().parameters.append(source)
    return Array(source)


@dataclass(frozen=True)
class TileTransfer:
    """One box to shared memory, with zeros for what lies outside the source."""

    destination: Array
    to: Value | int
    source: Array  # from `tensor_map`
    corner: Sequence[Value | int]

    def _traced(self) -> ir.TmaTransfer:
        to, source = self.destination.memory, expect(self.source.memory, ir.TensorMapped)
        is_alike = isinstance(to, ir.Shared) and to.swizzled >= source.swizzled
        if not (isinstance(to, ir.Shared) and is_alike and to.dtype is source.dtype):
            raise error(
                f"a box goes to a {'swizzled ' * source.swizzled}shared array of its own type"
            )
        corner = tuple(as_offset(each).to(DType.I32).ir for each in self.corner)
        return ir.TmaTransfer(to, as_offset(self.to).ir, source, corner)


def copy_async(transfer: Transfer, valid: Value | bool = True) -> None:
    """This thread starts to copy 4, 8 or 16 bytes, or to write zeros unless `valid`."""
    trace = current()
    require(trace.chip.async_copy, "asynchronous copies")
    if transfer.count * transfer.source.dtype.bytes not in trace.chip.async_copy_bytes:
        sizes = " or ".join(", ".join(map(str, trace.chip.async_copy_bytes)).rsplit(", ", 1))
        raise error(f"a thread copies {sizes} bytes on {trace.chip.name}")
    test = None if valid is True else spread(valid, DType.BOOL).ir
    trace.add(ir.AsyncCopy, transfer._traced(4), test, trace.chip.async_copy_in_order)


def commit_copies() -> None:
    """Closes a batch of this thread's copies."""
    current().add(ir.CommitCopies)


def await_copies(pending: int = 0) -> None:
    """Waits for all but the latest `pending` batches of this thread's copies."""
    current().add(ir.AwaitCopies, pending)


class Signals:
    """mbarriers. A slot completes a phase, counted from 0, after every so many `arrivals`."""

    def __init__(self, name: str, slots: int, *, arrivals: int = 1, per_warp: bool = False) -> None:
        trace = current()
        require(trace.chip.bulk_copy, "bulk copies")
        if not 0 < arrivals <= _MOST_ARRIVALS:
            raise error(f"a phase takes 1 to {_MOST_ARRIVALS} arrivals, not {arrivals}")
        self._memory = ir.Mbarriers(name, DType.U64, slots, per_warp, arrivals=arrivals)
        trace.add_shared(self._memory)

    def init(self, slot: Value | int) -> None:
        current().add(ir.InitMbarrier, self._memory, as_offset(slot).ir)

    def copy(
        self,
        slot: Value | int,
        transfers: Sequence[Transfer | TileTransfer],
        cache: Cache = Cache.DEFAULT,
    ) -> None:
        """One thread starts the transfers, whose end counts as one arrival."""
        traced = tuple(transfer._traced() for transfer in transfers)
        current().add(ir.BulkCopy, self._memory, as_offset(slot).ir, traced, cache)

    def arrive(self, slot: Value | int, by: ArrivalKind = ArrivalKind.THREAD) -> None:
        """Whoever awaits the phase sees what the thread, or the warp, did before."""
        current().add(ir.ArriveMbarrier, self._memory, as_offset(slot).ir, expect(by, ArrivalKind))

    def wait(self, slot: Value | int, phase: Value | int = 0) -> None:
        current().add(ir.AwaitMbarrier, self._memory, as_offset(slot).ir, as_offset(phase).ir)


def copy_tensor(
    first_row: Transfer,
    *,
    rows: int,
    stride: int,
    padding: int = 0,
    inside: tuple[Value | int, Value | int] | None = None,
) -> None:
    """A whole warp, whose lanes agree on every argument, has AMD's Tensor Data Mover copy a box.

    Rows lie `stride` elements apart in the source, and each is followed by a gap of `padding` in
    the destination. Elements beyond the first `inside` rows and columns arrive as zeros.
    """
    trace, columns, size = current(), first_row.count, first_row.source.dtype.bytes
    require(trace.chip.tensor_copy, "tensor copies")
    if not (0 < rows <= _LONGEST_SIDE and 0 < columns <= _LONGEST_SIDE and 0 <= stride < 2**48):
        raise error(f"a tensor copy cannot have {rows} rows of {columns}, at a stride of {stride}")
    has_gaps = columns * size in _PADDED_ROW_BYTES and 0 < padding * size <= _WIDEST_GAP_BYTES
    if padding and (not has_gaps or padding * size % 4):
        raise error(
            f"a gap is a multiple of 4 bytes up to {_WIDEST_GAP_BYTES}, and follows a row of a "
            f"power of two from 8 to 1024 bytes: not {padding * size} after {columns * size}"
        )
    extents = tuple(as_offset(each).to(DType.I32).ir for each in inside or (rows, columns))
    trace.add(ir.TensorCopy, first_row._traced(4), rows, stride, padding, extents)


def await_tensor_copies(pending: int = 0) -> None:
    """Waits for all but the latest `pending` of this warp's tensor copies."""
    if pending < 0:
        raise error(f"{pending} copies cannot be pending")
    current().add(ir.AwaitTensorCopies, pending)

"""Copies of padded boxes by AMD's Tensor Data Mover, which each warp instructs for itself."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.language.copies import Transfer
from fusewright.language.memory import as_offset
from fusewright.language.tracer import current, error
from fusewright.language.values import Value

_LONGEST_SIDE = 2**16 - 1
_PADDED_ROW_BYTES = [8 << doublings for doublings in range(8)]
_WIDEST_GAP_BYTES = 512


def copy_tensor(
    first_row: Transfer,
    *,
    rows: int,
    stride: int,
    padding: int = 0,
    inside: tuple[Value | int, Value | int] | None = None,
) -> None:
    """A whole warp, whose lanes agree on every argument, starts to copy one box.

    Rows lie `stride` elements apart in the source, and each is followed by a gap of `padding` in
    the destination. Elements beyond the first `inside` rows and columns arrive as zeros.
    """
    trace, columns, size = current(), first_row.count, first_row.source.dtype.bytes
    if not trace.chip.tensor_copy:
        raise error(f"{trace.chip.name} has no tensor copies")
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

"""Integer codes, with a scale and a zero point for each group: what their formats share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.llm.checkpoint.formats.tensors import NamedTensors
from fusewright.llm.checkpoint.matrices import WeightMatrix
from fusewright.llm.checkpoint.packed import PackedMatrix, Reordered
from fusewright.ops.packed import Encoding, Table

Read = Callable[[], Array]


def integer_matrix(
    shape: Sequence[int],
    bits: int,
    codes: Read,
    scales: tuple[Table, Read],
    zeros: Read | int,
    order: Read | None = None,
) -> WeightMatrix:
    """Each `Read` makes an array as an `Encoding` has it."""
    table, reads = scales[0], [codes, *([] if isinstance(zeros, int) else [zeros]), scales[1]]
    zero = zeros if isinstance(zeros, int) else Table(DType.U8, table.columns)
    matrix = PackedMatrix(shape, Encoding(bits, zero, (table,)), lambda: [x() for x in reads])
    return Reordered(matrix, order) if order else matrix


def shared_zero(zeros: Read) -> Read | int:
    """Symmetric codes store their one zero point for each group, but kernels need no table."""
    values = zeros()
    return int(values.flat[0]) if values.min() == values.max() else zeros


def column_order(own: NamedTensors, ending: str, columns: int, group: int | None) -> Read | None:
    """What sorts the columns by their groups, if a tensor gives those, and they need it."""
    if own.dtype(ending) is None:
        return None
    source = own.take(ending, (DType.I32, DType.I64), [columns])
    groups, plain = np.asarray(source), np.arange(columns) // (group or columns)
    if np.array_equal(groups, plain) or (groups == -1).all():  # or it was never filled in
        return None
    if not np.array_equal(np.sort(groups), plain):
        raise UnsupportedError(
            f"{own.stem}{ending} does not make groups of {group or columns}, which is not supported"
        )
    return lambda: np.argsort(np.asarray(source), kind="stable").astype(np.int32)

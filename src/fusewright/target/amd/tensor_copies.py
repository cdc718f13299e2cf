"""gfx1250's Tensor Data Mover (TDM), which takes a descriptor in a wave's scalar registers."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.target.amd import gcn, lanes
from fusewright.target.llvm.builder import LlvmValue, Raw, spell
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.llvm.vectors import join

_ENABLED, _IS_TENSOR = 1, 2 << 62


def start(lowering: Lowering, copy: ir.TensorCopy) -> None:
    builder, transfer = lowering.builder, copy.transfer

    def word(value: int) -> LlvmValue:
        return builder.constant(ir.Type(DType.U32), [value])

    def number(address: Raw, dtype: DType) -> LlvmValue:
        type = ir.Type(dtype)
        return lanes.uniform(builder.define(type, f"ptrtoint {address.typed} to {spell(type)}"))

    to = number(lowering.address(transfer.destination, transfer.to), DType.U32)
    source = number(lowering.address(transfer.source, transfer.start), DType.U64) | _IS_TENSOR
    rows, columns = (
        lanes.uniform(lowering.values[extent].at_least(0)).view(DType.U32) for extent in copy.inside
    )
    shape = [  # the extents have 32 bits, the box 16 and the stride 48, packed with no gaps
        word(_format(copy)),
        columns << 16,
        columns >> 16 | rows << 16,
        rows >> 16 | copy.columns << 16,
        word(copy.rows),
        word(copy.stride % 2**32),
        word(copy.stride >> 32),
        word(0),
    ]
    places = join([word(_ENABLED), to, source.view(DType.U32)])
    builder.run(gcn.TENSOR_TO_LDS, places, join(shape), builder.int32(0))


def wait(lowering: Lowering, wait: ir.AwaitTensorCopies) -> None:
    builder = lowering.builder
    builder.run(gcn.WAIT_FOR_TENSORS, builder.int16(min(wait.pending, gcn.MOST_PENDING)))
    builder.emit(f"fence {gcn.WAVE} acq_rel")


def _format(copy: ir.TensorCopy) -> int:
    """The size of an element, and the gap after each row. Lengths count 4-byte words."""
    size = copy.transfer.source.dtype.bytes
    fields = size.bit_length() - 1 << 16
    if copy.padding:
        interval, gap = copy.columns * size // 4, copy.padding * size // 4
        fields |= 1 << 20 | interval.bit_length() - 2 << 22 | gap - 1 << 25
    return fields

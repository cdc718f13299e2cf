"""Operators that pick elements by position."""

from fusewright.core.dtypes import DType
from fusewright.core.extents import same
from fusewright.core.formulas import computed
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


@operator("Gather", coded=True)
def _gather(call: Call) -> Proxy:
    return b.gather(call.input(0), call.input(1), call.integer("axis", 0))


@operator("GatherElements", coded=True)
def _gather_elements(call: Call) -> Proxy:
    return b.gather_elements(call.input(0), call.input(1), call.integer("axis", 0))


@operator("GatherND", coded=True)
def _gather_nd(call: Call) -> Proxy:
    return b.gather_nd(call.input(0), call.input(1), call.integer("batch_dims", 0))


@operator("OneHot")
def _one_hot(call: Call) -> Proxy:
    chosen, depth, choices = call.input(0).cast(DType.I64), call.number(1), call.input(2)
    if call.input(1).dtype.is_float:
        depth = computed(Op.CAST, DType.I64, depth)
    if choices.shape != (2,) or depth < 1:
        raise ModelError(f"it needs two values and a positive depth, not {choices} and {depth}")
    if call.opset >= 11:
        chosen = b.where(chosen < 0, chosen + depth, chosen)
    axis = b.resolve_axis(call.integer("axis", -1), chosen.rank + 1)
    chosen = b.unsqueeze(chosen, axis)
    hot = chosen.equals(b.positions(b.with_extent(chosen.shape, axis, depth), axis))
    return b.where(hot, b.gather(choices, b.constant(1)), b.gather(choices, b.constant(0)))


@operator("Trilu")
def _trilu(call: Call) -> Proxy:
    x = call.input(0)
    if x.rank < 2:
        raise ModelError(f"the input must hold matrices, and is {x}")
    *_, row, column = b.indices_of(x.shape)
    diagonal = b.iota(x.shape, column - row)
    edge = b.reshape(call.input(1), ()) if call.has_input(1) else b.constant(0, DType.I64)
    return b.where(diagonal >= edge if call.flag("upper", True) else diagonal <= edge, x, 0)


@operator("ReverseSequence")
def _reverse_sequence(call: Call) -> Proxy:
    x, lengths = call.input(0), call.input(1)
    batch, time = call.integer("batch_axis", 1), call.integer("time_axis", 0)
    if {batch, time} != {0, 1}:
        raise ModelError(f"batch_axis and time_axis must be 0 and 1, not {batch} and {time}")
    fits = x.rank > 1 and lengths.rank == 1 and same(lengths.size, x.shape[batch])
    if not (fits and lengths.dtype.is_signed):
        raise ModelError(f"the lengths {lengths} do not fit {x}")
    # A negative length is out of range too, and must not count from the end.
    checked = b.position(b.where(lengths < 0, x.shape[time] + 1, lengths), x.shape[time] + 1)
    steps, ends = b.positions(x.shape, time), b.arrange(checked, x.shape, [batch])
    return b.gather_elements(x, b.where(steps < ends, ends - 1 - steps, steps), time)

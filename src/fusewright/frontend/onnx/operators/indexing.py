"""Operators that pick elements by position."""

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, SubByte, operator
from fusewright.graph import builder
from fusewright.graph.builder import Proxy, constant, gather, reshape, where
from fusewright.graph.builder.shapes import resolve_axis, with_extent
from fusewright.graph.builder.tensor import indices_of, positions


@operator("Gather", packed=SubByte.MOVES)
def _gather(call: Call) -> Proxy:
    return gather(call.input(0), call.input(1), call.integer("axis", 0))


@operator("GatherElements", packed=SubByte.MOVES)
def _gather_elements(call: Call) -> Proxy:
    return builder.gather_elements(call.input(0), call.input(1), call.integer("axis", 0))


@operator("GatherND", packed=SubByte.MOVES)
def _gather_nd(call: Call) -> Proxy:
    return builder.gather_nd(call.input(0), call.input(1), call.integer("batch_dims", 0))


@operator("OneHot")
def _one_hot(call: Call) -> Proxy:
    chosen, depth, choices = call.input(0).cast(DType.I64), int(call.number(1)), call.input(2)
    if choices.shape != (2,) or depth < 1:
        raise ModelError(f"it needs two values and a positive depth, not {choices} and {depth}")
    if call.opset >= 11:
        chosen = where(chosen < 0, chosen + depth, chosen)
    axis = resolve_axis(call.integer("axis", -1), chosen.rank + 1)
    chosen = builder.unsqueeze(chosen, axis)
    hot = chosen.equals(positions(with_extent(chosen.shape, axis, depth), axis))
    return where(hot, gather(choices, constant(1)), gather(choices, constant(0)))


@operator("Trilu")
def _trilu(call: Call) -> Proxy:
    x = call.input(0)
    if x.rank < 2:
        raise ModelError(f"the input must hold matrices, and is {x}")
    *_, row, column = indices_of(x.shape)
    diagonal = builder.iota(x.shape, column - row)
    edge = reshape(call.input(1), ()) if call.has_input(1) else constant(0, DType.I64)
    return where(diagonal >= edge if call.flag("upper", True) else diagonal <= edge, x, 0)

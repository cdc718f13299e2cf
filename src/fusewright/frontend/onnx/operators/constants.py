"""Operators that make a tensor from attributes and shapes."""

import math

from fusewright.core.dtypes import DType
from fusewright.core.formulas import computed, is_open
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.frontend.onnx.measures import as_tensor
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


@operator("Constant")
def _constant(call: Call) -> Proxy:
    if call.has("value_int"):
        return b.constant(call.integer("value_int"), DType.I64)
    if call.has("value_ints"):
        return b.constant(call.ints("value_ints"), DType.I64)
    if call.has("value_float"):
        return b.constant(call.real("value_float"), DType.F32)
    if call.has("value_floats"):
        return b.constant(call.numbers("value_floats"), DType.F32)
    return call.weight("value").tensor()


@operator("ConstantOfShape")
def _constant_of_shape(call: Call) -> Proxy:
    shape = call.integers(0)
    if not call.has("value"):
        return b.full(shape, 0, DType.F32)
    return b.broadcast_to(b.reshape(call.weight("value").tensor(), ()), shape)


@operator("Shape", coded=True)
def _shape(call: Call) -> Proxy:
    shape = call.input(0).shape
    return as_tensor(shape[call.integer("start", 0) : call.integer("end", len(shape))])


@operator("Size", coded=True)
def _size(call: Call) -> Proxy:
    return b.constant(call.input(0).size, DType.I64)


@operator("Range")
def _range(call: Call) -> Proxy:
    call.require("stash_type", 1)
    dtype = b.of_one_type(*map(call.input, range(3)))[0].dtype
    start, limit, step = map(call.number, range(3))
    if step == 0:
        raise ModelError("the step cannot be 0")
    if dtype.is_integer:
        return b.arange(b.steps_between(start, limit, step), dtype, start, step)
    if not is_open(start, limit, step):
        return b.arange(max(math.ceil((limit - start) / step), 0), dtype, start, step)
    steps = computed(Op.DIV, DType.F64, computed(Op.SUB, DType.F64, limit, start), step)
    count = max(computed(Op.CAST, DType.I64, computed(Op.CEIL, DType.F64, steps)), 0)
    if not is_open(start, step):
        return b.arange(count, dtype, start, step)
    first, stride = (b.reshape(call.input(place), ()).cast(DType.F64) for place in (0, 2))
    return (b.arange(count, DType.F64) * stride + first).cast(dtype)


@operator("EyeLike")
def _eye_like(call: Call) -> Proxy:
    x = call.input(0)
    if x.rank != 2:
        raise ModelError(f"the input must be a matrix, not {x}")
    row, column = b.indices_of(x.shape)
    diagonal = b.iota(x.shape, column - row).equals(call.integer("k", 0))
    return diagonal.cast(call.dtype("dtype", x.dtype))

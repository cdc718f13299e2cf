"""ONNX's element types and tensors, wherever their bytes are kept."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fusewright.core.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.external import ExternalData, FileSpan, span_of
from fusewright.graph.builder import Proxy, constant, reshape
from fusewright.graph.nodes import Shape
from fusewright.ops.codes import field_type, labelled
from fusewright.ops.quantized import unpack, unpack_stream

_DTYPES = {  # an older onnx lacks some
    code: DType(name)
    for code in helper.get_all_tensor_dtypes()
    if (name := helper.tensor_dtype_to_np_dtype(code).name) in {each.value for each in DType}
}


def element_type(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an element type")
    name = TensorProto.DataType.Name(code).lower()
    raise UnsupportedError(f"the element type {name} is not supported")


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor of the model. One of a coded type stays in its bytes, packed as in the file."""

    array: Array
    shape: Shape
    dtype: DType

    def tensor(self) -> Proxy:
        stored, bits = constant(self.array), self.dtype.code_bits
        if not self.dtype.is_coded:
            return stored
        count = math.prod(self.shape)
        if 8 % bits:
            fields = unpack_stream(stored, bits, count)
        else:
            signed = field_type(self.dtype) is DType.I8
            fields = unpack(stored, bits, None if self.array.ndim > 1 else count, signed)
        return labelled(reshape(fields, self.shape), self.dtype)


def _listed_codes(proto: TensorProto, bits: int) -> Array:
    """The bytes that `raw_data` would hold. Codes that straddle bytes are listed one by one."""
    listed = np.array(proto.int32_data, np.int32).astype(np.uint8)
    if 8 % bits == 0:
        return listed
    stream = np.unpackbits(listed[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little")


def _storage(proto: TensorProto) -> tuple[DType, Shape]:
    """The type and shape of the array that holds a tensor."""
    shape = tuple(proto.dims)
    if any(extent < 0 for extent in shape):
        raise ModelError(f"the shape {list(shape)} has a negative extent")
    dtype = element_type(proto.data_type)
    if not dtype.is_coded:
        return dtype, shape
    bits = dtype.code_bits
    if shape and 8 % bits == 0 and shape[-1] * bits % 8 == 0:
        return DType.U8, (*shape[:-1], shape[-1] * bits // 8)
    return DType.U8, (-(-math.prod(shape) * bits // 8),)  # rows do not begin on bytes


def external_span(proto: TensorProto) -> FileSpan:
    dtype, shape = _storage(proto)
    return span_of(proto, math.prod(shape) * dtype.bytes)


def read_weight(proto: TensorProto, external: ExternalData, body: Array | None = None) -> Weight:
    """`body` is its `raw_data`, if that was read apart."""
    (dtype, shape), declared = _storage(proto), element_type(proto.data_type)
    size = math.prod(shape) * dtype.bytes
    if proto.data_location == TensorProto.EXTERNAL:
        data = external[span_of(proto, size)]
    elif body is not None:
        data = body
    elif proto.HasField("raw_data"):
        data = np.frombuffer(proto.raw_data, np.uint8)
    elif declared.is_coded:
        data = _listed_codes(proto, declared.code_bits)
    else:
        try:
            data = numpy_helper.to_array(proto).reshape(-1).view(np.uint8)
        except ValueError as error:
            raise ModelError(f"its values do not fill the shape {list(shape)}") from error
    if data.size != size:
        raise ModelError(f"it has {data.size} bytes, but its type and shape need {size}")
    array: Array = np.require(data.view(dtype.numpy).reshape(shape), requirements="A")
    array.flags.writeable = False
    return Weight(array, tuple(proto.dims), declared)

"""ONNX's element types and tensors, wherever their bytes are kept."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fusewright.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.builder import Tensor, constant, reshape
from fusewright.graph.builder.codes import field_type, labelled
from fusewright.graph.builder.quantized import unpack, unpack_stream
from fusewright.graph.nodes import Shape

LFS_POINTER = b"version https://git-lfs"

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

    def tensor(self) -> Tensor:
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


class WeightReader:
    """Reads tensors, and maps each external file once. `model` is the path that they are near."""

    def __init__(self, model: Path | None) -> None:
        self.model = model
        self.files: dict[str, Array] = {}

    def read(self, proto: TensorProto) -> Weight:
        shape = tuple(proto.dims)
        if any(extent < 0 for extent in shape):
            raise ModelError(f"the shape {list(shape)} has a negative extent")
        dtype = element_type(proto.data_type)
        if not dtype.is_coded:
            return Weight(self._elements(proto, dtype, shape), shape, dtype)
        bits = dtype.code_bits
        if shape and 8 % bits == 0 and shape[-1] * bits % 8 == 0:
            stored = (*shape[:-1], shape[-1] * bits // 8)
        else:  # rows do not begin on bytes
            stored = (-(-math.prod(shape) * bits // 8),)
        return Weight(self._elements(proto, DType.U8, stored), shape, dtype)

    def _elements(self, proto: TensorProto, dtype: DType, shape: Shape) -> Array:
        size = math.prod(shape) * dtype.bytes
        if proto.data_location == TensorProto.EXTERNAL:
            data = self._external(proto, size)
        elif proto.HasField("raw_data"):
            data = np.frombuffer(proto.raw_data, np.uint8)
        elif (declared := element_type(proto.data_type)).is_coded:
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
        return array

    def _external(self, proto: TensorProto, size: int) -> Array:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (offset.isdecimal() and length.isdecimal()):
            raise ModelError(f"{offset!r} and {length!r} are not an offset and a length")
        if location not in self.files:
            self.files[location] = _map_file(self._locate(location))
        data, end = self.files[location], int(offset) + int(length)
        if data.size < end:
            raise ModelError(
                f"the external data file {location!r} is cut short: "
                f"it has {data.size} bytes, and {end} are needed; download it again"
            )
        return data[int(offset) : end]

    def _locate(self, location: str) -> Path:
        if self.model is None:
            raise ModelError(
                f"its data is in the external file {location!r}; "
                "pass the model's path, or load the data into the ModelProto"
            )
        try:
            path = (self.model.parent / location).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise ModelError(f"cannot find the external data file {location!r}: {error}") from error
        # A download cache links the model and its data to one folder of blobs.
        folders = (self.model.parent.resolve(), self.model.resolve().parent)
        if not any(path.is_relative_to(folder) for folder in folders):
            raise ModelError(
                f"the external data file {location!r} is outside the model's folder; "
                "copy it there, and save the model again"
            )
        return path


def _map_file(path: Path) -> Array:
    try:
        if not path.is_file():
            raise ModelError(
                f"the external data file {path} is missing; "
                "download it too, and put it beside the model"
            )
        if not path.stat().st_size:
            return np.zeros(0, np.uint8)
        data = np.asarray(np.memmap(path, np.uint8, "r"))
    except OSError as error:
        raise ModelError(f"cannot read the external data file {path}: {error.strerror}") from error
    if data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
        raise ModelError(
            f"the external data file {path} is a Git LFS pointer; fetch it with `git lfs pull`"
        )
    return data

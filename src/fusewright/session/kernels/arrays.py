"""Reads other libraries' arrays: quickly on every launch, and in full when one is of a new kind."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.errors import InputError
from fusewright.kernel.arguments import Placeholder, TensorType
from fusewright.runtime import dlpack
from fusewright.runtime.gpu.arrays import DeviceArray, current_stream_of
from fusewright.runtime.libraries import CurrentStream, cupy_stream, torch_stream

Signature = tuple[Hashable, ...]  # a function, and the arguments that make it give a `Description`
Reader = Callable[[Any], tuple[Signature, int]]  # also gives the address

_HOST = dlpack.DeviceId(dlpack.CPU, 0)


@dataclass(frozen=True)
class Description:
    type: TensorType
    place: dlpack.DeviceId
    is_writable: bool = True
    current_stream: CurrentStream | None = None  # its library's, if that has streams
    exists: bool = True

    @property
    def is_on_host(self) -> bool:
        return self.place.kind in dlpack.HOST_KINDS


def describe(signature: Any) -> Description:
    description: Description = signature[0](*signature[1:])
    return description


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        self[kind] = _read_dlpack
        for module, name, reader in _LIBRARIES:
            if issubclass(kind, getattr(sys.modules.get(module), name, ())):
                self[kind] = reader
        return self[kind]


def _type(dtype: DType, shape: Any, strides: Any, unit: int = 1) -> TensorType:
    """`unit` is what one element measures in the strides."""
    if dtype.is_coded:
        raise InputError(f"kernels have no type {dtype.value}; pass its bytes as uint8")
    steps = []
    for extent, stride in zip(shape, strides, strict=True):
        is_usable = stride >= 0 and stride % unit == 0
        if extent > 1 and not is_usable:
            raise InputError("its strides are negative or split an element; pass a copy")
        steps.append(stride // unit if is_usable else 0)
    return TensorType(dtype, tuple(shape), tuple(steps))


def _read_numpy(array: Any) -> tuple[Signature, int]:
    facts = array.dtype, array.shape, array.strides, array.flags.writeable
    return (_describe_numpy, *facts), array.ctypes.data


def _describe_numpy(dtype: Any, shape: Any, strides: Any, is_writable: bool) -> Description:
    if not dtype.isnative:
        raise InputError("its bytes are not in this machine's order; pass a copy")
    return Description(_type(DType.of(dtype), shape, strides, dtype.itemsize), _HOST, is_writable)


def _read_torch(tensor: Any) -> tuple[Signature, int]:
    signature = _describe_torch, tensor.dtype, tensor.shape, tensor.stride(), tensor.device
    return signature, tensor.data_ptr()


def _describe_torch(dtype: Any, shape: Any, strides: Any, device: Any) -> Description:
    torch, name = sys.modules["torch"], str(dtype).removeprefix("torch.")
    if name not in {each.value for each in DType} or device.type not in ("cpu", "cuda"):
        raise InputError(f"tensors of {dtype} on {device} are not supported")
    type_ = _type(DType(name), shape, strides)
    if device.type == "cpu":
        return Description(type_, _HOST)
    place = dlpack.DeviceId(dlpack.ROCM if torch.version.hip else dlpack.CUDA, device.index)
    return Description(type_, place, current_stream=torch_stream(device.index))


def _read_cupy(array: Any) -> tuple[Signature, int]:
    data = array.data
    return (_describe_cupy, array.dtype, array.shape, array.strides, data.device_id), data.ptr


def _describe_cupy(dtype: Any, shape: Any, strides: Any, ordinal: int) -> Description:
    cuda = sys.modules["cupy"].cuda
    type_ = _type(DType.of(dtype), shape, strides, dtype.itemsize)
    place = dlpack.DeviceId(dlpack.ROCM if cuda.runtime.is_hip else dlpack.CUDA, ordinal)
    return Description(type_, place, current_stream=cupy_stream(ordinal))


class Lease(int):
    """An address that keeps its memory alive. A DLPack producer promises no more than that."""

    view: dlpack.ExportedMemory


def _read_dlpack(array: Any) -> tuple[Signature, int]:
    kind, ordinal = dlpack.place_of(array)
    place = dlpack.DeviceId(dlpack.CUDA if kind == dlpack.CUDA_MANAGED else kind, ordinal)
    view = dlpack.borrow(array, dlpack.DEFAULT_STREAMS.get(place.kind))
    facts = view.dtype, view.shape, view.strides, place, view.is_writable
    address = Lease(view.address)
    address.view = view
    return (_describe_dlpack, *facts), address


def _read_output(array: DeviceArray) -> tuple[Signature, int]:
    """A program's output follows the library that the program's input was from."""
    if not (current := current_stream_of([array])):
        return _read_dlpack(array)
    view = dlpack.borrow(array, current())
    facts = view.dtype, view.shape, view.strides, dlpack.place_of(array), True, current
    return (_describe_dlpack, *facts), view.address


def _describe_dlpack(
    dtype: np.dtype[Any],
    shape: Any,
    strides: Any,
    place: dlpack.DeviceId,
    is_writable: bool,
    current_stream: CurrentStream | None = None,
) -> Description:
    strides = strides or TensorType.dense(DType.of(dtype), shape).strides
    return Description(_type(DType.of(dtype), shape, strides), place, is_writable, current_stream)


def _read_placeholder(placeholder: Placeholder) -> tuple[Signature, int]:
    return (Description, placeholder.type, _HOST, True, None, False), 0


_LIBRARIES = (
    ("numpy", "ndarray", _read_numpy),
    ("torch", "Tensor", _read_torch),
    ("cupy", "ndarray", _read_cupy),
)
READERS = _Readers({Placeholder: _read_placeholder, DeviceArray: _read_output})

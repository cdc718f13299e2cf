"""DLPack: borrows other libraries' arrays, and lends ours."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError

CPU, CUDA, CUDA_HOST, ROCM, CUDA_MANAGED = 1, 2, 3, 10, 13
HOST_KINDS = (CPU, CUDA_HOST)
UNORDERED = -1  # the stream of a consumer that orders its own work
DEFAULT_STREAMS = {CUDA: 1, ROCM: 0}  # CUDA's is its legacy stream, which is PyTorch's default too
_KIND_NAMES = {CUDA: "CUDA device", CUDA_MANAGED: "CUDA device", ROCM: "ROCm device"}

_FAMILIES = {"i": 0, "u": 1, "f": 2, "bf": 4, "bool": 6, "f8e4m3": 10, "f8e5m2": 12}
_FAMILIES |= {"f8e4m3fnuz": 11, "f8e5m2fnuz": 13}
_CODES = {
    dtype.numpy: (_FAMILIES[family], dtype.bits)
    for dtype in DType
    if (family := str(dtype).removesuffix(str(dtype.bits))) in _FAMILIES
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("kind", ctypes.c_int32),
        ("ordinal", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# Where the tensor starts in the structure that each kind of capsule points to.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_READ_ONLY = 1  # among the flags that lie just before a versioned capsule's tensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _DLTensor:
    name = _capsule_name(capsule)
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


class DeviceId(NamedTuple):
    kind: int
    ordinal: int

    def __str__(self) -> str:
        return (
            f"{_KIND_NAMES.get(self.kind, f'a device of DLPack type {self.kind},')} {self.ordinal}"
        )


def place_of(value: Any) -> DeviceId:
    if not hasattr(value, "__dlpack_device__"):
        raise InputError(f"it is a {type(value).__name__}, not a NumPy or DLPack array")
    kind, ordinal = value.__dlpack_device__()
    return DeviceId(int(kind), int(ordinal or 0))


@dataclass(slots=True)
class ExportedMemory:
    """Memory that stays valid for as long as `owner` lives."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None is row-major
    owner: object
    is_writable: bool = True

    @property
    def is_contiguous(self) -> bool:
        if self.strides is None or 0 in self.shape:
            return True
        dense = 1
        for extent, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if extent > 1 and stride != dense:
                return False
            dense *= extent
        return True

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """The elements as unsigned integers, since this protocol cannot spell bfloat16."""
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, False),
            "typestr": f"=u{size}",
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides) if self.strides else None,
        }

    def as_host_array(self) -> Array:
        if 0 in self.shape:  # its address may be null
            return np.empty(self.shape, self.dtype)
        return np.asarray(self).view(self.dtype)


def host_array(address: int, dtype: DType, size: int) -> Array:
    """The caller keeps the memory alive."""
    return ExportedMemory(address, dtype.numpy, (size,), None, None).as_host_array()


def borrow(value: Any, stream: int | None = None) -> ExportedMemory:
    """The memory of a DLPack array, which its producer makes ready on `stream`."""
    try:
        try:
            capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before version 1.0
            capsule = value.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"it cannot be shared through DLPack: {error}") from error
    tensor = _tensor_in(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"its type (DLPack code {tensor.code}, {tensor.bits} bits) is unsupported")
    rank = tensor.rank
    strides = tuple(tensor.strides[:rank]) if tensor.strides else None
    # The capsule is left unconsumed, so its own destructor gives the memory back.
    address = tensor.data + tensor.byte_offset
    is_versioned = _capsule_name(capsule) == b"dltensor_versioned"
    flags = ctypes.c_uint64.from_address(ctypes.addressof(tensor) - 8).value if is_versioned else 0
    return ExportedMemory(
        address, dtype, tuple(tensor.shape[:rank]), strides, capsule, not flags & _READ_ONLY
    )


def lend(view: ExportedMemory, place: DeviceId) -> object:
    """A capsule that keeps the view's owner alive until its consumer lets go.

    A deleter may be called from any thread, during an exception or after Python has shut down,
    which no ctypes callback survives. So NumPy makes the capsule, without touching the memory,
    and its place and type are corrected afterwards.
    """
    if view.dtype not in _CODES:
        raise BufferError(f"DLPack has no type {view.dtype}; use np.asarray")
    capsule = np.asarray(view).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.kind, tensor.ordinal = place
    tensor.code, tensor.bits = _CODES[view.dtype]
    return capsule

"""A tensor map: TMA's description of a buffer, which a kernel takes by value."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from fusewright.kernel.ir import TensorMapped
from fusewright.runtime import host
from fusewright.runtime.gpu.driver import Gpu
from fusewright.target.nvidia.ptx import TENSOR_MAP_BYTES

_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # a copy only moves bits


class TensorMap:
    """Its bytes are in host memory at `address`, which never changes."""

    def __init__(self, gpu: Gpu, source: TensorMapped) -> None:
        api, size = gpu.api, source.dtype.bytes
        self._gpu, self._block = gpu, host.allocate(TENSOR_MAP_BYTES)
        self._source = source
        self._described: tuple[int, tuple[int, ...]] | None = None
        self.address = self._block.address
        name = "TFLOAT32" if source.rounded else _ELEMENTS[size]
        element = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
        self._kind = element, len(source.extents)
        # The first stride is implied, but the driver wants an array even if that leaves none.
        strides = [stride * size for stride in source.strides[1:]] or [0]
        swizzle = f"{source.box[0] * size}B" if source.swizzled else "NONE"
        self._encode, steps = api.cuTensorMapEncodeTiled, [1] * len(source.box)
        box: tuple[object, ...] = ([api.cuuint32_t(length) for length in source.box],)
        if source.windows:
            self._encode = api.cuTensorMapEncodeIm2col
            lower, upper, steps[1:-1] = map(list, zip(*source.windows, strict=True))
            box = lower, upper, *source.box[:2]
        self._shape = (
            [api.cuuint64_t(stride) for stride in strides],
            *box,
            [api.cuuint32_t(step) for step in steps],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )

    def describe(self, buffer_address: int, scalars: Sequence[int]) -> None:
        """`scalars` are the launch's, if they give any of its extents."""
        extents = self._source.extents_for(scalars) if scalars else self._source.extents
        if (buffer_address, extents) != self._described:
            gpu, start = self._gpu, buffer_address or self.address  # an empty array may have none
            given = *self._kind, start, [*map(gpu.api.cuuint64_t, extents)], *self._shape
            with gpu:
                encoded = gpu.call(self._encode, *given)
            ctypes.memmove(self.address, encoded.getPtr(), TENSOR_MAP_BYTES)
            self._described = buffer_address, extents

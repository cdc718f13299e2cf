"""Keeps arrays that are slow to make in the cache's folder for weights."""

from __future__ import annotations

import hashlib
import math
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import cache, reading
from fusewright.errors import ModelError

KIND = "weights"

_SPARED_BYTES = 2 << 30  # of the disk, for kernels and for whatever else is on it

ArrayLayout = Sequence[tuple[DType, tuple[int, ...]]]


def kept(
    key: str, version: str, layout: ArrayLayout, make: Callable[[], Sequence[Array]]
) -> Sequence[Array]:
    """What `make` gave for this key and version. Another version takes the entry's place."""
    entry = cache.path(KIND, key)
    seal = hashlib.sha256(repr((key, version, layout)).encode()).digest()
    with suppress(ModelError, OSError):
        if found := _read(entry, seal, layout):
            return found
    arrays = make()
    parts = [array.reshape(-1).view(np.uint8) for array in arrays]
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(entry.parent).free >= _SPARED_BYTES + sum(map(len, parts)):
            cache.write(entry, seal, _checksums(parts), *(part.data for part in parts))
    return arrays


def _read(entry: Path, seal: bytes, layout: ArrayLayout) -> list[Array] | None:
    sizes = [math.prod(shape) * dtype.bytes for dtype, shape in layout]
    starts = [*accumulate(sizes, initial=len(seal) + 4 * len(sizes))]
    with reading.opened(entry) as file:
        if file.size != starts[-1] or not (front := file.front(starts[0])).startswith(seal):
            return None
        parts = file.read_all([*zip(starts, sizes, strict=False)])
    if front != seal + _checksums(parts):
        return None
    with suppress(OSError):
        os.utime(entry)
    return [
        x.view(dtype.numpy).reshape(shape) for x, (dtype, shape) in zip(parts, layout, strict=True)
    ]


def _checksums(parts: Sequence[Array]) -> bytes:
    return b"".join(zlib.crc32(part.data).to_bytes(4, "little") for part in parts)

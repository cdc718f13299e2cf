"""What each version of NVIDIA's driver has. A version is CUDA's, such as 12020 for 12.2."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from fusewright.runtime.gpu.calls import DriverFunction

OLDEST = 12020

# cuda-bindings 13 binds the newest form of each function. All others that we call are in OLDEST.
EARLY_EDGES = 12030  # cuGraphGetEdges, and the edges along which a launch may start early
CONTEXT_EVENTS = 12050  # cuCtxRecordEvent
_ELAPSED_TIME = 12080  # cuEventElapsedTime


class _Release(NamedTuple):
    branch: int
    ptx: int  # the newest that it reads


_RELEASES = {
    12000: _Release(525, 80),
    12010: _Release(530, 81),
    12020: _Release(535, 82),
    12030: _Release(545, 83),
    12040: _Release(550, 84),
    12050: _Release(555, 85),
    12060: _Release(560, 85),
    12070: _Release(565, 86),
    12080: _Release(570, 87),
    12090: _Release(575, 88),
    13000: _Release(580, 90),
}


def named(version: int) -> str:
    cuda = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return f"R{_RELEASES[version].branch} ({cuda})" if version in _RELEASES else f"for {cuda}"


def ptx(version: int) -> int:
    return max(release.ptx for each, release in _RELEASES.items() if each <= version)


def first_with(ptx: int) -> int:
    return min(version for version, release in _RELEASES.items() if release.ptx >= ptx)


def elapsed_time(api: Any, version: int) -> DriverFunction:
    """An older driver has only the first form, which the bindings no longer offer."""
    if version >= _ELAPSED_TIME:
        return api.cuEventElapsedTime  # type: ignore[no-any-return]
    _, address, _ = api.cuGetProcAddress(b"cuEventElapsedTime", OLDEST, 0)
    result, event = ctypes.POINTER(ctypes.c_float), ctypes.c_void_p
    first_form = ctypes.CFUNCTYPE(ctypes.c_int, result, event, event)(int(address))

    def cuEventElapsedTime(start: Any, stop: Any) -> tuple[Any, float]:
        milliseconds = ctypes.c_float()
        status = first_form(ctypes.byref(milliseconds), int(start), int(stop))
        return api.CUresult(status), milliseconds.value

    return cuEventElapsedTime

"""The array libraries that have a current stream. DLPack has no way to ask for it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

CurrentStream = Callable[[], int]  # gives the handle of the calling thread's, or 0 for the default


def torch_stream(ordinal: int) -> CurrentStream:
    # The public way makes a Python object each time, which takes longer than a launch.
    return _on(getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", _ask_torch), ordinal)


def cupy_stream(ordinal: int) -> CurrentStream:
    return _on(_ask_cupy, ordinal)


def stream_of(kind: type, ordinal: int) -> CurrentStream | None:
    """For arrays of this class on that GPU."""
    for module, name, stream in ("torch", "Tensor", torch_stream), ("cupy", "ndarray", cupy_stream):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return stream(ordinal)
    return None


@functools.cache
def _on(ask: Callable[[int], int], ordinal: int) -> CurrentStream:
    """The same object each time, by which arrays of one library are known."""
    return functools.partial(ask, ordinal)


def _ask_torch(ordinal: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream)


def _ask_cupy(ordinal: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)

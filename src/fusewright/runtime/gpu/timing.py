"""Times work on the default stream, with events. All need the context."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Access, Kernel
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.runtime.gpu.driver import BoundFunction, Function, Gpu
from fusewright.runtime.gpu.memory import zeroed
from fusewright.runtime.workspace import address_table
from fusewright.target.chip import Chip
from fusewright.target.compile import generate

_WARM_UP = 3
_THREADS, _WORDS = 256, 4


class _Stopwatch:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._start, self._stop = (gpu.event_of(self, is_timed=True) for _ in range(2))

    def seconds(self, work: Callable[[], object]) -> float:
        gpu, calls = self._gpu, self._gpu.calls
        gpu.call(calls.record_event, self._start, gpu.stream)
        work()
        gpu.call(calls.record_event, self._stop, gpu.stream)
        gpu.call(calls.await_event, self._stop)
        return float(gpu.call(calls.elapsed_time, self._start, self._stop)) / 1e3


def time_whole(gpu: Gpu, work: Callable[[], object], repeats: int) -> list[float]:
    watch = _Stopwatch(gpu)
    return [watch.seconds(work) for _ in range(_WARM_UP + repeats)][_WARM_UP:]


def time_each_cold(
    gpu: Gpu, calls: Sequence[Callable[[], object]], repeats: int, *, prefer_shared: bool
) -> list[float]:
    """Runs the calls in order, so that each reads what it would in a run, but not from L2.

    The cache is emptied by reading: dirty lines would be written back at the kernel's expense.
    That also keeps the GPU busy while the host queues the call, so no host time is counted.
    """
    size = max(8 * gpu.cache_bytes, 1 << 20)
    ballast, (kernel, binary) = zeroed(gpu, size), _reader(gpu.chip, size)
    reader = Function(gpu, kernel, binary, prefer_shared=prefer_shared)
    flush, watch = BoundFunction(gpu, reader, address_table([ballast.address])), _Stopwatch(gpu)
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_WARM_UP + repeats):
        for seconds, call in zip(samples, calls, strict=True):
            flush.launch(gpu.stream)
            seconds.append(watch.seconds(call))
    return [statistics.median(seconds[_WARM_UP:]) for seconds in samples]


@functools.cache
def _reader(chip: Chip, size: int) -> tuple[Kernel, bytes]:
    """A kernel that reads `size` bytes, and writes nothing if they are zero."""
    words = size // DType.U32.bytes
    blocks = words // (_THREADS * _WORDS)
    with tracing("flush_cache", chip, blocks=blocks, threads=_THREADS) as trace:
        ballast = parameter("ballast", DType.U32, words, Access.WRITE)
        at = (lang.block() * _THREADS + lang.thread()) * _WORDS
        seen = ballast.load(at, _WORDS, alignment=_WORDS)
        with lang.when((seen[0] | seen[1] | seen[2] | seen[3]) > 0):
            ballast.store(at, 0)
    return trace.kernel, generate([trace.kernel], chip)[0].binary

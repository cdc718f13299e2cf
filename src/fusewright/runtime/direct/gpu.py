"""Runs a kernel on a GPU: on arrays that lie there, or on copies of the host's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.core.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.kernel import ir
from fusewright.kernel.arguments import TensorType, Traced
from fusewright.runtime.direct.arrays import Description
from fusewright.runtime.direct.runner import REPEATS, Runner
from fusewright.runtime.gpu import timing
from fusewright.runtime.gpu.driver import BoundFunction, Function, Gpu, uses_bulk_copies
from fusewright.runtime.gpu.memory import DeviceBlock, download
from fusewright.target.chip import Chip
from fusewright.target.compile import generate

_WIDEST = 16  # bytes in one access

# Never unloaded, since a graph that the caller has captured may launch one at any time.
_functions: dict[tuple[Gpu, bytes, int], Function] = {}


@functools.lru_cache(maxsize=256)
def _binary(kernel: ir.Kernel, chip: Chip) -> bytes:
    return generate([kernel], chip)[0].binary


def _download_elements(gpu: Gpu, type_: TensorType, address: int, span: Array) -> None:
    """What lies between a strided array's elements is not ours: another thread may write there."""
    if type_ == TensorType.dense(type_.dtype, type_.shape):
        download(gpu, address, span)
        return
    bits = span.view(f"u{span.itemsize}")  # which a copy cannot change
    download(gpu, address, fetched := np.empty_like(bits))
    layout = type_.shape, [stride * span.itemsize for stride in type_.strides]
    as_strided(bits, *layout)[...] = as_strided(fetched, *layout)


@dataclass(frozen=True)
class _Step:
    launch: Callable[[Any], None]


class GpuRunner(Runner):
    def __init__(
        self, traced: Traced, tensors: Sequence[Description], chip: Chip, gpu: Gpu
    ) -> None:
        super().__init__(traced, tensors)
        kernel, self._gpu, self.name = traced.kernel, gpu, f"the {gpu.name}"
        binary = _binary(kernel, chip)
        with gpu:
            if (key := (gpu, binary, kernel.shared_bytes)) not in _functions:
                prefers = uses_bulk_copies([kernel])
                _functions[key] = Function(gpu, kernel, binary, prefer_shared=prefers)
            function = copy.copy(_functions[key])
            function.kernel = kernel  # the same code may go with other tensor maps
            self._call = BoundFunction(gpu, function, self.table)
        self._has_maps = any(isinstance(each, ir.TensorMapped) for each in kernel.parameters)
        self._mapped: Sequence[int] = ()
        self._is_staged = all(tensor.is_on_host for tensor in tensors)
        if not self._is_staged:
            gpu.check_shared()
        # One for each library. An array with none has been made ready on the default stream.
        self._libraries = list(dict.fromkeys(tensor.current_stream for tensor in tensors))
        self._current_stream = next(filter(None, self._libraries), lambda: gpu.stream_number)
        self._is_plain = self._libraries == [self._current_stream]
        self._stream = functools.lru_cache(maxsize=64)(gpu.stream_numbered)
        self._launch_kernel, self._handle = gpu.calls.launch, function.handle
        self._threads, self._shared_bytes = kernel.threads, function.launch_bytes
        self._pointers = self._call.pointers

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> None:
        if self._is_plain:  # its library frees and writes to arrays in this stream's order
            self._launch(addresses, scalars, blocks, self._stream(self._current_stream()))
            return
        with self._gpu:
            run = self._run_staged if self._is_staged else self._run_borrowed
            run(addresses, scalars, blocks)

    def _streams(self) -> set[int]:
        return {(each() if each else 0) or self._gpu.stream_number for each in self._libraries}

    def _run_borrowed(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> None:
        gpu, stream = self._gpu, self._current_stream() or self._gpu.stream_number
        queue = self._stream(stream)
        if stream != gpu.stream_number and gpu.call(gpu.calls.is_capturing, queue):
            self._launch(addresses, scalars, blocks, queue)  # whoever replays it orders it
            return
        others = self._streams() - {stream}
        for other in others:
            gpu.order(other, stream)
        self._launch(addresses, scalars, blocks, queue)
        for other in others:
            gpu.order(stream, other)
        gpu.hold(addresses, stream)

    def _run_staged(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> None:
        gpu, arrays = self._gpu, self.host_arrays(addresses)
        places, _held = self._upload(addresses)
        self._launch(places, scalars, blocks, gpu.stream)
        gpu.wait()
        for n, (tensor, place, array) in enumerate(zip(self.tensors, places, arrays, strict=True)):
            if self.traced.writes(n):
                _download_elements(gpu, tensor.type, place, array)

    def _launch(
        self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int, stream: Any
    ) -> None:
        for address in addresses:
            if address % _WIDEST:
                self.check_alignment(addresses, self.traced.alignments)
        with self.lock:
            self.pack(addresses, scalars)
            if not blocks:
                return
            if self._has_maps and addresses != self._mapped:
                with self._gpu:
                    self._call.refresh()
                self._mapped = [*map(int, addresses)]  # which keeps no array alive
            geometry = blocks, 1, 1, self._threads, 1, 1, self._shared_bytes
            arguments = self._handle, *geometry, stream, self._pointers, 0
            # The caller's library has nearly always made the context current, and it is slow to.
            if not self._gpu.checks_context or self._launch_kernel(*arguments)[0]:
                with self._gpu:
                    self._gpu.call(self._launch_kernel, *arguments)

    def _upload(self, addresses: Sequence[int]) -> tuple[list[int], list[DeviceBlock]]:
        """Arrays that overlap on the host share one block, and so overlap on the GPU too."""
        gpu, places, blocks = self._gpu, list(addresses), list[DeviceBlock]()
        ends = [at + tensor.type.bytes for at, tensor in zip(addresses, self.tensors, strict=True)]
        stretches: list[list[int]] = []
        for n in sorted(range(len(addresses)), key=addresses.__getitem__):
            if not stretches or addresses[n] >= max(ends[each] for each in stretches[-1]):
                stretches.append([])
            stretches[-1].append(n)
        for inside in stretches:
            start, end = addresses[inside[0]], max(ends[n] for n in inside)
            # Where the array with the widest accesses is aligned, so are all that can be.
            widest = max(inside, key=self.traced.alignments.__getitem__)
            skew = (start - addresses[widest]) % _WIDEST
            blocks.append(DeviceBlock(gpu, skew + end - start))
            first = blocks[-1].address + skew
            if end > start:
                gpu.call(gpu.calls.upload, first, start, end - start)
            for n in inside:
                places[n] = first + addresses[n] - start
        return places, blocks

    def time(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> float:
        gpu, calls = self._gpu, self._gpu.calls
        with gpu:
            stream = self._stream(self._current_stream())
            if gpu.call(calls.is_capturing, stream):
                raise DeviceError(
                    "a kernel cannot be tuned while a graph is captured; launch it first"
                )
            for each in self._streams():
                gpu.call(calls.await_stream, self._stream(each))
            places, _held = self._upload(addresses) if self._is_staged else (addresses, [])
            sizes = {n: t.type.bytes for n, t in enumerate(self.tensors) if self.traced.writes(n)}
            copies = {n: DeviceBlock(gpu, size) for n, size in sizes.items()}
            spare = [copies[n].address if n in copies else at for n, at in enumerate(places)]

            def restore(on: Any) -> None:
                for n, size in sizes.items():
                    gpu.call(calls.queue_copy, spare[n], places[n], size, on)

            steps = _Step(restore), _Step(functools.partial(self._launch, spare, scalars, blocks))
            prefers = uses_bulk_copies([self.traced.kernel])
            return timing.time_each_cold(gpu, steps, REPEATS, prefer_shared=prefers)[1]

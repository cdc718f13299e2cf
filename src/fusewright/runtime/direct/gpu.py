"""Runs a kernel on a GPU: on arrays that lie there, or on copies of the host's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.errors import DeviceError
from fusewright.kernel import ir
from fusewright.kernel.arguments import Traced
from fusewright.runtime.direct.arrays import Description
from fusewright.runtime.direct.runner import REPEATS, Runner
from fusewright.runtime.gpu import timing
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpu.launch import Call, Function, uses_bulk_copies
from fusewright.runtime.gpu.memory import DeviceBlock, download
from fusewright.target.chip import Chip
from fusewright.target.compile import generate

_WIDEST = 16  # bytes in one access

# Never unloaded, since a graph that the caller has captured may launch one at any time.
_functions: dict[tuple[Gpu, bytes, int], Function] = {}


@functools.lru_cache(maxsize=256)
def _binary(kernel: ir.Kernel, chip: Chip) -> bytes:
    return generate([kernel], chip)[0].binary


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
            self._call = Call(gpu, function, self.table)
        self._has_maps = any(isinstance(each, ir.TileSource) for each in kernel.parameters)
        self._mapped: Sequence[int] = ()
        self._is_staged = all(tensor.is_on_host for tensor in tensors)
        streams = (tensor.current_stream for tensor in tensors if tensor.current_stream)
        self._current_stream = next(streams, lambda: gpu.stream_number)
        self._stream = functools.lru_cache(maxsize=64)(gpu.stream_numbered)
        self._launch_kernel, self._handle = gpu.calls.launch, function.handle
        self._threads, self._shared_bytes = kernel.threads, function.launch_bytes
        self._pointers = self._call.pointers

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> None:
        if not self._is_staged:
            self._launch(addresses, scalars, blocks, self._stream(self._current_stream()))
            return
        gpu = self._gpu
        with gpu:
            places, _held = self._upload(addresses)
            self._launch(places, scalars, blocks, gpu.stream)
            gpu.wait()
            for n, (place, array) in enumerate(
                zip(places, self.host_arrays(addresses), strict=True)
            ):
                if self.traced.writes(n):
                    download(gpu, place, array)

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
                self._mapped = addresses
            geometry = blocks, 1, 1, self._threads, 1, 1, self._shared_bytes
            arguments = self._handle, *geometry, stream, self._pointers, 0
            # The caller's library has nearly always made the context current, and it is slow to.
            if not self._gpu.checks_context or self._launch_kernel(*arguments)[0]:
                with self._gpu:
                    self._gpu.call(self._launch_kernel, *arguments)

    def _upload(self, addresses: Sequence[int]) -> tuple[list[int], list[DeviceBlock]]:
        """Arrays that overlap on the host share one block, and so overlap on the GPU too."""
        gpu, stretches = self._gpu, list[list[int]]()
        sizes = (tensor.type.bytes for tensor in self.tensors)
        for start, size in sorted(zip(addresses, sizes, strict=True)):
            if stretches and start < stretches[-1][1]:
                stretches[-1][1] = max(stretches[-1][1], start + size)
            else:
                stretches.append([start, start + size])
        blocks = {start: DeviceBlock(gpu, end - start) for start, end in stretches}
        for start, end in stretches:
            if end > start:
                gpu.call(gpu.calls.upload, blocks[start].address, start, end - start)
        firsts = [max(start for start in blocks if start <= address) for address in addresses]
        places = [blocks[f].address + a - f for f, a in zip(firsts, addresses, strict=True)]
        return places, list(blocks.values())

    def time(self, addresses: Sequence[int], scalars: Sequence[Any], blocks: int) -> float:
        gpu, calls = self._gpu, self._gpu.calls
        with gpu:
            stream = self._stream(self._current_stream())
            if gpu.call(calls.is_capturing, stream):
                raise DeviceError(
                    "a kernel cannot be tuned while a graph is captured; launch it first"
                )
            gpu.call(calls.await_stream, stream)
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

"""A user's kernel is a plan of one launch, whose device runs it on the caller's own arrays."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.core.dtypes import Array, DType
from fusewright.errors import DeviceError, InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.arguments import TensorType, Traced
from fusewright.kernel.ir import Scalar
from fusewright.language.captures import Captures
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime import dlpack
from fusewright.runtime.device import CompiledPlan, Device, LoadedPlan
from fusewright.runtime.gpu import timing
from fusewright.runtime.gpu.device import ALIGNMENT, GpuDevice
from fusewright.runtime.gpu.driver import Gpu, uses_bulk_copies
from fusewright.runtime.gpu.memory import DeviceBlock, download
from fusewright.runtime.targets import GPU_TARGETS, TARGETS_BY_FAMILY, Target, find_gpu, find_target
from fusewright.session.kernels.arrays import Description
from fusewright.simulator import Report
from fusewright.target.chip import Chip, Family

_REPEATS = 7  # of a timed launch
_TARGETS_BY_PLACE = {dlpack.CUDA: "cuda", dlpack.ROCM: "hip"}
_WITHOUT_A_GPU = 'to run it anyway, use `.on("cpu")` or `.on("sm_90", simulate=True)`'

_loaded: WeakKeyDictionary[Traced, dict[Gpu | None, LoadedPlan]] = WeakKeyDictionary()


class Geometry(Protocol):
    blocks: int
    grid: tuple[int, ...]
    threads: int


def target_for(name: str, tensors: Sequence[Description], *, simulate: bool) -> Target:
    """A kernel is written for a GPU, so unlike a model it never falls back on the CPU."""
    if name not in GPU_TARGETS or simulate:
        return find_target(name, simulate=simulate)
    return Target(_gpu(name, tensors).chip)


def runner_for(traced: Traced, tensors: Sequence[Description], target: Target) -> Runner:
    chip = target.chip
    if not all(tensor.exists for tensor in tensors):
        raise InputError("a placeholder has no elements: it is for `compile`, or for an operator")
    if target.simulate or chip.family is Family.CPU:
        device = target.open(is_lent=True)
        if away := [tensor.place for tensor in tensors if not tensor.is_on_host]:
            raise InputError(f"an array is on {away[0]}, but the kernel runs on {device.name}")
        needs = [1 if target.simulate else tensor.type.dtype.bytes for tensor in tensors]
        return Runner(traced, tensors, device, _load(traced, chip, device), needs)
    gpu = _gpu(TARGETS_BY_FAMILY[chip.family], tensors, target.ordinal)
    gpu.check_runs(chip, [traced.kernel], "kernel")
    device = GpuDevice(gpu, is_lent=True)
    kind: type[GpuRunner] = _Staged
    if not all(tensor.is_on_host for tensor in tensors):
        gpu.check_shared()
        first, *others = {tensor.current_stream for tensor in tensors}
        # One library frees and writes to its arrays in the order of its stream.
        kind = GpuRunner if first and not others else _Borrowed
    return kind(traced, tensors, device, _load(traced, chip, device, gpu), traced.alignments)


def _gpu(name: str, tensors: Sequence[Description], ordinal: int | None = None) -> Gpu:
    places = {"the host" if tensor.is_on_host else str(tensor.place) for tensor in tensors}
    if len(places) > 1:
        raise InputError(
            f"a kernel's arrays lie in one place, not on {' and '.join(sorted(places))}"
        )
    if tensors and not tensors[0].is_on_host:
        place = tensors[0].place
        if place.kind not in _TARGETS_BY_PLACE or name not in (
            "auto",
            _TARGETS_BY_PLACE[place.kind],
        ):
            raise DeviceError(f'a kernel for "{name}" cannot be launched on {place}')
        if ordinal not in (None, place.ordinal):
            raise DeviceError(f'a kernel for "{name}:{ordinal}" cannot be launched on {place}')
        return find_gpu(_TARGETS_BY_PLACE[place.kind], place.ordinal)
    try:
        return find_gpu(name, ordinal or 0)
    except DeviceError as error:
        raise DeviceError(f"{error}; {_WITHOUT_A_GPU}") from None


def _load(traced: Traced, chip: Chip, device: Device, gpu: Gpu | None = None) -> LoadedPlan:
    """A run's scalars are the kernel's, and then its number of blocks."""
    if gpu not in (loaded := _loaded.setdefault(traced, {})):
        kernel, blocks = traced.kernel, Scalar("blocks", DType.I32)
        tensors = tuple(
            Buffer(
                each.name, Role.STATE if traced.writes(n) else Role.INPUT, each.dtype, (each.size,)
            )
            for n, each in enumerate(kernel.parameters[: len(traced.alignments)])
        )
        arguments = tuple(tensors[source] for source in traced.sources)
        if len(arguments) < len(kernel.parameters):
            arguments += (Buffer("fault", Role.FAULT, DType.U32, (1,)),)
        launch = Launch(
            kernel, arguments, scalars=kernel.scalars, blocks=blocks, checked=traced.checked
        )
        plan = Plan(tensors, (), (), (launch,), scalars=(*kernel.scalars, blocks))
        loaded[gpu] = device.load(CompiledPlan(plan, chip))
    return loaded[gpu]


class Runner:
    """For arrays of one kind. `addresses` has one for each tensor."""

    captures: Captures  # what the kernel was traced with
    rows: tuple[int, ...]  # of each dynamic tensor

    def __init__(
        self,
        traced: Traced,
        tensors: Sequence[Description],
        device: Device,
        plan: LoadedPlan,
        needs: Sequence[int],
    ) -> None:
        """`needs` are the bytes that must divide each address."""
        self.traced, self.device, self._tensors, self._run_at = traced, device, tensors, plan.run_at
        self._needs, self._widest = needs, max(needs, default=1)
        self._written = [n for n in range(len(tensors)) if traced.writes(n)]
        # One for each library. An array with none has been made ready on the default stream.
        self._libraries = dict.fromkeys(tensor.current_stream for tensor in tensors)
        self._current_stream = next(filter(None, self._libraries), lambda: 0)

    def run(
        self, addresses: list[int], scalars: tuple[Any, ...], launch: Geometry
    ) -> Report | None:
        for address in addresses:
            if address % self._widest:
                self._check_alignment(addresses)
        numbers = *scalars, *self.rows, *launch.grid, launch.blocks
        return self._run_at(addresses, numbers, self._current_stream())

    def time(self, addresses: list[int], scalars: tuple[Any, ...], launch: Geometry) -> float:
        """The seconds of a launch on copies of what it writes."""
        samples = []
        for _ in range(_REPEATS):
            copies = {n: self._span(n, addresses[n]).copy() for n in self._written}
            spare = [copies[n].ctypes.data if n in copies else at for n, at in enumerate(addresses)]
            start = time.perf_counter()
            self.run(spare, scalars, launch)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)

    def _check_alignment(self, addresses: Sequence[int]) -> None:
        kernel = self.traced.kernel
        for tensor, address, needed in zip(kernel.parameters, addresses, self._needs, strict=False):
            if address % needed:
                raise InputError(
                    f"argument `{tensor.name}` of {kernel.name}: it is accessed {needed} bytes at "
                    "a time, and not aligned to that; pass a copy"
                )

    def _span(self, tensor: int, address: int) -> Array:
        type_ = self._tensors[tensor].type
        return dlpack.host_array(address, type_.dtype, type_.span)


class GpuRunner(Runner):
    device: GpuDevice

    def time(self, addresses: list[int], scalars: tuple[Any, ...], launch: Geometry) -> float:
        with (gpu := self.device.gpu):
            if gpu.call(gpu.calls.is_capturing, gpu.queue(self._current_stream())):
                raise DeviceError(
                    "a kernel cannot be tuned while a graph is captured; launch it first"
                )
            for each in self._streams():
                gpu.call(gpu.calls.await_stream, gpu.queue(each))
            self._check_alignment(addresses)
            sizes = {n: self._tensors[n].type.bytes for n in self._written}
            copies = {n: DeviceBlock(gpu, size) for n, size in sizes.items()}
            spare = [copies[n].address if n in copies else at for n, at in enumerate(addresses)]

            def restore() -> None:
                for n, size in sizes.items():
                    gpu.call(gpu.calls.queue_copy, spare[n], addresses[n], size, gpu.stream)

            numbers = *scalars, *self.rows, *launch.grid, launch.blocks
            steps = restore, partial(self._run_at, spare, numbers, 0)
            prefers = uses_bulk_copies([self.traced.kernel])
            return timing.time_each_cold(gpu, steps, _REPEATS, prefer_shared=prefers)[1]

    def _streams(self) -> set[int]:
        return {each() if each else 0 for each in self._libraries}


class _Borrowed(GpuRunner):
    """For arrays of several libraries, or of one whose stream is unknown."""

    def run(self, addresses: list[int], scalars: tuple[Any, ...], launch: Geometry) -> None:
        with (gpu := self.device.gpu):
            if gpu.is_capturing(stream := self._current_stream()):
                super().run(addresses, scalars, launch)  # whoever replays it orders it
                return
            others = self._streams() - {stream}
            for other in others:
                gpu.order(other, stream)
            super().run(addresses, scalars, launch)
            for other in others:
                gpu.order(stream, other)
            gpu.hold(addresses, stream)


class _Staged(GpuRunner):
    """For arrays on the host, which are copied to the GPU, and back if they are stored to."""

    def run(self, addresses: list[int], scalars: tuple[Any, ...], launch: Geometry) -> None:
        with (gpu := self.device.gpu):
            places, _held = self._upload(addresses)
            super().run(places, scalars, launch)
            gpu.wait()
            for n in self._written:
                _download_elements(
                    gpu, self._tensors[n].type, places[n], self._span(n, addresses[n])
                )

    def time(self, addresses: list[int], scalars: tuple[Any, ...], launch: Geometry) -> float:
        with self.device.gpu:
            places, _held = self._upload(addresses)
            return super().time(places, scalars, launch)

    def _upload(self, addresses: Sequence[int]) -> tuple[list[int], list[DeviceBlock]]:
        """Arrays that overlap on the host share one block, and so overlap on the GPU too."""
        gpu, places, blocks = self.device.gpu, list(addresses), list[DeviceBlock]()
        ends = [at + tensor.type.bytes for at, tensor in zip(addresses, self._tensors, strict=True)]
        stretches: list[list[int]] = []
        for n in sorted(range(len(addresses)), key=addresses.__getitem__):
            if not stretches or addresses[n] >= max(ends[each] for each in stretches[-1]):
                stretches.append([])
            stretches[-1].append(n)
        for inside in stretches:
            start, end = addresses[inside[0]], max(ends[n] for n in inside)
            # Where the array with the widest accesses is aligned, so are all that can be.
            widest = max(inside, key=self._needs.__getitem__)
            skew = (start - addresses[widest]) % ALIGNMENT
            blocks.append(DeviceBlock(gpu, skew + end - start))
            first = blocks[-1].address + skew
            if end > start:
                gpu.call(gpu.calls.upload, first, start, end - start)
            for n in inside:
                places[n] = first + addresses[n] - start
        return places, blocks


def _download_elements(gpu: Gpu, type_: TensorType, address: int, span: Array) -> None:
    """What lies between a strided array's elements is not ours: another thread may write there."""
    if type_ == TensorType.dense(type_.dtype, type_.shape):
        download(gpu, address, span)
        return
    bits = span.view(f"u{span.itemsize}")  # which a copy cannot change
    download(gpu, address, fetched := np.empty_like(bits))
    layout = type_.shape, [stride * span.itemsize for stride in type_.strides]
    as_strided(bits, *layout)[...] = as_strided(fetched, *layout)

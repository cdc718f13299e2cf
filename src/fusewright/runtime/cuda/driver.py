"""The GPU as the driver shows it: its context, its errors, and the order of work on it."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fusewright.errors import DeviceError
from fusewright.runtime import dlpack
from fusewright.target.chip import Chip
from fusewright.target.nvidia.chips import GENERATIONS

# The driver and DLPack give the legacy default stream the same number. It is PyTorch's and
# CuPy's default too, so their next write to an input cannot overtake a run that still reads it.
DEFAULT_STREAM = 1


@functools.cache
def first_gpu() -> Gpu:
    """The first one that CUDA_VISIBLE_DEVICES leaves. Raises DeviceError if there is none."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("no NVIDIA GPU can be used: cuda-bindings is not installed") from None
    return Gpu(driver)


class Gpu:
    """Calls need its primary context, which is current inside `with gpu:`."""

    def __init__(self, api: Any, ordinal: int = 0) -> None:
        self.api = api
        try:
            (status,) = api.cuInit(0)
        except (RuntimeError, OSError):
            raise DeviceError("no NVIDIA GPU can be used: the driver is not installed") from None
        if status:
            raise DeviceError(f"no NVIDIA GPU can be used: the driver says {status.name}")
        self.place = dlpack.Place(dlpack.CUDA, ordinal)
        self._device = self.call(api.cuDeviceGet, ordinal)
        self.name: str = self.call(api.cuDeviceGetName, 256, self._device).split(b"\0")[0].decode()
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self._context = self.call(api.cuDevicePrimaryCtxRetain, self._device)
        self.stream = api.CUstream(DEFAULT_STREAM)
        self.capture_lock = threading.Lock()  # calls that involve every stream break a capture
        self._process = os.getpid()
        self._unreleased: deque[tuple[Callable[[Any], Any], Any]] = deque()
        self._held: deque[tuple[Any, object]] = deque()
        self._held_lock = threading.Lock()
        self._spare_events: list[Any] = []

    def __enter__(self) -> None:
        self.call(self.api.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        self.api.cuCtxPopCurrent()

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """What a driver function returns besides its status: nothing, one value, or a tuple."""
        results = function(*arguments)
        if results[0]:
            raise DeviceError(f"the NVIDIA driver failed in {function.__name__}: {results[0].name}")
        return results[1] if len(results) == 2 else results[1:]

    def attribute(self, name: str) -> int:
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call(self.api.cuDeviceGetAttribute, which, self._device))

    @functools.cached_property
    def chip(self) -> Chip:
        """The newest known chip whose code this GPU runs, with this GPU's own sizes."""
        known = [each for each in GENERATIONS.values() if each.capability <= self.capability]
        if not known:
            raise DeviceError(
                f"the {self.name} is sm_{self.capability}, and {next(iter(GENERATIONS))} "
                "is the oldest NVIDIA chip that is supported"
            )
        chip = max(known, key=lambda generation: generation.capability).chip
        shared = min(chip.shared_bytes, self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        return replace(chip, processors=self.attribute("MULTIPROCESSOR_COUNT"), shared_bytes=shared)

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Releases a handle once its owner is gone and the work queued until then is done."""
        weakref.finalize(owner, self._release, release, handle).atexit = False

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        if os.getpid() == self._process:
            self._unreleased.append((release, handle))
            self._release_all()

    def _release_all(self) -> None:
        """The collector may call at any time. During a capture, this is left to a later call."""
        if not self.capture_lock.acquire(blocking=False):
            return
        try:
            # A context that has failed refuses these too, and the next real call reports that.
            while self._unreleased and not self.api.cuCtxPushCurrent(self._context)[0]:
                release, handle = self._unreleased.popleft()
                self.api.cuStreamSynchronize(self.stream)
                release(handle)
                self.api.cuCtxPopCurrent()
        finally:
            self.capture_lock.release()

    def wait(self) -> None:
        self.call(self.api.cuStreamSynchronize, self.stream)
        self._let_go()
        if self._unreleased:
            self._release_all()

    def hold(self, owner: object) -> None:
        """Keeps `owner` alive until the work queued so far is done, and lets earlier ones go."""
        self._let_go()
        event = self._event()
        self.call(self.api.cuEventRecord, event, self.stream)
        self._held.append((event, owner))

    def _let_go(self) -> None:
        with self._held_lock:
            while self._held and not self.api.cuEventQuery(self._held[0][0])[0]:
                self._spare_events.append(self._held.popleft()[0])

    def lead(self, stream: int) -> None:
        """Makes another stream wait for the work queued so far."""
        event = self._event()
        self.call(self.api.cuEventRecord, event, self.stream)
        self.call(self.api.cuStreamWaitEvent, self.api.CUstream(stream), event, 0)
        self._spare_events.append(event)

    def follow_all_streams(self) -> None:
        """Makes later work wait for what every stream has queued, even one since destroyed."""
        event = self._event()
        with self.capture_lock:
            self.call(self.api.cuCtxRecordEvent, self._context, event)
        self.call(self.api.cuStreamWaitEvent, self.stream, event, 0)
        self._spare_events.append(event)

    def _event(self) -> Any:
        try:
            return self._spare_events.pop()
        except IndexError:
            untimed = int(self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            return self.call(self.api.cuEventCreate, untimed)

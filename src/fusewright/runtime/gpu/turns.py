"""Keeps a plan's runs in order, whichever streams they are on. All need the context."""

from __future__ import annotations

from fusewright.runtime.gpu.driver import Gpu


class RunOrder:
    """Runs share an arena and staging memory, so each waits for the one before it.

    A caller may destroy a stream once its call returns, so a run there leaves an event. The
    default stream is always there to be asked, so a run on it costs nothing.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._is_aside = gpu, False
        self._done = gpu.call(gpu.calls.create_event, gpu.untimed_flags)
        gpu.release_with(self, gpu.calls.destroy_event, self._done)

    def precede(self, stream: int) -> None:
        """Makes a stream wait for the runs so far."""
        gpu = self._gpu
        if self._is_aside:
            gpu.call(gpu.calls.follow_event, gpu.stream_numbered(stream), self._done, 0)
        else:
            gpu.order(gpu.stream_number, stream)

    def wait(self) -> None:
        """Makes the host wait for them."""
        self.precede(self._gpu.stream_number)
        self._gpu.wait()

    def ran_on(self, stream: int) -> None:
        """Ends a turn that began with `precede`."""
        gpu = self._gpu
        if is_aside := stream != gpu.stream_number:
            gpu.call(gpu.calls.record_event, self._done, gpu.stream_numbered(stream))
            gpu.unfinished[id(self._done)] = self._done
        self._is_aside = is_aside

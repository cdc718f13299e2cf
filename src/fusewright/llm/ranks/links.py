"""A rank's connections, and how they close: in good order, or on a failure here or elsewhere."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import torch

from fusewright.core.system import forking
from fusewright.llm.ranks.meeting import Meeting
from fusewright.llm.ranks.pulse import Ending, Pulse, sever

_ABORT_SECONDS = 5


class RankLinks:
    """They outlive the generator that they serve, and so cannot refer to it."""

    def __init__(self, meeting: Meeting) -> None:
        self.nccl: Any = None
        self._gpu, self._process = 0, os.getpid()
        self._lock, self._is_aborted = forking.lock(), False
        self.gloo = meeting.gloo("steps")
        self.pulse = Pulse(meeting, self._on_end)

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def adopt_nccl(self, group: Any, gpu: int) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # its destructor would warn at exit
        self.nccl, self._gpu = group, gpu

    def leave(self) -> None:
        if self.is_inherited:
            return
        if self.nccl and not self._is_aborted:
            torch.cuda.default_stream(self._gpu).synchronize()  # the others need what is queued
        self.pulse.end()
        sever(self.gloo)

    def fail(self, error: BaseException) -> Ending | None:
        ending = self.pulse.end(f"{type(error).__name__}: {error}".removesuffix(": "))
        self._break_off()
        return ending

    def release(self) -> None:
        """Once the generator has been collected, or the process ends."""
        if self.is_inherited:
            return
        if threading.main_thread().is_alive():
            self.leave()
            self._break_off()
        elif uncaught := getattr(sys, "last_value", None):
            self.fail(uncaught)
        else:
            self.leave()

    def _on_end(self, ending: Ending) -> None:
        """After a rank has left in good order, the others may still be finishing its last step."""
        if ending.leaver is None:
            self._break_off()

    def _break_off(self) -> None:
        """NCCL's kernels end at once, but `abort` returns only when the CUDA graphs have gone."""
        sever(self.gloo)
        with self._lock:
            is_due = self.nccl and not self._is_aborted
            self._is_aborted |= bool(is_due)
        if is_due:
            thread = threading.Thread(target=self.nccl.abort, daemon=True)
            with suppress(RuntimeError):  # Python is shutting down, which ends the kernels too
                thread.start()
                atexit.register(thread.join, _ABORT_SECONDS)  # a later return would crash Python

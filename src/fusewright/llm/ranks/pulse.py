"""A thread that tells the other ranks that this one lives, and learns when one does not.

No collective would do that for an idle rank, nor for one that waits on NCCL in a CUDA graph.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from fusewright.llm.ranks.meeting import Meeting

_BEAT_SECONDS = 0.25
_FAREWELL_SECONDS = 10  # for the others to hear why this rank ends
_ALIVE, _LEFT, _FAILED = range(3)
_BEAT_BYTES = 512  # a state, and then the words of a failure


class Ending(NamedTuple):
    reason: str
    leaver: int | None = None  # the first rank that left in good order, if none has failed


class Pulse:
    """It beats until a rank leaves or fails. Then it sets `ending`, and calls `on_end`."""

    def __init__(self, meeting: Meeting, on_end: Callable[[Ending], None]) -> None:
        self.ending: Ending | None = None
        self._group, self._on_end = meeting.gloo("pulse"), on_end
        self._own = bytes([_ALIVE])
        self._has_news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fusewright pulse", daemon=True)
        self._thread.start()

    def end(self, failure: str | None = None) -> Ending | None:
        """Tells the others. Gives the first ending that all have heard of."""
        if not self._has_news.is_set():
            words = (failure or "").encode(errors="replace")
            self._own = bytes([_FAILED if failure else _LEFT]) + words
            self._has_news.set()
        if threading.current_thread() is not self._thread:  # where the collector may call too
            self._thread.join(_FAREWELL_SECONDS)
            if self._thread.is_alive():
                sever(self._group)
                self._thread.join()
        return self.ending

    def _run(self) -> None:
        try:
            while not (ending := self._beat()):
                self._has_news.wait(_BEAT_SECONDS)
            self.ending = ending
            self._beat()  # so that no rank hangs up before another has heard
        except RuntimeError:
            self.ending = self.ending or Ending("a rank has died, or cannot be reached")
        sever(self._group)  # for those that wait on this rank, and not on the dead one
        self._on_end(self.ending)

    def _beat(self) -> Ending | None:
        own = bytearray(self._own[:_BEAT_BYTES].ljust(_BEAT_BYTES, b"\0"))
        beats = [bytearray(_BEAT_BYTES) for _ in range(self._group.size())]
        self._group.allgather([[*map(tensor_of, beats)]], [tensor_of(own)]).wait()
        rank, beat = max(enumerate(beats), key=lambda each: each[1][0])
        if beat[0] == _FAILED:
            words = beat[1:].rstrip(b"\0").decode(errors="ignore")
            return Ending(f"rank {rank} has failed: {words}")
        return Ending(f"rank {rank} has ended", rank) if beat[0] == _LEFT else None


def tensor_of(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def sever(group: Any) -> None:
    """Closes a gloo group's connections, which fails all that waits on them, here and elsewhere.

    Its `abort` does nothing, but a timeout does this.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([tensor_of(bytearray(1))], peer, 0).wait(timedelta(milliseconds=1))

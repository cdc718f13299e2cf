"""Lets Ctrl-C end a long run. Python handles no signal while its main thread is in foreign code."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from fusewright.runtime import host

_LONG_SECONDS = 0.1  # beside this, starting a thread costs nothing


class Interruptible:
    """Moves a plan's run to another thread, unless its last run was short."""

    def __init__(self) -> None:
        self._seconds = math.inf

    def __call__(self, run: Callable[[int], None]) -> None:
        """`run` takes the `stop` of `launcher`, and keeps alive all that its launches use."""
        start = time.perf_counter()
        if self._seconds > _LONG_SECONDS and threading.current_thread() is threading.main_thread():
            _aside(run)
        else:
            run(0)
        self._seconds = time.perf_counter() - start


def _aside(run: Callable[[int], None]) -> None:
    """After an interrupt, the launch that has begun ends by itself, and no other begins."""
    stop, errors, done = host.allocate(1), list[BaseException](), threading.Event()

    def work() -> None:
        try:
            run(stop.address)
        except BaseException as error:
            errors.append(error)
        done.set()

    try:
        try:
            threading.Thread(target=work, name="fusewright run", daemon=True).start()
        except RuntimeError:  # the system has no thread left, or Python is shutting down
            work()
        while not done.wait(_LONG_SECONDS):  # a signal that another thread took does not wake it
            pass
    finally:
        stop.array.fill(1)
    if errors:
        raise errors.pop()

"""Keeps a forked child working, whatever the parent's other threads were doing.

The child has only the thread that forked, so it finds the others' work as an exception would have
left it, and their locks held for ever. Every lock therefore comes from here: a child gets a `lock`
free, and a fork waits for an `awaited_lock`, whose work cannot be left half done.
"""

from __future__ import annotations

import _imp

# These two hold a lock across a fork, which a thread that ours waits for may need. Hooks run last
# to first, so theirs must be registered before ours.
import concurrent.futures.thread  # noqa: F401
import functools
import logging  # noqa: F401
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any
from weakref import WeakSet

_PACKAGE = __name__.partition(".")[0]
_PATIENCE_SECONDS = 60  # for an import, which may itself be waiting for the thread that forks

_freed: WeakSet[threading.RLock] = WeakSet()
_awaited: list[threading.RLock] = []
_in_child: list[Callable[[], object]] = []
_holding: dict[int, ExitStack] = {}  # by the thread that forks


def lock() -> threading.RLock:
    """A child finds it free, unless the thread that forked holds it."""
    made = threading.RLock()
    _freed.add(made)
    return made


def awaited_lock() -> threading.RLock:
    """For a module's top level. Its holder may take those that were made before it."""
    _awaited.append(threading.RLock())
    return _awaited[-1]


def in_child(hook: Callable[[], object]) -> None:
    _in_child.append(hook)


def _before() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ExitStack() as held:
            for each in _awaited[::-1]:
                held.enter_context(each)
            _imp.acquire_lock()  # so that no import begins
            held.callback(_imp.release_lock)
            if not _another_thread_imports() or time.monotonic() > deadline:
                # Every call into LLVM holds this lock, even one that the collector makes.
                if llvm := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
                    held.enter_context(llvm._lock)
                _holding[threading.get_ident()] = held.pop_all()
                return
        time.sleep(0.005)


def _another_thread_imports() -> bool:
    """A child could neither finish that import nor begin it again."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_imports_for_us, frames.values()))


def _imports_for_us(frame: FrameType | None) -> bool:
    """Also what a library that we call imports late. The application's imports are its own."""
    importing = False
    while frame:
        importing |= frame.f_code.co_name in ("<module>", "_find_and_load")
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == _PACKAGE:
            return True
        frame = frame.f_back
    return False


def _after() -> None:
    if held := _holding.pop(threading.get_ident(), None):
        held.close()


def _after_in_child() -> None:
    _after()
    each: Any
    for each in (*_freed, *_locks_of_cached_properties()):
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()
    for hook in _in_child:
        hook()


def _locks_of_cached_properties() -> Iterator[threading.RLock]:
    """Until Python 3.12, each has one lock for all the instances of its class."""
    if sys.version_info < (3, 12):
        for name, module in sys.modules.copy().items():
            if module and name.partition(".")[0] == _PACKAGE:
                for kind in vars(module).values():
                    if isinstance(kind, type) and kind.__module__ == name:
                        for member in vars(kind).values():
                            if isinstance(member, functools.cached_property):
                                yield vars(member)["lock"]


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)

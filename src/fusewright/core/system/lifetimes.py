"""Releases a resource only once nothing can reach its owner.

The collector finalises all that only a dead cycle refers to, though a `__del__` there may still use
some of it, or keep it. It cannot see into an array, so what one holds outlasts the cycle.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array


def hidden(thing: object) -> Array:
    """A holder, whose `item()` is the thing. That must not refer to whoever has the holder."""
    holder = np.empty((), object)
    holder[()] = thing
    return holder


def when_gone(owner: object, then: Callable[..., object], *given: Any, at_exit: bool) -> None:
    """As `weakref.finalize`, but not while any `__del__` could still reach the owner."""
    life = vars(owner).setdefault("_life", hidden(None))
    weakref.finalize(life, then, *given).atexit = at_exit

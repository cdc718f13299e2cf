"""The process's worker threads, which outlive a call."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable

import numpy as np

from fusewright.dtypes import Array
from fusewright.runtime.cpu.jit import Library
from fusewright.runtime.cpu.pool_ir import POOL_BYTES, pool_ir
from fusewright.runtime.host import allocate
from fusewright.target.chips import host_cpu
from fusewright.target.compile import cpu_object

# A run uses every core, so runs take turns. A fork waits its turn too, and so never copies a
# plan that is half run.
TURN = threading.RLock()

_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def launch_table(launches: Iterable[tuple[int, Array, int]]) -> Array:
    """One row for each function's address, table of arguments and number of blocks."""
    rows = [(function, table.ctypes.data, blocks) for function, table, blocks in launches]
    return np.array(rows, np.uintp).reshape(-1, 3)


@functools.cache
def launcher(threads: int) -> Callable[[int, int], None]:
    """Runs rows of a launch table, given their address and number. Hold `TURN` for all of it."""
    library, state = _library(), allocate(POOL_BYTES)
    _keep_for_ever(state)
    _Start(library["start_pool"])(state.address, threads)
    return functools.partial(_Run(library["run_launches"]), state.address)


@functools.cache
def _library() -> Library:
    library = Library(cpu_object(pool_ir(host_cpu().triple)), "start_pool", "run_launches")
    _keep_for_ever(library)
    return library


def _keep_for_ever(owner: object) -> None:
    """Workers may still be spinning while the interpreter frees its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _after_fork_in_child() -> None:
    launcher.cache_clear()  # threads are not copied
    TURN.release()


os.register_at_fork(
    before=TURN.acquire, after_in_parent=TURN.release, after_in_child=_after_fork_in_child
)

"""The process's worker threads, which outlive a call."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import forking
from fusewright.runtime.cpu.jit import Library
from fusewright.runtime.cpu.pool_ir import POOL_BYTES, pool_ir
from fusewright.runtime.host import allocate
from fusewright.target.chips import host_cpu
from fusewright.target.compile import begin_cpu_object, cpu_object
from fusewright.target.cpu.chips import system_of

# A run uses every core, so runs take turns. A fork waits its turn too, and so never copies a
# plan that is half run.
TURN = forking.awaited_lock()

LONG_SECONDS = 0.1  # of a run, beside which starting a thread costs nothing

_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_objects: dict[str, bytes] = {}  # by system


def launch_table(launches: Iterable[tuple[int, Array, int]]) -> Array:
    """One row for each function's address, table of arguments and number of blocks."""
    rows = [(function, table.ctypes.data, blocks) for function, table, blocks in launches]
    return np.array(rows, np.uintp).reshape(-1, 3)


@functools.cache
def launcher(threads: int) -> Callable[..., None]:
    """Runs rows of a launch table, given their address and number. Hold `TURN` for all of it.

    A third argument, `stop`, is the address of a byte: once that is set, no more rows begin.
    """
    library, state = _library(), allocate(POOL_BYTES)
    _keep_for_ever(state)
    _Start(library["start_pool"])(state.address, threads)
    run, pool = _Run(library["run_launches"]), state.address
    return lambda rows, count, stop=0: run(pool, rows, count, stop)


def interruptibly(run: Callable[[int], None]) -> None:
    """Lets Ctrl-C end a long run. Python's main thread handles no signal in foreign code.

    `run` takes the `stop` of `launcher`, and keeps alive all that its launches use. After an
    interrupt, the launch that has begun ends by itself, and no other begins.
    """
    stop, errors, done = allocate(1), list[BaseException](), threading.Event()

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
        while not done.wait(LONG_SECONDS):  # a signal that another thread took does not wake it
            pass
    finally:
        stop.array.fill(1)
    if errors:
        raise errors.pop()


def pool_object(triple: str) -> bytes:
    """The machine code of the workers and of the launch loop, for every CPU of the triple."""
    if (system := system_of(triple)) not in _objects:
        _objects[system] = cpu_object(pool_ir(triple), triple)
    return _objects[system]


def begin_object(triple: str) -> None:
    """Sets LLVM to work on what `pool_object` will give."""
    if system_of(triple) not in _objects:
        begin_cpu_object(pool_ir(triple), triple)


def adopt_object(triple: str, binary: bytes) -> None:
    """Takes what `pool_object` gave another process, so that this one need not start LLVM."""
    _objects.setdefault(system_of(triple), binary)


@functools.cache
def _library() -> Library:
    library = Library(pool_object(host_cpu().triple), "start_pool", "run_launches")
    _keep_for_ever(library)
    return library


def _keep_for_ever(owner: object) -> None:
    """Workers may still be spinning while the interpreter frees its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


forking.in_child(launcher.cache_clear)  # threads are not copied

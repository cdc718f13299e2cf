"""Atomic updates. Threads that name one element take turns, in the order of their ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.scalar import Op, evaluate
from fusewright.kernel import ir
from fusewright.simulator.memory import Storage
from fusewright.simulator.threads import Threads


def update(
    storage: Storage, threads: Threads, atomic: ir.Atomic, values: Mapping[ir.Ssa, Array]
) -> Array:
    dtype = atomic.memory.dtype
    cells = threads.select(storage.locate(threads, values[atomic.offset], 1, 1, atomic.line))
    storage.check_update(threads, cells, atomic.line)
    given = threads.select(values[atomic.value])
    expected = None if atomic.expected is None else threads.select(values[atomic.expected])
    before = np.empty_like(given)
    for rows in _turns(cells[:, 0]):
        old = before[rows] = storage.gather(cells[rows])
        new = given[rows]
        if expected is not None:
            bits = f"u{dtype.bytes}"
            new = np.where(old.view(bits) == expected[rows].view(bits), new, old)
        elif atomic.op is not ir.AtomicOp.EXCHANGE:
            new = evaluate(Op(atomic.op.value), [old, new], dtype)
        storage.scatter(cells[rows], new)
    result = np.zeros((*threads.grid.shape, 1), dtype.numpy)
    result[threads.active] = before
    return result


def _turns(cells: Array) -> Iterator[Array]:
    """The first thread to name each cell, then the second, and so on."""
    order = np.argsort(cells, kind="stable")
    _, starts, counts = np.unique(cells[order], return_index=True, return_counts=True)
    for turn in range(counts.max()):
        yield order[starts[counts > turn] + turn]

"""Skips the parts of a result that lie wholly past a run-time extent."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright import language as lang
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.schedule.emitter import Emitter

Box = Mapping[Axis, tuple[Index | int, Index | int]]  # the first and the count along each axis


def is_alive(emitter: Emitter, place: Index, box: Box) -> lang.Value | bool:
    """False only if a box of results is all dead. `place` must grow along each of its axes."""
    frame = emitter.frame
    if frame.liveness is None:
        return True
    low = place.substitute({axis: first for axis, (first, _) in box.items()})
    high = place.substitute({axis: _last(emitter, axis, *run) for axis, run in box.items()})
    tests = []
    for stride, capacity, slot in frame.liveness.limits:
        live = emitter.value(e.load(frame.liveness.extents, Index.of(slot)))
        begins_alive = emitter.index(low // stride % capacity) < live
        period = stride * capacity
        wraps = emitter.index(high // period) > emitter.index(low // period)
        tests.append(begins_alive | wraps)
    return lang.all_of(*tests)


def leave_if_dead(emitter: Emitter, place: Index, box: Box) -> None:
    """Ends a block here, unless its box is alive. It must not be inside any loop or branch."""
    if emitter.frame.liveness is not None:
        emitter.frame.wait()  # the next launch counts on every block having waited
        emitter.until_end.enter_context(emitter.when(is_alive(emitter, place, box)))


def _last(emitter: Emitter, axis: Axis, first: Index | int, count: Index | int) -> Index:
    last = Index.of(first) + count - 1
    if last.bounds[1] < axis.size:
        return last
    return emitter.bind("last", lang.minimum(emitter.index(last), axis.size - 1), axis.size)

"""Warp roles: warps that a block gains for other work, and the named barriers between warps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.language.indices import IndexEmitter
from fusewright.language.tracer import current, error, expect, require
from fusewright.language.values import Value, spread

LEAST_REGISTERS = 24  # what the assemblers need for themselves
_MOST_ROLES, _MOST_NAMED = 4, 11  # with the block's own, a block has 16 barriers


@contextmanager
def role(warps: int, *, registers: int = 0) -> Iterator[None]:
    """Adds warps to the block, which run this body and end. The others run all that follows it.

    Inside, `thread()`, `threads_per_block()` and `barrier()` are the role's. If it needs only so
    many `registers`, a chip that can gives the rest to the block's first warps.
    """
    trace, chip = current(), current().chip
    require(chip.warp_roles, "warp roles")
    last = trace.statements[-1] if trace.statements else None
    earlier = last.roles if isinstance(last, ir.Roles) else ()
    if trace.added_warps and not 0 < len(earlier) < _MOST_ROLES - 1:
        raise error(f"a block adds warps in one place, for up to {_MOST_ROLES - 1} roles in a row")
    room = (chip.max_threads - trace.threads) // chip.lanes - trace.added_warps
    if not 0 < expect(warps, int) <= room:
        raise error(f"this block has room for 1 to {room} more warps, not {warps}")
    if registers and registers < LEAST_REGISTERS:
        raise error(f"a thread has {LEAST_REGISTERS} registers at least, not {registers}")
    trace.added_warps += warps
    with IndexEmitter.current().other_threads(), trace.apart(warps * chip.lanes) as body:
        yield
    roles = *earlier, ir.WarpRole(warps, tuple(body), registers)
    if isinstance(last, ir.Roles):
        trace.statements[-1] = replace(last, roles=roles)
    else:
        trace.add(ir.Roles, roles)


class NamedBarriers:
    """So many barriers, each of which opens once `warps` whole warps, of any roles, have come."""

    def __init__(self, count: int, warps: int) -> None:
        trace = current()
        require(trace.chip.warp_roles, "named barriers")
        self._first, self._count, self._warps = trace.kept.get(NamedBarriers, 0), count, warps
        if not 0 < count <= _MOST_NAMED - self._first:
            raise error(f"a kernel has 1 to {_MOST_NAMED} named barriers")
        if not 0 < warps <= trace.chip.max_threads // trace.chip.lanes:
            raise error(f"a block cannot bring {warps} warps to a barrier")
        trace.kept[NamedBarriers] = self._first + count

    def arrive(self, number: Value | int) -> None:
        """Counts this warp in, and goes on."""
        self._add(number, waits=False)

    def wait(self, number: Value | int) -> None:
        """Counts this warp in, and waits for the others. It then sees what they did before."""
        self._add(number, waits=True)

    def _add(self, number: Value | int, *, waits: bool) -> None:
        if isinstance(number, int) and not 0 <= number < self._count:
            raise error(f"there is no barrier {number} among these {self._count}")
        current().add(
            ir.NamedBarrier, spread(number + self._first, DType.I32).ir, self._warps, waits
        )

"""Where a thread is, and what it does together with others."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, join, literal, select, spread
from fusewright.target.chip import Chip


def _position(place: ir.Coordinate, count: int) -> Value:
    if count == 1:
        return literal(0, DType.I32)
    return Value(current().define_pure(ir.Position, ir.Type(DType.I32), place))


def thread() -> Value:
    """This thread's number within its block."""
    return _position(ir.Coordinate.THREAD, current().threads)


def threads_per_block() -> int:
    return current().threads


def block(axis: int = 0) -> Value:
    """This block's number along an axis of the grid. Axis 0 varies fastest."""
    trace = current()
    rank = max(len(trace.grid), 1)
    if _checked(axis) >= rank:
        return literal(0, DType.I32)
    number = _position(ir.Coordinate.BLOCK, trace.blocks)
    if rank == 1:
        first = trace.first_block
        return number - Value(trace.extent_value(first)).to(DType.I32) if first else number
    # Every target launches a flat grid. Unsigned division is the cheaper kind.
    number, extents = number.view(DType.U32), [Value(each).view(DType.U32) for each in trace.grid]
    for extent in extents[:axis]:
        number //= extent
    return (number % extents[axis] if axis < rank - 1 else number).view(DType.I32)


def blocks(axis: int = 0) -> Value:
    """How many blocks the grid has along an axis."""
    trace = current()
    if _checked(axis) < len(trace.grid):
        return Value(trace.grid[axis])
    if not axis and trace.own_blocks is not None:
        return Value(trace.extent_value(trace.own_blocks)).to(DType.I32)
    return literal(1 if axis else trace.blocks, DType.I32)


def _checked(axis: int) -> int:
    if axis not in (0, 1, 2):
        raise error(f"a grid's axes are 0, 1 and 2, not {axis}")
    return axis


def chip() -> Chip:
    """The chip that the kernel is traced for."""
    return current().chip


def lane() -> Value:
    return thread() % current().chip.lanes


def warp() -> Value:
    return thread() // current().chip.lanes


def barrier(*, warp_only: bool = False) -> None:
    """Shared memory gets its barriers by itself; this one is for global memory."""
    current().add(ir.Barrier, warp_only)


def manual_barriers() -> None:
    """No barrier is derived in this kernel. The simulator still finds a missing one."""
    current().derives_barriers = False


def shuffle_xor(value: Value, mask: Value | int) -> Value:
    """The value of lane `lane() ^ mask`. The whole warp takes part."""
    return _shuffle(value, lane() ^ mask)


def shuffle_up(value: Value, distance: Value | int) -> Value:
    """The value of lane `lane() - distance`, or its own where there is no such lane."""
    return _shuffle(value, lane() - distance)


def shuffle_down(value: Value, distance: Value | int) -> Value:
    """The value of lane `lane() + distance`, or its own where there is no such lane."""
    return _shuffle(value, lane() + distance)


def _shuffle(value: Value, source: Value) -> Value:
    exists = source.view(DType.U32) < current().chip.lanes
    return lane_read(value, select(exists, source, lane()))


def lane_read(value: Value, lane: Value | int) -> Value:
    """Another lane's value. The whole warp takes part."""
    if current().chip.lanes == 1:
        return value
    if value.width > 1:
        return join([lane_read(element, lane) for element in value])
    fields = spread(value, value.dtype).ir, spread(lane, DType.I32).ir
    return Value(current().define(ir.LaneRead, value.ir.type, *fields))


def lane_reduce(op: Op, value: Value, lanes: int) -> Value:
    """Combines a scalar within each aligned group of `lanes`. The whole warp takes part."""
    if op not in (Op.ADD, Op.MUL, Op.MAX, Op.MIN):
        raise error(f"lanes are combined by ADD, MUL, MAX or MIN, not {op}")
    if lanes < 1 or current().chip.lanes % lanes:
        raise error(f"{lanes} lanes do not divide a warp of {current().chip.lanes}")
    if lanes == 1:
        return value
    scalar = spread(value, value.dtype).ir
    return Value(current().define(ir.LaneReduce, scalar.type, op, scalar, lanes))


def grid_dependency_wait() -> None:
    """Waits for the launch before. Until then, store nothing, and read only what is complete."""
    if current().chip.dependent_launch:
        current().add(ir.GridDependencyWait)


def launch_dependents() -> None:
    """Lets the next launch start, once every block has come this far."""
    if current().chip.dependent_launch:
        current().add(ir.LaunchDependents)

"""Where a thread is, and what it does together with others."""

from __future__ import annotations

from fusewright.dtypes import DType
from fusewright.kernel import ir
from fusewright.lang.tracer import current, error
from fusewright.lang.values import Value, literal, spread
from fusewright.scalar import Op


def _position(place: ir.Place, count: int) -> Value:
    if count == 1:
        return literal(0, DType.I32)
    return Value(current().define_pure(ir.Position, ir.Type(DType.I32), place))


def thread() -> Value:
    """This thread's number within its block."""
    return _position(ir.Place.THREAD, current().threads)


def block() -> Value:
    return _position(ir.Place.BLOCK, current().blocks)


def lane() -> Value:
    return thread() % current().chip.lanes


def warp() -> Value:
    return thread() // current().chip.lanes


def barrier(*, warp_only: bool = False) -> None:
    """Shared memory gets its barriers by itself; this one is for global memory."""
    current().add(ir.Barrier, warp_only)


def lane_read(value: Value, lane: Value | int) -> Value:
    """Another lane's scalar. The whole warp takes part."""
    if current().chip.lanes == 1:
        return value
    fields = spread(value, value.dtype).ir, spread(lane, DType.I32).ir
    return Value(current().define(ir.LaneRead, value.ir.type, *fields))


def lane_reduce(op: Op, value: Value, lanes: int) -> Value:
    """Combines a scalar within each aligned group of `lanes`. The whole warp takes part."""
    if current().chip.lanes % lanes:
        raise error(f"{lanes} lanes do not divide a warp of {current().chip.lanes}")
    if lanes == 1:
        return value
    scalar = spread(value, value.dtype).ir
    return Value(current().define(ir.LaneReduce, scalar.type, op, scalar, lanes))


def await_producer() -> None:
    """Waits for the launch before. Until then, store nothing, and read only what is complete."""
    if current().chip.overlaps_launches:
        current().add(ir.AwaitProducer)


def release_consumer() -> None:
    """Lets the next launch start, once every block has come this far."""
    if current().chip.overlaps_launches:
        current().add(ir.ReleaseConsumer)

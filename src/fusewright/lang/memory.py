"""Global and shared arrays, and the copies between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import Access, Cache
from fusewright.lang.tracer import current, error
from fusewright.lang.values import Operand, Value, literal, spread


def _offset(offset: Value | int) -> Value:
    if not isinstance(offset, Value):
        return literal(offset, DType.I32 if offset < 2**31 else DType.I64)
    if not (offset.dtype.is_integer and offset.dtype.bits >= 32):
        raise error(f"an offset is a 32- or 64-bit integer, not {offset.dtype}")
    return offset


@dataclass(frozen=True)
class Array:
    """A flat array. Offsets count elements; `alignment` is a power of two that divides them."""

    memory: ir.Memory

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def load(
        self,
        offset: Value | int,
        width: int = 1,
        *,
        alignment: int = 1,
        cache: Cache = Cache.DEFAULT,
    ) -> Value:
        """`width` consecutive elements, or one element for each of a vector of offsets."""
        at = _offset(offset)
        type_ = ir.Type(self.dtype, max(width, at.width))
        return Value(current().define(ir.Load, type_, self.memory, at.ir, alignment, cache))

    def store(self, offset: Value | int, value: Operand, *, alignment: int = 1) -> None:
        at = _offset(offset)
        width = max(at.width, value.width if isinstance(value, Value) else 1)
        stored = spread(value, self.dtype, width)
        current().add(ir.Store, self.memory, at.ir, alignment, stored.ir)

    def prefetch(self, offset: Value | int) -> None:
        current().add(ir.Prefetch, self.memory, _offset(offset).ir)

    def arrive(self, offset: Value | int, expected: int) -> Value:
        """Counts this thread in. True for the last one, which then sees the others' stores."""
        fields = self.memory, _offset(offset).ir, expected
        return Value(current().define(ir.Arrive, ir.Type(DType.BOOL), *fields))


def parameter(name: str, dtype: DType, size: int, access: Access) -> Array:
    """Declares the kernel's next argument."""
    memory = ir.Parameter(name, dtype, size, access)
    current().parameters.append(memory)
    return Array(memory)


def shared(name: str, dtype: DType, size: int, *, per_warp: bool = False) -> Array:
    """Declares a block's array. `per_warp` promises that no two warps use the same element."""
    memory = ir.Shared(name, dtype, size, per_warp)
    current().shared.append(memory)
    return Array(memory)


@dataclass(frozen=True)
class Transfer:
    """`count` elements from global to shared memory, all in multiples of 16 bytes."""

    destination: Array
    to: Value | int
    source: Array
    start: Value | int
    count: int

    def _traced(self) -> ir.Transfer:
        to, source = self.destination.memory, self.source.memory
        if not (isinstance(to, ir.Shared) and isinstance(source, ir.Parameter)):
            raise error("a bulk copy goes from global to shared memory")
        if to.dtype is not source.dtype or self.count * to.dtype.bytes % 16:
            raise error("a bulk copy moves a multiple of 16 bytes between arrays of one type")
        return ir.Transfer(to, _offset(self.to).ir, source, _offset(self.start).ir, self.count)


class Signals:
    """Slots that tell when bulk copies have arrived. A slot's nth copy is its phase n."""

    def __init__(self, name: str, slots: int, *, per_warp: bool = False) -> None:
        trace = current()
        if not trace.chip.bulk_copy:
            raise error(f"{trace.chip.name} has no bulk copies")
        self._memory = ir.Signals(name, DType.U64, slots, per_warp)
        trace.shared.append(self._memory)

    def init(self, slot: Value | int) -> None:
        current().add(ir.InitSignal, self._memory, _offset(slot).ir)

    def copy(
        self, slot: Value | int, transfers: Sequence[Transfer], cache: Cache = Cache.DEFAULT
    ) -> None:
        """One thread starts the transfers, which together complete the slot's next phase."""
        traced = tuple(transfer._traced() for transfer in transfers)
        current().add(ir.BulkCopy, self._memory, _offset(slot).ir, traced, cache)

    def wait(self, slot: Value | int, phase: Value | int = 0) -> None:
        current().add(ir.AwaitSignal, self._memory, _offset(slot).ir, _offset(phase).ir)

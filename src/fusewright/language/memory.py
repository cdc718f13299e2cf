"""Global and shared arrays, and the checks of their bounds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.kernel.ir import Access, Cache, CacheLevel
from fusewright.language.control import Variable, when
from fusewright.language.tracer import current, error, expect, require, source_line
from fusewright.language.values import Operand, Value, fold, literal, spread


def as_offset(offset: Value | int) -> Value:
    if not isinstance(offset, Value):
        return literal(offset, DType.I32 if offset < 2**31 else DType.I64)
    if not (offset.dtype.is_integer and offset.dtype.bits >= 32):
        raise error(f"an offset is a 32- or 64-bit integer, not {offset.dtype}")
    return offset


def _check_alignment(alignment: int) -> None:
    if alignment < 1 or alignment & alignment - 1:
        raise error(f"an alignment is a power of two, not {alignment}")


def _lanes(mask: Value | None) -> ir.Ssa | None:
    if mask is None:
        return None
    require(current().chip.lanes == 1, "masked loads or stores")
    return mask.ir


def checked_cache(cache: Cache, array: Array) -> Cache:
    """Shared memory has no cache, so one source may name a policy for either kind."""
    expect(cache, Cache)
    return Cache.DEFAULT if isinstance(array.memory, ir.Shared) else cache


class BoundsGuard:
    """For a trace on the CPU, where a stray access would end the process.

    An access that is out of bounds is skipped, and leaves its number, from 1, in `flag`.
    """

    def __init__(self) -> None:
        self.flag = ir.Parameter("out_of_bounds", DType.U32, 1, ir.Access.FLAG)
        self.sizes: dict[ir.Memory, Value] = {}  # those known only at run time
        self.accesses: list[str] = []
        current().kept[BoundsGuard] = self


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
        mask: Value | None = None,
    ) -> Value:
        """`width` consecutive elements, or one element for each of a vector of offsets.

        Only the CPU takes a `mask`, which leaves zeros where it is false.
        """
        at = as_offset(offset)
        _check_alignment(alignment)
        if at.width > 1 and width not in (1, at.width):
            raise error(f"{at.width} offsets cannot load {width} elements")
        type_ = ir.Type(self.dtype, max(width, at.width))
        policy = checked_cache(cache, self)
        return self.guarded(at, ir.Load, type_, self.memory, at.ir, alignment, policy, _lanes(mask))

    def store(
        self,
        offset: Value | int,
        value: Operand,
        *,
        alignment: int = 1,
        cache: Cache = Cache.DEFAULT,
        mask: Value | None = None,
    ) -> None:
        at = as_offset(offset)
        _check_alignment(alignment)
        width = max(at.width, value.width if isinstance(value, Value) else 1)
        stored = spread(value, self.dtype, width)
        with when(self._exists(at, width)):
            policy = checked_cache(cache, self)
            current().add(ir.Store, self.memory, at.ir, alignment, stored.ir, policy, _lanes(mask))

    def guarded(self, at: Value, kind: type[ir.Statement], type_: ir.Type, *fields: Any) -> Value:
        """An access's result. Where the trace checks bounds, one outside them gives zero."""
        if (exists := self._exists(at, type_.width)) is True:
            return Value(current().define(kind, type_, *fields))
        result = Variable(spread(0, type_.dtype, type_.width))
        with when(exists):
            result.set(Value(current().define(kind, type_, *fields)))
        return result.get()

    def _exists(self, at: Value, width: int) -> Value | bool:
        if not (guard := current().kept.get(BoundsGuard)):
            return True
        start, size = at.to(DType.I64), guard.sizes.get(self.memory, self.memory.size)
        exists = fold(Op.AND, (start >= 0) & (start <= size - width // at.width))
        guard.accesses.append(f"{source_line()}: an access to {self.memory.name}")
        with when(~exists):
            place, number = literal(0, DType.I32), literal(len(guard.accesses), DType.U32)
            current().add(ir.Store, guard.flag, place.ir, 1, number.ir)
        return exists

    def prefetch(self, offset: Value | int, level: CacheLevel = CacheLevel.L2) -> None:
        if not isinstance(self.memory, ir.Parameter):
            raise error("only global memory is prefetched")
        current().add(ir.Prefetch, self.memory, as_offset(offset).ir, expect(level, CacheLevel))

    def arrive(self, offset: Value | int, expected: int) -> Value:
        """Counts this thread in. True for the last one, which then sees the others' stores."""
        at = as_offset(offset)
        return self.guarded(at, ir.Arrive, ir.Type(DType.BOOL), self.memory, at.ir, expected)


def parameter(name: str, dtype: DType, size: int, access: Access, varies: bool = False) -> Array:
    """Declares the kernel's next argument."""
    memory = ir.Parameter(name, dtype, size, access, varies=varies)
    current().parameters.append(memory)
    return Array(memory)


def shared(
    name: str,
    dtype: DType,
    size: int,
    *,
    per_warp: bool = False,
    disjoint: bool = False,
    swizzled: bool = False,
) -> Array:
    """Declares a block's array.

    `per_warp` promises that no two warps use the same element, and `disjoint` that no element is
    stored twice without a read between. Both spare barriers. `swizzled` aligns it for tiles.
    """
    memory = ir.Shared(name, dtype, size, per_warp, disjoint, swizzled)
    current().add_shared(memory)
    return Array(memory)


def overlay_shared() -> None:
    """The arrays that are declared from here on take the same memory as the earlier ones.

    So using any of them loses what those hold, and the reverse. Barriers are derived between them.
    """
    trace = current()
    trace.overlays += (len(trace.shared),)

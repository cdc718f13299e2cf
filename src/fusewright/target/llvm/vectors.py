"""Rearranges the elements of vectors."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.kernel.ir import Type
from fusewright.target.llvm.builder import LlvmValue


def permute(sources: Sequence[LlvmValue], picks: Sequence[int]) -> LlvmValue:
    """Picks elements from the concatenation of `sources`."""
    places = [(source, index) for source in sources for index in range(source.width)]
    chosen = [places[pick] for pick in picks]
    if len(chosen) == 1:
        return chosen[0][0].element(chosen[0][1])
    used = list(dict.fromkeys(source for source, _ in chosen))
    first, last, width = used[0], used[-1], len(chosen)
    if len(used) <= 2 and first.width == last.width > 1:
        mask = [index if source is first else first.width + index for source, index in chosen]
        return _shuffle(first, last, mask)
    result = _poison(first, width)
    if len(used) == 1:
        return _shuffle(_insert(result, first, 0), result, [0] * width)
    for source in used:
        wanted = [index if owner is source else None for owner, index in chosen]
        if source.width == 1:
            for place in (place for place, index in enumerate(wanted) if index is not None):
                result = _insert(result, source, place)
        else:
            blend = [at if index is None else width + at for at, index in enumerate(wanted)]
            result = _shuffle(result, _shuffle(source, source, wanted), blend)
    return result


def join(parts: Sequence[LlvmValue]) -> LlvmValue:
    if len(parts) == 1:
        return parts[0]
    return permute(parts, range(sum(part.width for part in parts)))


def padded(x: LlvmValue, multiple: int) -> LlvmValue:
    """Widened with copies of its first element."""
    extra = -x.width % multiple
    return permute([x], [*range(x.width), *[0] * extra]) if extra else x


def _poison(model: LlvmValue, width: int) -> LlvmValue:
    return LlvmValue(model.builder, Type(model.dtype, width), "poison")


def _insert(vector: LlvmValue, scalar: LlvmValue, place: int) -> LlvmValue:
    instruction = f"insertelement {vector.typed}, {scalar.typed}, i32 {place}"
    return vector.builder.define(vector.type, instruction)


def _shuffle(first: LlvmValue, second: LlvmValue, mask: Sequence[int | None]) -> LlvmValue:
    indices = ", ".join(f"i32 {'poison' if index is None else index}" for index in mask)
    operands = f"{first.typed}, {second.typed}"
    instruction = f"shufflevector {operands}, <{len(mask)} x i32> <{indices}>"
    return first.builder.define(Type(first.dtype, len(mask)), instruction)

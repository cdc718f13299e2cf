"""A costly function of one 8-bit code, such as SiLU between two quantised steps, is a table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.cost import operations
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.cpu.panel import lanes_of
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate
from fusewright.schedule.spans import Span
from fusewright.schedule.vectors import vector_index

_CODES = 256
_LEAST_OPERATIONS = 24  # with their scalars' loads; fewer are as quick as a look-up


@dataclass(frozen=True)
class CodeTable:
    """The codes that `result` has for those of `code`, in the block's own memory."""

    code: e.Expr
    result: e.Expr
    entries: lang.Array

    def look_up(self, emitter: Emitter, point: Mapping[Axis, Index]) -> None:
        """Makes the result known at a point."""
        code = evaluate(emitter, e.substitute(_as_byte(self.code), point))
        entry = self.entries.load(code.view(DType.U8).to(DType.I32))
        value = entry.view(_as_byte(self.result).dtype).to(self.result.dtype)
        emitter.known[e.substitute(self.result, point)] = value


def code_tables(emitter: Emitter, value: e.Expr) -> list[CodeTable]:
    """Fills one for each largest part of a value that is worth it. Inner ones come first."""
    tables: list[CodeTable] = []
    covered: set[e.Expr] = set()
    for result in reversed(_codes_in(value)):
        if result in covered:
            continue
        for code in _codes_in(result)[:-1]:
            each = Axis.of("code", _CODES)
            byte = e.index_value(each.index, DType.U8)
            stand_in = e.cast(e.apply(Op.BITCAST, byte, dtype=_as_byte(code).dtype), code.dtype)
            function = rewrite(_as_byte(result), replaced={code: stand_in})
            # An index could be out of range for a code that never occurs.
            is_closed = function.free == {each} and not e.lookups(function)
            if is_closed and operations(function) >= _LEAST_OPERATIONS:
                tables.append(CodeTable(code, result, _filled(emitter, function, each)))
                covered |= {*e.walk(result)} - {*e.walk(code)}
                break
    return tables[::-1]


def _codes_in(value: e.Expr) -> list[e.Expr]:
    """The parts that vary, and are bytes or the floats of bytes. Inner ones come first."""
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply | e.Several))
    return [x for x in nodes if x.free and not isinstance(x, e.Several) and _byte_type(x)]


def _byte_type(value: e.Expr) -> DType | None:
    """The one that a value can be cast to and back, as far as the simplifier can tell."""
    return next(
        (x for x in (DType.U8, DType.I8) if e.cast(e.cast(value, x), value.dtype) is value), None
    )


def _as_byte(code: e.Expr) -> e.Expr:
    return e.cast(code, _byte_type(code) or code.dtype)


def _filled(emitter: Emitter, function: e.Expr, code: Axis) -> lang.Array:
    entries = lang.shared("table", DType.U8, _CODES)
    for first, width in Span.of(_CODES).vectors(emitter, 2 * lanes_of(DType.F32, emitter.chip), 1):
        made = evaluate(emitter, e.substitute(function, {code: first + vector_index(width)}))
        entries.store(emitter.index(first), made.view(DType.U8))
    return entries

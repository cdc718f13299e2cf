"""Finds the codes that a quantised matrix is made from, and reads them a word in each lane."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis, Index, has_runs, in_runs
from fusewright.core.scalar import Op, evaluate
from fusewright.fusion import expr as e
from fusewright.fusion.sums import unwidened
from fusewright.schedule.cpu.panel import lanes_of, padded
from fusewright.schedule.emitter import Emitter
from fusewright.target.chip import Chip

_F32, _WORD = DType.F32, 32
_ONE = e.const(1, _F32)
_MANTISSA, _LEAST_FLOAT = 23, 2.0**-149  # so many low bits of a float32 count in that unit
_EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class BitPlane:
    """So many bits of each column's code, in bytes that follow the columns, lowest bits first."""

    field: e.Expr
    load: e.Element
    bits: int

    @staticmethod
    def of(field: e.Expr, column: Axis) -> BitPlane | None:
        match field:
            case e.Element(DType.U8 | DType.I8) if has_runs(field.offset, column, 4):
                return BitPlane(field, field, 8)
            case e.Apply(
                DType.U8,
                Op.AND,
                (e.Apply(_, Op.SHR, (e.Element() as load, e.IndexValue(_, shift))), e.Const() as m),
            ) if m.number in (1, 3, 15):
                bits = int(m.number).bit_length()
                in_order = shift is column.index % (8 // bits) * bits
                if in_order and has_runs(load.offset, column, 1, 8 // bits):
                    return BitPlane(field, load, bits)
        return None

    def follows(self, column: Axis, run: int) -> bool:
        """Whether each run of columns has its bytes side by side."""
        point, within = in_runs(column, run)
        return (
            within not in (self.load.offset.substitute(point) - within.index * self.bits // 8).free
        )

    def fields(
        self, emitter: Emitter, point: dict[Axis, Index], count: int, lanes: int
    ) -> Iterator[lang.Value]:
        """A uint32 for each of `count` columns from a point on, in registers of so many lanes."""
        array, start = emitter.frame.array(self.load.tensor), self.load.offset.substitute(point)
        word = math.gcd(count * self.bits, _WORD) if self.bits < 8 else 8
        for first in range(0, count, lanes):
            places = [n * self.bits for n in range(first, min(first + lanes, count))]
            low, high = places[0] // word, places[-1] // word + 1
            octets = emitter.load(array, start + low * word // 8, (high - low) * word // 8)
            words = octets.view(DType(f"uint{word}")).to(DType.U32)
            shifts = lang.literal([each % word for each in places], DType.U32)
            yield words[[each // word - low for each in places]] >> shifts & (1 << self.bits) - 1


class Spelling(NamedTuple):
    """A number is `(code - centre) * step`, where the code is the planes' bits, lowest first.

    Its top bit is turned over if it `is_signed`, and it is looked up if there is a `table`.
    """

    is_signed: bool
    table: tuple[int, ...]
    step: float
    centre: float


@dataclass(frozen=True)
class CodedMatrix:
    """A weight is `(code - centre) * scale + rest`, where `run` columns share the last two."""

    planes: tuple[BitPlane, ...]
    number: e.Expr  # the part of a weight that is made of its code alone
    spelling: Spelling
    centre: float
    scale: e.Expr
    rest: e.Expr | None
    run: int
    is_subnormal: bool  # a code's bits are read as a float, which spares their conversion

    @staticmethod
    def find(value: e.Expr, column: Axis, chip: Chip) -> CodedMatrix | None:
        planes, lanes = _planes(value, column), lanes_of(_F32, chip)
        if is_dynamic(column.size) or [each.bits for each in planes] not in (
            [2],
            [4],
            [8],
            [4, 1],
            [4, 2],
        ):
            return None
        step = _WORD // planes[0].bits * lanes
        if not all(each.follows(column, step) for each in planes):
            return None
        fields = {each.field for each in planes}
        for number, numbers in reversed(_numbers(value, planes).items()):
            if (spelling := _spelling(numbers)) and (line := _line(value, number, fields)):
                break
        else:
            return None
        scale, rest = e.apply(Op.MUL, line[0], e.const(spelling.step, _F32)), line[1]
        centre = spelling.centre
        if rest is not None:  # small codes and a small rest cancel least
            centre = 2 ** (sum(each.bits for each in planes) - 1)
            rest = e.apply(Op.FMA, scale, e.const(centre - spelling.centre, _F32), rest)
        for run in (step >> n for n in range(lanes.bit_length())):
            point, within = in_runs(column, run)
            shared = e.substitute(e.together([scale, rest or scale]), point)
            if within not in shared.free and not column.size % run:
                parts = planes, number, spelling, centre, scale, rest, run
                return CodedMatrix(*parts, chip.quick_subnormals)
        return None

    @property
    def in_word(self) -> int:
        """How many columns a lane takes at once."""
        return _WORD // self.planes[0].bits

    @property
    def _is_parted(self) -> bool:
        """Whether even and odd columns get a word each, in which a code has a byte."""
        return bool(self.spelling.table) or len(self.planes) > 1

    @property
    def gains(self) -> tuple[float, ...]:
        """What each of a lane's codes comes multiplied by, as most stay in their places."""
        unit = _LEAST_FLOAT if self.is_subnormal else 1
        return tuple(unit * 2 ** self._field(n)[2] for n in range(self.in_word))

    def _field(self, column: int) -> tuple[int, int, int]:
        """A code's bits, how far its word is shifted down, and where it then lies."""
        parts = 1 + self._is_parted
        bits = self.planes[0].bits * parts
        place = column // parts * bits
        shift = place if place + bits == _WORD else 0  # away from the sign
        used = max(self.spelling.table, default=0).bit_length() or sum(x.bits for x in self.planes)
        if self.is_subnormal and place + used > _MANTISSA and not shift:
            shift = _MANTISSA // bits * bits
        return bits, shift, place - shift

    def words(
        self, emitter: Emitter, point: dict[Axis, Index], count: int, lanes: int
    ) -> list[lang.Value]:
        """For `count` lanes from a point on, and with zeros in the others."""

        def loaded(plane: BitPlane) -> lang.Value:
            size, array = self.in_word * plane.bits // 8, emitter.frame.array(plane.load.tensor)
            octets = emitter.load(array, plane.load.offset.substitute(point), count * size)
            return padded(octets.view(DType.U8), lanes * size)

        low, *high = map(loaded, self.planes)
        word = low.view(DType.U32)
        if self.spelling.is_signed:
            bits = self.planes[0].bits
            word ^= sum(1 << n for n in range(bits - 1, _WORD, bits))
        if not self._is_parted:
            return [word]
        parts = [each & 15 * _EVERY_BYTE for each in (word, word >> 4)]
        if self.spelling.table:
            return [self._looked_up(emitter, each) for each in parts]
        bits = self.planes[1].bits
        pairs, mask = _pairs_in_bytes(high[0], bits), ((1 << bits) - 1 << 4) * _EVERY_BYTE
        return [each | pairs << 4 - odd * bits & mask for odd, each in enumerate(parts)]

    def code(self, words: Sequence[lang.Value], column: int) -> lang.Value:
        """Each lane's nth code, times its gain."""
        bits, shift, place = self._field(column)
        field = words[column % len(words)] >> shift & (1 << bits) - 1 << place
        return field.view(_F32) if self.is_subnormal else field.view(DType.I32).to(_F32)

    def in_order(self, emitter: Emitter, point: dict[Axis, Index], count: int) -> lang.Value:
        """The `number` of so many columns from a point on, which start and end with a byte."""
        lanes, spelling = lanes_of(_F32, emitter.chip), self.spelling
        pieces = []
        planes = (each.fields(emitter, point, count, lanes) for each in self.planes)
        for low, *high in zip(*planes, strict=True):
            codes = low | high[0] << 4 if high else low
            if spelling.is_signed:
                codes ^= 1 << self.planes[0].bits - 1
            if spelling.table:
                codes = self._looked_up(emitter, padded(codes, lanes))[: codes.width] & 0xFF
            pieces.append(codes.view(DType.I32).to(_F32))
        numbers = lang.join(pieces) - spelling.centre
        return numbers * spelling.step

    def _looked_up(self, emitter: Emitter, words: lang.Value) -> lang.Value:
        """Each byte."""
        table: lang.Array = emitter.known[self.spelling.table]
        return table.load(words.view(DType.U8).to(DType.I32)).view(DType.U32)

    def prepare(self, emitter: Emitter) -> None:
        """Before any code is read."""
        if (entries := self.spelling.table) and entries not in emitter.known:
            table = emitter.known[entries] = lang.shared("table", DType.U8, len(entries))
            table.store(0, lang.literal(entries, DType.U8))


def _pairs_in_bytes(octets: lang.Value, bits: int) -> lang.Value:
    """Each two fields at the bottom of a byte of their own. The bits above them mean nothing."""
    pairs = 4 // bits
    spread = octets.to(DType(f"uint{8 * pairs}"))
    while pairs := pairs // 2:
        spread |= spread << pairs * (8 - 2 * bits)
    return spread.view(DType.U32)


def _planes(value: e.Expr, column: Axis) -> tuple[BitPlane, ...]:
    """The widest first."""
    plane_of = functools.cache(lambda node: BitPlane.of(node, column))
    nodes = e.walk(value, enter=lambda node: isinstance(node, e.Apply) and not plane_of(node))
    return tuple(sorted(filter(None, map(plane_of, nodes)), key=lambda each: -each.bits))


def _numbers(value: e.Expr, planes: Sequence[BitPlane]) -> dict[e.Expr, Array]:
    """The floats that are made of the codes alone, smallest first, and their value for each."""
    codes, known = np.arange(1 << sum(each.bits for each in planes)), dict[e.Expr, Array]()
    for plane in planes:
        known[plane.field] = (codes % (1 << plane.bits)).astype(plane.field.dtype.numpy)
        codes = codes >> plane.bits
    for node in e.walk(value, enter=lambda node: isinstance(node, e.Apply) and node not in known):
        if isinstance(node, e.Const):
            known[node] = node.array
        elif isinstance(node, e.Apply) and node not in known and {*node.operands} <= {*known}:
            known[node] = evaluate(node.op, [known[each] for each in node.operands], node.dtype)
    return {n: x.astype(np.float64) for n, x in known.items() if n.dtype.is_float and x.ndim}


def _spelling(numbers: Array) -> Spelling | None:
    codes = np.arange(count := len(numbers))
    if not np.isfinite(numbers).all() or not (steps := np.diff(np.unique(numbers))).size:
        return None
    step = float(steps.min())
    whole, centre = (numbers - numbers.min()) / step, float(-numbers.min() / step)
    if np.array_equal(whole, codes):
        return Spelling(False, (), step, centre)
    if np.array_equal(whole, codes ^ count // 2) and count in (4, 16, 256):
        return Spelling(True, (), step, centre)
    is_table = count == 16 and np.array_equal(whole, whole.astype(np.int64) % 256)
    return Spelling(False, tuple(map(int, whole)), step, centre) if is_table else None


def _line(
    value: e.Expr, number: e.Expr, fields: set[e.Expr]
) -> tuple[e.Expr, e.Expr | None] | None:
    """`(slope, rest)` in float32, such that `value == slope * number + rest`. No rest is zero."""
    if value is number:
        return _ONE, None
    if not isinstance(value, e.Apply) or value.dtype.wide is not _F32:
        return None
    using = [not fields.isdisjoint(e.walk(each)) for each in value.operands]
    if using.count(True) != 1:
        return None
    place = using.index(True)
    if not (line := _line(value.operands[place], number, fields)):
        return None
    (slope, rest), other = line, e.cast(value.operands[place - 1], _F32)
    match value.op, place:
        case Op.CAST, _ if unwidened(value) is not value:
            return line
        case Op.MUL, _:
            return e.apply(Op.MUL, slope, other), rest and e.apply(Op.MUL, rest, other)
        case (Op.ADD, _) | (Op.SUB, 0):
            if rest is None:
                return slope, other if value.op is Op.ADD else e.apply(Op.NEG, other)
            return slope, e.apply(value.op, rest, other)
    return None

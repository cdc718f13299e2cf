"""Recognises the two conversions: floats that are made from codes, and codes from floats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.scalar import Op
from fusewright.fusion.convolutions import is_positional
from fusewright.fusion.quantized.parameters import compact, number_in
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import BYTES, CODES, unclipped_codes

_DEEPEST = 32  # nodes between codes and their product


class Padding(NamedTuple):
    """Zero, wherever a test of positions does not come out as `keeps`."""

    test: g.Node
    keeps: bool


@dataclass(frozen=True)
class Dequantized:
    """`(codes - zero) * scale` under views and padding. The zero point is an int32."""

    codes: g.Node
    steps: tuple[g.Read | Padding, ...] = ()  # from the codes outwards
    zero: g.Node | None = None  # these two have the shape of the result
    scale: g.Node | None = None

    def read(self, view: g.Read) -> Dequantized:
        zero, scale = (each and g.viewed(each, [view]) for each in (self.zero, self.scale))
        return Dequantized(self.codes, (*self.steps, view), zero, scale)

    def laid_out(self, codes: Proxy, fill: Proxy | int = 0) -> Proxy:
        """A tensor of the codes' shape under the same views, and padded with `fill`."""
        for step in self.steps:
            if isinstance(step, g.Read):
                codes = Proxy(g.viewed(codes.node, [step]))
            else:
                choices = (codes, fill) if step.keeps else (fill, codes)
                codes = b.where(Proxy(step.test), *choices)
        return codes

    @property
    def paddings(self) -> list[Padding]:
        """With their tests in the shape of the result."""
        found: list[Padding] = []
        for step in self.steps:
            if isinstance(step, g.Read):
                found = [Padding(g.viewed(each.test, [step]), each.keeps) for each in found]
            else:
                found.append(step)
        return found


def factors_of(node: g.Node) -> tuple[g.Node, ...]:
    """Those of a sum of products that an input leads to, with what is summed as their last axis."""
    if not (isinstance(node, g.Reduce) and node.op is Op.ADD and is_fed(node)):
        return ()
    views = [node.source] if isinstance(node.source, g.Read) else []
    terms = views[0].source if views else node.source
    if not (isinstance(terms, g.Map) and terms.op is Op.MUL):
        return ()
    return tuple(g.viewed(each, views) for each in terms.arguments)


def dequantized(root: g.Node) -> Dequantized | None:
    """It leaves out any rounding to 16 bits, since the codes say the value more exactly."""

    @cache
    def visit(node: g.Node, depth: int) -> Dequantized | None:
        return (
            _form(node, partial(visit, depth=depth - 1))
            if depth and node.dtype not in CODES
            else None
        )

    return visit(root, _DEEPEST)


def _form(node: g.Node, inner: Callable[[g.Node], Dequantized | None]) -> Dequantized | None:
    match node:
        case g.Read(source=source):
            return (found := inner(source)) and found.read(node)
        case g.Map(op=Op.CAST, arguments=(source,)) if _holds(node.dtype, source.dtype):
            return Dequantized(source) if source.dtype in CODES else inner(source)
        case g.Map(op=Op.SELECT, arguments=(test, *sides)) if is_positional(test):
            for keeps, (kept, other) in ((True, sides), (False, sides[::-1])):
                if g.number_of(other) == 0 and (found := inner(kept)):
                    return replace(found, steps=(*found.steps, Padding(test, keeps)))
        case g.Map(op=Op.SUB, arguments=(value, zero)) if found := inner(value):
            return _centred(found, zero) if node.dtype.is_float or node.dtype.is_signed else None
        case g.Map(op=Op.MUL | Op.DIV, arguments=arguments) if node.dtype.is_float:
            return _scaled(node.op, arguments, inner)
    return None


def _holds(wider: DType, dtype: DType) -> bool:
    if wider.is_float:
        return wider.bits > 8
    return dtype.is_integer and wider.is_signed and wider.bits > dtype.bits


def _centred(found: Dequantized, zero: g.Node) -> Dequantized | None:
    if (number := number_in(zero)) == 0:
        return found
    if found.codes.dtype not in BYTES or found.zero or found.scale or found.paddings:
        return None
    is_byte = abs(number) < 256 and number.is_integer() if number else is_code(zero, *BYTES)
    return replace(found, zero=g.converted(zero, DType.I32)) if is_byte else None


def is_code(node: g.Node, *dtypes: DType) -> bool:
    """Whether it is a view or a conversion of a tensor of one of these types."""
    while node.dtype not in dtypes and (
        isinstance(node, g.Read) or (isinstance(node, g.Map) and node.op is Op.CAST)
    ):
        node = node.operands[0]
    return node.dtype in dtypes


def multiplies_raw_codes(node: g.Node) -> bool:
    """Whether it is a sum of products that no scale or zero point is left in."""
    if not (isinstance(node, g.Reduce) and g.is_dot(node)):
        return False
    return all(is_code(each, *CODES) for each in g.underlying(node.source).operands)


def _scaled(
    op: Op, arguments: tuple[g.Node, ...], inner: Callable[[g.Node], Dequantized | None]
) -> Dequantized | None:
    for value, factor in (arguments, arguments[::-1])[: 2 if op is Op.MUL else 1]:
        if (found := inner(value)) and likely(compact(factor).size) < likely(compact(value).size):
            scale = Proxy(factor).widened()
            before = Proxy(found.scale).cast(scale.dtype) if found.scale else 1
            return replace(found, scale=b.apply(op, before, scale).node)
    return None


class Quantizer(NamedTuple):
    """`clip(round(steps) + zero, low, high)` as codes. Floats are not rounded first."""

    steps: Proxy
    zero: Proxy | None
    low: float
    high: float
    dtype: DType

    def codes(self) -> Proxy:
        value = unclipped_codes(self.steps, self.zero, self.dtype)
        return b.clip(value, self.low, self.high).cast(self.dtype)


def quantizer(node: g.Node) -> Quantizer | None:
    if not (isinstance(node, g.Map) and node.op is Op.CAST and node.dtype in CODES):
        return None
    value, low, high = unclipped(node.arguments[0])
    if node.dtype.is_float:
        largest, is_wide = node.dtype.largest_finite, value.dtype.is_float and value.dtype.bits > 8
        saturates = is_wide and -largest <= low <= high <= largest
        return Quantizer(Proxy(value), None, low, high, node.dtype) if saturates else None
    low, high, zero = max(low, node.dtype.limits[0]), min(high, node.dtype.limits[1]), None
    if isinstance(value, g.Map) and value.op is Op.ADD and is_whole(value.arguments[1]):
        zero, value = compact(value.arguments[1]), _unwidened(value.arguments[0])
    if (
        isinstance(value, g.Map)
        and value.op is Op.ROUND
        and low <= high
        and not (low % 1 or high % 1)
    ):
        return Quantizer(Proxy(value.arguments[0]), zero, low, high, node.dtype)
    return None


def is_whole(node: g.Node) -> bool:
    return is_code(node, *BYTES) if (number := number_in(node)) is None else number.is_integer()


def unclipped(node: g.Node) -> tuple[g.Node, float, float]:
    """A value, and the bounds that it is clipped to."""
    low, high = -float("inf"), float("inf")
    while isinstance(node := _unwidened(node), g.Map) and node.op in (Op.MAX, Op.MIN):
        value, edge = node.operands[:: -1 if number_in(node.operands[1]) is None else 1]
        if (number := number_in(edge)) is None or number != number:
            break
        number = min(max(number, low), high)
        node, low, high = (value, number, high) if node.op is Op.MAX else (value, low, number)
    return node, low, high


def _unwidened(node: g.Node) -> g.Node:
    is_cast = isinstance(node, g.Map) and node.op is Op.CAST and node.dtype is DType.F32
    return (
        node.operands[0] if is_cast and node.operands[0].dtype in (DType.F16, DType.BF16) else node
    )

"""Sums are linear: scales and zero points leave a sum of products, which then has raw codes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing
from fusewright.core.scalar import Op
from fusewright.fusion.convolutions import is_dense, patches_of
from fusewright.fusion.quantized.borders import sums_inside
from fusewright.fusion.quantized.forms import Dequantized, dequantized, factors_of, is_code
from fusewright.fusion.quantized.parameters import (
    compact,
    is_single,
    number_in,
    precomputed,
    unless_zero,
    value_of,
)
from fusewright.fusion.quantized.rewriting import Uses, rewritten
from fusewright.fusion.quantized.signs import OTHER, SHIFT, Pairs, turned
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import BYTES, CODES

_DEEPEST_SUM = (2**31 - 1) // 255**2  # of centred bytes, that an int32 is sure to hold


@dataclass(frozen=True)
class _Factor:
    """Its zero point and its scale are compact, and do not vary along the sum."""

    form: Dequantized
    codes: Proxy
    zero: Proxy | None
    scale: Proxy | None

    @cached_property
    def laid_out(self) -> Proxy:
        return self.form.laid_out(self.codes)

    @property
    def is_known(self) -> bool:
        return not is_fed(self.codes.node)

    @property
    def is_chosen_once(self) -> bool:
        """Whether it is matrices that are looked up, each for one vector."""
        node = self.laid_out.node
        if not b.has_shape(compact(node), node.shape):
            return False
        while isinstance(node, g.Read | g.Map) and node.dtype in CODES:
            if isinstance(node, g.Read) and node.operands[1:]:
                return True
            node = node.operands[0]
        return False

    def as_type(self, dtype: DType) -> _Factor:
        if dtype is self.codes.dtype:
            return self
        shift = b.constant(SHIFT[self.codes.dtype], DType.I32)
        zero = unless_zero(shift if self.zero is None else self.zero + shift)
        return _Factor(self.form, turned(self.codes), zero, self.scale)


def _factors(node: g.Node) -> tuple[_Factor, _Factor] | None:
    """The activations, and then the weights or whatever stands for them."""
    is_exact = node.dtype is DType.I32 or node.dtype.wide is DType.F32
    pair = factors_of(node) if is_exact else ()
    if pair and (x := _factor(pair[0])) and (y := _factor(pair[1])):
        return (y, x) if x.is_known else (x, y)
    return None


def _factor(node: g.Node) -> _Factor | None:
    if not (form := dequantized(node)):
        return None
    zero, scale = (compact(each) if each else None for each in (form.zero, form.scale))
    if not all(x is None or is_single(x.shape[-1]) for x in (zero, scale)):
        return None
    if form.paddings and zero is not None and not (is_single(zero.size) and _holds(form, zero)):
        return None
    zero = None if zero is None else unless_zero(b.squeeze(zero, -1))
    codes, number = Proxy(form.codes), None if zero is None else number_in(zero.node)
    if number is not None and 0 < number < 128 and _is_field(form.codes):
        codes, zero = codes.cast(DType.I8) - int(number), None  # which spares a sum of the others
    return _Factor(form, codes, zero, None if scale is None else b.squeeze(scale, -1))


def _is_field(codes: g.Node) -> bool:
    """Whether a mask keeps them below 128."""
    node = g.underlying(codes)
    mask = number_in(node.arguments[1]) if isinstance(node, g.Map) and node.op is Op.AND else None
    return mask is not None and 0 <= mask < 128


def _holds(form: Dequantized, zero: Proxy) -> bool:
    """Whether the zero point is one of the codes, so that it could pad them."""
    low, high = form.codes.dtype.limits
    number = number_in(zero.node)
    return is_code(zero.node, form.codes.dtype) if number is None else low <= number <= high


def has_coded_products(graph: g.Graph) -> bool:
    return any(map(_factors, g.in_order(graph.roots)))


def multiply_codes(graph: g.Graph, pairs: Pairs) -> g.Graph:
    rounded: set[g.Node] = set()  # the casts that give results their 16-bit type back

    def rule(node: g.Node, uses: Uses) -> g.Node:
        total = (
            _product(node, pairs)
            if isinstance(node, g.Reduce)
            else _before_rounding(node, rounded, uses)
        )
        if total is None:
            return _with_one_correction(node)
        if (result := total.cast(node.dtype)) is not total:
            rounded.add(result.node)
        return result.node

    return rewritten(graph, rule)


def _before_rounding(node: g.Node, rounded: set[g.Node], uses: Uses) -> Proxy | None:
    """A bias or a residual is added in float32 too, as it is after a product of floats."""
    if not (isinstance(node, g.Map) and node.op in (Op.ADD, Op.SUB, Op.MUL)):
        return None
    if not any(each in rounded and uses[each] == 1 for each in node.arguments):
        return None

    def wide(each: g.Node) -> Proxy:
        if each in rounded and uses[each] == 1:
            return Proxy(each.operands[0])
        return Proxy(each).widened() if is_fed(each) else precomputed(Proxy(each).widened())

    return b.apply(node.op, *map(wide, node.arguments))


def _product(node: g.Node, pairs: Pairs) -> Proxy | None:
    """In the wide type of the node, if that is a product of codes."""
    if not (factors := _factors(node)):
        return None
    if node.dtype.is_float and any(each.is_chosen_once for each in factors):
        return None  # one token's experts fold into one sum, which an integer's conversion stops
    x, y = factors
    if {x.codes.dtype, y.codes.dtype} <= {*BYTES} and _suits_integers(node):
        total = _integer_sum(*_with_best_signs(x, y, pairs))
    else:
        dtype = node.dtype.wide
        total = _dot(_centred(x, dtype), _centred(y, dtype))
    total = total.cast(node.dtype.wide)
    if scales := [each.scale.cast(total.dtype) for each in factors if each.scale is not None]:
        total *= precomputed(scales[0] * scales[1] if scales[1:] else scales[0])
    return total


def _with_one_correction(node: g.Node) -> g.Node:
    """An integer bias joins the correction that comes before it."""
    match node:
        case g.Map(DType.I32, op=Op.ADD, arguments=(g.Map(op=Op.SUB) as before, bias)):
            total, correction = map(Proxy, before.arguments)
            if value_of(both := correction - Proxy(bias)) is not None:
                return (total - precomputed(both)).node
    return node


def _suits_integers(node: g.Node) -> bool:
    """A depthwise convolution has no matrix to multiply, and floats hold its short sums."""
    with choosing():
        if (patches := patches_of(node)) and not is_dense(patches):
            return False
    return node.dtype is DType.I32 or node.operands[0].shape[-1] <= _DEEPEST_SUM


def _dot(x: Proxy, y: Proxy) -> Proxy:
    return b.reduce(Op.ADD, x * y, -1)


def _centred(factor: _Factor, dtype: DType) -> Proxy:
    if factor.zero is None:
        return factor.laid_out.cast(dtype)
    if not factor.form.paddings:
        return factor.laid_out.cast(dtype) - b.unsqueeze(factor.zero, -1).cast(dtype)
    return factor.form.laid_out(factor.codes.cast(dtype) - b.reshape(factor.zero, ()).cast(dtype))


def _with_best_signs(x: _Factor, y: _Factor, pairs: Pairs) -> tuple[_Factor, _Factor]:
    """Constants turn over at no cost, and their zero point costs a sum of the activations."""

    def cost(pair: tuple[_Factor, _Factor]) -> tuple[int, ...]:
        turns = [new is not old for new, old in zip(pair, (x, y), strict=True)]
        has_sums = pair[1].zero is not None
        return turns[0], turns[1] and not y.is_known, has_sums, turns[1]

    options = [
        (x.as_type(left), y.as_type(right))
        for left in (x.codes.dtype, OTHER[x.codes.dtype])
        for right in (y.codes.dtype, OTHER[y.codes.dtype])
        if (left, right) in pairs
    ]
    return min(options, key=cost)


def _integer_sum(x: _Factor, y: _Factor) -> Proxy:
    """`sum(x y) - zy sum(x) - zx sum(y - zy)`, with `x` padded by zeros, which copies can make.

    The last sum then leaves out the padding. If that is no small table, the padding is `zx`.
    """
    left, right, correction = x.laid_out.cast(DType.I32), _filled(y), None
    if x.zero is not None:
        weights = right if y.zero is None else right - b.unsqueeze(y.zero, -1)
        if x.form.paddings:
            correction = sums_inside(_line(weights), x.form.paddings, left.node.axes, x.zero)
        if correction is None:
            left, correction = _filled(x), precomputed(precomputed(_sum(weights)) * x.zero)
    total = _dot(left, right)
    total = total if y.zero is None else total - _sum(left) * y.zero
    return total if correction is None else total - correction


def _filled(factor: _Factor) -> Proxy:
    if factor.zero is None or not factor.form.paddings:
        return factor.laid_out.cast(DType.I32)
    fill = precomputed(b.reshape(factor.zero, ()).cast(factor.codes.dtype))
    return factor.form.laid_out(factor.codes, fill).cast(DType.I32)


def _line(factor: Proxy) -> Proxy:
    """Compact, but for the summed axis."""
    small = compact(factor.node)
    return b.broadcast_to(small, (*small.shape[:-1], factor.shape[-1]))


def _sum(factor: Proxy) -> Proxy:
    return b.reduce(Op.ADD, _line(factor), -1)

"""Moves codes in place of floats: through views, padding, concatenations and max pools.

Quantising is monotonic, so it can go before all those. Where it then meets codes that it would only
make again, it vanishes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusewright.core import scalar
from fusewright.core.dtypes import Array
from fusewright.core.scalar import Op
from fusewright.fusion.convolutions import is_positional
from fusewright.fusion.quantized.forms import quantizer
from fusewright.fusion.quantized.parameters import number_in, precomputed
from fusewright.fusion.quantized.rewriting import Uses, rewritten
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.graph.precision.products import unviewed
from fusewright.ops.known import is_fed
from fusewright.ops.quantized import BYTES, CODES

_LONGEST = 64  # moves, or steps of a conversion
_RISING = frozenset({Op.ADD, Op.SUB, Op.MAX, Op.MIN, Op.MUL, Op.DIV, Op.ROUND, Op.CAST})

Step = tuple[g.Map, float | None]  # with its second argument


def move_codes(graph: g.Graph) -> g.Graph:
    def rule(node: g.Node, uses: Uses) -> g.Node:
        if not quantizer(node):
            return node
        source, steps = _rising(node, lambda each: uses[each] <= 1)
        if not (is_fed(source) and moved(source)):
            return _same(node) or node
        # Before views alone it gains nothing, and after them it is stored as its readers want it.
        under = unviewed(source)
        gains = moved(under) or _same(_applied(steps, under).node)
        return _converted(source, steps, uses, _LONGEST) if gains else node

    return rewritten(graph, rule)


def moved(node: g.Node) -> Sequence[g.Node]:
    """The operands that its elements are chosen from, if it does no more, and keeps their order."""
    match node:
        case g.Read() | g.Reduce(op=Op.MAX | Op.MIN):
            return [node.source]
        case g.Map(op=Op.SELECT, arguments=(test, *sides)) if is_positional(test):
            return sides
    return []


def with_moved(node: g.Node, sources: Sequence[g.Node]) -> g.Node:
    """The same move, of elements of any type."""
    if isinstance(node, g.Map):
        return b.where(*map(Proxy, (node.arguments[0], *sources))).node
    return replace(g.with_operands(node, [*sources, *node.operands[1:]]), dtype=sources[0].dtype)


def _rising(node: g.Node, may_pass: Callable[[g.Node], bool]) -> tuple[g.Node, list[Step]]:
    """What a node is a rising function of, and that function's steps, the first first."""
    steps: list[Step] = []
    while isinstance(node, g.Map) and node.op in _RISING and len(steps) < _LONGEST:
        first, *rest = node.arguments
        number = number_in(rest[0]) if rest else None
        least = 0 if node.op in (Op.MUL, Op.DIV) else -np.inf
        is_rising = number is not None and least < number < np.inf if rest else True
        if not is_rising or (steps and (node.dtype in CODES or not may_pass(node))):
            break
        if not (first.dtype.is_float or first.dtype in BYTES) or (
            steps and not node.dtype.is_float
        ):
            break
        steps.insert(0, (node, number))
        node = first
    return node, steps


def _converted(node: g.Node, steps: list[Step], uses: Uses, depth: int) -> g.Node:
    """The steps, applied as early as nothing else needs the values that they are applied to."""
    if depth and is_fed(node) and uses[node] <= 1 and (sources := moved(node)):
        return with_moved(node, [_converted(each, steps, uses, depth - 1) for each in sources])
    x = _applied(steps, node)
    if number_in(node) is not None:
        return b.broadcast_to(precomputed(x), node.shape).node
    return _same(x.node) or x.node


def _applied(steps: list[Step], node: g.Node) -> Proxy:
    x = Proxy(node)
    for step, number in steps:
        arguments: list[b.Operand] = [x] if number is None else [x, number]
        x = x.cast(step.dtype) if step.op is Op.CAST else b.apply(step.op, *arguments)
    return x


def _same(node: g.Node) -> g.Node | None:
    """The codes that these are made from, if each of the 256 comes out as it went in."""
    source, steps = _rising(node, lambda _: True)
    if source.dtype is not node.dtype:
        return None
    values: Array
    values = codes = np.arange(256, dtype=np.uint8).view(node.dtype.numpy)
    for step, number in steps:
        others = [] if number is None else [np.asarray(number, step.dtype.numpy)]
        values = scalar.evaluate(step.op, [values, *others], step.dtype)
    is_same = np.array_equal(values.astype(np.float32), codes.astype(np.float32), equal_nan=True)
    return source if is_same else None

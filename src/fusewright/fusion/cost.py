"""How much work a loop nest does, counted in iterations of its loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from fusewright.core.index import Index
from fusewright.core.scalar import TRANSCENDENTALS, Op
from fusewright.fusion.expr import Apply, Const, Element, Expr, Fold, Loop, Several, lookups, walk
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import size_of
from fusewright.fusion.sums import SHORT_LOOP

FEW_ROWS = 16  # a dot with no more rows than this is bound by reading its weights
_DIVISION = 64  # of integers, which no vector unit does
_PERIODIC = 64  # most of it reduces the argument, which may be of any size
_ROWS_PER_LOOKUP, _ROWS_PER_BLOCK = 32, 8


def operations(value: Expr) -> int:
    """A rough instruction count for one element, loops aside."""
    nodes = walk(value, enter=lambda node: isinstance(node, Apply | Several))
    return sum(instructions(node) for node in nodes if isinstance(node, Apply | Element))


def instructions(node: Expr) -> int:
    match node:
        case Apply(dtype, Op.DIV | Op.REM, (_, divisor)) if not dtype.is_float:
            return 1 if isinstance(divisor, Const) else _DIVISION
        case Apply(_, Op.SIN | Op.COS, _):
            return _PERIODIC
        case Apply(_, op, _) if op in TRANSCENDENTALS:
            return 8
    return 1


def bulk(value: Expr) -> int:
    """The size of an expression, as compile time and registers feel it."""
    nodes = list(walk(value))
    indices = (part for node in nodes for part in node.parts if isinstance(part, Index))
    return len(nodes) + max((index.divisions for index in indices), default=0)


def iterations(loop: Loop) -> int:
    """How often one run of a loop reaches an innermost body."""
    return loop.axis.size * (sum(map(iterations, inner_loops(loop))) or 1)


def inner_loops(loop: Loop) -> Iterator[Loop]:
    """The loops that run again on each iteration of this one."""

    def varies(node: Expr) -> bool:
        return loop.axis in node.free

    nodes = walk(loop.body, enter=lambda node: varies(node) and not isinstance(node, Loop))
    return (node for node in nodes if isinstance(node, Loop) and varies(node))


def work(nest: Nest) -> Counter[int]:
    """The iterations of the nest's loops, by their origins.

    Every loop runs once for each row, except that neighbouring rows share those that have few
    results, or that resolve an index for a long sum.
    """
    rows = size_of(nest.rows)
    sums = (loop for loop in nest.loops if isinstance(loop, Fold) and loop.axis.size > SHORT_LOOP)
    resolving = set(walk(*(lookup.value for lookup in lookups(*sums))))
    total: Counter[int] = Counter()

    def count(loop: Loop, runs: int) -> None:
        total[loop.origin] += runs * loop.axis.size
        for inner in inner_loops(loop):
            count(inner, runs * loop.axis.size)

    for loop in nest.loops:
        results = size_of(loop.free)
        sharing = _ROWS_PER_BLOCK if results <= FEW_ROWS else 1
        count(loop, max(results, rows // (_ROWS_PER_LOOKUP if loop in resolving else sharing)))
    return total

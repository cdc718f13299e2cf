"""Whether what a kernel stored is right, given the very values that it read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntEnum

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.errors import InputError, UnsupportedError
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy, placeholder
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.ops.quantized import FLOAT8
from fusewright.plan.launches import Launch
from fusewright.tools.tolerance import TOLERANCE, Comparison, are_same, compare

_NUDGES = 3  # pairs of opposite ones, of which one crosses any jump that is near
_MARGIN = 2  # times as far as a nudge moves an element
_SUM_ERROR = 16  # units in the last place that a float32 or float64 sum may well be off by
_CANCELLED = 16  # steps of a quantiser, that a zero point or a bias may have taken off


class Outcome(IntEnum):
    UNCHECKED = 0  # it has no reference
    RIGHT = 1
    SENSITIVE = 2  # it differs, but so does the reference when its operands are rounded otherwise
    WRONG = 3


def coarsest(types: Iterable[DType]) -> DType:
    return max(types, key=lambda dtype: TOLERANCE.get(dtype.value, 0), default=DType.F64)


def coarsest_rounding(order: Iterable[g.Node]) -> dict[g.Node, DType]:
    """For each node, the coarsest type that anything on the way to it is rounded to."""
    found: dict[g.Node, DType] = {}
    for node in order:
        rounds = isinstance(node, g.Map | g.Reduce) and node.operands[-1].dtype.is_float
        if isinstance(node, g.Map) and node.op is Op.BITCAST:
            rounds = False
        own = node.dtype if rounds else DType.F64
        found[node] = coarsest([DType.F64, own, *(found[each] for each in node.operands)])
    return found


def has_coarse_sums(launch: Launch) -> bool:
    """Whether it multiplies fp8 by wgmma, which keeps about 14 bits of a sum."""
    batches = (each for each in ir.walk(launch.kernel.body) if isinstance(each, ir.WgmmaBatch))
    return any(each.atom.warp.operand in FLOAT8 for each in batches)


def tolerance_for(dtype: DType, rounding: DType, chosen: float | None) -> float | None:
    """A float32 result of f16 arithmetic is only as good as f16. Integers must be equal."""
    if chosen is not None and dtype.is_float:
        return chosen
    return TOLERANCE[coarsest([dtype, rounding]).value] if dtype.value in TOLERANCE else None


def judge(
    node: g.Node,
    got: Array,
    known: Mapping[g.Node, Array],
    chosen: float | None,
    is_coarse: bool = False,
) -> tuple[Outcome, Comparison]:
    """`known` has the inputs and the stored values. A coarse product has about f16's bits."""
    root, feeds = _cut_out(node, known)
    rounding = coarsest_rounding(g.in_order([root]))[root]
    rounding = coarsest([rounding, DType.F16]) if is_coarse else rounding
    tolerance = tolerance_for(node.dtype, rounding, chosen)
    try:
        want = _reference(root, feeds).reshape(got.shape)
    except (UnsupportedError, InputError):  # a user's kernel, or indices that an earlier one spoilt
        return Outcome.UNCHECKED, Comparison(None)
    comparison = compare(got, want, tolerance)
    if not comparison.problem:
        return Outcome.RIGHT, comparison
    excused = _within_reach(got, want, root, feeds, rounding)
    is_wrong = compare(np.where(excused, want, got), want, tolerance).problem
    return Outcome.WRONG if is_wrong else Outcome.SENSITIVE, comparison


def _cut_out(root: g.Node, known: Mapping[g.Node, Array]) -> tuple[g.Node, dict[str, Array]]:
    """The node over inputs that stand for the known values, and their feeds."""
    made: dict[g.Node, g.Node] = {}
    feeds: dict[str, Array] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if node in made:
            continue
        if node in known:
            feeds[name := str(len(feeds))] = known[node].reshape(node.shape)
            made[node] = g.Input(node.dtype, node.extents, node.origin, name)
        elif missing := [each for each in node.operands if each not in made]:
            pending += [node, *missing]
        else:
            made[node] = g.with_operands(node, [made[each] for each in node.operands])
    return made[root], feeds


def _reference(root: g.Node, feeds: Mapping[str, Array]) -> Array:
    return evaluate(g.Graph((), {"": root}), feeds)[""]


def _within_reach(
    got: Array, want: Array, root: g.Node, feeds: Mapping[str, Array], rounding: DType
) -> Array:
    """The elements that are off by no more than a change in the operands' last bits brings about.

    That covers a near tie in a ranking, a value on a quantiser's step, and cancellation.
    """
    random, excused = np.random.default_rng(0), np.zeros(got.shape, bool)
    root, feeds = _with_loose_steps(root, feeds)
    types = {name: DType.of(each.dtype) for name, each in feeds.items()}
    steps = {
        name: _step(coarsest([t, rounding])) for name, t in types.items() if t.value in TOLERANCE
    }
    with np.errstate(all="ignore"):
        gap = np.abs(got.astype(np.float64) - want.astype(np.float64))
        for _ in range(_NUDGES if steps else 0):
            noise = {n: random.normal(0, step, feeds[n].shape) for n, step in steps.items()}
            for sign in (1, -1):
                moved = {
                    name: np.asarray(feeds[name] * (1 + sign * each), feeds[name].dtype)
                    for name, each in noise.items()
                }
                try:
                    other = _reference(root, {**feeds, **moved}).reshape(got.shape)
                except InputError:
                    continue
                reach = np.abs(other.astype(np.float64) - want.astype(np.float64))
                excused |= are_same(got, other) | (
                    np.isfinite(reach) & (gap < _MARGIN * reach) & root.dtype.is_float
                )
    return excused


def _with_loose_steps(root: g.Node, feeds: Mapping[str, Array]) -> tuple[g.Node, dict[str, Array]]:
    """Feeds of ones that move what is quantised, whose own operands may all be integers."""
    more = dict(feeds)

    def loosened(node: g.Node) -> g.Node:
        rounds = isinstance(node, g.Map) and (
            node.op is Op.ROUND or (node.op is Op.CAST and node.dtype in FLOAT8)
        )
        if not (rounds and (x := Proxy(node.operands[0])).dtype.is_float and x.dtype.bits > 8):
            return node
        more[name := str(len(more))] = np.ones(x.shape, x.dtype.numpy)
        nudge = placeholder(name, x.dtype, x.shape) - 1
        return g.with_operands(node, [(x + nudge * (abs(x) + _CANCELLED)).node])

    return g.Graph((), {"": root}).rewritten(loosened).outputs[""], more


def _step(dtype: DType) -> float:
    return 2.0**-dtype.mantissa_bits * (_SUM_ERROR if dtype.bits >= 32 else 1)

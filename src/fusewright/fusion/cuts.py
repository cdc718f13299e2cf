"""Where to cut a kernel that has gone bad: which of the tensors inlined into it to store."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.convolutions import unpadded
from fusewright.fusion.cost import bulk, operations
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.splitting import size_of
from fusewright.graph import nodes as g
from fusewright.ops.codes import DECODING, codes_under
from fusewright.ops.quantized import CODES

_DEQUANTIZING = DECODING | {Op.SELECT, Op.EQ, Op.MAX}  # which E8M0 takes too
_LONGEST_CONVERSION = 32  # nodes
_CHEAP = 4  # operations


def repeats(node: g.Node) -> bool:
    return isinstance(node, g.Read) and node.size > node.source.size


def broadcasts(inliner: Inliner, loop: g.Reduce) -> Iterator[g.Read]:
    """The broadcasts and windows through which a loop reads its operands."""
    pending, seen = [loop.source], set()
    while pending:
        node = pending.pop()
        if node in seen or node in inliner.stored:
            continue
        seen.add(node)
        if isinstance(node, g.Read) and repeats(node):
            yield node
        elif isinstance(node, g.Map | g.Read):
            pending += node.operands


def holder(inliner: Inliner, node: g.Node, origin: int) -> g.Node:
    """The latest tensor before `node` that holds a loop's work without repeating it."""

    def holds(each: g.Node) -> bool:
        return origin in inliner.loop_origins(each)

    cut = next(filter(holds, node.operands))
    if not isinstance(node, g.Read):
        # A reduction's operand may be an outer product, which must never be stored.
        broadcasts = (n for n in inliner.cone(cut) if repeats(n) and holds(n))
        broadcast = next(broadcasts, None)
        is_own = isinstance(node, g.Map) or g.is_extreme(node)
        if broadcast and (not is_own or is_inflated(inliner, cut)):
            cut = broadcast
    while isinstance(cut := unpadded(cut), g.Read) and (
        cut.size >= cut.source.size or not holds(cut.source)
    ):
        cut = next(filter(holds, cut.operands))
    cut = next(filter(holds, shared(inliner, cut)), cut)
    is_cast = isinstance(cut, g.Map) and cut.op is Op.CAST
    return cut.operands[0] if is_cast and cut.operands[0].dtype.bits < cut.dtype.bits else cut


def narrowest(inliner: Inliner, node: g.Node) -> g.Node:
    """If it only dequantises: its codes or its scales, while they are still to be computed."""
    pending, codes, others = [node], list[g.Node](), list[g.Node]()
    for part in islice(pending, _LONGEST_CONVERSION):
        if part.dtype in CODES or repeats(part):
            (codes if part.dtype in CODES and not repeats(part) else others).append(part)
        elif part in inliner.stored:
            return node
        elif isinstance(part, g.Read) or (isinstance(part, g.Map) and part.op in _DEQUANTIZING):
            pending += (each for each in part.operands if each not in pending)
        elif not isinstance(part, g.Constant):
            return node
    if len(codes) != 1 or len(pending) > _LONGEST_CONVERSION or codes[0] is node:
        return node
    masked = isinstance(codes[0], g.Map) and codes[0].op is Op.AND and codes_under(codes[0])
    for part in (masked or codes[0], *others):  # a mask stays with its reader, to show the range
        while (
            isinstance(part, g.Read)
            and part not in inliner.stored
            and part.size >= part.source.size
        ):
            part = part.source
        value = inliner.use(part)
        if not is_constant(value) and (inliner.loop_origins(part) or operations(value) > _CHEAP):
            return narrowest(inliner, part)  # a scale may be decoded from a byte
    return node


def is_inflated(inliner: Inliner, node: g.Node) -> bool:
    """Whether a tensor is larger than each tensor and reduction that it is made from."""
    value = inliner.use(node)
    sizes = [size_of(each.free) for each in e.walk(value) if isinstance(each, e.Loop)]
    sizes += [tensor.size for tensor in e.tensors(value)]
    return repeats(node) or node.size > max(sizes, default=0)


def largest_part(inliner: Inliner, node: g.Node) -> g.Node | None:
    """The inlined tensor that shrinks the expression most, sparing broadcasts if it can."""

    def nodes(each: g.Node) -> int:
        return bulk(inliner.use(each))

    parts = [each for each in inliner.cone(node)[1:] if each.operands and each.size]
    compact = [each for each in parts[:32] if not is_inflated(inliner, each) and nodes(each) > 8]
    return max(compact or parts[:32], key=nodes, default=None)


def shared(inliner: Inliner, node: g.Node) -> tuple[g.Node, ...]:
    """The nodes inlined into `node` that something else needs too, latest first."""
    cone = inliner.cone(node)
    inside = set(cone)
    return tuple(
        each
        for each in cone[1:]
        if not inside.issuperset(inliner.users[each]) and each.size and not repeats(each)
    )

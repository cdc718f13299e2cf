"""The law of grouping: a contraction whose matrix is chosen by a looked-up index that repeats is
grouped by that index, so that each matrix is read once for many vectors.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fusewright.core.dtypes import DType
from fusewright.core.extents import divides, is_dynamic, likely
from fusewright.core.index import Axis, Index, Quotient, unflatten
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.gathers import reorders_columns
from fusewright.ops.codes import multiplied_codes
from fusewright.ops.routines import counting_sort
from fusewright.ops.sorted_products import (
    DEEPEST,
    ChosenProduct,
    MatrixChoice,
    Point,
    Sorter,
    at_point,
    shape_of,
    under_views,
)
from fusewright.target.chip import Chip

# Grouping costs launches and padding, which only many repeated reads of the matrices pay for.
_FEWEST_CHOICES, _FEWEST_USES, _FEWEST_REPEATED_BYTES = 96, 4, 256 << 20
_FEWEST_STREAMED_BYTES = 32 << 20  # of the chosen matrices; a GPU's cache holds fewer
_MOST_OWN = 8  # choices that a token makes
_LEAST_MATRIX = 1 << 12  # elements
_MOST_VECTORS = 16  # that share each choice; more make a matrix product as it is


def group_by_index(graph: g.Graph, chip: Chip | None = None) -> g.Graph:
    """Where it pays on any chip, or on this one."""
    order = g.in_order(graph.roots)
    gathering, known = set[g.Node](), set[g.Node]()
    for node in order:
        if isinstance(node, g.Constant | g.Iota | g.Map | g.Read):
            if known.issuperset(node.operands):
                known.add(node)
            elif reorders_columns(node) and node.operands[0] not in gathering:
                continue
            elif _gathers_matrices(node) or not gathering.isdisjoint(node.operands):
                gathering.add(node)
    sums = (n for n in order if isinstance(n, g.Reduce) and g.is_dot(n) and n.source in gathering)
    layers: defaultdict[MatrixChoice, dict[g.Node, ChosenProduct]] = defaultdict(dict)
    for total in sums:
        if product := _product(total, gathering, known):
            alike = (each for each in layers if each.is_like(product.choice))
            layers[next(alike, product.choice)][total] = product
    made: dict[g.Node, g.Node] = {}
    paying = [each for each in layers.values() if _pays(each, chip) and not _is_paged(each, order)]
    sorters = [Sorter(each, made, known) for each in paying]
    by_sum = {total: sorter for sorter in sorters for total in sorter.products}
    for node in order if sorters else ():
        with b.originating_in(node.origin):
            plain = g.with_operands(node, [made[each] for each in node.operands])
            made[node] = by_sum[node].grouped(node) if node in by_sum else plain
    return graph.rebuilt(made) if sorters else graph


def rank_while_sorting(graph: g.Graph) -> g.Graph:
    """A router's top-k joins the launch that sorts its winners."""
    sorts: dict[g.Node, g.Opaque] = {}  # by their rankings
    for sort in (node for node in g.in_order(graph.roots) if isinstance(node, g.Opaque)):
        if counting_sort.is_sort(sort):
            (chosen,), (axis,) = sort.arguments, sort.arguments[0].axes
            ranking, position = under_views(chosen, (axis.index,))
            if isinstance(ranking, g.TopK) and position is axis.index:
                sorts |= {ranking: sort} if ranking.extents and chosen.size == ranking.size else {}
    joined: dict[g.Routine, list[b.Proxy]] = {}

    def rule(old: g.Node, node: g.Node) -> g.Node:
        if isinstance(node, g.TopK) and old in sorts:
            with b.originating_in(sorts[old].origin):
                if results := counting_sort.with_ranking(sorts[old], node):
                    joined[sorts[old].routine] = results
                    return b.reshape(results[-1], old.shape).node
        elif isinstance(old, g.Opaque) and old.routine in joined:
            return joined[old.routine][old.place].node
        return node

    return graph.remade(rule) if sorts else graph


def _pays(products: Mapping[g.Node, ChosenProduct], chip: Chip | None) -> bool:
    """Matrix instructions hide the padding, so with them it pays once a choice may well repeat."""
    (indices, _, axis, count), *_ = (each.choice for each in products.values())
    choices, matrices = likely(axis.extent), likely(count)
    if counting_sort.is_sort(indices) or is_dynamic(count) or count > counting_sort.MOST_GROUPS:
        return False
    size, uses = sum(likely(each.bytes) for each in products.values()), choices // matrices
    if chip is None:
        is_costly = (uses - 1) * size > _FEWEST_REPEATED_BYTES
        return is_costly and choices >= _FEWEST_CHOICES and uses >= _FEWEST_USES
    distinct = likely(indices.shape[-1]) if indices.shape else 1  # if they are one token's
    distinct = distinct if isinstance(indices, g.TopK) or distinct <= _MOST_OWN else 1
    may_repeat = choices > distinct and choices**2 >= matrices
    may_repeat &= not any(each.has_one_vector for each in products.values())
    held = {atom.operand for atom in chip.atoms if atom.operand.bits == 16}
    has_atoms = all(
        _operand_types(total) & held or (held and multiplied_codes(total)) for total in products
    )
    return may_repeat and has_atoms and choices * size >= _FEWEST_STREAMED_BYTES * matrices


def _is_paged(products: Mapping[g.Node, ChosenProduct], order: Sequence[g.Node]) -> bool:
    """Whether the matrices are pages of keys: a softmax runs over the rows of many of them."""
    scores = set[g.Node]()
    for node in reversed(order):
        is_peak = isinstance(node, g.Reduce) and node.op is Op.MAX
        if is_peak or (node in scores and isinstance(node, g.Map | g.Read)):
            scores.update(node.operands)
    return any(total in scores and each.spans_choices for total, each in products.items())


def _operand_types(total: g.Node) -> set[DType]:
    """Before and after any conversion: weights may be widened, or be decoded wide and rounded."""
    operand = g.underlying(total.operands[0]).operands[0]
    return {operand.dtype, g.underlying(operand).dtype}


def _gathers_matrices(node: g.Node) -> bool:
    if not isinstance(node, g.Read) or len(node.operands) != 2:
        return False
    pairs = zip(node.source.extents, node.coordinates, strict=True)
    return math.prod(likely(n) for n, at in pairs if isinstance(at, Index)) >= _LEAST_MATRIX


def _gathers(term: g.Node, gathering: set[g.Node]) -> Iterator[tuple[g.Read, Point]]:
    """The gathers of matrices that a term is made from, nearest first, each at the term's axes."""
    found = {term: tuple(axis.index for axis in term.axes)}
    for node in itertools.islice(pending := [term], DEEPEST):
        point = found[node]
        if isinstance(node, g.Read):
            if _gathers_matrices(node):
                yield node, point
            at = (each if isinstance(each, Index) else Index.of(0) for each in node.coordinates)
            point = tuple(at_point(each, node, point) for each in at)
        for operand in node.operands[: 1 if isinstance(node, g.Read) else None]:
            if operand in gathering and operand not in found:
                found[operand] = point
                pending.append(operand)


def _product(total: g.Reduce, gathering: set[g.Node], known: set[g.Node]) -> ChosenProduct | None:
    gathers = list(_gathers(total.source, gathering))
    # A variance of gathered rows has no vector.
    if not gathers or len({*map(g.underlying, g.underlying(total.source).operands)}) == 1:
        return None
    gather, at = max(gathers, key=lambda each: likely(each[0].source.size))  # not scales or biases
    indices, position = under_views(gather.operands[1], at)
    # An axis may run over the choices and the rows, or the choices and the columns.
    runs = {a.dividend: a.divisor for a in position.atoms() if isinstance(a, Quotient)}
    point, parts = dict[Axis, Index](), dict[Axis, Index]()
    for whole in total.source.axes:
        run, point[whole] = runs.get(whole.index), whole.index
        if run and divides(run, whole.size):
            outer, inner = Axis.of(f"{whole}a", whole.size // run), Axis.of(f"{whole}b", run)
            point[whole] = outer.index * run + inner.index
            is_summed = whole is total.source.axes[-1]
            parts |= {
                outer: outer.index if is_summed else whole.index // run,
                inner: whole.index % run,
            }
        else:
            parts[whole] = whole.index
    *results, summed = parts
    position = position.substitute(point)
    inside = (at_point(each, gather, at) for each in gather.coordinates if isinstance(each, Index))
    own = {axis for each in inside for axis in each.substitute(point).free}
    chosen = tuple(axis for axis in results if axis in position.free)
    rest = tuple(axis for axis in results if axis not in chosen)
    vectors = math.prod(likely(axis.extent) for axis in rest if axis not in own)
    if not chosen or summed in position.free or summed not in own or vectors > _MOST_VECTORS:
        return None
    axis = Axis.of("choice", Index.of(math.prod(shape_of(chosen))))
    flat = dict(zip(chosen, unflatten(axis.index, shape_of(chosen)), strict=True))
    count = gather.source.shape[gather.coordinates.index(gather.operands[1])]
    return ChosenProduct(
        MatrixChoice(indices, position.substitute(flat), axis, count),
        *(chosen, rest, summed, parts),
        tuple(each.substitute(flat) for each in point.values()),
        sum(_bytes(each.source, known) for each, _ in gathers),
        _vector_axes(total.source, gathering).isdisjoint(
            under_views(gather.operands[1], at)[1].free
        ),
    )


def _vector_axes(term: g.Node, gathering: set[g.Node]) -> set[Axis]:
    """Those of a term that its factors vary along, apart from the gathered matrices."""
    while isinstance(term, g.Map) and term.op is Op.CAST:
        term = term.operands[0]
    if not isinstance(term, g.Map):
        return set(term.axes)
    point, vectors = tuple(axis.index for axis in term.axes), set(term.operands) - gathering
    used = (axis for each in vectors for axis in under_views(each, point)[1].free)
    return set(used if vectors else term.axes)


def _bytes(matrices: g.Node, known: set[g.Node]) -> int:
    """As they lie in memory, which is less than they may be decoded to."""
    stored = [g.underlying(matrices)]
    if matrices in known:
        stored = [node for node in g.in_order(stored) if isinstance(node, g.Constant)]
    return sum(node.size * node.dtype.bytes for node in stored)

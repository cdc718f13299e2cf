"""Siblings: groups that share axes and a load become one nest with several stores.

The largest is the host. Each other one has the host's points, or one for each of its rows. One that
a sibling reads is inlined there, rounded as its store would round it.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from fusewright.core.extents import divides
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.buffer import Role
from fusewright.fusion.cost import bulk, operations
from fusewright.fusion.groups import Group, OpaqueGroup, conflict
from fusewright.fusion.matmul import long_sums
from fusewright.fusion.nest import Destination, Nest
from fusewright.fusion.objections import CHEAP_OPERATIONS, Judge
from fusewright.fusion.repeats import RepeatedNest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP

_WINDOW, _MOST_STORES, _MOST_ORDERS = 8, 4, 24
_LONGEST_ROW = 1 << 15  # past it, a reduction is better shared among blocks
_MOST_NODES = 256  # of the model, or of expressions; what placement cut for its size stays cut

Placed = tuple[Index, Index]  # a sibling's position and its store's `skip`, over the host's axes


def join_siblings(groups: Sequence[Group | OpaqueGroup], judge: Judge) -> list[Group | OpaqueGroup]:
    """`judge` says whether placement would let a nest be."""
    writers = Counter(buffer for group in groups for buffer in group.contents)
    readers = Counter(tensor for group in groups for tensor in group.operands)
    done: list[Group | OpaqueGroup] = []
    members: dict[Group | OpaqueGroup, list[Group]] = {}

    def joined(first: Group | OpaqueGroup, second: Group | OpaqueGroup) -> Group | None:
        is_related = any(
            not each.is_constant and (each in first.operands or each in first.contents)
            for each in second.operands
        )
        if not (is_related and first in members and second in members):
            return None
        both = [*members[first], *members[second]]
        inside = Counter(tensor for each in both for tensor in each.operands)
        temporaries = (each for each in both if each.buffer.role is Role.TEMPORARY)
        spared = [each for each in temporaries if 0 < inside[each.buffer] == readers[each.buffer]]
        # Placement has its reasons to store what one kernel alone reads.
        if any(readers[each.buffer] == 1 for each in spared):
            return None
        stored = [each for each in both if each not in spared]
        made = _joined(both, stored, judge) if len(stored) <= _MOST_STORES else None
        if made:
            members[made] = both
        return made

    may_join = functools.cache(_may_join)
    for group in groups:
        if (
            isinstance(group, Group)
            and writers[group.buffer] == 1
            and group.buffer.role is not Role.STATE
            and may_join(group.algorithm.nest)
        ):
            members[group] = [group]
        done.append(group)
        last = len(done) - 1
        for place in range(last - 1, max(last - _WINDOW, 0) - 1, -1):
            first, *between, second = done[place : last + 1]
            rises = not any(conflict(each, second) for each in between)
            sinks = not any(conflict(first, each) for each in between)
            if (rises or sinks) and (made := joined(first, second)):
                done[place : last + 1] = [made, *between] if rises else [*between, made]
                last = place if rises else last - 1
    return done


def _may_join(nest: Nest) -> bool:
    has_own_kernel = any(
        isinstance(node, e.ZeroDivisor) or (isinstance(node, e.Ranking) and node.count > SHORT_LOOP)
        for node in e.walk(nest.value)
    )
    return nest is Nest.dense(nest.axes, nest.value) and not has_own_kernel


def _joined(members: Sequence[Group], stored: Sequence[Group], judge: Judge) -> Group | None:
    """They are in the order of their launches."""
    origins = tuple(dict.fromkeys(name for each in members for name in each.origins))
    if len(origins) > _MOST_NODES:
        return None
    host = max(reversed(stored), key=lambda each: each.algorithm.nest.size)
    others = tuple(each for each in stored if each is not host)

    def make() -> Nest | None:
        nest = _joined_nest(members, host, others)
        is_good = nest and judge.allows(nest) and _keeps_form(replace(host, body=nest), members)
        return nest if is_good else None

    repeats = judge.inliner.repeats
    parts = [each.body.part if isinstance(each.body, RepeatedNest) else None for each in members]
    parts += (repeats.single(each in stored, repeats.enrol(each.buffer)) for each in members)
    body = repeats.nest(repeats.joined(parts), make)
    return replace(host, body=body, origins=origins, siblings=others) if body else None


def _joined_nest(members: Sequence[Group], host: Group, others: Sequence[Group]) -> Nest | None:
    if sum(bulk(each.nest.value) for each in members) > _MOST_NODES:
        return None
    values: dict[e.Source, Callable[[Index], e.Expr]] = {}
    for each in members:
        is_table = each.nest.size < host.nest.size and not each.nest.loops
        if is_table and operations(each.nest.value) > CHEAP_OPERATIONS:
            return None  # each of the host's points would compute it again
        if not _read_often(each.nest).isdisjoint(values):
            return None
        values[each.buffer] = _function(each.nest, dict(values))
    axes = host.nest.axes
    whole, at = position_of(axes), point_at(host.nest.flat.index, axes)
    options = [list(_placements(each, host, values)) for each in others]
    for placed in itertools.islice(itertools.product(*options), _MOST_ORDERS):
        stores = [
            Destination.at(position.substitute(at), each.buffer.size, skip.substitute(at))
            for each, (position, skip) in zip(others, placed, strict=True)
        ]
        parts = (values[each.buffer](p) for each, (p, _) in zip(others, placed, strict=True))
        value = e.together([values[host.buffer](whole), *parts])
        nest = Nest.over(axes, value, [*host.nest.stores, *stores])
        if not host.algorithm.attention or Algorithm(nest.abstracted()).attention:
            return nest
    return None


def _read_often(nest: Nest) -> set[e.Source]:
    """These must not be computed at each use, as a product's operand or a window's would be."""
    loops = [node for node in e.walk(nest.value) if isinstance(node, e.Loop)]
    return {
        load.tensor
        for load in e.walk(nest.value)
        if isinstance(load, e.Element)
        for around in (load.free, *(n.body.free for n in loops if n.axis in load.free))
        if size_of(around) > load.tensor.size
    }


def _function(
    nest: Nest, others: Mapping[e.Source, Callable[[Index], e.Expr]]
) -> Callable[[Index], e.Expr]:
    """A nest's value at any position, with the others inlined."""

    def inlined(node: e.Expr) -> e.Expr:
        if isinstance(node, e.Element) and node.tensor in others:
            return e.cast(e.cast(others[node.tensor](node.offset), node.dtype.wide), node.dtype)
        return node

    value = rewrite(nest.value, inlined)
    return lambda position: e.substitute(value, point_at(position, nest.axes))


def _placements(
    guest: Group, host: Group, values: Mapping[e.Source, Callable[[Index], e.Expr]]
) -> Iterator[Placed]:
    """Where a sibling's points may lie among the host's, so that both need the same ones."""
    axes, size = host.nest.axes, guest.nest.size
    whole, times = position_of(axes), host.nest.size // size
    loads = (n for n in e.walk(host.nest.value) if isinstance(n, e.Element))
    offsets = [load.offset for load in loads if load.tensor is guest.buffer]
    found: list[Placed] = []
    # Attention may store its rows in another order than their state's.
    is_attention = bool(host.algorithm.attention)
    rows = [loop.free for loop in host.nest.loops] if is_attention else []
    for free in (*(offset.free for offset in offsets), *rows):
        own = [axis for axis in axes if axis in free]
        skip = sum((axis.index for axis in axes if axis not in own), Index.of(0))
        orders = itertools.islice(itertools.permutations(own), _MOST_ORDERS)
        positions = map(position_of, orders) if size_of(own) == size else ()
        found += ((each, skip) for each in positions if is_attention or each in offsets)
    point = Axis.of("point", size).index
    if divides(size, host.nest.size) and _loads(values[guest.buffer](point)) & _loads(
        values[host.buffer](point * times)
    ):
        found.append((whole // times, whole % times))
    yield from dict.fromkeys(found)


def _loads(value: e.Expr) -> set[tuple[e.Source, Index]]:
    """What a value reads at the first step of each loop, constants aside."""
    steps = {node.axis: 0 for node in e.walk(value) if isinstance(node, e.Loop)}
    loads = (n for n in e.walk(value) if isinstance(n, e.Element) and not n.tensor.is_constant)
    return {(load.tensor, load.offset.substitute(steps)) for load in loads}


def _keeps_form(joined: Group, members: Sequence[Group]) -> bool:
    """Whether each member's loops can still have the schedule that they had alone."""

    def form(group: Group) -> tuple[int, ...]:
        algorithm, nest = group.algorithm, group.nest
        if algorithm.attention:
            return (0,)
        found = algorithm.matmul, algorithm.thin_matmul, algorithm.matvec
        is_long = any(loop.axis.size > _LONGEST_ROW for loop in nest.loops)
        shape = len(long_sums(nest)), size_of(nest.columns), *map(bool, found)
        return shape if any(found) or is_long else ()

    forms = set(filter(None, map(form, members)))
    return not forms or forms == {form(joined)}

"""Runs the loops inside expressions, siblings together, and keeps invariant work outside them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing, divides, greatest, is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op, identity
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.cost import iterations
from fusewright.fusion.scales import pinned_factors
from fusewright.fusion.splitting import periods
from fusewright.fusion.sums import SHORT_LOOP, factors, product, unwidened
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.ranking import Ranker
from fusewright.schedule.generic.team import SOLO, Team
from fusewright.schedule.vectors import contiguous_bytes, vector_axis, vector_index, vector_width

WRITTEN_OUT = 4  # steps up to which a loop is written out, so that later ones reuse its loads
# Additions into one accumulator. Rounding errors of like terms pile up in a longer chain.
LONGEST_CHAIN, _BLOCK = 1024, 256
_PREFETCH_BYTES = 8192
_UNCACHED = 4  # times a core's cache, from which a tensor is taken to come from memory

Test = lang.Value | bool


def evaluate(emitter: Emitter, value: e.Expr, team: Team = SOLO) -> lang.Value:
    run_loops(emitter, [value], team)
    return emitter.value(value)


def evaluate_narrow(emitter: Emitter, value: e.Expr) -> lang.Value:
    """In the expression's own type, as an operand of a matrix instruction is."""
    run_loops(emitter, [value])
    return emitter.narrow(value)


def finite_or_zero(maximum: lang.Value) -> lang.Value:
    """What an online sum subtracts from scores, which must not be one infinity from another."""
    return lang.select(abs(maximum) < math.inf, maximum, 0)


def hoist(emitter: Emitter, values: Sequence[e.Expr], team: Team = SOLO) -> None:
    """Emits every part of these that needs nothing but what is known and readable by now."""
    run_loops(emitter, values, team)
    ready: dict[e.Expr, bool] = {}
    nodes = list(e.walk(*values, enter=lambda node: node not in emitter.known))
    for node in nodes:
        ready[node] = node in emitter.known or (
            not isinstance(node, e.Loop)
            and emitter.is_bound(node.free)
            and (not isinstance(node, e.Element) or emitter.frame.may_read(node.tensor))
            and all(ready[child] for child in node.children)
        )
    waiting = [node for node in nodes if not ready[node]]
    for node in (*values, *(child for each in waiting for child in each.children)):
        if ready[node] and not isinstance(node, e.Const | e.Loop):
            emitter.value(node)
    for index in (part for node in waiting for part in node.parts if isinstance(part, Index)):
        for atom in index.atoms():
            if isinstance(atom, e.Lookup) and ready[atom.value]:
                emitter.atom(atom)


def next_wave(emitter: Emitter, values: Sequence[e.Expr]) -> list[e.Loop]:
    """The loops that can run now, and need no other loop's result."""
    blocked: dict[e.Expr, bool] = {}
    wave = []
    for node in e.walk(*values, enter=lambda node: node not in emitter.known):
        if node in emitter.known:
            blocked[node] = False
            continue
        blocked[node] = any(blocked[child] for child in node.children) or (
            isinstance(node, e.Element) and not emitter.frame.may_read(node.tensor)
        )
        if isinstance(node, e.Loop) and emitter.is_bound(node.free):
            if not blocked[node]:
                wave.append(node)
            blocked[node] = True
    return wave


def run_loops(emitter: Emitter, values: Sequence[e.Expr], team: Team = SOLO) -> None:
    """Runs every loop that can run. Short ones are not worth sharing with the team."""
    while wave := next_wave(emitter, values):
        siblings: dict[tuple[Index, bool], list[e.Loop]] = {}
        for loop in wave:
            if isinstance(loop, e.Ranking):
                _rank(emitter, loop, team)
            else:
                key = loop.axis.extent, vector_axis(loop.free) is None
                siblings.setdefault(key, []).append(loop)
        for (extent, _), group in siblings.items():
            runners = team if likely(extent) > SHORT_LOOP else SOLO
            for total in accumulate(emitter, group, runners):
                emitter.known[total.loop] = total.combined(runners)


def _rank(emitter: Emitter, ranking: e.Ranking, team: Team) -> None:
    hoist(emitter, [ranking.body])
    winners = Ranker(emitter, ranking, team, evaluate).winners()
    emitter.known[ranking] = [winner.position for winner in winners]


def accumulate(
    emitter: Emitter, loops: Sequence[e.Loop], team: Team
) -> list[_Total | _OnlineTotal]:
    """This thread's share of reductions of one extent, which it expands to (steps, team, width)."""
    extent, across = loops[0].axis.size, vector_axis(loops[0].free)
    width = 1 if across else min(team.width or natural_width(emitter, loops), greatest(extent))
    inner = _slice_length(loops, width, team.size)
    slices = emitter.axis("slice", extent // inner)
    vectors, tail = divmod(inner, width)
    rounds, left_over = divmod(vectors, team.size)
    in_slice = greatest(rounds) + bool(greatest(left_over)) + bool(greatest(tail))
    steps = greatest(slices.size) * in_slice
    totals = [
        _Total(emitter, loop, width, steps)
        if isinstance(loop, e.Fold)
        else _OnlineTotal(emitter, loop)
        for loop in loops
    ]

    def step(position: Index, valid: Test = True) -> None:
        terms = [total.terms(slices.index * inner + position) for total in totals]
        run_loops(emitter, [term for each in terms for term in each])
        for total, each in zip(totals, terms, strict=True):
            total.add(each, valid, emitter.exists(position))

    def vector_at(number: Index) -> Index:
        if team.striped:
            return team.vector(number, width, vectors)
        return number * width + _element_order(emitter, loops, width)

    hoist(emitter, [loop.body for loop in loops])
    unroll = _unrolling(emitter, loops, width)
    with _in_blocks(emitter, slices, totals, in_slice):
        if is_dynamic(inner):  # each thread's loop ends where its vectors do
            counter = emitter.axis("step", (vectors + team.size - 1) // team.size)
            own = (vectors + team.size - 1 - team.rank) // team.size
            with _in_blocks(emitter, counter, totals, 1, unroll, own):
                place = emitter.index(counter.index * team.size + team.rank)
                step(vector_at(emitter.bind("vector", place, vectors)))
            if greatest(tail):
                with emitter.when(emitter.below(team.rank, 1), emitter.below(-Index.of(tail), 0)):
                    step(clamped(vector_index(width) + vectors * width, inner))
            return totals
        counter = emitter.axis("step", max(rounds, 1))
        if rounds <= _written_out(loops):
            for done in range(rounds):
                step(vector_at(team.rank + done * team.size))
        else:
            position = vector_at(counter.index * team.size + team.rank)
            hoist(emitter, [loop.at(slices.index * inner + position) for loop in loops])
            with _in_blocks(emitter, counter, totals, 1, unroll):
                step(position)
                _prefetch(emitter, loops, slices.index * inner + position)
        # Threads past the end repeat an element and drop it, so that no load sits in a branch.
        if left_over:
            number = team.rank % left_over + rounds * team.size
            step(vector_at(number), emitter.below(team.rank, left_over))
        if tail:
            step(vector_index(tail) + vectors * width, emitter.below(team.rank, 1))
    return totals


@contextmanager
def _in_blocks(
    emitter: Emitter,
    axis: Axis,
    totals: Sequence[_Total | _OnlineTotal],
    steps: int,
    unroll: int = 1,
    trips: Index | None = None,
) -> Iterator[None]:
    """A loop with so many `steps` in each trip. Long sums end a block every few trips."""
    sums = [total for total in totals if isinstance(total, _Total) and total.blocks]
    length = max(1, _BLOCK // (steps * max(total.chain for total in totals)))
    if not sums or greatest(axis.size) <= length:
        with emitter.loop(axis, emitter.index(trips) if trips else None, unroll):
            yield
        return
    stop = emitter.index(trips or axis.extent)
    with lang.loop(0, stop, length) as first, emitter.scope():
        end = first + lang.minimum(stop.to(first.dtype) - first, length)
        with lang.loop(first, end, unroll=unroll) as counter, emitter.scope():
            emitter.known[axis] = counter
            yield
        for total in sums:
            total.end_block()


def _element_order(emitter: Emitter, loops: Sequence[e.Loop], width: int) -> Index:
    """On a CPU, a register takes the same field of each byte in a run, which spares shuffles."""
    found = (p for p in periods(loops[0].axis, e.indices(*loops)) if not is_dynamic(p))
    element, fields = vector_index(width), min(found, default=1)
    if emitter.chip.lanes > 1 or width % fields or 4 * width < fields * emitter.chip.vector_bytes:
        return element
    return element % (width // fields) * fields + element // (width // fields)


def _prefetch(emitter: Emitter, loops: Sequence[e.Loop], position: Index) -> None:
    """A core's own prefetcher loses a matrix that is read as several short rows at a time."""
    chip, axis = emitter.chip, vector_axis(position.free)
    if chip.lanes > 1 or axis is None:
        return
    for loop in loops:
        for load, step in contiguous_bytes(loop.body, loop.axis).items():
            is_large = likely(load.tensor.size) * load.dtype.bytes > _UNCACHED * chip.cache_bytes
            if step and is_large and emitter.is_bound(load.free - {loop.axis}):
                start = load.offset.substitute({loop.axis: position.substitute({axis: 0})})
                ahead = start + _PREFETCH_BYTES // load.dtype.bytes
                emitter.frame.array(load.tensor).prefetch(emitter.index(ahead))


@choosing()
def natural_width(emitter: Emitter, loops: Sequence[e.Loop]) -> int:
    if loops[0].axis.size <= SHORT_LOOP and not any(
        step for loop in loops for step in contiguous_bytes(loop.body, loop.axis).values()
    ):
        return 1
    return max(vector_width(loop.body, loop.axis, emitter.chip) for loop in loops)


@choosing()
def _written_out(loops: Sequence[e.Loop]) -> int:
    """How many steps need no loop. Nested loops would multiply the code."""
    short = len(loops) <= 4 and all(iterations(loop) <= SHORT_LOOP for loop in loops)
    return SHORT_LOOP if short else WRITTEN_OUT


def _unrolling(emitter: Emitter, loops: Sequence[e.Loop], width: int) -> int:
    """A GPU hides latency with loads in flight, as long as registers last."""
    return max(1, min(4, 128 // (width * len(loops)))) if emitter.chip.lanes > 1 else 1


@choosing()
def _slice_length(loops: Sequence[e.Loop], width: int, threads: int) -> int:
    """An inner extent within which looked-up indices stay put and vectors stay contiguous."""
    axis, extent = loops[0].axis, loops[0].axis.size
    looked_up = [each.value for each in e.lookups(*loops) if axis in each.free]
    lengths = periods(axis, e.indices(*looked_up))
    lengths += [length for length in periods(axis, e.indices(*loops)) if not divides(width, length)]
    least = max(width * threads // 2, width, 8)
    return min((n for n in lengths if is_dynamic(n) or n >= least), default=extent)


class _Total:
    """One reduction's accumulator. A sum of products is a chain of FMAs into it."""

    def __init__(self, emitter: Emitter, loop: e.Fold, width: int, steps: int) -> None:
        self.emitter, self.loop, self.dtype = emitter, loop, loop.dtype.wide
        self.across = vector_axis(loop.free)
        register = max(1, emitter.chip.arithmetic_bytes // self.dtype.bytes)
        if emitter.chip.lanes == 1 and width > 2 * register:
            register = width  # one chain of additions would set the pace
        self.width = self.across.size if self.across else min(width, register)
        self.blank = lang.spread(identity(loop.op, self.dtype), self.dtype, self.width)
        self.total = lang.Variable(self.blank)
        self.length = 1
        self.chain = -(-width // self.width)  # additions in a step
        self.blocks: lang.Variable | None = None  # the sum of the blocks that have ended
        if loop.op is Op.ADD and self.dtype.is_float and steps * self.chain > LONGEST_CHAIN:
            self.blocks = lang.Variable(lang.spread(0, DType.F64, self.width))

    def terms(self, position: Index) -> list[e.Expr]:
        """What to add at a position: one value, or a scale for all its elements and two factors."""
        loop, axis = self.loop, vector_axis(position.free)
        self.length = axis.size if axis else 1
        if loop.op is not Op.ADD or not self.dtype.is_float:
            return [loop.at(position)]
        placed = {part: e.substitute(part, {loop.axis: position}) for part in factors(loop.body)}
        shared = {
            part
            for part, value in placed.items()
            if axis and loop.axis in part.free and axis not in value.free
        }
        if shared:
            shared -= pinned_factors(
                loop.body, lambda part: axis in e.substitute(part, {loop.axis: position}).free
            )
        parts = factors(
            loop.body, lambda part: part is loop.body or not shared.isdisjoint(factors(part))
        )
        scale = product([placed[part] for part in parts if part in shared], self.dtype)
        rest = [e.substitute(p, {loop.axis: position}) for p in parts if p not in shared]
        if len(rest) == 1:
            rest = factors(rest[0], lambda part: part is unwidened(rest[0]))
        return [scale, product(rest[:-1], self.dtype), product(rest[-1:], self.dtype)]

    def add(self, terms: Sequence[e.Expr], valid: Test, exists: lang.Value | None) -> None:
        """A ragged vector has only the elements that `exists` says."""
        old, one = self.total.get(), e.const(1, self.dtype)
        scale, *operands = terms if len(terms) > 1 else (one, *terms)
        total: lang.Value | None = old if scale is one else None
        if exists is None and (pairs := self._packed_pairs(operands)):
            cut: list[list[lang.Value]] = []
            for a, b in pairs:
                total = lang.dot2(a, b, 0 if total is None else total)
        else:
            values = [self.emitter.value(each) for each in operands if each is not one]
            values = values or [self.emitter.value(one)]
            if exists is not None:
                values = [lang.select(exists, value, self.blank[0]) for value in values]
            cut = self._pieces(values)
        for pieces in cut:
            if total is None:
                total = pieces[0] * pieces[1] if len(pieces) == 2 else pieces[0]
            elif len(pieces) == 2:
                total = lang.fma(pieces[0], pieces[1], total)
            else:
                total = lang.compute(self.loop.op, total, pieces[0])
        assert total is not None
        if scale is not one:
            total = lang.fma(total, self.emitter.value(scale), old)
        self.total.set(lang.select(valid, total, old))

    def _packed_pairs(self, operands: Sequence[e.Expr]) -> list[tuple[lang.Value, lang.Value]]:
        """Two loaded 16-bit factors in pairs, if the chip multiplies and adds those at once."""
        narrow = [unwidened(each) for each in operands]
        dtypes = {each.dtype if isinstance(each, e.Element) else None for each in narrow}
        suits = len(narrow) == 2 and len(dtypes) == 1 and dtypes <= {*self.emitter.chip.packed_dots}
        if not suits or self.length % 2 or self.across:
            return []
        a, b = (lang.spread(self.emitter.narrow(x), x.dtype, self.length) for x in narrow)
        return [(a[n : n + 2], b[n : n + 2]) for n in range(0, self.length, 2)]

    def _pieces(self, values: list[lang.Value]) -> list[list[lang.Value]]:
        """Cuts vectors to the accumulator's width, and pads the last piece to no effect."""
        if self.across:
            return [values]
        whole = [lang.spread(value, self.dtype, self.length) for value in values]
        return [
            [
                lang.permute(
                    [value, self.blank], (min(start + n, self.length) for n in range(self.width))
                )
                if start + self.width > self.length
                else value[start : start + self.width]
                for value in whole
            ]
            for start in range(0, self.length, self.width)
        ]

    def end_block(self) -> None:
        assert self.blocks
        self.blocks.set(self.blocks.get() + self.total.get().to(DType.F64))
        self.total.set(self.blank)

    def combined(self, team: Team) -> lang.Value:
        total = self.total.get()
        if self.blocks:
            total = (self.blocks.get() + total.to(DType.F64)).to(self.dtype)
        return team.combine(self.loop.op, total if self.across else lang.fold(self.loop.op, total))


class _OnlineTotal:
    """An online sum's state, for one row: the maximum so far, and the sum that it scales."""

    chain = 1

    def __init__(self, emitter: Emitter, loop: e.Loop) -> None:
        assert isinstance(loop, e.OnlineSum)
        self.emitter, self.loop, self.rate = emitter, loop, loop.rate
        self.maximum, self.total = (
            lang.Variable(lang.literal(n, DType.F32)) for n in (-math.inf, 0)
        )

    def terms(self, position: Index) -> list[e.Expr]:
        score, *parts = e.apart(self.loop.at(position))
        return [score, product(parts, DType.F32)]

    def add(self, terms: Sequence[e.Expr], valid: Test, exists: lang.Value | None) -> None:
        score, factor = map(self.emitter.value, terms)
        if exists is not None:
            score, factor = lang.select(exists, score, -math.inf), lang.select(exists, factor, 0)
        maximum = lang.maximum(self.maximum.get(), lang.fold(Op.MAX, score))
        total = self._scaled(maximum) + lang.fold(Op.ADD, self._weight(score, maximum) * factor)
        for state, value in ((self.total, total), (self.maximum, maximum)):
            state.set(lang.select(valid, value, state.get()))

    def combined(self, team: Team) -> lang.Value:
        return team.combine(Op.ADD, self._scaled(team.combine(Op.MAX, self.maximum.get())))

    def _scaled(self, maximum: lang.Value) -> lang.Value:
        return self.total.get() * self._weight(self.maximum.get(), maximum)

    def _weight(self, score: lang.Value, maximum: lang.Value) -> lang.Value:
        return lang.exp((score - finite_or_zero(maximum)) * self.rate)

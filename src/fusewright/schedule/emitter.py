"""Turns expressions and indices into values of the kernel language."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest
from fusewright.core.index import Atom, Axis, Index
from fusewright.core.scalar import Op
from fusewright.core.strides import is_nonnegative, is_symbolic, unclamped
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.fusion.ranges import is_exact
from fusewright.schedule.activations import DISCONTINUOUS, kept_bits, shortcut
from fusewright.schedule.frame import FAULT, ZERO_DIVISOR, Frame
from fusewright.schedule.vectors import (
    MOST_STRIDE,
    VectorAxis,
    floor_power_of_two,
    is_near,
    pattern,
    vector_axis,
    vector_index,
    window,
)

_UNSIGNED = {DType.I32: DType.U32, DType.I64: DType.U64}

Edges = Sequence[tuple[Index, Index]]  # indices, each with the extent that it must stay within


class Emitter(lang.IndexEmitter):
    """Emits each expression once for each scope. 16-bit floats are held as float32.

    A value is a vector if its expression uses a `VectorAxis`. Loops are run by `loops.py`, which
    leaves their results in `known`.
    """

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame, self.chip = frame, frame.chip

    def is_bound(self, free: frozenset[Axis]) -> bool:
        return all(isinstance(axis, VectorAxis) or self.has_value(axis) for axis in free)

    @contextmanager
    def when(self, *conditions: lang.Value | bool) -> Iterator[None]:
        condition = lang.all_of(*conditions)
        with self.scope() if condition is True else lang.when(condition):
            yield

    def value(self, expr: e.Expr) -> lang.Value:
        if expr not in self.known:
            self.known[expr] = self._value(expr)
        value: lang.Value = self.known[expr]
        return value

    def narrow(self, expr: e.Expr) -> lang.Value:
        """The value in its own type, which a load never leaves."""
        if isinstance(expr, e.Element) and expr not in self.known:
            return self._load(expr)
        return self.value(expr).to(expr.dtype)

    def rounded(self, expr: e.Expr) -> lang.Value:
        """The value as it would be after a store and a load."""
        return self.value(expr).to(expr.dtype).to(expr.dtype.wide)

    def store(self, position: Index, values: e.Expr) -> None:
        """Writes the nest's values at one of its positions, or at a vector of them."""
        nest, axis = self.frame.nest, vector_axis(position.free)
        edges = unclamped(position, axis)[1] if axis else []
        for store, output, expr in zip(
            nest.stores, self.frame.outputs, e.apart(values), strict=True
        ):
            place = e.as_index(e.substitute(store.place, {nest.flat: position}))
            assert place is not None
            array, value = self.frame.array(output), self.value(expr)
            skip = store.skip.substitute({nest.flat: position})
            # A vector is stored whole, unless only some of its elements are skipped.
            points: list[dict[Axis, int]]
            points = [{axis: n} for n in range(axis.size)] if axis and axis in skip.free else [{}]
            for n, at in enumerate(points):
                own = value[n] if at and value.width > 1 else value
                if (is_due := self.below(skip.substitute(at), 1)) is not False:
                    exist = [self._is_within(x.substitute(at), end) for x, end in edges if at]
                    with lang.when(lang.all_of(is_due, *exist)):
                        self._write(array, place.substitute(at), own, [] if at else edges)

    def _write(self, array: lang.Array, offset: Index, value: lang.Value, edges: Edges) -> None:
        """Past an edge, a GPU stores the last element again, and a CPU stores nothing."""
        axis = vector_axis(offset.free)
        value = lang.spread(value.to(array.dtype), array.dtype, axis.size if axis else 1)
        mask = self.mask(edges) if axis and self.chip.lanes == 1 else None
        if axis and self.chip.lanes == 1:
            offset = unclamped(offset, axis)[0]
        found = pattern(offset, axis) if axis else (offset, [0])
        if found and found[1] == list(range(value.width)):
            start = found[0]
            array.store(self.offset(start), value, alignment=self.alignment(start), mask=mask)
        else:
            array.store(self.index(offset), value, mask=mask)

    def mask(self, edges: Edges) -> lang.Value | None:
        """Which elements of a vector lie within all its edges."""
        tests = [self._is_within(*edge) for edge in edges]
        return functools.reduce(operator.and_, tests) if tests else None

    def exists(self, position: Index) -> lang.Value | None:
        """Which elements of a ragged vector of positions do."""
        axis = vector_axis(position.free)
        return self.mask(unclamped(position, axis)[1]) if axis else None

    def _is_within(self, index: Index, extent: Index) -> lang.Value:
        """These are the tests that padding makes, so that LLVM can drop its selects."""
        is_before_end = self.index(index - extent) < 0
        return is_before_end if is_nonnegative(index) else is_before_end & ~(self.index(index) < 0)

    def _atom(self, atom: Atom) -> lang.Value:
        axis = vector_axis(atom.free)
        if axis and (found := pattern(atom.index, axis)):
            steps = found[1]
            return lang.literal(steps, DType.I32 if max(map(abs, steps)) < 2**31 else DType.I64)
        match atom:
            case e.Lookup(e.Pick() as pick):
                return self._pick(pick)
            case e.Lookup():
                return self._checked(atom)
        return super()._atom(atom)

    def _checked(self, lookup: e.Lookup) -> lang.Value:
        raw, is_narrow = self.value(lookup.value), greatest(lookup.extent) < 2**31
        value = raw.to(DType.I32 if raw.dtype.bits <= 32 and is_narrow else DType.I64)
        extent, unsigned = self.index(lookup.limit, value.dtype), _UNSIGNED[value.dtype]
        if raw.dtype.is_signed:
            value = lang.select(value < 0, value + extent, value)
        is_fine = valid = value.to(unsigned) < extent.to(unsigned)
        for load in held_in(lookup.value):  # a ragged vector of sums ends in zeros
            exists = self.exists(load.offset)
            is_fine = is_fine if exists is None else is_fine | ~exists
        with lang.when(~lang.fold(Op.AND, is_fine)):
            self.frame.array(FAULT).store(0, 1)
        return lang.select(valid, value, 0).to(DType.I32 if is_narrow else DType.I64)

    def _pick(self, pick: e.Pick) -> lang.Value:
        winners: list[lang.Value] = self.known[pick.ranking]
        low, high = pick.place.bounds
        chosen = winners[max(low, 0)]
        for place in range(max(low, 0) + 1, min(high + 1, len(winners))):
            chosen = lang.select(self.index(pick.place).eq(place), winners[place], chosen)
        axis = vector_axis(pick.free)
        return lang.spread(chosen, chosen.dtype, axis.size if axis else 1)

    def _value(self, expr: e.Expr) -> lang.Value:
        match expr:
            case e.Const(dtype, bits) if dtype.is_coded:
                return lang.literal(bits[0], DType.U8).view(dtype)
            case e.Const():
                return lang.literal(expr.number, expr.dtype.wide)
            case e.IndexValue(dtype, index):
                return self.index(index).to(dtype)
            case e.Negative(_, index):
                return self.index(self._as_loaded(index)) < 0
            case e.Pick():
                return self._pick(expr).to(expr.dtype)
            case e.ZeroDivisor(_, found):
                with lang.when(is_found := self.value(found)):
                    self.frame.array(ZERO_DIVISOR).store(0, 1)
                return is_found
            case e.Several(_, values):
                first, *_ = map(self.value, values)
                return first
            case e.Element():
                return self._load(expr).to(expr.dtype.wide)
            case e.Apply(dtype, Op.CAST, (source,)):
                value = self.value(source) if dtype.is_float else self.rounded(source)
                exact = dtype.wide is not dtype and is_exact(source, dtype)
                return (value if exact else value.to(dtype)).to(dtype.wide)
            case e.Apply(dtype, Op.BITCAST, (source,)):
                return self.value(source).to(source.dtype).view(dtype).to(dtype.wide)
            case e.Apply(_, Op.SELECT, (test, first, second)) if self._branches(*expr.operands):
                return self._branch(test, first, second)
            case e.Apply(_, op, operands):
                short = shortcut(expr, self.value, self.chip, self._kept_bits)
                if short is not None:
                    return short
                emit = self.rounded if op in DISCONTINUOUS else self.value
                return lang.compute(op, *map(emit, operands))
        raise AssertionError(f"{expr} has not been run")

    def _load(self, load: e.Element) -> lang.Value:
        array, cache = self.frame.array(load.tensor), self.frame.cache(load.tensor)
        axis = vector_axis(load.free)
        if axis is None:
            return self.load(array, load.offset, cache=cache)
        run = window(load, axis, self.chip)
        if run is None and (masked := self._masked_load(load, axis)) is not None:
            return masked
        if run is None:
            return array.load(self.index(load.offset), cache=cache)
        start, count, picks = run
        key: Any = load.tensor, start, count
        if key not in self.known:
            self.known[key] = self.load(array, start, count, cache=cache)
        whole: lang.Value = self.known[key]
        return whole[picks]

    def _masked_load(self, load: e.Element, axis: Axis) -> lang.Value | None:
        """A vector that crosses an edge has zeros there, unless they could become bad indices."""
        if self.chip.lanes > 1 or load.tensor in self._looked_up:
            return None
        offset, edges = unclamped(load.offset, axis)
        if offset is load.offset or not (found := pattern(offset, axis)) or not is_near(found[1]):
            return None
        if not edges:
            return self._load(e.load(load.tensor, offset))
        start, picks = found[0] + min(found[1]), [step - min(found[1]) for step in found[1]]
        array = self.frame.array(load.tensor)
        if picks == list(range(axis.size)):
            return self.load(array, start, axis.size, mask=self.mask(edges))
        width, (value, extent) = floor_power_of_two(2 * max(picks) + 1), edges[0]
        if width == 1:
            return None  # only a vector's load takes a mask
        # A mask in the edge's own terms serves every row of a window.
        for step in range(1, MOST_STRIDE + 1) if len(edges) == 1 else ():
            if axis not in (shift := value * step - offset).free:
                at, reach = start + shift + vector_index(width), (extent - 1) * step + 1
                return self.load(array, start, width, mask=self._is_within(at, reach))[picks]
        # Other elements that are spread or repeated need only lie within the tensor.
        steps = lang.literal(range(width), DType.I32)
        first, end = (
            lang.maximum(self.least(edge - start, width).to(DType.I64), 0).to(DType.I32)
            for edge in (0, load.tensor.size)
        )
        return self.load(array, start, width, mask=(steps >= first) & (steps < end))[picks]

    def _as_loaded(self, index: Index) -> Index:
        """A test's index as a masked load has it, since what lies past an edge is dropped."""
        axis = vector_axis(index.free)
        is_masked = axis and self.chip.lanes == 1 and is_symbolic(index) and not self._looked_up
        return unclamped(index, axis)[0] if axis and is_masked else index

    @functools.cached_property
    def _kept_bits(self) -> int:
        return kept_bits(self.frame.nest) if self.chip.lanes > 1 else DType.F32.bits

    @functools.cached_property
    def _looked_up(self) -> set[e.Source]:
        return set(e.tensors(*(each.value for each in e.lookups(*self.frame.nest.roots))))

    def _branches(self, test: e.Expr, first: e.Expr, second: e.Expr) -> bool:
        """Whether a select is a concatenation, whose other piece should not be read."""
        if not isinstance(test, e.Negative) or vector_axis(test.free):
            return False
        a, b = (
            {
                n
                for n in e.walk(side, enter=lambda n: n not in self.known)
                if isinstance(n, e.Element)
            }
            for side in (first, second)
        )
        return a.isdisjoint(b) and all(any(n not in self.known for n in side) for side in (a, b))

    def _branch(self, test: e.Expr, first: e.Expr, second: e.Expr) -> lang.Value:
        axis = vector_axis(first.free | second.free)
        result = lang.Variable(lang.spread(0, first.dtype.wide, axis.size if axis else 1))
        with self.when(self.value(test)):
            result.set(self.value(first))
        with lang.otherwise():
            result.set(self.value(second))
        return result.get()

"""Tensors: arrays in global memory, shared memory or registers, seen through layouts."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from fusewright.core.algebra import Tiler, zipped_divide
from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.core.layout import Layout, Nested, keeps_modes, make_layout
from fusewright.core.swizzle import Swizzle, SwizzledLayout
from fusewright.kernel import ir
from fusewright.kernel.ir import Cache
from fusewright.language.indices import is_within, to_index, to_value
from fusewright.language.memory import Array, as_offset, shared
from fusewright.language.tile.access import ArrayView, Predicate, Registers
from fusewright.language.tile.views import View
from fusewright.language.tracer import current, error
from fusewright.language.values import Operand, Value, join, literal, select, spread


class Tensor:
    """`t[i, j]` is an element, and with `:` or `None` for a mode it is a view.

    A view knows the edges of what it was cut from, and `load` and `store` keep within them. One
    element's coordinate is checked only if it is known at compile time, or by the simulator.
    """

    def __init__(self, array: Array | Registers | None, layout: Layout, *swizzles: Swizzle) -> None:
        self.array, self.view, self.swizzles = array, View.of(layout), swizzles

    @property
    def layout(self) -> Layout:
        """From a coordinate to an offset from its first element, before any swizzle."""
        return self.view.layout

    @property
    def shape(self) -> Any:
        return self.layout.shape

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> DType:
        return self.array.dtype if self.array else DType.I32

    @property
    def T(self) -> Tensor:
        """The view with its modes in reverse order."""
        return self.rearranged(lambda layout: make_layout(*reversed(layout.modes)))

    def rearranged(self, change: Callable[[Layout], Layout]) -> Tensor:
        return self._seen_through(self.view.rearranged(change))

    def __getitem__(self, key: Any) -> Any:
        view, is_element = self._select(key)
        chosen = self._seen_through(view)
        if not is_element:
            return chosen
        if self.array is None:
            return chosen.coordinates()
        if isinstance(self.array, Registers):
            return chosen.load()
        return self.array.load(chosen.place.address(view.offset.start))

    def __setitem__(self, key: Any, value: Operand | Tensor) -> None:
        view, is_element = self._select(key)
        chosen, stored = self._seen_through(view), value
        stored = stored.load() if isinstance(stored, Tensor) else stored
        if is_element and isinstance(self.array, Array):
            self.array.store(chosen.place.address(view.offset.start), spread(stored, self.dtype))
        else:
            chosen.store(stored)

    def __iter__(self) -> None:
        raise error("a tensor cannot be iterated over: index it, or load it")

    def load(
        self, *, where: Predicate = True, fill: Operand = 0, cache: Cache = Cache.DEFAULT
    ) -> Value:
        """Every element as a vector, first mode fastest, with `fill` outside or unless `where`."""
        self._check_vector()
        if not isinstance(self.array, Registers):
            return join([place.load(own, fill, cache) for place, own, _ in self._parts(where)])
        offsets = self._register_offsets()
        value = self.array.read([offset or 0 for offset in offsets])
        if None in offsets:
            value = select(literal([n is not None for n in offsets], DType.BOOL), value, fill)
        return value if where is True else select(self._mask(where), value, fill)

    def store(
        self, value: Operand, *, where: Predicate = True, cache: Cache = Cache.DEFAULT
    ) -> None:
        """Stores a vector, or one number everywhere, to the elements inside for which `where`."""
        self._check_vector()
        value = spread(value, self.dtype, self.size)
        if not isinstance(self.array, Registers):
            for place, own, elements in self._parts(where):
                place.store(value[elements], own, cache)
            return
        value = value if where is True else select(self._mask(where), value, self.load())
        inside = {n: at for n, at in enumerate(self._register_offsets()) if at is not None}
        if inside:
            self.array.write(list(inside.values()), value[list(inside)])

    def coordinates(self) -> tuple[Value, ...]:
        """For each mode of the tensor that this was cut from, a vector of the elements' indices."""
        self._check_vector()
        if self.view.root is None:
            raise error("this view has joined modes of its tensor, and lost their coordinates")
        found = []
        for position in (axis.position for axis in self.view.axes):
            steps = position.steps
            distinct = {step: n for n, step in enumerate(dict.fromkeys(steps))}
            start = to_value(position.start)
            found.append(join([start + step for step in distinct])[[distinct[n] for n in steps]])
        return tuple(found)

    @property
    def place(self) -> ArrayView:
        if not isinstance(self.array, Array):
            kind = "is in registers" if self.array else "has only coordinates"
            raise error(f"this needs a tensor in global or shared memory, and {self} {kind}")
        return ArrayView(self.array, self.view, self.swizzles)

    @property
    def is_shared(self) -> bool:
        return isinstance(self.array, Array) and isinstance(self.array.memory, ir.Shared)

    @property
    def is_global(self) -> bool:
        return isinstance(self.array, Array) and isinstance(self.array.memory, ir.Parameter)

    def limited(self, number: Index, count: int) -> Tensor:
        """The same view where `0 <= number < count`, and elsewhere one that lies outside."""
        return self._seen_through(self.view.only_if(number, count))

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.layout})"

    def _seen_through(self, view: View) -> Tensor:
        other = copy.copy(self)
        other.view = view
        return other

    def _check_vector(self) -> None:
        if not 0 < self.size <= _LONGEST_VECTOR:
            raise error(
                f"a thread holds 1 to {_LONGEST_VECTOR} elements, and {self} has {self.size}: "
                "take this thread's part of it"
            )

    def _parts(self, where: Predicate) -> list[tuple[ArrayView, Predicate, slice]]:
        """Views that each have one predicate, with the elements that they are."""
        if not isinstance(where, Value) or where.width == 1:
            return [(self.place, where, slice(None))]
        alone = (self._seen_through(self.view.sliced(n)).place for n in range(self.size))
        return [(place, self._mask(where)[n], slice(n, n + 1)) for n, place in enumerate(alone)]

    def _mask(self, where: Predicate) -> Value:
        return spread(where, DType.BOOL, self.size)

    def _register_offsets(self) -> list[int | None]:
        """None for what lies outside."""
        view = self.view
        if view.offset.start.terms or any(
            bound.position.start.terms or bound.extent.terms for bound in view.bounds
        ):
            raise error("registers are chosen at compile time: unroll the loop, or use `select`")
        offsets: list[int | None] = [view.offset.start.constant + n for n in view.offset.steps]
        for bound in view.bounds:
            for n, step in enumerate(bound.position.steps):
                if not is_within(bound.position.start + step, bound.extent):
                    offsets[n] = None
        return offsets

    def _select(self, key: Any) -> tuple[View, bool]:
        """The view at a key, and whether that is one element."""
        view = self.view
        if isinstance(key, slice) and len(self.layout.modes) == 1:
            key = (key,)
        if isinstance(key, tuple) and len(key) == len(self.layout.modes):
            parts = list(key)
            for mode, part in enumerate(key):
                if isinstance(part, slice) and part.step is None and not _is_whole(part):
                    view, parts[mode] = view.windowed(mode, part.start, part.stop), None
            key = tuple(parts)
        coordinate = _coordinate(key, view.layout)
        return view.sliced(coordinate), not keeps_modes(coordinate)


_LONGEST_VECTOR = 1024


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def _coordinate(key: Any, layout: Layout) -> Any:
    if key is None or (isinstance(key, slice) and _is_whole(key)):
        return None
    if isinstance(key, slice):
        raise error("a range has no step, and is cut from a top-level mode: use `composition`")
    if isinstance(key, tuple):
        if len(key) != len(layout.modes):
            raise error(f"{len(key)} coordinates do not fit the shape {layout.shape}")
        return tuple(map(_coordinate, key, layout.modes))
    if isinstance(key, int) and not 0 <= key < layout.size:
        raise error(f"the coordinate {key} lies outside the shape {layout.shape}")
    return to_index(key)


def locate(target: Tensor | Array, key: Any) -> tuple[Array, Value]:
    """The array and the offset of a tensor's element, or of an array's."""
    if isinstance(target, Array):
        return target, as_offset(key)
    if not isinstance(target, Tensor):
        raise error(f"expected a tensor and an index, got a {type(target).__name__}")
    (view, is_element), place = target._select(key), target.place
    if not is_element:
        raise error(f"this takes one element of {target}, and {key} names more")
    return place.array, place.address(view.offset.start)


def _as_layout(layout: Layout | Nested) -> Layout:
    layout = layout if isinstance(layout, Layout) else Layout(layout)
    if not layout.size or any(stride < 0 for _, stride in layout.leaves):
        raise error(f"a new tensor's layout has elements, and no negative stride, unlike {layout}")
    return layout


def shared_tensor(
    dtype: DType, layout: Layout | SwizzledLayout | Nested, *, disjoint: bool = False
) -> Tensor:
    """A new tensor that the block shares, and that starts uninitialised.

    `disjoint` promises that no element is stored twice without a read between, which spares the
    barriers between stores.
    """
    declare = partial(shared, f"shared{len(current().shared)}", dtype, disjoint=disjoint)
    if isinstance(layout, SwizzledLayout):
        plain = _as_layout(layout.layout)
        return Tensor(declare(layout.cosize, swizzled=True), plain, layout.swizzle)
    return Tensor(declare(_as_layout(layout).cosize), _as_layout(layout))


def local_tile(tensor: Tensor, tiler: tuple[Tiler, ...], coordinate: tuple[Any, ...]) -> Tensor:
    """The tile at a coordinate among tiles. A `None` there adds a mode that counts them."""
    if not (isinstance(tiler, tuple) and isinstance(coordinate, tuple)):
        raise error("`local_tile` takes a tuple of extents and a tuple of coordinates")
    tile: Tensor = zipped_divide(tensor, tiler)[(None,) * len(tiler), coordinate]
    return tile


def register_tensor(dtype: DType, layout: Layout | Nested) -> Tensor:
    """A new tensor of zeros that is this thread's own, and is indexed at compile time."""
    layout = _as_layout(layout)
    if layout.cosize > _LONGEST_VECTOR:
        raise error(f"{layout} is too large for a thread's registers")
    return Tensor(Registers(dtype, layout.cosize, layout.modes[0].size), layout)


def make_identity_tensor(shape: Nested) -> Tensor:
    """A tensor whose elements are their own coordinates, to be cut up alongside another."""
    layout, strides, step = _as_layout(shape), list[int](), 1
    for mode in layout.modes:
        strides += [stride * step for _, stride in Layout(mode.shape).leaves]
        step *= mode.size + 1  # the gap keeps the algebra from joining two modes
    return Tensor(None, layout.with_strides(strides))

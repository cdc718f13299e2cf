"""The geometry of a tensor: where its elements lie, and which lie outside what it was cut from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.core.index import Index
from fusewright.core.layout import Layout, make_layout, slice_and_offset
from fusewright.errors import KernelError
from fusewright.language.indices import is_within, to_index
from fusewright.language.tracer import error

_RADIX = 1 << 128  # far above any stride, so that the digits of a packed stride stay apart


@dataclass(frozen=True)
class OffsetMap:
    """`start + layout(coordinate)`."""

    start: Index
    layout: Layout

    def __call__(self, *coordinate: Index) -> Index:
        offset: Index = self.start + self.layout(*coordinate)
        return offset

    @property
    def steps(self) -> list[int]:
        """`layout(n)` for each element in turn."""
        steps = [0]
        for extent, stride in self.layout.leaves:
            steps = [step + n * stride for n in range(extent) for step in steps]
        return steps

    @property
    def ends(self) -> tuple[Index, Index]:
        """Its least and its greatest value."""
        spans = [max(extent - 1, 0) * stride for extent, stride in self.layout.leaves]
        return (
            self.start + sum(span for span in spans if span < 0),
            self.start + sum(span for span in spans if span > 0),
        )


@dataclass(frozen=True)
class Bound:
    """An element exists if its `position` lies in `range(extent)`."""

    position: OffsetMap
    extent: Index

    @property
    def always_holds(self) -> bool:
        return all(is_within(end, self.extent) for end in self.position.ends)

    def confines(self, mode: Layout) -> bool:
        """Whether it fails wherever the index in one mode of its position is out of range."""
        if len(mode.leaves) != 1:
            return False
        ((count, step),), (low, high) = mode.leaves, self.position.ends
        after, before = low + count * step - self.extent, high - count * step
        return step > 0 and after.bounds[0] >= 0 and before.bounds[1] < 0


@dataclass(frozen=True)
class View:
    """All its maps have one shape. `axes` are the coordinates in the `root` that it came from."""

    offset: OffsetMap
    root: Layout | None
    axes: tuple[Bound, ...]
    limits: tuple[Bound, ...] = ()  # of slices and tiles on the way from the root

    @staticmethod
    def of(layout: Layout) -> View:
        return View(OffsetMap(Index.of(0), layout), layout, _mode_bounds(layout))

    @property
    def layout(self) -> Layout:
        return self.offset.layout

    @property
    def bounds(self) -> list[Bound]:
        """Those that an element may break."""
        return [bound for bound in (*self.axes, *self.limits) if not bound.always_holds]

    def sliced(self, coordinate: Any) -> View:
        def cut(whole: OffsetMap) -> OffsetMap:
            layout, offset = slice_and_offset(coordinate, whole.layout)
            return OffsetMap(whole.start + offset, layout)

        view = self._with_maps([cut(each) for each in self._maps])
        bounds = (*self.axes, *self.limits)
        layouts = [self.layout, *(bound.position.layout for bound in bounds)]
        for number, (mode, *moves) in _fixed_modes(coordinate, layouts):
            if not any(b.confines(move) for b, move in zip(bounds, moves, strict=True)):
                view = view.only_if(number, mode.size)
        return view._pruned()

    def windowed(self, mode: int, start: Any, stop: Any) -> View:
        """`start:stop` of a mode. If its length is known only at run time, the extent stays."""
        modes = self.layout.modes
        if not isinstance(modes[mode].shape, int):
            raise error(f"a range is cut from a flat mode, not from {modes[mode].shape}")
        extent = modes[mode].size
        first, end = to_index(start or 0 if isinstance(start, int | None) else start), None
        if stop is not None:
            end = to_index(stop)
        static = [n for n in (start, stop) if isinstance(n, int)]
        if any(not 0 <= n <= extent for n in static) or static != sorted(static):
            raise error(f"the range {start}:{stop} does not lie within an extent of {extent}")
        length = (Index.of(extent) if end is None else end) - first
        count = max(min(length.bounds[1], extent), 0)

        def cut(whole: OffsetMap) -> OffsetMap:
            parts = list(whole.layout.modes)
            moved = whole.start + parts[mode](first)
            parts[mode] = Layout(count, parts[mode].stride)
            return OffsetMap(moved, make_layout(*parts))

        view = self._limited([_mode_bounds(self.layout)[mode]])
        view = view._with_maps([cut(each) for each in view._maps])
        if end is not None:
            view = view._limited([replace(_mode_bounds(view.layout)[mode], extent=length)])
        return view._pruned()

    def rearranged(self, change: Callable[[Layout], Layout]) -> View:
        """Coordinates keep modes apart that offsets alone would join, so they go if they must."""
        wanted = change(self.layout)
        rootless = View(self.offset, None, (), tuple(self.bounds))
        flat = Bound(OffsetMap(Index.of(0), Layout(self.layout.shape)), Index.of(self.layout.size))
        by_mode, found = _mode_bounds(self.layout), []
        for view, ends in ((self, by_mode), (rootless, by_mode), (rootless, (flat,))):
            try:
                found.append(view._limited(ends)._changed(change))
            except KernelError:
                continue
            if found[-1].layout.shape == wanted.shape:
                return found[-1]._pruned()
        if not found:
            raise error(f"the edges of this {self.layout} view cannot be followed into {wanted}")
        return found[0]._pruned()

    def only_if(self, number: Index, count: int) -> View:
        everywhere = self.layout.with_strides(0 for _ in self.layout.leaves)
        return self._limited([Bound(OffsetMap(number, everywhere), Index.of(count))])._pruned()

    @property
    def _maps(self) -> list[OffsetMap]:
        return [self.offset, *(bound.position for bound in (*self.axes, *self.limits))]

    def _with_maps(self, maps: Sequence[OffsetMap]) -> View:
        old = (*self.axes, *self.limits)
        new = tuple(Bound(m, bound.extent) for m, bound in zip(maps[1:], old, strict=True))
        return View(maps[0], self.root, new[: len(self.axes)], new[len(self.axes) :])

    def _limited(self, bounds: Sequence[Bound]) -> View:
        fresh = (bound for bound in bounds if bound not in (*self.axes, *self.limits))
        return replace(self, limits=(*self.limits, *fresh))

    def _pruned(self) -> View:
        return replace(self, limits=tuple(each for each in self.limits if not each.always_holds))

    def _changed(self, change: Callable[[Layout], Layout]) -> View:
        """Packs each map's stride into a digit of one number, so that all are cut alike."""
        maps = self._maps
        strides = zip(*([stride for _, stride in m.layout.leaves] for m in maps), strict=True)
        packed = (sum(digit * _RADIX**n for n, digit in enumerate(each)) for each in strides)
        changed = change(self.layout.with_strides(packed))
        rest, unpacked = [stride for _, stride in changed.leaves], []
        for each in maps:
            digits = [(number + _RADIX // 2) % _RADIX - _RADIX // 2 for number in rest]
            rest = [(number - digit) // _RADIX for number, digit in zip(rest, digits, strict=True)]
            unpacked.append(OffsetMap(each.start, changed.with_strides(digits)))
        return self._with_maps(unpacked)


def _fixed_modes(
    coordinate: Any, layouts: Sequence[Layout]
) -> Iterator[tuple[Index, Sequence[Layout]]]:
    """Each number of a coordinate that may be out of range, with its mode in every layout."""
    if isinstance(coordinate, tuple):
        for part, *modes in zip(coordinate, *(each.modes for each in layouts), strict=True):
            yield from _fixed_modes(part, modes)
    elif coordinate is not None and not is_within(Index.of(coordinate), Index.of(layouts[0].size)):
        yield Index.of(coordinate), layouts


def _mode_bounds(layout: Layout) -> tuple[Bound, ...]:
    """For each mode, that an element's index within it is below its size."""

    def position(chosen: int) -> OffsetMap:
        strides = (
            stride * (n == chosen)
            for n, mode in enumerate(layout.modes)
            for _, stride in Layout(mode.shape).leaves
        )
        return OffsetMap(Index.of(0), layout.with_strides(strides))

    return tuple(Bound(position(n), Index.of(mode.size)) for n, mode in enumerate(layout.modes))

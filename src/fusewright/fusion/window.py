"""Finds the windows that slide in a loop nest, as those of pools and depthwise convolutions do.

A digit of a reduction's axis slides along an axis of the nest if some load sees the two only as
`stride * axis + dilation * digit`. Neighbouring results then share what they read. No order of the
axes or of the digits is assumed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing, greatest, is_dynamic, smaller
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.core.strides import terms_of
from fusewright.fusion import expr as e
from fusewright.fusion.cost import iterations
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import periods, size_of
from fusewright.fusion.sums import SHORT_LOOP


@dataclass(frozen=True)
class Slide:
    """The stride and the dilation are coprime: a factor that they share is left in the load."""

    axis: Axis
    tap: Axis
    stride: int
    dilation: int

    @property
    def index(self) -> Index:
        return self.axis.index * self.stride + self.tap.index * self.dilation

    @cached_property
    def position(self) -> Axis:
        """An axis over all that `index` spans."""
        reach = (self.axis.size - 1) * self.stride + (self.tap.size - 1) * self.dilation + 1
        return Axis.of(f"under_{self.tap}", reach)

    def joined(self, value: e.Expr) -> e.Expr | None:
        """A value as a function of `position`, if it is one."""
        along = pow(self.stride, -1, self.dilation) if self.dilation > 1 else 0
        across = (1 - along * self.stride) // self.dilation
        at = self.position.index
        found = e.substitute(value, {self.axis: at * along, self.tap: at * across})
        return found if e.substitute(found, {self.position: self.index}) is value else None


@dataclass(frozen=True)
class OperandAxis:
    """One of an operand's own axes, which the reduction reads at `index`."""

    axis: Axis
    index: Index  # linear in one axis of the nest, one digit, or those of a slide
    slide: Slide | None = None


@dataclass(frozen=True)
class WindowOperand:
    """A part of a reduction's body as a tensor of its own, such as the image or the weights.

    `node` is `value` where each axis's index lies within it, and `fill` elsewhere.
    """

    node: e.Expr
    value: e.Expr
    axes: tuple[OperandAxis, ...]
    fill: e.Const | None = None

    @property
    def slides(self) -> bool:
        return any(each.slide for each in self.axes)


@dataclass(frozen=True)
class SlidingWindow:
    """`fold` visits `body` at every point of `digits`, in any order."""

    fold: e.Fold
    digits: tuple[Axis, ...]
    body: e.Expr
    slides: tuple[Slide, ...]

    @property
    def depth(self) -> int:
        """How many elements lie under each tap, such as a group's channels."""
        return size_of(self.digits) // size_of(each.tap for each in self.slides)

    @cached_property
    def operands(self) -> tuple[WindowOperand, ...]:
        """The largest parts of the body that read memory along the digits, and are tensors."""
        found: dict[e.Expr, WindowOperand | None] = {}

        def visit(node: e.Expr) -> None:
            if node not in found and not node.free.isdisjoint(self.digits):
                found[node] = _operand(node, self.slides)
                if not found[node] and isinstance(node, e.Apply):
                    for each in node.operands:
                        visit(each)

        visit(self.body)
        return tuple(filter(None, found.values()))


def find_windows(nest: Nest) -> tuple[SlidingWindow, ...]:
    """The nest's windows, inner ones first, if its other loops are short."""
    found = {loop: find_window(loop) for loop in nest.loops}
    if any(iterations(loop) > SHORT_LOOP for loop in nest.loops if not found[loop]):
        return ()
    return tuple(filter(None, found.values()))


@choosing()
def find_window(loop: e.Loop) -> SlidingWindow | None:
    """It has a slide only where windows overlap."""
    if not isinstance(loop, e.Fold) or is_dynamic(loop.axis.size):
        return None
    body, digits = _in_digits(loop)
    slides: list[Slide] = []
    for slide, is_reversed in sorted(_overlaps(body, digits, loop.free), key=_closeness):
        if any(slide.axis is each.axis or slide.tap is each.tap for each in slides):
            continue
        flip = {slide.tap: slide.tap.size - 1 - slide.tap.index} if is_reversed else {}
        turned = e.substitute(body, flip)
        if any({slide.axis, slide.tap} <= x.free and slide.joined(x) for x in _loads(turned)):
            body = turned
            slides.append(slide)
    window = SlidingWindow(loop, digits, body, tuple(slides))
    return window if slides and any(each.slides for each in window.operands) else None


def _in_digits(fold: e.Fold) -> tuple[e.Expr, tuple[Axis, ...]]:
    """The body over the digits that it tells apart, the outermost first."""
    names = (f"tap{number}" for number in itertools.count())
    digits = [Axis.of(next(names), fold.axis.size)]
    body, place = fold.at(digits[0].index), 0
    while place < len(digits):
        old = digits[place]
        if not (found := periods(old, e.indices(body))):
            place += 1
            continue
        high, low = Axis.of(next(names), old.size // found[-1]), Axis.of(next(names), found[-1])
        body = e.substitute(body, {old: high.index * low.size + low.index})
        digits[place : place + 1] = high, low
        place = 0
    return body, tuple(digits)


def _loads(value: e.Expr) -> list[e.Element]:
    return [node for node in e.walk(value) if isinstance(node, e.Element)]


def _overlaps(
    body: e.Expr, digits: Sequence[Axis], axes: frozenset[Axis]
) -> Iterator[tuple[Slide, bool]]:
    """What the sums in indices suggest, and whether the digit counts against the axis."""
    outer = list(e.indices(body))
    inner = (part for index in outer for atom in index.atoms() for part in atom.parts)
    for index in dict.fromkeys([*outer, *inner]):
        strides = dict(terms_of(index))
        for axis, tap in itertools.product(axes, digits):
            along, across = strides.get(axis.index), strides.get(tap.index)
            if along and across and along.factors == across.factors:
                common = along.gcd(across).number
                stride, dilation = abs(along.number) // common, abs(across.number) // common
                if stride < tap.size and dilation < greatest(axis.size):
                    yield Slide(axis, tap, stride, dilation), along.number * across.number < 0


def _closeness(found: tuple[Slide, bool]) -> tuple[int, str, str]:
    slide, _ = found
    return slide.stride * slide.dilation, slide.axis.name, slide.tap.name


def _operand(node: e.Expr, slides: Sequence[Slide]) -> WindowOperand | None:
    inside = e.walk(node, enter=lambda each: isinstance(each, e.Apply))
    if node.dtype is DType.BOOL or not _loads(node):
        return None
    if any(isinstance(x, e.Loop) and x.free.isdisjoint(s.tap for s in slides) for x in inside):
        return None  # a result of the nest's own, which is no part of a tensor to stage
    value, axes = node, []
    for slide in (each for each in slides if {each.axis, each.tap} <= node.free):
        if not (joined := slide.joined(value)):
            return None
        value = joined
        axes.append(OperandAxis(slide.position, slide.index, slide))
    others = sorted(value.free - {each.axis for each in axes}, key=str)
    operand = WindowOperand(node, value, (*axes, *(OperandAxis(x, x.index) for x in others)))
    while inner := _without_padding(operand):
        operand = inner
    return operand


def _without_padding(operand: WindowOperand) -> WindowOperand | None:
    """With one end of one axis cut off, if the value is a constant there."""
    value, casts = operand.value, []
    while isinstance(value, e.Apply) and value.op is Op.CAST:
        casts.append(value.dtype)
        (value,) = value.operands
    match value:
        case e.Apply(_, Op.SELECT, (e.Negative(_, test), below, above)):
            is_front = isinstance(below, e.Const)
            fill, kept = (below, above) if is_front else (above, below)
        case _:
            return None
    for dtype in reversed(casts):
        fill, kept = e.cast(fill, dtype), e.cast(kept, dtype)
    moved = (x for x in operand.axes if x.slide and (x.axis.index - test).is_extent)
    old = next(moved, None)
    if not (old and isinstance(fill, e.Const) and operand.fill in (None, fill)):
        return None
    edge = (old.axis.index - test).number
    start, end = (edge, old.axis.size) if is_front else (0, smaller(edge, old.axis.size))
    new = replace(old, axis=Axis.of(old.axis.name, end - start), index=old.index - start)
    axes = tuple(new if each is old else each for each in operand.axes)
    kept = e.substitute(kept, {old.axis: new.axis.index + start})
    return WindowOperand(operand.node, kept, axes, fill)

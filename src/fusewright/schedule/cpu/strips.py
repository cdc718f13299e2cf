"""An image as a product's scalars, which a tile reads from padded strips of its rows.

A depth is (strip, tap, channel). Taps that slide along a row share a strip, so a pixel is copied
once for each row of the window, and not once for each tap.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.splitting import periods, size_of
from fusewright.fusion.window import Slide, find_window
from fusewright.schedule.cpu.edges import channel_vectors, clear_stretch
from fusewright.schedule.cpu.matrix import Matrix, jumps
from fusewright.schedule.cpu.panel import Panel, Read, filling
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.spans import Span, ceiling
from fusewright.schedule.vectors import vector_index

_FEWEST_CHANNELS = 4  # that are worth a vector of their own


@dataclass(frozen=True)
class Strips:
    """`value` is over `run`, `strip`, `position` and `channel`. A run is a row of the results."""

    value: e.Expr
    run: Axis
    strip: Axis
    position: Axis
    channel: Axis
    length: int  # of a run, in lines
    taps: int = 1
    stride: int = 1

    @staticmethod
    def find(matrix: Matrix, longest: int) -> Strips | None:
        """No strip gives more than `longest` depths."""
        if is_dynamic(matrix.depth.size) or e.lookups(matrix.value):
            return None
        lengths = [*periods(matrix.line, e.indices(matrix.value)), matrix.line.size]
        found = (each for length in lengths for each in _sliding(matrix, length))
        if shared := next((x for x in found if x.stretch <= longest and x.is_dense), None):
            return shared
        if not (channels := matrix.stretch(longest)) or channels < _FEWEST_CHANNELS:
            return None
        apart = _strips(matrix, lengths[-2:][0], 1, 1, channels)
        return apart if apart and apart.is_dense else None

    @property
    def stretch(self) -> int:
        """How many consecutive depths of a line follow on in a strip."""
        return self.taps * self.channel.size

    @property
    def is_dense(self) -> bool:
        """Whether vectors along a strip are contiguous in memory too."""
        return jumps(self.value, self.channel if self.channel.size > 1 else self.position) < 0.5

    @property
    def copies(self) -> float:
        """How many elements are staged for each that a line multiplies."""
        return (self.stride + (self.taps - self.stride) / likely(self.length)) / self.taps

    def staged(self, emitter: Emitter, dtype: DType, depths: Span, lines: Span) -> Read:
        """The depths are whole stretches, along which the reader's vectors lie."""
        stretch, channels, margin = self.stretch, self.channel.size, self.taps - self.stride
        runs = lines.most if is_dynamic(self.length) else ceiling(lines.most - 1, self.length) + 1
        room = (lines.most * self.stride + runs * margin) * channels
        panel = Panel.new(emitter, "panel", dtype, depths.most // stretch, room)
        panel = panel.at(depths.first // stretch, Index.of(0))
        first_run = emitter.bind("run", emitter.index(lines.first // self.length), self.run.size)

        def slot(line: Index, run: Index) -> Index:
            """Where a line's taps begin in each strip."""
            at = (line - lines.first) * self.stride + (run - first_run) * margin
            return emitter.bind("slot", emitter.index(at).to(DType.I32), room // channels)

        with lines.runs(emitter, self.length, self.run.size) as (run, part):
            first = part.first * self.stride
            origin = slot(run * self.length + part.first, run) - first
            with depths.pieces(emitter, stretch) as piece, emitter.scope():
                strip = piece.first // stretch
                value = e.substitute(self.value, {self.run: run, self.strip: strip})
                hoist(emitter, [value])
                for at, width, placed in self._vectors(emitter, value, dtype, first, part.count):
                    vector = lang.spread(evaluate(emitter, placed).to(dtype), dtype, width)
                    panel.write(strip, origin * channels + at, vector)

        def read(depth: Index, line: Index, width: int) -> lang.Value:
            start = slot(line, line // self.length) * channels
            return panel.read(depth // stretch, start + depth % stretch, width)

        return read

    def _vectors(
        self, emitter: Emitter, value: e.Expr, dtype: DType, first: Index, lines: Index
    ) -> Iterator[tuple[Index, int, e.Expr]]:
        """The place, the width and the value of each vector that so many lines need of a strip."""
        lanes, channels = filling(dtype, emitter.chip), self.channel.size
        start, end = first, first + (lines - 1) * self.stride + self.taps
        if channels >= _FEWEST_CHANNELS:
            for at, _ in clear_stretch(emitter, value, self.position, start, end, 1):
                for channel, width in channel_vectors(emitter, value, self.channel, lanes):
                    point = {self.position: at, self.channel: channel + vector_index(width)}
                    yield at * channels + channel, width, e.substitute(value, point)
            return
        flat = emitter.axis("flat", self.position.size * channels)
        point = {self.position: flat.index // channels, self.channel: flat.index % channels}
        value, ends = e.substitute(value, point), (start * channels, end * channels)
        for at, width in clear_stretch(emitter, value, flat, *ends, lanes):
            yield at, width, e.substitute(value, {flat: at + vector_index(width)})


def _sliding(matrix: Matrix, length: int) -> Iterator[Strips]:
    run, along = Axis.of("run", matrix.line.size // length), Axis.of("along", length)
    value = e.substitute(matrix.value, {matrix.line: run.index * length + along.index})
    total = e.reduce(Op.ADD, matrix.depth, value, 0)
    if not (window := isinstance(total, e.Fold) and find_window(total)):
        return
    for slide in window.slides:
        if slide.axis is along and slide.dilation == 1:
            channels = size_of(window.digits[window.digits.index(slide.tap) + 1 :])
            if found := _strips(matrix, length, slide.tap.size, slide.stride, channels):
                yield found


def _strips(matrix: Matrix, length: int, taps: int, stride: int, channels: int) -> Strips | None:
    run, along = Axis.of("run", matrix.line.size // length), Axis.of("along", length)
    strip = Axis.of("strip", matrix.depth.size // (taps * channels))
    tap, channel = Axis.of("tap", taps), Axis.of("channel", channels)
    depth = (strip.index * taps + tap.index) * channels + channel.index
    value = matrix.at(depth, run.index * length + along.index)
    if taps == 1:
        return Strips(value, run, strip, along, channel, length)
    slide = Slide(along, tap, stride, 1)
    if (joined := slide.joined(value)) is None:
        return None
    return Strips(joined, run, strip, slide.position, channel, length, taps, stride)

"""A depthwise convolution's weights, laid out so that each tap has its channels together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.core.strides import is_symbolic
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.window import SlidingWindow
from fusewright.schedule.cpu.matrix import Matrix, jumps
from fusewright.schedule.cpu.staging import turned
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Packed
from fusewright.schedule.spans import Span, ceiling


@dataclass(frozen=True, eq=False)
class _Turned:
    """A tensor in the block's own memory."""

    dtype: DType
    size: int
    is_constant = False


@dataclass(frozen=True)
class Filters:
    """Constants are packed at load, in tiles of `size` channels. Each block turns its others."""

    emitter: Emitter
    inner: Sequence[Axis]
    channel: Axis  # all of `inner` as one
    own: Span
    size: int

    def reading(self, window: SlidingWindow) -> SlidingWindow:
        """With a body that is over `channel` too."""
        axes, depth = {*self.inner, *window.digits}, Axis.of("depth", size_of(window.digits))
        point = point_at(self.channel.index, self.inner) | point_at(depth.index, window.digits)
        stand_ins: dict[e.Expr, e.Expr] = {}
        for node in (each.node for each in window.operands if each.node.free <= axes):
            matrix = Matrix(e.substitute(node, point), self.channel, depth)
            if jumps(matrix.value, self.channel) and (load := self._laid_out(matrix)):
                stand_ins[node] = e.substitute(load, {depth: position_of(window.digits)})
        return replace(window, body=rewrite(window.body, replaced=stand_ins))

    def _laid_out(self, matrix: Matrix) -> e.Expr | None:
        value, depth, line = matrix.value, matrix.depth, self.channel.index
        is_constant = all(each.is_constant for each in e.tensors(value))
        if is_constant and not any(map(is_symbolic, e.indices(value))):
            tile = Axis.of("tile", ceiling(self.channel.size, self.size))
            axes = [tile, depth, within := Axis.of("within", self.size)]
            placed = matrix.at(depth.index, position_of([tile, within]) % self.channel.size)
            offset = position_of(axes).substitute(
                {tile: line // self.size, within: line % self.size}
            )
            return e.load(Packed(Nest.over(axes, placed)), offset)
        if not value.dtype.is_float:
            return None
        panel = turned(self.emitter, matrix, value.dtype.wide, (Span.of(depth.size), self.own))
        tensor = _Turned(panel.array.dtype, depth.size * panel.pitch)
        self.emitter.frame.provide(tensor, panel.array)
        return e.cast(e.load(tensor, depth.index * panel.pitch + line - panel.origin), value.dtype)

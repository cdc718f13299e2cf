"""An operand's ring of stages in shared memory: asking for tiles, and reading them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright import lang
from fusewright.fusion import expr as e
from fusewright.fusion.rewrite import rewrite
from fusewright.index import Axis, Index
from fusewright.kernel.ir import SWIZZLE_UNIT
from fusewright.scalar import Op
from fusewright.schedule.emitter import Emitter, all_of
from fusewright.schedule.loops import evaluate
from fusewright.schedule.swizzle import SharedTiles, flipped
from fusewright.schedule.tiled.staging import Copy, Leaf, Staging
from fusewright.schedule.vectors import contiguous_bytes, vector_index

Corner = Callable[[Index], tuple[Index, Index]]  # where a step's tile starts: outer, depth
Elements = Callable[[Index, Index], e.Expr]  # a tile's values, by outer and depth


@dataclass(frozen=True)
class Tile:
    """An operand's tile that is ready in shared memory."""

    tiles: SharedTiles
    slot: Index

    def __call__(self, outer: Index, depth: Index) -> e.Expr:
        return e.load(self.tiles, self.tiles.offset(self.slot, outer, depth))


class Ring:
    """Step `n` uses stage `n % stages`. `results` is how many computed tiles are in use at once."""

    def __init__(
        self,
        emitter: Emitter,
        name: str,
        staging: Staging,
        *,
        thread: Index,
        point: Mapping[Axis, Index],
        corner: Corner,
        stages: int,
        results: int,
    ) -> None:
        self.emitter, self.staging, self.thread = emitter, staging, thread
        self.point, self.corner, self.stages, self.results = point, corner, stages, results
        self.staged = {
            leaf: SharedTiles.declare(f"{name}{number or ''}", leaf.shape, stages)
            for number, leaf in enumerate(staging.leaves)
        }
        self.computed = None
        if results and not staging.is_direct:
            self.computed = SharedTiles.declare(f"{name}_computed", staging.shape, results)
        self.boxed = [leaf for leaf in staging.leaves if leaf.copy is Copy.BULK]
        self.signals = lang.Signals(f"{name}_arrived", stages) if self.boxed else None
        if self.signals:
            with emitter.when(emitter.below(thread, 1)):
                for stage in range(stages):
                    self.signals.init(stage)

    def request(self, step: Index) -> None:
        """Starts a step's copies. Threads' own copies still need `commit`."""
        emitter, slot = self.emitter, step % self.stages
        if self.signals:
            with emitter.when(emitter.below(self.thread, 1)):
                boxes = [box for leaf in self.boxed for box in self._boxes(leaf, step)]
                self.signals.copy(emitter.index(slot), boxes)
        for leaf in self.staging.leaves:
            if leaf.copy is Copy.ASYNC:
                self._copy(leaf, step)

    def receive(self, step: Index) -> Elements:
        """A step's tile, after threads' own copies have been awaited."""
        if self.signals:
            slot, phase = step % self.stages, step // self.stages
            self.signals.wait(self.emitter.index(slot), self.emitter.index(phase))
        if self.staging.is_direct:
            return Tile(self.staged[self.staging.leaves[0]], step % self.stages)
        if self.computed is None:
            return lambda outer, depth: self._element(step, outer, depth)
        tile = Tile(self.computed, step % self.results)
        self._fill(tile, step)
        return tile

    def _at(self, step: Index, outer: Index, depth: Index) -> tuple[dict[Axis, Index], Index]:
        """The operand's axes at a place in a tile, wrapped; and how far depth is past its end."""
        operand, (first, start) = self.staging.operand, self.corner(step)
        point = {
            operand.outer: (first + outer) % operand.outer.size,
            operand.depth: (start + depth) % operand.depth.size,
        }
        return {**self.point, **point}, start + depth - operand.depth.size

    def _boxes(self, leaf: Leaf, step: Index) -> Iterator[lang.TileTransfer]:
        emitter, operand, shape, box = self.emitter, self.staging.operand, leaf.shape, leaf.box
        assert box is not None
        sizes = (shape.row, shape.lines, 1)[: len(box.extents)]
        source = emitter.frame.tile_source(leaf.load.tensor, box.extents, box.strides, sizes)
        for panel in range(shape.panels):
            outer, depth = self.corner(step)
            along = operand.outer if shape.transposed else operand.depth
            point = {**self.point, operand.outer: outer, operand.depth: depth}
            point[along] += panel * shape.row
            places = [e.index_value(index.substitute(point)) for index in box.corner]
            to = emitter.index(step % self.stages * shape.size + panel * shape.panel)
            corner = [evaluate(emitter, place) for place in places]
            yield lang.TileTransfer(self.staged[leaf].array, to, source, corner)

    def _copy(self, leaf: Leaf, step: Index) -> None:
        emitter, shape, tiles = self.emitter, leaf.shape, self.staged[leaf]
        in_line, threads = shape.length // leaf.width, self.thread.bounds[1] + 1
        # Threads are dealt whole swizzle rows, even if some idle, so that no two share a bank.
        dealt = shape.panels * shape.pitch // leaf.width
        for first in range(0, shape.lines * dealt, threads):
            number = self.thread + first
            line, along = number // dealt % shape.lines, number % dealt % in_line * leaf.width
            point, past = self._at(step, *flipped(shape.transposed, line, along * leaf.sharing))
            start = evaluate(emitter, e.index_value(leaf.load.offset.substitute(point)))
            guard = evaluate(emitter, e.substitute(leaf.guard, point)) if leaf.guard else True
            to = emitter.index(
                tiles.offset(step % self.stages, *flipped(shape.transposed, line, along))
            )
            transfer = lang.Transfer(
                tiles.array, to, emitter.frame.array(leaf.load.tensor), start, leaf.width
            )
            with emitter.when(
                emitter.below(number, shape.lines * dealt), emitter.below(number % dealt, in_line)
            ):
                lang.copy_async(transfer, all_of(guard, emitter.below(past, 0)))

    def _element(self, step: Index, outer: Index, depth: Index) -> e.Expr:
        """The operand's arithmetic on its staged loads, and zero past the end of depth."""
        reads: dict[e.Expr, e.Expr] = {}
        for leaf, tiles in self.staged.items():
            across, along = flipped(leaf.shape.transposed, 1, leaf.sharing)
            reads[leaf.load] = Tile(tiles, step % self.stages)(outer // across, depth // along)
        point, past = self._at(step, outer, depth)
        value = e.substitute(rewrite(self.staging.operand.value, replaced=reads), point)
        return e.apply(Op.SELECT, e.negative(past), value, e.const(0, value.dtype))

    def _fill(self, tile: Tile, step: Index) -> None:
        """The block computes a tile, with neighbouring threads on neighbouring inputs."""
        emitter, shape = self.emitter, tile.tiles.shape
        width, threads = SWIZZLE_UNIT // shape.dtype.bytes, self.thread.bounds[1] + 1
        in_line, across = shape.depth // width, self._lies_along_outer()
        turn = emitter.axis("turn", -(-shape.outer * in_line // threads))
        number = turn.index * threads + self.thread
        with (
            emitter.loop(turn, unroll=2),
            emitter.when(emitter.below(number, shape.outer * in_line)),
        ):
            if across:
                outer, vector = number % shape.outer, number // shape.outer % in_line
            else:
                outer, vector = number // in_line % shape.outer, number % in_line
            depth = vector * width + vector_index(width)
            value = evaluate(emitter, self._element(step, outer, depth)).to(shape.dtype)
            emitter.write(tile.tiles.array, tile.tiles.offset(tile.slot, outer, depth), value)

    def _lies_along_outer(self) -> bool:
        operand = self.staging.operand

        def jumps(axis: Axis) -> int:
            return sum(step is None for step in contiguous_bytes(operand.value, axis).values())

        return jumps(operand.outer) <= jumps(operand.depth) != 0


def commit(rings: Sequence[Ring]) -> None:
    if any(ring.staging.copy is Copy.ASYNC for ring in rings):
        lang.commit_copies()


def await_commits(rings: Sequence[Ring], pending: int) -> None:
    if any(ring.staging.copy is Copy.ASYNC for ring in rings):
        lang.await_copies(pending)

"""An operand's ring of stages in shared memory: asking for tiles, and reading them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.index import Axis, Index, weighted_sum
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.rewrite import rewrite
from fusewright.kernel.ir import SWIZZLE_UNIT
from fusewright.schedule.emitter import Emitter, all_of
from fusewright.schedule.gpu.staging import Copy, Leaf, Staging
from fusewright.schedule.gpu.swizzle import SharedTiles, flipped
from fusewright.schedule.loops import evaluate, evaluate_narrow
from fusewright.schedule.vectors import contiguous_bytes, vector_index

_MOST_HELD = 8  # vectors of the next tile in one thread's registers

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
        self.turns = -(
            -staging.shape.outer
            * staging.shape.depth
            * staging.shape.dtype.bytes
            // (SWIZZLE_UNIT * (thread.bounds[1] + 1))
        )
        self.held: list[lang.Variable] = []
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
            elif leaf.copy is Copy.TENSOR:
                self._copy_slabs(leaf, step)

    def prefetch(self, step: Index) -> None:
        """Where threads copy and registers allow, loads the tile for the next `receive`."""
        operand, shape = self.staging.operand, self.staging.shape
        runs = contiguous_bytes(operand.value, operand.depth).values()
        if self.staging.leaves or self.turns > _MOST_HELD or None in runs:
            return
        width = SWIZZLE_UNIT // shape.dtype.bytes
        self.held = self.held or [
            lang.Variable.unset(shape.dtype, width) for _ in range(self.turns)
        ]
        for number, variable in enumerate(self.held):
            variable.set(evaluate_narrow(self.emitter, self._share(step, number)[-1]))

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
        emitter, shape, box = self.emitter, leaf.shape, leaf.box
        assert box is not None
        sizes = (shape.row, shape.lines, 1)[: len(box.extents)]
        source = emitter.frame.tensor_map(leaf.load.tensor, box.extents, box.strides, sizes)
        for panel in range(shape.panels):
            places = map(e.index_value, self._box_corner(leaf, step, panel))
            to = emitter.index(step % self.stages * shape.size + panel * shape.panel)
            corner = [evaluate(emitter, place) for place in places]
            yield lang.TileTransfer(self.staged[leaf].array, to, source, corner)

    def _copy_slabs(self, leaf: Leaf, step: Index) -> None:
        """Each warp asks for an equal share of the lines of each panel."""
        emitter, shape, box = self.emitter, leaf.shape, leaf.box
        assert box is not None
        warp, source = self.thread // emitter.chip.lanes, emitter.frame.array(leaf.load.tensor)
        rows = shape.lines // (warp.bounds[1] + 1)
        for panel in range(shape.panels):
            along, line, *rest = self._box_corner(leaf, step, panel)
            line += warp * rows
            start = weighted_sum(list(zip((along, line, *rest), box.strides, strict=True)))
            to = step % self.stages * shape.size + panel * shape.panel
            to += warp * rows * (shape.pitch + shape.padding)
            left = (box.extents[1] - line, rows), (box.extents[0] - along, shape.row)
            lines, columns = (
                lang.maximum(lang.minimum(emitter.index(n), most), 0) for n, most in left
            )
            first = lang.Transfer(
                self.staged[leaf].array,
                emitter.index(to),
                source,
                evaluate(emitter, e.index_value(start)),
                shape.row,
            )
            lang.copy_tensor(
                first,
                rows=rows,
                stride=box.strides[1],
                padding=shape.padding,
                inside=(lines, columns),
            )

    def _box_corner(self, leaf: Leaf, step: Index, panel: int) -> list[Index]:
        operand, (outer, depth) = self.staging.operand, self.corner(step)
        point = {**self.point, operand.outer: outer, operand.depth: depth}
        point[operand.outer if leaf.shape.transposed else operand.depth] += panel * leaf.shape.row
        assert leaf.box is not None
        return [index.substitute(point) for index in leaf.box.corner]

    def _copy(self, leaf: Leaf, step: Index) -> None:
        """Threads fill a tile in the order of its memory, so the swizzle is in what they fetch."""
        emitter, shape, threads = self.emitter, leaf.shape, self.thread.bounds[1] + 1
        source, count = emitter.frame.array(leaf.load.tensor), shape.size // leaf.width
        for first in range(0, count, threads):
            offset = (self.thread + first) % count * leaf.width
            line, along = shape.element_at(offset)
            inside = emitter.below(line, shape.lines), emitter.below(along, shape.length)
            line, along = line % shape.lines, along % shape.length * leaf.sharing
            point, past = self._at(step, *flipped(shape.transposed, line, along))
            start = evaluate(emitter, e.index_value(leaf.load.offset.substitute(point)))
            guard = evaluate(emitter, e.substitute(leaf.guard, point)) if leaf.guard else True
            valid = all_of(*inside, guard, emitter.below(past, 0))
            to = emitter.index(step % self.stages * shape.size + offset)
            with emitter.when(emitter.below(self.thread + first, count)):
                lang.copy_async(
                    lang.Transfer(self.staged[leaf].array, to, source, start, leaf.width), valid
                )

    def _element(self, step: Index, outer: Index, depth: Index) -> e.Expr:
        """The operand's arithmetic on its staged loads, and zero past the end of depth."""
        reads: dict[e.Expr, e.Expr] = {}
        for leaf, tiles in self.staged.items():
            across, along = flipped(leaf.shape.transposed, 1, leaf.sharing)
            reads[leaf.load] = Tile(tiles, step % self.stages)(outer // across, depth // along)
        point, past = self._at(step, outer, depth)
        value = e.substitute(rewrite(self.staging.operand.value, replaced=reads), point)
        return e.apply(Op.SELECT, e.negative(past), value, e.const(0, value.dtype))

    def _share(
        self, step: Index, turn: Index | int
    ) -> tuple[lang.Value | bool, Index, Index, e.Expr]:
        """This thread's nth vector of a computed tile: whether it has one, where, and its value.

        Neighbouring threads take neighbouring inputs.
        """
        shape, number = self.staging.shape, self.thread + turn * (self.thread.bounds[1] + 1)
        width = SWIZZLE_UNIT // shape.dtype.bytes
        in_line = shape.depth // width
        if self._lies_along_outer():
            outer, vector = number % shape.outer, number // shape.outer % in_line
        else:
            outer, vector = number // in_line % shape.outer, number % in_line
        depth, exists = (
            vector * width + vector_index(width),
            self.emitter.below(number, shape.outer * in_line),
        )
        return exists, outer, depth, self._element(step, outer, depth)

    def _fill(self, tile: Tile, step: Index) -> None:
        emitter, turn = self.emitter, self.emitter.axis("turn", self.turns)

        def write(number: Index | int, held: lang.Variable | None = None) -> None:
            exists, outer, depth, element = self._share(step, number)
            with emitter.when(exists):
                value = held.get() if held else evaluate_narrow(emitter, element)
                emitter.write(tile.tiles.array, tile.tiles.offset(tile.slot, outer, depth), value)

        for number, variable in enumerate(self.held):
            write(number, variable)
        if not self.held:
            with emitter.loop(turn, unroll=2):
                write(turn.index)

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


def await_slabs(rings: Sequence[Ring], pending: int, under_way: lang.Value | bool) -> None:
    """Leaves so many steps' tensor copies unfinished, if that many more are `under_way`."""
    leaves = (leaf for ring in rings for leaf in ring.staging.leaves if leaf.copy is Copy.TENSOR)
    if count := sum(leaf.shape.panels for leaf in leaves):
        lang.await_tensor_copies(count * pending)
        if under_way is not True:
            with lang.when(under_way is False or ~under_way):
                lang.await_tensor_copies(0)

"""A ring of stages in shared memory, which tiles reach some steps before they are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.core.dtypes import DType
from fusewright.language.control import when
from fusewright.language.copies import Signals, await_copies, commit_copies
from fusewright.language.indices import assume_within, to_index
from fusewright.language.threads import thread
from fusewright.language.tile import access
from fusewright.language.tile.staging import Boxes, find_boxes, staged_layout
from fusewright.language.tile.tensor import Tensor, register_tensor, shared_tensor
from fusewright.language.tile.tiled_copy import CopyAtom, TiledCopy, contiguous_mode, copy, extents
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, literal, spread


class Pipeline:
    """Brings `tiles(step)`, for each step in `range(steps)`, from global to shared memory.

    A step's tiles may be used until `keep` more steps have been waited for, and the next one
    begins. Each tile travels by the best means that the chip and its strides allow, or by `atom`.
    What lies outside its tensor arrives as zeros.
    """

    def __init__(
        self,
        tiles: Callable[[Value], Sequence[Tensor]],
        steps: Value | int,
        *,
        stages: int,
        keep: int = 0,
        atom: CopyAtom | None = None,
    ) -> None:
        if not 0 <= keep < stages:
            raise error(f"a pipeline that keeps {keep:d} steps cannot have {stages} stages")
        self._tiles, self._steps = tiles, steps
        self._last = max(min(to_index(steps).bounds[1], 2**31) - 1, 0)
        fits = self._last < stages
        self._stages = min(stages, self._last + 1)
        self._ahead = self._stages if fits else stages - 1 - keep
        samples = self._sources(assume_within(literal(0, DType.I32), 0, self._last))
        slots = min(keep + 1, self._stages)
        self._rings = [_Ring(tile, atom, self._stages, slots) for tile in samples]
        self.atoms = tuple(ring.atom for ring in self._rings)
        if CopyAtom.TILE in self.atoms:
            self._signals = Signals(f"arrived{len(current().shared)}", self._stages)
            with when(thread() < 1):
                for slot in range(self._stages):
                    self._signals.init(slot)
        for step in range(self._ahead):
            self._request(step)
        self._fetch(0)

    def wait(self, step: Value | int) -> tuple[Tensor, ...]:
        """A step's tiles in shared memory. The whole block waits for each step once, in order."""
        if isinstance(step, int) and not 0 <= step <= self._last:
            raise error(f"this pipeline has no step {step}")
        has_copies = CopyAtom.ASYNC in self.atoms
        # With the wait first, one barrier both publishes this step and frees the stage to refill.
        if has_copies and self._ahead:
            await_copies(self._ahead - 1)
        self._request(step + self._ahead)
        if has_copies and not self._ahead:
            await_copies()
        for ring in self._rings:
            if ring.atom is CopyAtom.VECTOR:
                copy(ring.held, ring.copier.partition(ring.stage(step)))
        self._fetch(step + 1)
        if CopyAtom.TILE in self.atoms:
            self._signals.wait(step % self._stages, step // self._stages)
        return tuple(ring.stage(step) for ring in self._rings)

    def _sources(self, step: Value) -> Sequence[Tensor]:
        tiles = self._tiles(step)
        if not isinstance(tiles, Sequence) or any(
            len(extents(tile)) != 2 or not tile.is_global for tile in tiles
        ):
            raise error("a pipeline's step is a sequence of tiles of two modes in global memory")
        return tiles

    def _exists(self, step: Value | int) -> Value | bool:
        return to_index(step).bounds[0] <= self._last and step < self._steps

    def _travelling(self, step: Value | int, atom: CopyAtom) -> list[tuple[_Ring, Tensor]]:
        """The tiles of a step that exists, which go by one means."""
        if isinstance(step, Value):
            step = assume_within(step.to(DType.I32), max(to_index(step).bounds[0], 0), self._last)
        pairs = zip(self._rings, self._sources(spread(step, DType.I32)), strict=True)
        return [(ring, tile) for ring, tile in pairs if ring.atom is atom]

    def _request(self, step: Value | int) -> None:
        exists = self._exists(step)
        if CopyAtom.TILE in self.atoms and exists is not False:
            with when((thread() < 1) & exists):
                boxes = [
                    box
                    for ring, tile in self._travelling(step, CopyAtom.TILE)
                    for box in ring.boxes.transfers(ring.source, tile, ring.stage(step))
                ]
                self._signals.copy(step % self._stages, boxes)
        if CopyAtom.ASYNC in self.atoms:
            if exists is not False:
                with when(exists):
                    for ring, tile in self._travelling(step, CopyAtom.ASYNC):
                        ring.copier.copy(tile, ring.stage(step))
            commit_copies()

    def _fetch(self, step: Value | int) -> None:
        """Without asynchronous copies, registers hold the next step while this one is used."""
        if CopyAtom.VECTOR in self.atoms and (exists := self._exists(step)) is not False:
            with when(exists):
                for ring, tile in self._travelling(step, CopyAtom.VECTOR):
                    copy(ring.copier.partition(tile), ring.held)


class _Ring:
    """One tile's stages. If it goes through registers, it needs only the `slots` in use."""

    def __init__(self, tile: Tensor, wanted: CopyAtom | None, stages: int, slots: int) -> None:
        shape, fast, boxes = extents(tile), contiguous_mode(tile), find_boxes(tile)
        self.copier = TiledCopy.along(tile, CopyAtom.ASYNC)
        part = self.copier.partition(tile)
        obstacles = {
            CopyAtom.TILE: None if isinstance(boxes, Boxes) else boxes,
            CopyAtom.ASYNC: access.obstacle_to_copies(part.place),
            CopyAtom.VECTOR: None,
        }
        self.atom = wanted or next(atom for atom, why in obstacles.items() if why is None)
        if why := obstacles[self.atom]:
            raise error(f"{tile} cannot travel by {self.atom}: {why}")
        self._slots = slots if self.atom is CopyAtom.VECTOR else stages
        layout = staged_layout(tile.dtype, shape, fast, self._slots)
        self._stages = shared_tensor(tile.dtype, layout, disjoint=True)
        if self.atom is CopyAtom.VECTOR:
            self.held = register_tensor(tile.dtype, part.shape)
        elif self.atom is CopyAtom.TILE and isinstance(boxes, Boxes):
            self.boxes, self.source = boxes, boxes.declare(tile)

    def stage(self, step: Value | int) -> Tensor:
        tile: Tensor = self._stages[:, :, to_index(step) % self._slots]
        return tile

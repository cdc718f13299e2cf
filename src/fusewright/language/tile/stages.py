"""A pipeline's stages: a ring for each of a step's tiles, whoever fills them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.kernel.ir import Cache
from fusewright.language.control import when
from fusewright.language.indices import IndexEmitter, handed_out
from fusewright.language.tile.computed import Computed
from fusewright.language.tile.rings import Ring
from fusewright.language.tile.scheduler import StepRun, TileScheduler
from fusewright.language.tile.staging import StagedTile, Staging
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import CopyAtom, contiguous_mode
from fusewright.language.tracer import MOST_COUNT, current, error
from fusewright.language.values import literal

Described = Tensor | Computed | StagedTile


class TileGroup(NamedTuple):
    """What the tiles that are asked for together have in common."""

    lag: int
    early: bool
    cache: Cache


class Stages:
    """`count` stages, for runs of at most `most` steps."""

    def __init__(
        self,
        tiles: Callable[..., Sequence[Described]],
        scheduler: TileScheduler | None,
        *,
        most: int,
        count: int,
        keep: int,
        atom: CopyAtom | None,
        per_warp: bool,
        cache: Cache,
    ) -> None:
        self._tiles, self._indices = tiles, IndexEmitter.current()
        self.most, self.count, self._buffers = most, count, min(keep + 1, count)
        with current().nested():  # a step that is only looked at, and never run
            step = self._indices.bind("step", literal(0, DType.I32), most)
            samples = self._described(scheduler.any_tile() if scheduler else None, step)
            # Given as a tensor, a tile lies in shared memory as it does in global memory.
            self._turned = [isinstance(t, Tensor) and not contiguous_mode(t) for t in samples]
            self._is_tensor = [not isinstance(each, StagedTile) for each in samples]
            staged = [self._staged(*pair, atom) for pair in zip(samples, self._turned, strict=True)]
        self.rings = [Ring(each, count, per_warp) for each in staged]
        self.atoms = tuple(each.staging.atom for each in staged)
        self.lag = max((each.lag for each in staged), default=0)
        self.groups: dict[TileGroup, list[Ring]] = {}
        for ring, tile in zip(self.rings, staged, strict=True):
            key = TileGroup(tile.lag, bool(tile.early), Cache.STREAM if tile.streams else cache)
            self.groups.setdefault(key, []).append(ring)

    def at(self, run: StepRun, step: Index) -> dict[Ring, StagedTile]:
        """The tiles of a step that exists."""
        if step.bounds[1] >= self.most or step.bounds[0] < 0:
            low = min(max(step.bounds[0], 0), self.most - 1)
            above = self._indices.index(step - low)
            step = self._indices.bind("step", above, self.most - low) + low
        tiles = zip(self.rings, self._described(run.tile, step), self._turned, strict=True)
        return {r: self._staged(tile, turned, r.sample.staging) for r, tile, turned in tiles}

    def receive(self, run: StepRun, now: Index) -> tuple[Any, ...]:
        """A step's tiles, once their copies have arrived."""
        found: dict[Ring, Any] = {}
        for key, rings in self.groups.items():
            if not run.is_past(own := now - key.lag):
                is_computed = not all(ring.sample.staging.is_direct or ring.held for ring in rings)
                tiles = self.at(run, own) if is_computed else {ring: ring.sample for ring in rings}
                found |= {ring: ring.receive(tiles[ring], own + run.turns) for ring in rings}
        self.hold(run, now + 1)
        for ring, is_tensor, turned in zip(self.rings, self._is_tensor, self._turned, strict=True):
            if is_tensor:
                tensor = ring.tensor(now + run.turns)
                found[ring] = tensor.T if turned else tensor
        return tuple(map(found.get, self.rings))

    def hold(self, run: StepRun, step: Index) -> None:
        """Without asynchronous copies, registers hold the next step while this one is used."""
        for key, rings in self.groups.items():
            if any(ring.held for ring in rings) and not run.is_past(own := step - key.lag):
                with when(self._indices.below(own, run.stop)):
                    tiles = self.at(run, own)
                    for ring in rings:
                        ring.hold(tiles[ring], own + run.turns)

    def _described(self, tile: Index | None, step: Index) -> Sequence[Described]:
        tiles = self._tiles(*(handed_out(each) for each in (tile, step) if each is not None))
        if not isinstance(tiles, Sequence) or not all(isinstance(t, Described) for t in tiles):
            raise error("a pipeline's step is a sequence of tiles of two modes in global memory")
        return tiles

    def _staged(self, tile: Described, turned: bool, how: Staging | CopyAtom | None) -> StagedTile:
        if isinstance(tile, StagedTile):
            return tile
        if isinstance(tile, Tensor):
            tile = Computed(tile.dtype, None, tile.T if turned else tile)
        chip, extents = current().chip, (tile.outer.size, tile.depth.size)
        if isinstance(how, Staging):
            staging = how.of(tile)
        else:
            # Where a warp's copies must be in order, registers take less shared memory.
            atom = how or (CopyAtom.VECTOR if chip.async_copy_in_order else None)
            staging = Staging(tile, extents, chip, atom, transposes=False, dense=True)
        return staging.at({}, 0, 0, buffers=self._buffers, held=MOST_COUNT)

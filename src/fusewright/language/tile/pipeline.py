"""A ring of stages in shared memory, which tiles reach some steps before they are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.core.index import Index
from fusewright.kernel.ir import Cache
from fusewright.language.control import when
from fusewright.language.copies import Signals, await_copies, await_tensor_copies, commit_copies
from fusewright.language.indices import IndexEmitter, handed_out, to_index
from fusewright.language.tile.computed import Computed
from fusewright.language.tile.rings import Ring
from fusewright.language.tile.staging import StagedTile, Staging
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import CopyAtom, contiguous_mode
from fusewright.language.tracer import MOST_COUNT, current, error
from fusewright.language.values import Value, literal

Step = Value | Index | int
Described = Tensor | Computed | StagedTile


class Pipeline:
    """Brings `tiles(step)`, for each step in `range(steps)`, from global to shared memory.

    A step's tiles may be used until `keep` more steps have been waited for, and the next one
    begins. Each tile travels by the best means that the chip and its strides allow, or by `atom`.
    What lies outside its tensor arrives as zeros.

    `start` and `release` are the producer's side, which starts copies, and `wait` is the
    consumer's. The pipeline calls the first two itself, unless it is told not to.
    """

    def __init__(
        self,
        tiles: Callable[[Value], Sequence[Described]],
        steps: Step,
        *,
        stages: int,
        keep: int = 0,
        atom: CopyAtom | None = None,
        starts: bool = True,
        refills: bool = True,
        per_warp: bool = False,
        cache: Cache = Cache.DEFAULT,
    ) -> None:
        if not 0 <= keep < stages:
            raise error(f"a pipeline that keeps {keep:d} steps cannot have {stages} stages")
        trace, self._indices = current(), IndexEmitter.current()
        self._tiles, self._steps = tiles, to_index(steps)
        self._refills, self._cache = refills, cache
        self._most = max(min(self._steps.bounds[1], MOST_COUNT), 1)
        self._stages = min(stages, self._most)
        self._buffers = min(keep + 1, self._stages)
        with trace.nested():  # a step that is only looked at, and never run
            samples = self._described(self._indices.bind("step", literal(0, DType.I32), self._most))
            # Given as a tensor, a tile lies in shared memory as it does in global memory.
            self._turned = [isinstance(t, Tensor) and not contiguous_mode(t) for t in samples]
            self._is_tensor = [not isinstance(each, StagedTile) for each in samples]
            staged = [self._staged(*pair, atom) for pair in zip(samples, self._turned, strict=True)]
        self._rings = [Ring(each, self._stages, per_warp) for each in staged]
        self.atoms = tuple(each.staging.atom for each in staged)
        self._lag = max((each.lag for each in staged), default=0)
        fits = self._most <= stages
        self._ahead = self._most + self._lag if fits else stages - keep - refills

        # Tiles that are asked for together share their mbarriers.
        self._groups: dict[tuple[int, int], list[Ring]] = {}
        for ring in self._rings:
            self._groups.setdefault((ring.sample.lag, ring.sample.early), []).append(ring)
        self._signals = {
            key: Signals(f"arrived{len(trace.shared)}", rings[0].slots, per_warp=per_warp)
            for key, rings in self._groups.items()
            if any(ring.uses_tma for ring in rings)
        }
        self._asker = self._indices.thread % (trace.chip.lanes if per_warp else trace.threads)
        if self._signals:
            with when(self._indices.below(self._asker, 1)):
                for signals in self._signals.values():
                    for stage in map(Index.of, range(self._stages)):
                        signals.init(self._indices.index(self._rings[0].slot(stage)))
        if starts:
            self.start()

    def start(
        self, first: Step = 0, stop: Step | None = None, *, pause: Callable[[], None] | None = None
    ) -> None:
        """Starts the first copies of a run of steps, which follows on from any run before.

        `pause` is called once the early tiles are on their way.
        """
        self._first, self._stop = to_index(first), self._steps if stop is None else to_index(stop)
        steps = [self._first + number for number in range(self._ahead)]
        for step in steps:
            self._request(step, early=True)
        if pause:
            pause()
        for step in steps:
            self._request(step, early=False)
            self._commit()
        self._hold(self._first)

    def release(self, step: Step) -> None:
        """Refills the stage of the step `keep` before this one, which the block is done with."""
        self._request(to_index(step) + self._ahead)
        self._commit()

    def wait(self, step: Step) -> tuple[Any, ...]:
        """A step's tiles in shared memory. The whole block waits for each step once, in order."""
        if isinstance(step, int) and not 0 <= step < self._most + self._lag:
            raise error(f"this pipeline has no step {step}")
        now, index = to_index(step), self._indices.index
        # With the wait first, one barrier both publishes this step and frees the stage to refill.
        if self._ahead:
            self._await(now, self._ahead - 1)
        if self._refills:
            self.release(now)
        if not self._ahead:
            self._await(now, 0)
        present = {key: now - key[0] for key in self._groups if not self._is_past(now - key[0])}
        for key, own in present.items():
            if key in self._signals:
                self._signals[key].wait(index(self._rings[0].slot(own)), index(own // self._stages))
        found: dict[Ring, Any] = {}
        for key, own in present.items():
            rings = self._groups[key]
            is_computed = not all(ring.sample.staging.is_direct or ring.held for ring in rings)
            tiles = self._at(own) if is_computed else {ring: ring.sample for ring in rings}
            found |= {ring: ring.receive(tiles[ring], own) for ring in rings}
        self._hold(now + 1)
        for ring, is_tensor, turned in zip(self._rings, self._is_tensor, self._turned, strict=True):
            if is_tensor:
                found[ring] = ring.tensor(now).T if turned else ring.tensor(now)
        return tuple(map(found.get, self._rings))

    def _described(self, step: Index) -> Sequence[Described]:
        tiles = self._tiles(handed_out(step))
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

    def _at(self, step: Index) -> dict[Ring, StagedTile]:
        """The tiles of a step that exists."""
        if step.bounds[1] >= self._most or step.bounds[0] < 0:
            low = min(max(step.bounds[0], 0), self._most - 1)
            above = self._indices.index(step - low)
            step = self._indices.bind("step", above, self._most - low) + low
        tiles = zip(self._rings, self._described(step), self._turned, strict=True)
        return {r: self._staged(tile, turned, r.sample.staging) for r, tile, turned in tiles}

    def _is_past(self, step: Index) -> bool:
        """Whether a step is sure to lie outside the run."""
        return (step - self._first).bounds[1] < 0 or (step - self._stop).bounds[0] >= 0

    def _request(self, step: Index, *, early: bool | None = None) -> None:
        for lag in range(self._lag + 1):
            own = step - lag
            groups = {
                key: rings
                for key, rings in self._groups.items()
                if key[0] == lag and early in (None, key[1])
                if any(ring.sample.staging.leaves for ring in rings)
            }
            if not groups or self._is_past(own):
                continue
            with when(self._indices.below(own, self._stop)):
                tiles = self._at(own)
                if by_tma := [key for key in groups if key in self._signals]:
                    with when(self._indices.below(self._asker, 1)):
                        slot = self._indices.index(self._rings[0].slot(own))
                        for key in by_tma:
                            parts = [t for r in groups[key] for t in r.transfers(tiles[r], own)]
                            self._signals[key].copy(slot, parts, self._cache)
                for ring in (ring for rings in groups.values() for ring in rings):
                    ring.copy(tiles[ring], own)

    def _commit(self) -> None:
        if CopyAtom.ASYNC in self.atoms:
            commit_copies()

    def _await(self, step: Index, pending: int) -> None:
        """Waits for the copies that threads and warps make, but for so many later steps'."""
        if CopyAtom.ASYNC in self.atoms:
            await_copies(pending)
        if count := sum(ring.tensor_copies for ring in self._rings):
            # These are counted one by one, so near the end there are fewer to leave pending.
            await_tensor_copies(count * pending)
            under_way = not self._lag and self._indices.below(step + pending, self._stop)
            if under_way is not True:
                with when(under_way is False or ~under_way):
                    await_tensor_copies(0)

    def _hold(self, step: Index) -> None:
        """Without asynchronous copies, registers hold the next step while this one is used."""
        for (lag, _), rings in self._groups.items():
            if any(ring.held for ring in rings) and not self._is_past(own := step - lag):
                with when(self._indices.below(own, self._stop)):
                    tiles = self._at(own)
                    for ring in rings:
                        ring.hold(tiles[ring], own)

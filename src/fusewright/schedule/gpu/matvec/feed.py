"""Brings each warp its pieces of weights: by TMA where the chip has it, else in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from fusewright import language as lang
from fusewright.core.index import Axis, Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.packing import Lines, PackedStream

Part = tuple[PackedStream | Lines, int]  # a stream, and one of the block's tiles
Starts = dict[Part, tuple[Mapping[Axis, Index], Index, Index]]  # a point, and a corner


class Feed:
    """Each warp has a pipeline of its own, so warps never wait for each other."""

    def __init__(
        self,
        emitter: Emitter,
        parts: Sequence[Part],
        starts: Callable[[Index], Starts],
        steps: int,
        stages: int,
        chunks: int,
    ) -> None:
        self.emitter, self._parts, self.pipeline = emitter, parts, None
        if not (emitter.chip.bulk_copy and parts):
            return
        stagings = [stream.staging(chunks, emitter.chip) for stream, _ in parts]

        def tiles(step: lang.Value) -> list[lang.StagedTile]:
            found = starts(emitter.index_of(step))
            return [staging.at(*found[part]) for part, staging in zip(parts, stagings, strict=True)]

        self.pipeline = lang.Pipeline(
            tiles,
            steps,
            stages=stages,
            starts=False,
            refills=False,
            per_warp=True,
            cache=lang.Cache.STREAM,
        )

    def receive(self, step: Index, starts: Starts) -> None:
        """Makes a step's piece the one that `read` reads."""
        self._starts = starts
        if self.pipeline:
            self._tiles = dict(zip(self._parts, self.pipeline.wait(step), strict=True))

    def read(self, part: Part, offset: Index, count: int = 1, row: Index | int = 0) -> lang.Value:
        key, known, stream = (self, part, row, offset, count), self.emitter.known, part[0]
        if key not in known and self.pipeline:
            known[key] = self._tiles[part].read(Index.of(row), offset, count)
        elif key not in known:
            assert isinstance(stream, PackedStream)
            start = self._starts[part][0][stream.chunk] * stream.per_chunk + offset
            array = self.emitter.frame.array(stream.packed)
            cache = lang.Cache.STREAM if count > 1 else lang.Cache.DEFAULT
            known[key] = self.emitter.load(array, start, count, cache=cache)
        value: lang.Value = known[key]
        return value

"""Brings each warp its pieces of packed weights: by bulk copy where the chip can, else in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright import lang
from fusewright.index import Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.matvec.packing import Stream

Part = tuple[Stream, int]  # a stream, and one of the block's tiles
Starts = Mapping[Part, Index]  # where a piece of each part begins in its packed constant


class DirectFeed:
    """Reads global memory when a value is needed."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter

    def request(self, step: Index, starts: Starts) -> None:
        """Announces that the warp will read this piece at `step`."""

    def receive(self, step: Index, starts: Starts) -> None:
        """Makes a requested piece the one that `read` reads."""
        self.starts = starts

    def read(self, part: Part, offset: Index, count: int = 1) -> lang.Value:
        key = self, part, self.starts[part] + offset, count
        if key not in self.emitter.known:
            self.emitter.known[key] = self._load(part, offset, count)
        value: lang.Value = self.emitter.known[key]
        return value

    def _load(self, part: Part, offset: Index, count: int) -> lang.Value:
        array = self.emitter.frame.array(part[0].packed)
        cache = lang.Cache.STREAM if count > 1 else lang.Cache.DEFAULT
        return self.emitter.load(array, self.starts[part] + offset, count, cache=cache)


class BulkFeed(DirectFeed):
    """Each warp has its own ring of stages in shared memory, so warps never wait for each other."""

    def __init__(
        self, emitter: Emitter, parts: Sequence[Part], warp: Index, stages: int, chunks: int
    ) -> None:
        super().__init__(emitter)
        self.warp, self.stages, self.chunks = warp, stages, chunks
        slots = (warp.bounds[1] + 1) * stages
        self.rings = {
            part: lang.shared(
                f"ring{number}", part[0].packed.dtype, slots * self._count(part), per_warp=True
            )
            for number, part in enumerate(parts)
        }
        self.signals = lang.Signals("arrived", slots, per_warp=True)
        with emitter.when(lang.lane().eq(0)):
            for stage in range(stages):
                self.signals.init(emitter.index(warp * stages + stage))

    def request(self, step: Index, starts: Starts) -> None:
        emitter, slot = self.emitter, self._slot(step)
        sources = {part: emitter.index(start) for part, start in starts.items()}
        with emitter.when(lang.lane().eq(0)):
            transfers = [
                lang.Transfer(
                    self.rings[part],
                    emitter.index(slot * self._count(part)),
                    emitter.frame.array(part[0].packed),
                    source,
                    self._count(part),
                )
                for part, source in sources.items()
            ]
            self.signals.copy(emitter.index(slot), transfers, lang.Cache.STREAM)

    def receive(self, step: Index, starts: Starts) -> None:
        self.starts, self.slot = starts, self._slot(step)
        self.signals.wait(self.emitter.index(self.slot), self.emitter.index(step // self.stages))

    def _load(self, part: Part, offset: Index, count: int) -> lang.Value:
        return self.emitter.load(self.rings[part], self.slot * self._count(part) + offset, count)

    def _slot(self, step: Index) -> Index:
        return self.warp * self.stages + step % self.stages

    def _count(self, part: Part) -> int:
        return self.chunks * part[0].per_chunk

"""Brings each warp its pieces of packed weights: by bulk copy where the chip can, else in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fusewright import language as lang
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.matvec.packing import Lines, PackedStream
from fusewright.schedule.gpu.matvec.tiling import TILE_ROWS

Part = tuple[PackedStream | Lines, int]  # a stream, and one of the block's tiles
Starts = Mapping[Part, tuple[Index, ...]]  # where a piece begins: an offset, or a box's corner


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
        key = self, part, offset, count
        if key not in self.emitter.known:
            self.emitter.known[key] = self._load(part, offset, count)
        value: lang.Value = self.emitter.known[key]
        return value

    def _load(self, part: Part, offset: Index, count: int) -> lang.Value:
        assert isinstance(part[0], PackedStream)
        array = self.emitter.frame.array(part[0].packed)
        cache = lang.Cache.STREAM if count > 1 else lang.Cache.DEFAULT
        return self.emitter.load(array, self.starts[part][0] + offset, count, cache=cache)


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
                f"ring{number}",
                part[0].dtype,
                slots * self._count(part),
                per_warp=True,
                swizzled=isinstance(part[0], Lines),
            )
            for number, part in enumerate(parts)
        }
        self.signals = lang.Signals("arrived", slots, per_warp=True)
        with emitter.when(lang.lane().eq(0)):
            for stage in range(stages):
                self.signals.init(emitter.index(warp * stages + stage))

    def request(self, step: Index, starts: Starts) -> None:
        emitter, slot = self.emitter, self._slot(step)
        with emitter.when(lang.lane().eq(0)):
            transfers = [
                t for part, start in starts.items() for t in self._transfers(part, slot, start)
            ]
            self.signals.copy(emitter.index(slot), transfers, lang.Cache.STREAM)

    def _transfers(
        self, part: Part, slot: Index, start: tuple[Index, ...]
    ) -> Iterator[lang.Transfer | lang.TileTransfer]:
        emitter, (stream, _), ring, count = self.emitter, part, self.rings[part], self._count(part)
        if isinstance(stream, PackedStream):
            to, source = emitter.index(slot * count), emitter.frame.array(stream.packed)
            yield lang.Transfer(ring, to, source, emitter.index(start[0]), count)
            return
        shape, box = stream.shape(self.chunks), stream.box
        sizes = (shape.row, TILE_ROWS, 1)[: len(start)]
        boxes = emitter.frame.tensor_map(stream.tensor, box.extents, box.strides, sizes)
        for panel in range(shape.panels):
            corner = [emitter.index(each) for each in (start[0] + panel * shape.row, *start[1:])]
            yield lang.TileTransfer(
                ring, emitter.index(slot * count + panel * shape.panel), boxes, corner
            )

    def receive(self, step: Index, starts: Starts) -> None:
        self.starts, self.slot = starts, self._slot(step)
        self.signals.wait(self.emitter.index(self.slot), self.emitter.index(step // self.stages))

    def _load(self, part: Part, offset: Index, count: int) -> lang.Value:
        return self.emitter.load(self.rings[part], self.slot * self._count(part) + offset, count)

    def _slot(self, step: Index) -> Index:
        return self.warp * self.stages + step % self.stages

    def _count(self, part: Part) -> int:
        return self.chunks * part[0].per_chunk

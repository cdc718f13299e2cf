"""The order in which blocks take tiles."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import greatest, is_dynamic
from fusewright.core.index import Index
from fusewright.schedule.emitter import Emitter


def by_chiplet(emitter: Emitter, blocks: int, chiplets: int) -> Index:
    """This block's number, renumbered so that each chiplet has a run of neighbouring work.

    Blocks are dealt to chiplets in turn, and each chiplet has a cache of its own.
    """
    number = lang.block()
    if 1 < chiplets < greatest(blocks):
        share, spare = (emitter.index(Index.of(n)).to(DType.I32) for n in divmod(blocks, chiplets))
        chiplet = number % chiplets
        number = chiplet * share + lang.minimum(chiplet, spare) + number // chiplets
    return emitter.bind("block", number, blocks)


@dataclass(frozen=True)
class TileOrder:
    """Sweeps the columns with `group` rows at a time, so that a wave shares operands in cache.

    It is a bijection for any grid: the last group is as tall as what is left.
    """

    group: int
    chiplets: int = 1

    def locate(
        self, emitter: Emitter, number: Index, rows: int, columns: int
    ) -> tuple[Index, Index]:
        """The row and the column of the nth tile."""
        if is_dynamic(rows):
            first = number // (self.group * columns) * self.group
            height = emitter.least(rows - first, self.group)
            within = emitter.index(number % (self.group * columns)).to(DType.I32)
            down, across = within % height, within // height
            row = emitter.index(first).to(DType.I32) + down
            return emitter.bind("row", row, rows), emitter.bind("column", across, columns)
        group = min(self.group, rows)
        whole, left = rows // group * group, rows % group
        place = number // (group * columns) * group + number % group, number // group % columns
        if not left:
            return place
        rest = number - whole * columns
        last = rest % left + whole, rest // left % columns
        early = emitter.index(rest) < 0
        row, column = (
            lang.select(early, *(emitter.index(each).to(DType.I32) for each in (a, b)))
            for a, b in zip(place, last, strict=True)
        )
        return emitter.bind("row", row, rows), emitter.bind("column", column, columns)

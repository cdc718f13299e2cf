"""The selection schedule: a block for each row of a long top-k."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.extents import greatest, likely
from fusewright.core.index import Index
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.ranking import Candidate, Ranker
from fusewright.schedule.generic.sifting import HELD, Sifter, slots_for
from fusewright.schedule.generic.team import Team
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import floor_power_of_two
from fusewright.target.chip import Chip

_FEW_PASSES, _SHORT_ROW = 2, 1024
_SLOT_BYTES = 14  # a key of 64 bits, a position, and their padding
_MOST_THREADS = 512


def _pick(value: e.Expr) -> e.Pick | None:
    """The winner whose position the value is, with no arithmetic on it."""
    for pick in (child for child in value.children if isinstance(child, e.Pick)):
        if value is e.index_value(e.lookup(pick, pick.ranking.axis.size)):
            return pick
    return None


@dataclass(frozen=True)
class Selection:
    threads: int
    slots: int = 0  # for sifting. With none, it makes a pass for each winner

    @staticmethod
    def choose(nest: Nest, chip: Chip) -> Selection | None:
        pick = _pick(nest.value)
        if pick is None:
            return None
        count, length = pick.ranking.count, pick.ranking.axis.size
        slots = slots_for(count, length)
        is_long = count > SHORT_LOOP or (count > _FEW_PASSES and likely(length) > _SHORT_ROW)
        if chip.lanes > 1 and is_long and slots * _SLOT_BYTES < chip.shared_bytes:
            is_busy = likely(nest.size) // count > chip.processors
            share = HELD if is_busy and slots < greatest(length) else 8
            threads = floor_power_of_two(max(2 * likely(length) - 1, slots) // share)
            return Selection(min(max(threads, chip.lanes), _MOST_THREADS), slots)
        if count <= SHORT_LOOP:
            return None
        return Selection(min(max(floor_power_of_two(length // 4), chip.lanes), chip.max_threads))

    def blocks(self, nest: Nest) -> int:
        return nest.size // nest.axes[-1].size

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        # An early start would crowd the next ranking's blocks onto the first SMs that come free.
        emitter.frame.wait(release=likely(self.blocks(nest)) <= emitter.chip.processors)
        rows = nest.axes[:-1]
        point = point_at(emitter.bind("block", lang.block(), size_of(rows)), rows)
        team = Team.of(emitter.thread, self.threads)
        pick = _pick(e.substitute(nest.value, point))
        assert pick is not None
        hoist(emitter, [pick.ranking.body], team)
        ranker = Ranker(emitter, pick.ranking, team, evaluate)

        def store(place: Index, position: lang.Value) -> None:
            found = emitter.bind("winner", position, ranker.ranking.axis.size)
            at = position_of(nest.axes).substitute(point | {nest.axes[-1]: place})
            emitter.store(at, e.index_value(found))

        if self.slots:
            count = pick.ranking.count
            Sifter(ranker, self.slots).run(lambda n, at: store(emitter.bind("place", n, count), at))
            return
        start = ranker.extreme(best=True)
        key, position = lang.Variable(start.key), lang.Variable(start.position)
        with emitter.loop(nest.axes[-1]):
            winner = ranker.best_after(Candidate(key.get(), position.get()))
            key.set(winner.key)
            position.set(winner.position)
            with emitter.when(emitter.below(team.rank, 1)):
                store(nest.axes[-1].index, winner.position)

"""The selection schedule: a block for each row of a long top-k, which stores winners as it goes."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright import language as lang
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import SHORT_LOOP
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.ranking import Candidate, Ranker
from fusewright.schedule.generic.team import Team
from fusewright.schedule.loops import evaluate, hoist
from fusewright.schedule.vectors import floor_power_of_two
from fusewright.target.chip import Chip


def _pick(value: e.Expr) -> e.Pick | None:
    """The winner whose position the value is, with no arithmetic on it."""
    for pick in (child for child in value.children if isinstance(child, e.Pick)):
        if value is e.index_value(e.lookup(pick, pick.ranking.axis.size)):
            return pick
    return None


@dataclass(frozen=True)
class Selection:
    threads: int

    @staticmethod
    def choose(nest: Nest, chip: Chip) -> Selection | None:
        pick = _pick(nest.value)
        if pick is None or pick.ranking.count <= SHORT_LOOP:
            return None
        threads = floor_power_of_two(pick.ranking.axis.size // 4)
        return Selection(min(max(threads, chip.lanes), chip.max_threads))

    def blocks(self, nest: Nest) -> int:
        return nest.size // nest.axes[-1].size

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        emitter.frame.wait()
        rows = nest.axes[:-1]
        point = point_at(emitter.bind("block", lang.block(), size_of(rows)), rows)
        team = Team.of(emitter.thread, self.threads)
        pick = _pick(e.substitute(nest.value, point))
        assert pick is not None
        hoist(emitter, [pick.ranking.body], team)
        ranker = Ranker(emitter, pick.ranking, team, evaluate)
        start = ranker.extreme(best=True)
        key, position = lang.Variable(start.key), lang.Variable(start.position)
        with emitter.loop(nest.axes[-1]):
            winner = ranker.best_after(Candidate(key.get(), position.get()))
            key.set(winner.key)
            position.set(winner.position)
            with emitter.when(emitter.below(team.rank, 1)):
                found = emitter.bind("winner", winner.position, pick.ranking.axis.size)
                emitter.store(position_of(nest.axes).substitute(point), e.index_value(found))

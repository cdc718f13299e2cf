"""Attention's operands as tiles, and the two ways in which those reach shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.fusion.expr import Expr
from fusewright.kernel.atom import MmaAtom
from fusewright.schedule.gpu.atoms import Atom, as_operand, transposes
from fusewright.schedule.gpu.epilogue import TileStore
from fusewright.schedule.gpu.operands import Operand
from fusewright.schedule.gpu.score_parts import ScoreParts
from fusewright.target.chip import Chip, Family

GROUP = 4  # warps of a warpgroup
_PRODUCERS = 4  # warps: one for each pipeline


def readers(atom: Atom, chip: Chip) -> tuple[Atom, Atom]:
    """The atom as it makes scores, and as it takes their weights."""
    if chip.family is Family.AMD and isinstance(atom, MmaAtom):
        return lang.in_vectors(atom), lang.fed_by_results(atom)
    return atom, atom


class Stagings(NamedTuple):
    queries: Sequence[lang.Staging]  # of each dot
    keys: Sequence[lang.Staging]
    values: lang.Staging
    masks: Sequence[lang.Staging]  # dense loads in the scores

    @staticmethod
    def of(
        parts: ScoreParts, atom: Atom, chip: Chip, shape: tuple[int, int, int], loads_queries: bool
    ) -> Stagings:
        found, dtype, (rows, keys, columns) = parts.attention, atom.warp.operand, shape
        flips, (scorer, weigher) = transposes(atom, chip), readers(atom, chip)

        def staging(value: Expr, outer: Axis, along: Axis, lines: int, length: int) -> lang.Staging:
            operand = Operand(as_operand(value, dtype), outer, along)
            copy = lang.CopyAtom.VECTOR if loads_queries and outer is found.row else None
            reader = (weigher if along is found.key else scorer).warp
            return lang.Staging(
                operand, (lines, length), chip, copy, transposes=flips, reader=reader
            )

        def whole_rows(length: int, dtype: DType) -> int:
            row = lang.Staging.ROW_BYTES // dtype.bytes
            return lang.cdiv(length, row) * row

        dots = [(k, whole_rows(k.size, dtype), dot) for k, dot in found.dots]
        masks = (
            lang.Staging(
                Operand(load, found.row, found.key),
                (rows, whole_rows(keys, load.dtype)),
                chip,
            )
            for load in parts.dense
        )
        return Stagings(
            [staging(dot.left, found.row, k, rows, length) for k, length, dot in dots],
            [staging(dot.right, found.key, k, keys, length) for k, length, dot in dots],
            staging(found.values, found.column, found.key, columns, keys),
            [each for each in masks if each.is_direct],
        )

    @property
    def of_a_step(self) -> list[lang.Staging]:
        return [*self.keys, *self.masks, self.values]

    @property
    def every(self) -> list[lang.Staging]:
        return [*self.queries, *self.of_a_step]

    def queries_at(self, results: TileStore, **how: int) -> list[lang.StagedTile]:
        return [each.at(results.point, results.corner[0], 0, **how) for each in self.queries]

    def keys_at(self, results: TileStore, key: Index, **how: int) -> list[lang.StagedTile]:
        return [each.at(results.point, key, 0, **how) for each in self.keys]

    def masks_at(self, results: TileStore, key: Index) -> list[lang.StagedTile]:
        return [each.at(results.point, results.corner[0], key) for each in self.masks]

    def values_at(self, results: TileStore, key: Index, **how: int) -> list[lang.StagedTile]:
        return [self.values.at(results.point, 0, key, **how)]


class SelfFeed:
    """The warps that multiply copy too. A step's keys come with the values of the step before, so
    that one barrier frees both."""

    def __init__(
        self,
        stagings: Stagings,
        results: TileStore,
        first_key: Callable[[lang.Value], Index],
        steps: int,
        stages: int,
        *,
        held: int,  # the most vectors of a tile that a thread loads a step ahead
        loads_queries: bool,
    ) -> None:
        def tiles(step: lang.Value) -> list[lang.StagedTile]:
            key = first_key(step)
            scored = *stagings.keys_at(results, key, held=held), *stagings.masks_at(results, key)
            return [*scored, *stagings.values_at(results, key, lag=1, held=held)]

        self._dots, self._tiles = len(stagings.keys), tuple[Any, ...]()
        self._queries = lang.Pipeline(
            lambda _: stagings.queries_at(results, buffers=not loads_queries),
            1,
            stages=1,
            starts=False,
        )
        self.steps = lang.Pipeline(tiles, steps, stages=stages, starts=False, refills=False)

    def start(self, count: Index) -> None:
        self._queries.start()
        self.steps.start(0, count)

    def queries(self) -> Sequence[Any]:
        return self._queries.wait(0)

    def keys(self, step: Index, *, is_first: bool) -> Sequence[Any]:
        if not is_first:
            self.steps.release(step - 1)
        self._tiles = self.steps.wait(step)
        return self._tiles[: self._dots]

    def masks(self, step: Index) -> Sequence[Any]:
        return self._tiles[self._dots : -1]

    def values(self, step: Index, *, is_last: bool) -> Any:
        if is_last:
            self.keys(step + 1, is_first=False)
        return self._tiles[-1]

    def release(self, operand: str, step: Index) -> None:
        """The next step's keys do that."""


class ProducerFeed:
    """Each operand has a pipeline and a producer, so that a stage is refilled once it is free."""

    def __init__(
        self,
        stagings: Stagings,
        scheduler: lang.TileScheduler,
        results: Callable[[lang.Value], TileStore],
        first_key: Callable[[lang.Value, lang.Value], Index],
        steps: Callable[[lang.Value], Index],
        stages: tuple[int, int],  # of the queries, and of the others
    ) -> None:
        how: dict[str, Any] = {"scheduler": scheduler, "producers": _PRODUCERS}
        how |= {"starts": False, "refills": False}

        def pipeline(at: Callable[[TileStore, Index], list[lang.StagedTile]]) -> lang.Pipeline:
            return lang.Pipeline(
                lambda tile, step: at(results(tile), first_key(tile, step)),
                steps,
                stages=stages[1],
                **how,
            )

        self.steps = pipeline(stagings.keys_at)
        self._pipelines = {
            "keys": self.steps,
            "queries": lang.Pipeline(
                lambda tile, _: stagings.queries_at(results(tile)), 1, stages=stages[0], **how
            ),
            "values": pipeline(stagings.values_at),
        }
        if stagings.masks:
            self._pipelines["masks"] = pipeline(stagings.masks_at)

    def start(self) -> None:
        self.steps.start(others=list(self._pipelines.values())[1:])

    def queries(self) -> Sequence[Any]:
        return self._pipelines["queries"].wait(0)

    def keys(self, step: Index, *, is_first: bool) -> Sequence[Any]:
        return self.steps.wait(step)

    def masks(self, step: Index) -> Sequence[Any]:
        return self._pipelines["masks"].wait(step) if "masks" in self._pipelines else ()

    def values(self, step: Index, *, is_last: bool) -> Any:
        return self._pipelines["values"].wait(step)[0]

    def release(self, operand: str, step: Index) -> None:
        if operand in self._pipelines:
            self._pipelines[operand].release(step)


Feed = SelfFeed | ProducerFeed

"""The matvec schedule's kernel.

A block makes a few tiles of rows. Each row is cut into pieces, and each warp takes a run of them:
it resolves which matrix it needs, asks for the piece, and multiplies it when it arrives. If the
previous launch has no say in that choice, the weights travel while that launch still runs.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.index import Axis, Index, unflatten
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import Contraction
from fusewright.fusion.held import held
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import point_at, position_of, size_of
from fusewright.fusion.sums import product
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.team import Team
from fusewright.schedule.gpu.matvec.packing import Packing, Weights
from fusewright.schedule.gpu.matvec.reader import Reader, Starts
from fusewright.schedule.gpu.matvec.tiling import TILE_ROWS, Tiling
from fusewright.schedule.loops import evaluate, evaluate_narrow, hoist
from fusewright.schedule.vectors import vector_axis, vector_index

# About what keeps an H100's memory busy with no queue. Each round costs a trip to it.
_ROUND_BYTES, _MOST_ROUNDS = 3 << 20, 4


@dataclass(frozen=True)
class Shares:
    """How the work is dealt out."""

    tiles: int  # for each block
    vectors: int  # for each block; they share the widened weights
    warps: int
    chunks: int  # in a piece
    stages: int  # pieces that a warp has on their way

    def staged_bytes(self, packing: Packing) -> int:
        return self.warps * self.stages * self.chunks * self.tiles * packing.chunk_bytes


@dataclass(frozen=True)
class Matvec:
    shares: Shares
    resident_blocks: int
    contraction: Contraction = field(repr=False)
    packing: Packing = field(repr=False)

    @property
    def tiling(self) -> Tiling:
        return self.packing.tiling

    @property
    def threads(self) -> int:
        return self.shares.warps * self.tiling.lanes

    @property
    def grid(self) -> tuple[int, int, int]:
        vectors = -(-size_of(self.contraction.vectors) // self.shares.vectors)
        return size_of(self.contraction.batch), -(-self.packing.tiles // self.shares.tiles), vectors

    @property
    def steps(self) -> int:
        pieces = self.contraction.slice.size * -(-self.packing.chunks // self.shares.chunks)
        return -(-pieces // self.shares.warps)

    @property
    def prerequisites(self) -> list[e.Source]:
        return self.packing.prerequisites

    def blocks(self, nest: Nest) -> int:
        return math.prod(self.grid)

    def emit(self, nest: Nest, emitter: Emitter) -> None:
        MatvecKernel(self, nest, emitter).emit()


@dataclass(frozen=True)
class _Piece:
    """A row's last piece moves back to keep its size, and skips the chunks that it repeats."""

    slice: Index
    first: Index  # chunk
    skipped: Index
    exists: lang.Value | bool
    starts: Starts


class MatvecKernel:
    def __init__(self, config: Matvec, nest: Nest, emitter: Emitter) -> None:
        contraction, tiling, shares = config.contraction, config.tiling, config.shares
        self.nest, self.contraction, self.tiling = nest, contraction, tiling
        self.packing, self.shares, self.emitter = config.packing, shares, emitter
        self.steps, self.in_slice = config.steps, -(-config.packing.chunks // shares.chunks)
        self.blocks, self.resident_blocks = config.blocks(nest), config.resident_blocks
        self.block = emitter.bind("block", lang.block(), self.blocks)
        batch, tiles, vectors = unflatten(self.block, config.grid)
        self.batch = point_at(batch, contraction.batch)
        self.first_tile, self.first_vector = tiles * shares.tiles, vectors * shares.vectors
        self.warp = emitter.bind("warp", lang.warp(), shares.warps)
        self.lane = emitter.bind("lane", lang.lane(), tiling.lanes)
        self.team = Team(tiling.lanes, self.lane)
        self.sums = tiling.sums(self.lane)
        # A group's float32 sum of integers is exact, and is added up as an integer.
        self.dtype = contraction.terms[0].reduce.dtype.wide
        self.reader = Reader(emitter, self.packing, self.lane)
        counts = len(contraction.terms), shares.tiles, shares.vectors
        self.outputs = list(itertools.product(*map(range, counts)))

    def emit(self) -> None:
        emitter, shares, steps = self.emitter, self.shares, self.steps
        pieces: dict[Index, _Piece] = {}  # of the first steps
        self.pipeline = pipeline = self._pipeline(steps, pieces)
        choices = [e.substitute(each, self.batch) for each in self.packing.choices]
        # The next launch's weights must not overtake these, so it starts after the last request.
        refills = steps - shares.stages
        if not all(map(emitter.frame.may_read, self.packing.prerequisites)):
            emitter.frame.wait(release=not refills)
        hoist(emitter, choices, self.team)
        pieces |= {step: self._piece(step) for step in map(Index.of, range(shares.stages))}
        first = pieces[Index.of(0)]
        if pipeline:
            pipeline.start()

        epilogue = MatvecEpilogue(self)
        slice_ = None if self.in_slice % steps else first.slice  # if all of its pieces are in one
        for _ in range(2):  # what can be read before the wait, and then the rest
            uniform = (loop for loop in self.nest.loops if loop.free <= self.batch.keys())
            hoist(emitter, [*choices, *(e.substitute(x, self.batch) for x in uniform)], self.team)
            hoist(emitter, self._operands(slice_), self.team)
            hoist(emitter, list(epilogue.values.values()))
            emitter.frame.wait(release=not refills)

        zero = lang.literal(0, self.dtype)
        totals = {key: [lang.Variable(zero) for _ in self.sums] for key in self.outputs}
        step = emitter.axis("step", steps)
        is_plain = all(isinstance(term.vector, e.Element) for term in self.contraction.terms)
        # The next piece's share of the vector travels while this one is multiplied.
        fresh = self._fragments(first) if steps > 1 and pipeline and is_plain else {}
        ahead = {key: lang.Variable(each) for key, each in fresh.items()}
        with emitter.loop(step):
            piece = self._piece(step.index) if steps > 1 else first
            fragments = {key: each.get() for key, each in ahead.items()} or self._fragments(piece)
            if ahead:
                for key, each in self._fragments(self._piece(step.index + 1)).items():
                    ahead[key].set(each)
            for key, sums in self._multiply(step.index, piece, fragments).items():
                for total, part in zip(totals[key], sums, strict=True):
                    total.set(lang.select(piece.exists, total.get() + part, total.get()))
            if refills and pipeline:
                pipeline.release(step.index)
                with emitter.when(emitter.index(step.index).eq(refills - 1)):
                    lang.launch_dependents()
        epilogue.emit({key: [each.get() for each in sums] for key, sums in totals.items()})

    def _pipeline(self, steps: int, pieces: dict[Index, _Piece]) -> lang.Pipeline | None:
        """Where there is TMA, each warp has one of its own, so warps never wait for each other."""
        chip, shares = self.emitter.chip, self.shares
        if not (chip.bulk_copy and self.packing.streams):
            return None
        stagings = {each: each.staging(shares.chunks, chip) for each in self.packing.streams}

        def tiles(number: lang.Value) -> list[lang.StagedTile]:
            step = self.emitter.index_of(number)
            starts = (pieces.get(step) or self._piece(step)).starts
            return [stagings[stream].at(*start) for (stream, _), start in starts.items()]

        return lang.Pipeline(
            tiles,
            steps,
            stages=shares.stages,
            starts=False,
            refills=False,
            per_warp=True,
            turns=self._turns(),
            cache=lang.Cache.STREAM,
        )

    def _turns(self) -> lang.Value | int:
        """Every access waits behind those that came before it. So the blocks that start while the
        previous launch runs ask for their weights bit by bit, and do not hold that launch up."""
        emitter, shares = self.emitter, self.shares
        early = min(likely(self.blocks), self.resident_blocks * emitter.chip.processors)
        rounds = min(-(-early * shares.staged_bytes(self.packing) // _ROUND_BYTES), _MOST_ROUNDS)
        if rounds < 2 or not all(map(emitter.frame.may_read, self.packing.prerequisites)):
            return 0
        turns = lang.literal(max(min(rounds // shares.stages, shares.warps), 1), DType.I32)
        return lang.select(emitter.below(self.block, early), turns, 0)

    def point(self, row: Index, vector: Index | int) -> dict[Axis, Index]:
        """The output's axes at one of the block's rows and vectors."""
        rows = point_at(self.first_tile * TILE_ROWS + row, self.contraction.rows)
        vectors = self.contraction.vectors
        at = clamped(self.first_vector + vector, size_of(vectors))
        return self.batch | rows | point_at(at, vectors)

    def _operands(self, slice_: Index | None) -> list[e.Expr]:
        """The factors that the whole warp shares, with columns left open."""
        points = [self.point(Index.of(0), vector) for vector in range(self.shares.vectors)]
        within = {self.contraction.slice: slice_} if slice_ else {}
        shared = (f for term in self.contraction.terms for f in (term.vector, *term.outer))
        uniform = [f for f in shared if f.free.isdisjoint(self.contraction.rows)]
        return [e.substitute(factor, point | within) for factor in uniform for point in points]

    def _piece(self, step: Index) -> _Piece:
        emitter, packing, length = self.emitter, self.packing, self.shares.chunks
        in_slice, slices = self.in_slice, self.contraction.slice.size
        number = self.warp * self.steps + step
        slice_, first = number // in_slice % slices, number % in_slice * length
        skipped = Index.of(0)
        if overhang := in_slice * length - packing.chunks:
            moved = lang.minimum(emitter.index(first), packing.chunks - length)
            skipped = emitter.bind("skipped", emitter.index(first) - moved, overhang + 1)
            first = emitter.bind("first", moved, packing.chunks - length + 1)
        starts: Starts = {}
        point = self.batch | {self.contraction.slice: slice_}
        for stream, tile in itertools.product(packing.streams, range(self.shares.tiles)):
            matrix = stream.matrix.substitute(point)
            which = (self.first_tile + tile) % packing.tiles
            hoist(emitter, [e.index_value(matrix)], self.team)
            if stream.is_packed:
                corner = (matrix * packing.tiles + which) * packing.chunks + first, Index.of(0)
            else:
                corner = which * TILE_ROWS, first * (stream.per_chunk // TILE_ROWS)
            starts[stream, tile] = point, *corner
        return _Piece(slice_, first, skipped, emitter.below(number, in_slice * slices), starts)

    def _fragments(self, piece: _Piece) -> dict[tuple[int, ...], lang.Value]:
        """For each term, vector and unit."""
        groups = self.shares.chunks * self.packing.chunk // self.tiling.group
        return {
            (term, vector, unit): self._fragment(term, vector, piece, unit)
            for unit in range(0, groups, self.tiling.unit)
            for term, tile, vector in self.outputs
            if tile == 0
        }

    def _multiply(
        self, step: Index, piece: _Piece, fragments: dict[tuple[int, ...], lang.Value]
    ) -> dict[tuple[int, ...], list[lang.Value]]:
        """This lane's sums over a piece, for each term, tile and vector."""
        emitter, contraction = self.emitter, self.contraction
        groups = self.shares.chunks * self.packing.chunk // self.tiling.group
        units = range(0, groups, self.tiling.unit)
        steady, by_group = (
            [
                product(
                    [f for f in term.outer if (contraction.column in f.free) == varies], self.dtype
                )
                for term in contraction.terms
            ]
            for varies in (False, True)
        )
        outer: dict[tuple[int, ...], list[e.Expr]] = {
            (term, tile, vector): [
                e.substitute(
                    steady[term],
                    self.point(each.row + tile * TILE_ROWS, vector)
                    | {contraction.slice: piece.slice},
                )
                for each in self.sums
            ]
            for term, tile, vector in self.outputs
        }
        hoist(emitter, [factor for factors in outer.values() for factor in factors])
        vector_scales = {
            (term, vector, unit, number): self._load(
                piece, by_group[term], Index.of(0), (each.group + unit) * self.tiling.group, vector
            )
            for (term, tile, vector), unit in itertools.product(self.outputs, units)
            for number, each in enumerate(self.sums)
            if tile == 0 and by_group[term].free
        }
        tiles = self.pipeline.wait(step) if self.pipeline else ()
        self.reader.receive(piece.starts, tiles, functools.partial(self._load, piece))

        sums = {key: [lang.literal(0, self.dtype)] * len(self.sums) for key in self.outputs}
        for unit, (term, weights), tile in itertools.product(
            units, enumerate(self.packing.terms), range(self.shares.tiles)
        ):
            vectors = [fragments[term, vector, unit] for vector in range(self.shares.vectors)]
            count = min(groups - unit, self.tiling.unit)
            dots = self._unit(weights, tile, unit, count, vectors)
            totals = [self.tiling.group_sums(x) for x in vectors if weights.offsets]
            for number, each in enumerate(self.sums):
                group = each.group + unit
                skipped = piece.skipped * (self.packing.chunk // self.tiling.group)
                counts = lang.all_of(
                    emitter.below(group, groups), emitter.below(skipped, group + 1)
                )
                scale, offset = self.reader.factors(weights, tile, each.row, group % groups)
                for vector, dot in enumerate(dots):
                    old = sums[term, tile, vector][number]
                    own = vector_scales.get((term, vector, unit, number))
                    factor = (scale if own is None else scale * own).to(self.dtype)
                    new = lang.fma(dot[number].to(self.dtype), factor, old)
                    if totals:
                        new = lang.fma(totals[vector][each.value], -offset, new)
                    sums[term, tile, vector][number] = lang.select(counts, new, old)
        return {
            key: [
                part * emitter.value(factor) for part, factor in zip(parts, outer[key], strict=True)
            ]
            for key, parts in sums.items()
        }

    def _fragment(self, term: int, vector: int, piece: _Piece, unit: int) -> lang.Value:
        """This lane's share of a vector for a unit."""
        tiling, value = self.tiling, self.contraction.terms[term].vector
        run = unit * self.tiling.group + vector_index(tiling.vector_run)
        starts = tiling.vector_starts(self.lane)
        loaded = lang.join([self._load(piece, value, Index.of(0), run + n, vector) for n in starts])
        return loaded[self.reader.vector_order(self.packing.terms[term])]

    def _load(
        self, piece: _Piece, value: e.Expr, row: Index, column: Index, vector: int = 0
    ) -> lang.Value:
        """A factor at one or more columns of a piece, with zeros past the last."""
        columns, axis = self.contraction.column, vector_axis(column.free)
        column, width = piece.first * self.packing.chunk + column, axis.size if axis else 1
        point = {self.contraction.slice: piece.slice, columns: column % columns.size}
        value = e.substitute(value, self.point(row, vector) | point)
        narrow = lang.spread(evaluate_narrow(self.emitter, value), value.dtype, width)
        return lang.select(self.emitter.below(column, columns.size), narrow, 0)

    def _unit(
        self, weights: Weights, tile: int, unit: int, groups: int, vectors: list[lang.Value]
    ) -> list[list[lang.Value]]:
        """For each vector, this lane's unscaled sums over one unit."""
        stacked = self.tiling.stacked
        dots: list[list[lang.Value]] = [[] for _ in vectors]
        for number in range(groups // stacked):
            matrix = self.reader.matrix(weights, tile, unit // stacked + number)
            for dot, vector in zip(dots, vectors, strict=True):
                result = self.tiling.multiply(matrix, vector)
                fresh = [result[each.value] for each in self.sums]
                earlier = (self.emitter.below(each.group // stacked, number) for each in self.sums)
                dot[:] = map(lang.select, earlier, dot or fresh, fresh)
        return dots


class MatvecEpilogue:
    """The first warp adds up all warps' sums, a few lanes to a result, and finishes each."""

    def __init__(self, kernel: MatvecKernel) -> None:
        self.kernel, shares = kernel, kernel.shares
        self.results = shares.tiles * shares.vectors * TILE_ROWS
        self.team = Team.of(kernel.lane, kernel.tiling.lanes // self.results)
        tile, self.vector, row = unflatten(
            self.team.number, (shares.tiles, shares.vectors, TILE_ROWS)
        )
        tiling = kernel.tiling
        self.row = tile * TILE_ROWS + tiling.sums(row * (tiling.lanes // TILE_ROWS))[0].row
        self.sums: dict[e.Expr, e.Expr] = {
            term.reduce: held(n, term.reduce.dtype, ())
            for n, term in enumerate(kernel.contraction.terms)
        }
        # Several results may be made from the same sums, as a rotary embedding's pair is.
        nest, value = kernel.nest, rewrite(kernel.nest.value, replaced=self.sums)
        columns = (point_at(Index.of(n), nest.columns) for n in range(size_of(nest.columns)))
        points = [kernel.point(self.row, self.vector) | column for column in columns]
        self.values = {position_of(nest.axes).substitute(p): e.substitute(value, p) for p in points}

    def emit(self, totals: dict[tuple[int, ...], list[lang.Value]]) -> None:
        kernel, team, emitter = self.kernel, self.team, self.kernel.emitter
        lanes, warps = kernel.tiling.lanes, kernel.shares.warps
        size = len(totals) * lanes  # for each warp: [term, tile, vector, lane]
        scratch = lang.shared("sums", kernel.dtype, warps * size)
        places = [
            emitter.index(kernel.warp * size + kernel.lane + n) for n in range(0, size, lanes)
        ]
        scratch.store(
            lang.join(places), lang.join([lang.fold(Op.ADD, lang.join(x)) for x in totals.values()])
        )
        with emitter.when(emitter.below(kernel.warp, 1)):
            width = self.results // TILE_ROWS
            for term, placeholder in enumerate(self.sums.values()):
                start = (kernel.lane + term * lanes) * width
                pieces = [emitter.load(scratch, start + n * size, width) for n in range(warps)]
                total = lang.fold(Op.ADD, lang.join(pieces))
                emitter.known[placeholder] = lang.lane_reduce(Op.ADD, total, team.size)
            for value in self.values.values():
                evaluate(emitter, value)
            with emitter.when(
                emitter.below(team.rank, 1),
                emitter.below(
                    kernel.first_tile * TILE_ROWS + self.row, size_of(kernel.contraction.rows)
                ),
                emitter.below(
                    kernel.first_vector + self.vector, size_of(kernel.contraction.vectors)
                ),
            ):
                for place, value in self.values.items():
                    emitter.store(place, value)

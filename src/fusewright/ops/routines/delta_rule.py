"""The gated delta rule, token by token, in float32.

For each head and token, with q and k of unit length and a state S of [values, keys]:

    S = decay * S;  S += rate * outer(v - S @ k, k);  out = S @ q / sqrt(keys)

The lines of S never meet. So a team of lanes keeps a few in registers through all of a step's
tokens, and its thread block brings those tokens to shared memory, a stage at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.ops.routines.launch import array_of, launch
from fusewright.ops.routines.runs import BlockRun, chained, run_of, slot_start
from fusewright.target.chip import Chip

_EPSILON = 1e-6  # beside a squared length
_THREADS = 128
# Of nine tilings on an H100, these read a prompt soonest.
_SHARE = 16  # of a line's elements, for each lane of a team
_LINES, _CPU_LINES = 2, 8  # of a team
_STAGE, _STAGED_KEYS = 32, 4096  # the most tokens of a stage, and the most elements of their keys


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int  # each serves as many neighbouring value heads
    value_heads: int
    key_width: int
    value_width: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def values(self) -> int:
        return self.value_heads * self.value_width

    @property
    def channels(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.keys + self.values

    @property
    def state(self) -> Shape:
        return self.value_heads, self.value_width, self.key_width


def delta_rule(
    mixed: b.Proxy,
    decays: b.Proxy,
    rates: b.Proxy,
    states: b.Proxy,
    runs: b.Proxy,
    heads: DeltaHeads,
) -> tuple[b.Proxy, b.Proxy]:
    """The [blocks, rows, values] results of [blocks, rows, channels], and the updated states.

    `decays` and `rates` are float32 [blocks, rows, value heads].
    """
    # The gates come first, so that they are made beside whatever leads to `mixed`.
    given, results = [decays, rates, mixed, runs], [(mixed.dtype, (*mixed.shape[:2], heads.values))]
    updated, out = launch(gated_delta_rule, _geometry, given, results, [heads], states=[states])
    return out, updated


class _Tiling:
    def __init__(self, chip: Chip, shape: Shape, heads: DeltaHeads) -> None:
        blocks, rows, _ = shape
        keys, is_gpu = heads.key_width, chip.lanes > 1
        self.width = math.gcd(keys, chip.vector_bytes // 4)  # of a vector along a line
        self.lanes = math.gcd(keys // self.width, _floor(keys // _SHARE), chip.lanes)  # of a team
        self.vectors = keys // (self.width * self.lanes)  # of a line, in each of those
        self.lines = math.gcd(heads.value_width, _LINES if is_gpu else _CPU_LINES)
        needed = lang.cdiv(heads.value_width // self.lines * self.lanes, chip.lanes) * chip.lanes
        self.threads = min(needed, _THREADS) if is_gpu else 1
        self.teams = self.threads // self.lanes
        self.parts = lang.cdiv(heads.value_width, self.teams * self.lines)  # of a head
        self.stage = math.gcd(rows, _floor(_STAGED_KEYS // keys), _STAGE if is_gpu else 1)
        self.group = math.gcd(self.stage, self.lanes)  # tokens whose results a team sums together
        self.chain = chained(blocks, rows)


def _floor(count: int) -> int:
    """To a power of two, of at least 1."""
    return 1 << max(count.bit_length() - 1, 0)


def _geometry(chip: Chip, shape: Shape, heads: DeltaHeads) -> tuple[int, int]:
    t = _Tiling(chip, shape, heads)
    return shape[0] // t.chain * heads.value_heads * t.parts, t.threads


def gated_delta_rule(
    decays: lang.Tensor,
    rates: lang.Tensor,
    mixed: lang.Tensor,
    runs: lang.Tensor,
    states: lang.Tensor,
    out: lang.Tensor,
    heads: lang.Const[DeltaHeads],
) -> None:
    lang.manual_barriers()
    t, rows = _Tiling(lang.chip(), mixed.shape, heads), mixed.shape[1]
    team = _Team(t, heads)
    stage, lines = _Stage(team, mixed, decays, rates), _Lines(team, states)
    first = lang.block() // (heads.value_heads * t.parts) * t.chain
    stage.fetch(first * rows)
    for step in range(t.chain):
        run = run_of(runs, first + step)
        lines.load(run)
        for row in range(0, rows, t.stage):
            token = (first + step) * rows + row
            if has_more := t.chain * rows > t.stage:
                lang.barrier()
            stage.fill(run.length - row)
            lang.barrier()
            if has_more:
                stage.fetch(lang.minimum(token + t.stage, t.chain * rows - t.stage))
            for done in range(0, t.stage, t.group):
                results = lang.spread(0, lang.float32, t.lines)
                if row + done < run.length:
                    shares = [lines.take_in(stage, done + n) for n in lang.unrolled(t.group)]
                    results = team.dealt(shares)
                if team.exists & (team.rank < t.group):
                    at = (token + done + team.rank) * heads.values + team.value
                    array_of(out).store(at, results.to(out.dtype), alignment=t.lines)
        lines.store(run)


class _Team:
    """Its lanes lie far apart, as neighbours that read the same words share a load."""

    def __init__(self, t: _Tiling, heads: DeltaHeads) -> None:
        self.t, self.heads, self._apart = t, heads, lang.chip().lanes // t.lanes
        self.number = lang.warp() * self._apart + lang.lane() % self._apart
        self.rank = lang.lane() // self._apart
        self.head = lang.block() // t.parts % heads.value_heads
        line = (lang.block() % t.parts * t.teams + self.number) * t.lines
        self.exists = line < heads.value_width
        self.value = self.head * heads.value_width + lang.minimum(line, heads.value_width - t.lines)
        # Where this lane's vectors lie in a line, a key or a query.
        self.places = [(self.rank + n * t.lanes) * t.width for n in range(t.vectors)]

    def summed(self, share: lang.Value) -> lang.Value:
        return self.dealt([share])

    def dealt(self, shares: Sequence[lang.Value]) -> lang.Value:
        """Of a power of two of sums over the team, the one that this lane's rank picks."""
        for bit in (1 << n for n in range(self.t.lanes.bit_length() - 1)):
            kept = sent = shares
            if len(shares) > 1:
                is_odd = (self.rank & bit) != 0
                pairs = [*zip(shares[::2], shares[1::2], strict=True)]
                kept = [lang.select(is_odd, odd, even) for even, odd in pairs]
                sent = [lang.select(is_odd, even, odd) for even, odd in pairs]
            got = (lang.shuffle_xor(each, bit * self._apart) for each in sent)
            shares = [own + other for own, other in zip(kept, got, strict=True)]
        return shares[0]


def _dot(left: Sequence[lang.Value], right: Sequence[lang.Value]) -> lang.Value:
    total = left[0] * right[0]
    for x, y in zip(left[1:], right[1:], strict=True):
        total = lang.fma(x, y, total)
    return lang.fold(lang.Op.ADD, total)


class _Stage:
    """Tokens in shared memory, and the next ones on their way in registers."""

    def __init__(
        self, team: _Team, mixed: lang.Tensor, decays: lang.Tensor, rates: lang.Tensor
    ) -> None:
        t, heads = team.t, team.heads
        self._team, self._mixed, self._gates = team, mixed, (decays, rates)
        self._units = lang.shared("units", lang.float32, t.stage * 2 * heads.key_width)
        self._values = lang.shared("values", lang.float32, t.stage * t.teams * t.lines)
        self._factors = lang.shared("factors", lang.float32, t.stage * 2)
        # The tokens whose q, k and gates this team brings, and those whose v this lane does.
        self._tokens = [team.number + first for first in range(0, t.stage, t.teams)]
        self._rows = [team.rank % t.group + first for first in range(0, t.stage, t.group)]
        unset = lang.Variable.unset
        self._coming_units = [
            [[unset(mixed.dtype, t.width) for _ in team.places] for _ in "qk"] for _ in self._tokens
        ]
        self._coming_gates = [unset(lang.float32, 2) for _ in self._tokens]
        self._coming_values = [unset(mixed.dtype, t.lines) for _ in self._rows]

    def fetch(self, first: lang.Value) -> None:
        team, t, heads = self._team, self._team.t, self._team.heads
        key = team.head // (heads.value_heads // heads.key_heads) * heads.key_width

        def loaded(token: lang.Value, channel: lang.Value, width: int) -> lang.Value:
            alignment = math.gcd(width, heads.channels, 2 * heads.keys)
            at = token * heads.channels + channel
            return array_of(self._mixed).load(at, width, alignment=alignment)

        for own, units, gates in zip(
            self._tokens, self._coming_units, self._coming_gates, strict=True
        ):
            token = first + lang.minimum(own, t.stage - 1)
            for start, vectors in zip((key, key + heads.keys), units, strict=True):
                for place, vector in zip(team.places, vectors, strict=True):
                    vector.set(loaded(token, start + place, t.width))
            at = token * heads.value_heads + team.head
            gates.set(lang.join([array_of(each).load(at) for each in self._gates]))
        for row, values in zip(self._rows, self._coming_values, strict=True):
            values.set(loaded(first + row, 2 * heads.keys + team.value, t.lines))

    def fill(self, count: lang.Value) -> None:
        """With what was fetched. Tokens past the first `count` are made to change nothing."""
        team, t = self._team, self._team.t
        scales = team.heads.key_width**-0.5, 1.0
        for token, units, gates in zip(
            self._tokens, self._coming_units, self._coming_gates, strict=True
        ):
            is_own = t.stage % t.teams == 0 or token < t.stage
            for which, vectors in enumerate(units):
                raw = [lang.select(token < count, x.get(), 0).to(lang.float32) for x in vectors]
                with lang.fast_math():
                    factor = lang.rsqrt(team.summed(_dot(raw, raw)) + _EPSILON) * scales[which]
                with lang.when(is_own):
                    for at, vector in zip(self._unit_places(token, which), raw, strict=True):
                        self._units.store(at, vector * factor, alignment=t.width)
            with lang.when(lang.all_of(is_own, team.rank == 0)):
                neutral = lang.literal([1, 0], lang.float32)
                factors = lang.select(token < count, gates.get(), neutral)
                self._factors.store(token * 2, factors, alignment=2)
        with lang.when(team.rank < t.group):
            for row, values in zip(self._rows, self._coming_values, strict=True):
                wide = lang.select(row < count, values.get(), 0).to(lang.float32)
                self._values.store(self._value_place(row), wide, alignment=t.lines)

    def read(
        self, token: lang.Value
    ) -> tuple[list[lang.Value], list[lang.Value], lang.Value, lang.Value]:
        """This lane's share of q and of k, the team's values, and the decay and the rate."""
        t = self._team.t
        q, k = (
            [self._units.load(at, t.width, alignment=t.width) for at in self._unit_places(token, n)]
            for n in range(2)
        )
        v = self._values.load(self._value_place(token), t.lines, alignment=t.lines)
        return q, k, v, self._factors.load(token * 2, 2, alignment=2)

    def _unit_places(self, token: lang.Value, which: int) -> list[lang.Value]:
        return [(token * 2 + which) * self._team.heads.key_width + at for at in self._team.places]

    def _value_place(self, token: lang.Value) -> lang.Value:
        team = self._team
        return (token * team.t.teams + team.number) * team.t.lines


class _Lines:
    """A lane's share of its team's lines of the state. No other thread touches it in any slot."""

    def __init__(self, team: _Team, states: lang.Tensor) -> None:
        self._team, self._states = team, states
        self._zeros = lang.spread(0, lang.float32, team.t.width)
        self._own = [[lang.Variable(self._zeros) for _ in team.places] for _ in range(team.t.lines)]
        self._slot = lang.Variable(lang.literal(-1, lang.int32))  # whose contents these are

    def load(self, run: BlockRun) -> None:
        width = self._team.t.width
        with lang.when((run.length > 0) & (run.source != self._slot.get())):
            with lang.when((run.source >= 0) & self._team.exists):
                for at, vector in self._in_slot(run.source):
                    vector.set(array_of(self._states).load(at, width, alignment=width))
            with lang.otherwise():
                for vector in (each for line in self._own for each in line):
                    vector.set(self._zeros)

    def store(self, run: BlockRun) -> None:
        with lang.when(run.length > 0):
            self._slot.set(run.target)
            with lang.when(self._team.exists):
                for at, vector in self._in_slot(run.target):
                    array_of(self._states).store(at, vector.get(), alignment=self._team.t.width)

    def take_in(self, stage: _Stage, token: lang.Value) -> lang.Value:
        """Gives this lane's share of the token's results."""
        q, k, v, (decay, rate) = stage.read(token)
        lines = [[each.get() for each in line] for line in self._own]
        recalled = self._team.summed(lang.join([_dot(line, k) for line in lines]))
        errors = lang.fma(recalled, -decay * rate, v * rate)
        for line, own, error in zip(lines, self._own, errors, strict=True):
            for old, vector, key in zip(line, own, k, strict=True):
                vector.set(lang.fma(key, error, old * decay))
        return lang.join([_dot([each.get() for each in line], q) for line in self._own])

    def _in_slot(self, slot: lang.Value) -> list[tuple[lang.Value, lang.Variable]]:
        team, start = self._team, slot_start(self._states, slot)
        return [
            (start + ((team.value + n) * team.heads.key_width + place).to(start.dtype), vector)
            for n, line in enumerate(self._own)
            for place, vector in zip(team.places, line, strict=True)
        ]

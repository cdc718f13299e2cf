"""A short depthwise convolution along each sequence, whose state is its last inputs.

Only a block's first rows need that state. One thread for each vector of channels walks through the
blocks for those, and moves the state on. All other rows are made side by side.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright import language as lang
from fusewright.graph import builder as b
from fusewright.graph.nodes import Shape
from fusewright.ops.routines.launch import array_of, launch
from fusewright.ops.routines.runs import chained, run_of, slot_start
from fusewright.target.chip import Chip

_THREADS = 128
_PIECE = 8  # rows that a thread makes


def convolved(x: b.Proxy, taps: b.Proxy, states: b.Proxy, runs: b.Proxy) -> tuple[b.Proxy, b.Proxy]:
    """The SiLU of the convolution of [blocks, rows, channels], and the updated states.

    `taps` is [count, channels], the oldest first, and `states` is [slots, count - 1, channels].
    """
    results, constants = [(x.dtype, x.shape)], [states.shape[1]]
    updated, out = launch(
        causal_convolution, _geometry, [x, taps, runs], results, constants, states=[states]
    )
    return out, updated


class _Division:
    """A launch has `across` thread blocks for each walker, and then as many for each piece."""

    def __init__(self, chip: Chip, shape: Shape, past: int) -> None:
        blocks, rows, channels = shape
        self.threads = _THREADS if chip.lanes > 1 else 1
        self.width = math.gcd(channels, chip.vector_bytes // 4)
        self.across = lang.cdiv(channels, self.width * self.threads)
        self.walkers = blocks // chained(blocks, rows)
        self.pieces = lang.cdiv(max(rows - past, 0), _PIECE)  # of each block


def _geometry(chip: Chip, shape: Shape, past: int) -> tuple[int, int]:
    each = _Division(chip, shape, past)
    return each.across * (each.walkers + shape[0] * each.pieces), each.threads


def causal_convolution(
    x: lang.Tensor,
    taps: lang.Tensor,
    runs: lang.Tensor,
    states: lang.Tensor,
    out: lang.Tensor,
    past: lang.Const[int],
) -> None:
    each = _Division(lang.chip(), x.shape, past)
    task = lang.block() // each.across
    channel = (lang.block() % each.across * each.threads + lang.thread()) * each.width
    if channel < x.shape[2]:
        own = _Channels(x, taps, out, channel, each.width)
        if task < each.walkers:
            own.walk(task, runs, states)
        elif each.pieces:
            block, piece = divmod(task - each.walkers, each.pieces)
            own.make_piece(block, past + piece * _PIECE)


class _Channels:
    """One thread's vector of them."""

    def __init__(
        self, x: lang.Tensor, taps: lang.Tensor, out: lang.Tensor, first: lang.Value, width: int
    ) -> None:
        self._x, self._out, self._first, self._width = x, out, first, width
        self._blocks, self._rows, self._channels = x.shape
        self._taps = [self._load(taps, n * self._channels) for n in range(taps.shape[0])]
        self._past = len(self._taps) - 1

    def walk(self, walker: lang.Value, runs: lang.Tensor, states: lang.Tensor) -> None:
        past, count = self._past, chained(self._blocks, self._rows)
        with lang.loop(0, count) as step:
            run = run_of(runs, block := walker * count + step)
            fresh = [self._input(block, row) for row in range(min(past, self._rows))]
            last = [self._input(block, lang.maximum(run.length - past + n, 0)) for n in range(past)]
            held = [lang.Variable(lang.spread(0, states.dtype, self._width)) for _ in range(past)]
            with lang.when((run.source >= 0) & (run.length > 0)):
                for n, each in enumerate(held):
                    each.set(
                        self._load(states, slot_start(states, run.source) + n * self._channels)
                    )
            before = [each.get() for each in held]
            for row in range(len(fresh)):
                self._make(block, row, [*before, *fresh][row:])
            with lang.when(run.length > 0):
                for n, value in enumerate(last):
                    for old in range(n + 1, past):  # which a short block does not push out
                        value = lang.select(run.length == old - n, before[old], value)
                    self._store(states, slot_start(states, run.target) + n * self._channels, value)

    def make_piece(self, block: lang.Value, first: lang.Value) -> None:
        rows = (lang.minimum(first + n, self._rows - 1) for n in range(-self._past, _PIECE))
        inputs = [self._input(block, row) for row in rows]
        for n in range(_PIECE):
            with lang.when(first + n < self._rows):
                self._make(block, first + n, inputs[n:])

    def _make(self, block: lang.Value, row: lang.Value | int, inputs: Sequence[lang.Value]) -> None:
        total = lang.spread(0, lang.float32, self._width)
        for tap, each in zip(self._taps, inputs, strict=False):
            total = lang.fma(tap.to(lang.float32), each.to(lang.float32), total)
        with lang.fast_math(self._out.dtype.bits < 32):
            result = (total * lang.sigmoid(total)).to(self._out.dtype)
        self._store(self._out, (block * self._rows + row) * self._channels, result)

    def _input(self, block: lang.Value, row: lang.Value | int) -> lang.Value:
        return self._load(self._x, (block * self._rows + row) * self._channels)

    def _load(self, tensor: lang.Tensor, line: lang.Value | int) -> lang.Value:
        return array_of(tensor).load(self._place(line), self._width, alignment=self._width)

    def _store(self, tensor: lang.Tensor, line: lang.Value, value: lang.Value) -> None:
        array_of(tensor).store(self._place(line), value, alignment=self._width)

    def _place(self, line: lang.Value | int) -> lang.Value:
        return self._first.to(line.dtype if isinstance(line, lang.Value) else lang.int32) + line

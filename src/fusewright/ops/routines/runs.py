"""How a recurrent layer's kernels find the states of a step's blocks of tokens.

A layer's states are one tensor, with a slot for each along its first axis. `runs` is int32
[blocks, 3]. A block starts from the slot `source`, or from zeros if that is negative, takes in its
first `length` rows, and leaves the state in the slot `target`. If it has none, it touches no slot.

Blocks of several rows take effect in order, so one may start from what an earlier one has left.
Blocks of one row run side by side, so none may write a slot that another uses.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright import language as lang


class BlockRun(NamedTuple):
    source: lang.Value
    target: lang.Value
    length: lang.Value


def run_of(runs: lang.Tensor, block: lang.Value) -> BlockRun:
    return BlockRun(*(runs[block, column] for column in range(3)))


def chained(blocks: int, rows: int) -> int:
    """How many blocks must be taken one after the other."""
    return blocks if rows > 1 else 1


def slot_start(states: lang.Tensor, slot: lang.Value) -> lang.Value:
    wide = lang.int32 if states.size < 1 << 31 else lang.int64
    start: lang.Value = slot.to(wide) * (states.size // states.shape[0])
    return start

"""Traces a launch's kernel: one nest under its schedule, or several side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusewright import language as lang
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.fusion.nest import Nest
from fusewright.kernel.ir import Access, Kernel, Parameter
from fusewright.language.copies import tensor_map
from fusewright.language.memory import parameter
from fusewright.language.tracer import current, tracing
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Frame, Liveness, Overlap, Own
from fusewright.schedule.heuristics import Schedule
from fusewright.target.chip import Chip


@dataclass(frozen=True)
class Piece:
    """Equal ones give the same code."""

    nest: Nest
    config: Schedule = field(compare=False)
    text: str  # of the config
    overlap: Overlap
    liveness: Liveness | None


def declare(tensor: e.Source, **geometry: Any) -> lang.Array:
    """A kernel's next parameter: a tensor's array, or with a geometry, its tensor map."""
    if isinstance(tensor, Own):
        name, access = tensor.name, Access.FLAG if tensor.role is Role.FAULT else Access.WRITE
    else:
        name, access = str(tensor), Access.CONSTANT if tensor.is_constant else Access.READ
    fields = name, tensor.dtype, tensor.size, access
    return tensor_map(Parameter(*fields), **geometry) if geometry else parameter(*fields)


def build(pieces: Sequence[Piece], chip: Chip) -> tuple[Kernel, list[list[e.Source]]]:
    """The kernel, and for each piece the tensors that its parameters stand for.

    Each piece has a range of the blocks, and all of a block's shared memory.
    """
    starts = [0, *itertools.accumulate(each.config.blocks(each.nest) for each in pieces)]
    traced = [
        _trace(each, chip, start, starts[-1])
        for each, start in zip(pieces, starts[:-1], strict=True)
    ]
    kernels, tensors = [kernel for kernel, _ in traced], [tensors for _, tensors in traced]
    if len(kernels) == 1:
        return kernels[0], tensors
    name = "_and_".join(dict.fromkeys(kernel.name for kernel in kernels))
    with tracing(name, chip, blocks=starts[-1], threads=kernels[0].threads) as trace:
        _choose(kernels, starts[1:])
    return replace(
        trace.kernel,
        parameters=tuple(each for kernel in kernels for each in kernel.parameters),
        shared=tuple(each for kernel in kernels for each in kernel.shared),
        overlays=tuple(itertools.accumulate(len(kernel.shared) for kernel in kernels[:-1])),
        resident_blocks=min(kernel.resident_blocks for kernel in kernels),
    ), tensors


def _choose(kernels: Sequence[Kernel], ends: Sequence[int]) -> None:
    if len(kernels) == 1:
        current().statements += kernels[0].body
        return
    with lang.when(lang.block() < ends[0]):
        _choose(kernels[:1], ends[:1])
    with lang.otherwise():
        _choose(kernels[1:], ends[1:])


def _trace(piece: Piece, chip: Chip, first: int, blocks: int) -> tuple[Kernel, list[e.Source]]:
    nest, config = piece.nest, piece.config
    frame = Frame(chip, nest, piece.overlap, declare, liveness=piece.liveness)
    extents = [axis.size for axis in nest.axes] or [1]
    longest = max((loop.axis.size for loop in nest.loops), default=None)
    kind = type(config).__name__.lower().removeprefix("tiled").removeprefix("cpu")
    name = f"{kind}_{'x'.join(map(str, extents))}"
    name += f"_k{longest}" if longest else ""
    resident = getattr(config, "resident_blocks", 1)
    with tracing(
        name, chip, blocks=blocks, threads=config.threads, resident_blocks=resident
    ) as trace:
        trace.first_block = first
        emitter = Emitter(frame)
        with emitter.until_end:
            config.emit(nest, emitter)
    return trace.kernel, frame.arguments

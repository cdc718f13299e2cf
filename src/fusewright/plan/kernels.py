"""Traces a launch's kernel: one nest under its schedule, or several side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.extents import bound, greatest, identical, is_dynamic, likely
from fusewright.core.index import Index
from fusewright.core.widths import fits_int32
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.fusion.nest import Nest
from fusewright.kernel.ir import Access, Kernel, Parameter, Scalar
from fusewright.language.copies import tensor_map
from fusewright.language.memory import parameter
from fusewright.language.tracer import MOST_COUNT, current, tracing
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Frame, Overlap, Own
from fusewright.schedule.heuristics import Schedule
from fusewright.target.chip import Chip


@dataclass(frozen=True)
class Piece:
    """Equal ones give the same code."""

    nest: Nest
    config: Schedule = field(compare=False)
    text: str  # of the config
    overlap: Overlap

    @cached_property
    def blocks(self) -> int:
        return self.config.blocks(self.nest)


def declare(tensor: e.Source, **geometry: Any) -> lang.Array:
    """A kernel's next parameter: a tensor's array, or with a geometry, its tensor map."""
    if isinstance(tensor, Own):
        name, access = tensor.name, Access.FLAG if tensor.role is Role.FAULT else Access.WRITE
    else:
        name, access = str(tensor), Access.CONSTANT if tensor.is_constant else Access.READ
    fields = name, tensor.dtype, greatest(tensor.size), access
    if not geometry:
        return parameter(*fields, is_dynamic(tensor.size))
    trace, extents = current(), geometry.pop("extents")
    live = [(n, trace.scalars.index(trace.scalar_for(x))) for n, x in enumerate(extents) if x.terms]
    whole = Parameter(*fields, varies=is_dynamic(tensor.size))
    return tensor_map(whole, [x.bounds[1] for x in extents], live=live, **geometry)


def build(pieces: Sequence[Piece], chip: Chip) -> tuple[Kernel, list[list[e.Source]]]:
    """The kernel, and for each piece the tensors that its parameters stand for.

    Each piece has a range of the blocks, and all of a block's shared memory.
    """
    starts = [0, *itertools.accumulate(each.blocks for each in pieces)]
    blocks, scalars = greatest(starts[-1]), list[Scalar]()
    if is_dynamic(starts[-1]) and blocks > MOST_COUNT:
        blocks = MOST_COUNT if fits_int32(Index.of(starts[-1])) else bound(starts[-1], MOST_COUNT)
    traced = [
        _trace(each, chip, start, blocks, scalars)
        for each, start in zip(pieces, starts[:-1], strict=True)
    ]
    kernels, tensors = [kernel for kernel, _ in traced], [tensors for _, tensors in traced]
    if len(kernels) == 1:
        return kernels[0], tensors
    name = "_and_".join(dict.fromkeys(kernel.name for kernel in kernels))
    if len({kernel.threads for kernel in kernels}) > 1:
        raise KernelError(f"the parts of {name} differ in their threads, with any producers")
    with tracing(name, chip, blocks=blocks, threads=kernels[0].threads) as trace:
        trace.scalars = scalars
        _choose(kernels, starts[1:])
    firsts = itertools.accumulate((len(kernel.shared) for kernel in kernels), initial=0)
    return replace(
        trace.kernel,
        parameters=tuple(each for kernel in kernels for each in kernel.parameters),
        shared=tuple(each for kernel in kernels for each in kernel.shared),
        overlays=tuple(
            first + each
            for first, kernel in zip(firsts, kernels, strict=False)
            for each in (0, *kernel.overlays)
        )[1:],
        resident_blocks=min(kernel.resident_blocks for kernel in kernels),
        most_registers=max(kernel.most_registers for kernel in kernels),
    ), tensors


def _choose(kernels: Sequence[Kernel], ends: Sequence[int]) -> None:
    if len(kernels) == 1:
        current().statements += kernels[0].body
        return
    with lang.when(
        lang.block() < lang.Value(current().extent_value(Index.of(ends[0]))).to(DType.I32)
    ):
        _choose(kernels[:1], ends[:1])
    with lang.otherwise():
        _choose(kernels[1:], ends[1:])


def _trace(
    piece: Piece, chip: Chip, first: int, blocks: int, scalars: list[Scalar]
) -> tuple[Kernel, list[e.Source]]:
    nest, config = piece.nest, piece.config
    frame = Frame(chip, nest, piece.overlap, declare)
    extents = [_label(axis.size) for axis in nest.axes] or ["1"]
    longest = max((loop.axis.size for loop in nest.loops), key=likely, default=0)
    kind = type(config).__name__.lower().removeprefix("tiled").removeprefix("cpu")
    name = f"{kind}_{'x'.join(extents)}"
    name += f"_k{_label(longest)}" if nest.loops else ""
    resident = getattr(config, "resident_blocks", 1)
    with tracing(
        name, chip, blocks=blocks, threads=config.threads, resident_blocks=resident
    ) as trace:
        trace.first_block, trace.scalars = None if identical(first, 0) else Index.of(first), scalars
        trace.own_blocks = Index.of(piece.blocks)
        config.emit(nest, Emitter(frame))
    return trace.kernel, frame.arguments


def _label(extent: int) -> str:
    return "N" if is_dynamic(extent) else str(extent)

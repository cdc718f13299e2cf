"""Schedules each distinct loop nest once, and lays the launches out as a plan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Fused, Group, OpaqueGroup
from fusewright.fusion.nest import Nest, Slot
from fusewright.graph.nodes import LIVE_EXTENTS
from fusewright.kernel.arguments import Traced
from fusewright.kernel.ir import Access, Kernel
from fusewright.language.copies import tensor_map
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.plan.launches import Launch, Plan
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Frame, Liveness, Overlap, Own, Packed
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matvec.config import Matvec
from fusewright.schedule.heuristics import Schedule, candidates, generic
from fusewright.target.chip import Chip

_ROOM_TO_REPACK = 3  # times the weights: both layouts, and as much for all else

Tuner = Callable[[Mapping[Nest, Sequence[Schedule]]], Mapping[Nest, Schedule]]


class Unfit(Exception):
    """The schedule that these groups call for does not fit the chip."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups


def schedule(
    fused: Fused, chip: Chip, tuner: Tuner | None = None, plain: Container[Nest] = ()
) -> Plan:
    """`tuner` picks among the candidates of any distinct nest; heuristics choose for the rest.

    The nests in `plain` get the generic schedule. Any other may raise Unfit.
    """
    groups = [group for group in fused.groups if isinstance(group, Group)]
    planner = _Planner(
        chip, _shared_constants(groups, 2 if _may_repack(fused, groups, chip) else 1)
    )
    planner.extents = next((each for each in fused.inputs if each.name == LIVE_EXTENTS), None)
    nests = (group.algorithm.nest for group in groups)
    planner.options = {nest: [generic(nest, chip)] for nest in nests if nest in plain}
    unfit: list[Group] = []

    @contextmanager
    def fitting(group: Group) -> Iterator[None]:
        try:
            yield
        except KernelError:
            if group.algorithm.nest in plain:
                raise
            unfit.append(group)

    for group in groups:
        with fitting(group):
            planner.step(group)
    if unfit:
        raise Unfit(unfit)
    if tuner:
        planner.options |= {nest: [best] for nest, best in tuner(planner.options).items()}
    launches: list[Launch] = []
    traced = functools.cache(lambda trace: trace(chip))
    # No launch starts early on the strength of what lies beyond a user's kernel.
    for _, alike in itertools.groupby(fused.groups, type):
        run = list(alike)
        steps = [planner.step(group) for group in run if isinstance(group, Group)]
        for step, overlap in zip(steps, _overlaps(steps, chip), strict=True):
            with fitting(step.group):
                launches.append(planner.launch(step, overlap))
        opaque = (group for group in run if isinstance(group, OpaqueGroup))
        launches += (opaque_launch(group, traced(group.routine.trace)) for group in opaque)
    if unfit:
        raise Unfit(unfit)
    stored = (each for group in groups for each in (group, *group.siblings))
    limits = {each.buffer: each.limits for each in stored if each.limits}
    inputs, setup = tuple(b for b in fused.inputs if b is not planner.extents), tuple(planner.setup)
    return Plan(inputs, fused.outputs, setup, tuple(launches), limits, extents=planner.extents)


def repeated(
    nest: Nest, config: Schedule, chip: Chip, operands: Sequence[Mapping[Slot, Buffer]]
) -> Plan:
    """One nest, launched once for each set of operands."""
    planner, outputs = _Planner(chip), Frame(chip, nest, Overlap(), declare).outputs
    first, *others = (
        Group(nest, Buffer(each.name, Role.TEMPORARY, each.dtype, (each.size,)), (), "it is timed")
        for each in outputs
    )
    group = replace(first, siblings=tuple(others))
    ordered = (
        tuple(each[slot] for slot in sorted(each, key=lambda s: s.number)) for each in operands
    )
    launches = tuple(
        planner.launch(_Step(group, nest, each, config), Overlap()) for each in ordered
    )
    return Plan((), (), tuple(planner.setup), launches)


def _may_repack(fused: Fused, groups: Sequence[Group], chip: Chip) -> bool:
    """Whether there is memory for a second layout of all the weights."""
    if chip.lanes > 1:  # a model with state is one of several programs over the same weights
        return all(each.role is not Role.STATE for each in fused.inputs)
    tensors = {each for group in groups for each in e.tensors(group.nest.value)}
    weights = sum(each.size * each.dtype.bytes for each in tensors if each.is_constant)
    return not 0 < chip.memory_bytes < _ROOM_TO_REPACK * weights


def _shared_constants(groups: Sequence[Group], readers: int) -> frozenset[e.Source]:
    """The constants that so many different loop nests read, such as a tied embedding."""
    found: dict[e.Source, set[Nest]] = {}
    for group in groups:
        for operand in group.operands:
            found.setdefault(operand, set()).add(group.algorithm.nest)
    return frozenset(t for t, nests in found.items() if t.is_constant and len(nests) >= readers)


def declare(tensor: e.Source, **geometry: Any) -> Any:
    """A kernel's next parameter: a tensor's array, or with a geometry, its tensor map."""
    if isinstance(tensor, Own):
        name, access = tensor.name, Access.FLAG if tensor.role is Role.FAULT else Access.WRITE
    else:
        name, access = str(tensor), Access.CONSTANT if tensor.is_constant else Access.READ
    fields = name, tensor.dtype, tensor.size, access
    return tensor_map(*fields, **geometry) if geometry else parameter(*fields)


def build(
    nest: Nest, config: Schedule, chip: Chip, overlap: Overlap, liveness: Liveness | None = None
) -> tuple[Kernel, tuple[e.Source, ...]]:
    """A nest's kernel, and the tensor that each of its parameters stands for."""
    frame = Frame(chip, nest, overlap, declare, liveness=liveness)
    extents = [axis.size for axis in nest.axes] or [1]
    longest = max((loop.axis.size for loop in nest.loops), default=None)
    kind = type(config).__name__.lower().removeprefix("tiled").removeprefix("cpu")
    name = f"{kind}_{'x'.join(map(str, extents))}"
    name += f"_k{longest}" if longest else ""
    resident = getattr(config, "resident_blocks", 1)
    with tracing(
        name, chip, blocks=config.blocks(nest), threads=config.threads, resident_blocks=resident
    ) as trace:
        emitter = Emitter(frame)
        with emitter.until_end:
            config.emit(nest, emitter)
    return trace.kernel, tuple(frame.arguments)


@dataclass(frozen=True)
class _Step:
    group: Group
    nest: Nest  # over slots
    operands: tuple[e.Source, ...]
    config: Schedule


def _overlaps(steps: Sequence[_Step], chip: Chip) -> list[Overlap]:
    """A launch starts copying weights early if the one just before it has no say in which."""
    settled: list[frozenset[e.Source]] = [frozenset() for _ in steps]
    late = [False] * len(steps)
    for place, step in enumerate(steps):
        if place and chip.dependent_launch and isinstance(step.config, Matvec):
            needed = {s: _operand(step, s) for s in step.config.choosers(step.nest)}
            if steps[place - 1].group.contents.keys().isdisjoint(needed.values()):
                settled[place] = frozenset(needed)
                late[place - 1] = any(buffer.role is not Role.INPUT for buffer in needed.values())
        elif place and chip.dependent_launch and isinstance(step.config, TiledMatmul):
            # Weights may arrive at run time, and no launch writes an input.
            slots = (each for each in e.tensors(step.nest.value) if isinstance(each, Slot))
            settled[place] = frozenset(s for s in slots if _operand(step, s).role is Role.INPUT)
    return list(map(Overlap, settled, late))


def _operand(step: _Step, slot: e.Source) -> Buffer:
    assert isinstance(slot, Slot)
    buffer = step.operands[slot.number]
    assert isinstance(buffer, Buffer)
    return buffer


class _Planner:
    def __init__(self, chip: Chip, shared: frozenset[e.Source] = frozenset()) -> None:
        self.chip, self._shared = chip, shared
        self.setup: list[Launch] = []
        self.options: dict[Nest, Sequence[Schedule]] = {}  # the first of each is used
        self.extents: Buffer | None = None
        self._kernels: dict[Hashable, tuple[Kernel, tuple[e.Source, ...]]] = {}
        self._packed: dict[Nest, Buffer] = {}
        self._texts: dict[Nest, str] = {}

    def step(self, group: Group) -> _Step:
        nest, operands = group.algorithm.nest, group.operands
        if nest not in self.options:
            slots = (each for each in e.tensors(nest.value) if isinstance(each, Slot))
            kept = frozenset(slot for slot in slots if operands[slot.number] in self._shared)
            self.options[nest] = candidates(group.algorithm, self.chip, kept)
        return _Step(group, nest, operands, self.options[nest][0])

    def launch(self, step: _Step, overlap: Overlap) -> Launch:
        limits = step.group.limits
        liveness = Liveness(limits, self.extents) if limits and self.extents else None
        key = step.nest, overlap, liveness
        if key not in self._kernels:
            self._kernels[key] = build(step.nest, step.config, self.chip, overlap, liveness)
        kernel, tensors = self._kernels[key]
        arguments = tuple(self._buffer(step, tensor) for tensor in tensors)
        config = self._texts[step.nest] = self._texts.get(step.nest) or repr(step.config)
        return Launch(kernel, arguments, step.group.origins, step.nest.traffic, config)

    def _buffer(self, step: _Step, tensor: e.Source) -> Buffer:
        match tensor:
            case Own(Role.OUTPUT):
                return list(step.group.contents)[tensor.store]
            case Own(role, name, dtype, size):
                return Buffer(f"{step.group.buffer}.{name}", role, dtype, (size,))
            case Buffer():
                return tensor
            case Packed(nest):
                return self._pack(step, nest)
        return _operand(step, tensor)

    def _pack(self, step: _Step, recipe: Nest) -> Buffer:
        def concrete(node: e.Expr) -> e.Expr:
            if isinstance(node, e.Element):
                return e.load(_operand(step, node.tensor), node.offset)
            return node

        nest = recipe.rewritten(concrete)
        if nest not in self._packed:
            name = f"packed{len(self._packed)}"
            buffer = self._packed[nest] = Buffer(name, Role.PACKED, nest.value.dtype, (nest.size,))
            group = Group(nest, buffer, step.group.origins, "a kernel reads it in this layout")
            self.setup.append(self.launch(self.step(group), Overlap()))
        return self._packed[nest]


def opaque_launch(group: OpaqueGroup, traced: Traced) -> Launch:
    buffers, kernel = (*group.inputs, *group.results), traced.kernel
    places = group.routine.places
    for tensor, place in enumerate(places):
        if traced.writes(tensor) and place < len(group.inputs):
            raise KernelError(
                f"node {group.origins[0]!r}: {kernel.name} writes to "
                f"`{kernel.parameters[tensor].name}`, which is an input of the operator"
            )
    arguments = [buffers[places[source]] for source in traced.sources]
    traffic = sum(buffer.bytes for buffer in set(arguments))
    if len(arguments) < len(kernel.parameters):
        arguments.append(Buffer(f"{group.results[0]}.fault", Role.FAULT, DType.U32, (1,)))
    return Launch(kernel, tuple(arguments), group.origins, traffic)

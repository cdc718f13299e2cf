"""Schedules each distinct loop nest once, and lays the launches out as a plan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import cast

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing, is_dynamic, likely, smaller, supposing
from fusewright.core.index import Index
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Fused, Group, OpaqueGroup, conflict
from fusewright.fusion.matmul import long_sums
from fusewright.fusion.nest import Nest, Slot
from fusewright.graph.builder import originating_in
from fusewright.kernel.arguments import Traced
from fusewright.kernel.ir import Kernel, Scalar
from fusewright.plan import variants
from fusewright.plan.kernels import Piece, build, declare
from fusewright.plan.launches import Launch, Plan
from fusewright.plan.second_opinion import reconsidered
from fusewright.plan.variants import Tiled
from fusewright.schedule.frame import Frame, Overlap, Own, Packed
from fusewright.schedule.generic.choice import generic
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.schedule.gpu.attention import TiledAttention
from fusewright.schedule.gpu.beside import beside, in_one_wave, together
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.schedule.gpu.sliding.kernel import TiledSliding
from fusewright.schedule.heuristics import Schedule, candidates
from fusewright.target.chip import Chip

_ROOM_TO_REPACK = 3  # times the weights: both layouts, and as much for all else
_SHRINKAGE = 4  # a plan also serves this much less work than its likely sizes give
_WINDOW, _MOST_BESIDE = 8, 4

Tuner = Callable[[Mapping[Nest, Sequence[Schedule]]], Mapping[Nest, Schedule]]


class Unfit(Exception):
    """The schedule that these groups call for does not fit the chip."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups


def schedule(
    fused: Fused,
    chip: Chip,
    tuner: Tuner | None = None,
    plain: Container[Nest] = (),
    begin: Callable[[Kernel], None] | None = None,
) -> tuple[Plan, Fused]:
    """The plan, and a group for each of its launches.

    `tuner` picks among the candidates of any distinct nest; heuristics choose for the rest.
    The nests in `plain` get the generic schedule. Any other may raise Unfit.
    `begin` is given each kernel as soon as it is traced.
    """
    groups = [group for group in fused.groups if isinstance(group, Group)]
    planner = _Planner(chip, _kept_constants(fused, groups, chip))
    planner.begin = begin
    nests = (group.algorithm.nest for group in groups)
    planner.options = {nest: [generic(nest, chip)] for nest in nests if nest in plain}
    unfit: list[Group] = []
    tuned: Mapping[Nest, Schedule] = {}

    @contextmanager
    def fitting(*groups: Group) -> Iterator[None]:
        try:
            yield
        except KernelError:
            if any(each.algorithm.nest in plain or each.algorithm.nest in tuned for each in groups):
                raise
            unfit.extend(groups)

    for group in groups:
        with fitting(group):
            planner.step(group)
    if unfit:
        raise Unfit(unfit)
    if tuner:
        tuned = planner.tuned = tuner(planner.options)
        for nest, best in tuned.items():
            planner.options[nest] = [best, *planner.options[nest]]
    launches: list[Launch] = []
    launched: list[Group | OpaqueGroup] = []
    traced = functools.cache(lambda trace: trace(chip))
    # No launch starts early on the strength of what lies beyond a user's kernel.
    for _, alike in itertools.groupby(fused.groups, type):
        run = list(alike)
        rounds = planner.side_by_side([group for group in run if isinstance(group, Group)])
        for steps, overlaps in zip(rounds, _overlaps(rounds, chip), strict=True):
            first, *others = members = [step.group for step in steps]
            launched.append(replace(first, beside=tuple(others)) if others else first)
            with fitting(*members):
                is_tuned = any(step.nest in tuned for step in steps)
                launches.append((planner.launch if is_tuned else planner.varied)(steps, overlaps))
        opaque = [group for group in run if isinstance(group, OpaqueGroup)]
        launched += opaque
        launches += (planner.routine(group, traced(group.routine.trace)) for group in opaque)
    if unfit:
        raise Unfit(unfit)
    plan = planner.plan(fused.inputs, fused.outputs, launches)
    return plan, replace(fused, groups=tuple(launched))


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
        planner.launch([_Step(group, nest, each, config)], [Overlap()]) for each in ordered
    )
    return planner.plan((), (), launches)


def _kept_constants(fused: Fused, groups: Sequence[Group], chip: Chip) -> frozenset[e.Source]:
    """Those that a second layout would cost too much memory for."""
    shared, every = (_shared_constants(groups, readers) for readers in (2, 1))
    # A model with state is one of several programs, which agree only on a GPU's layout of codes.
    has_state = any(each.role is Role.STATE for each in fused.inputs)
    if chip.lanes == 1:
        weights = sum(each.size * each.dtype.bytes for each in every)
        return every if has_state or 0 < chip.memory_bytes < _ROOM_TO_REPACK * weights else shared
    return shared | {each for each in every if has_state and each.dtype.is_float}


def _shared_constants(groups: Sequence[Group], readers: int) -> frozenset[e.Source]:
    """The constants that so many different loop nests read, such as a tied embedding."""
    found: dict[e.Source, set[Nest]] = {}
    for group in groups:
        for operand in group.operands:
            found.setdefault(operand, set()).add(group.algorithm.nest)
    return frozenset(t for t, nests in found.items() if t.is_constant and len(nests) >= readers)


@dataclass(frozen=True)
class _Step:
    group: Group
    nest: Nest  # over slots
    operands: tuple[e.Source, ...]
    config: Schedule


def _overlaps(rounds: Sequence[Sequence[_Step]], chip: Chip) -> list[list[Overlap]]:
    """A launch starts on its weights or its look-ups early, if the one before has no say."""
    found = [[Overlap() for _ in steps] for steps in rounds]
    for place in range(1, len(rounds) if chip.dependent_launch else 0):
        written = {buffer for step in rounds[place - 1] for buffer in step.group.contents}
        for number, step in enumerate(rounds[place]):
            config, early = step.config, list[e.Source]()
            if isinstance(config, Matvec | TiledMatmul):
                early = config.prerequisites
            elif isinstance(config, Pointwise) and step.nest.loops and e.lookups(step.nest.value):
                early = [s for s in e.tensors(step.nest.value) if not s.is_constant]
                early = [slot for slot in early if _operand(step, slot) not in written]
            buffers = [_operand(step, slot) for slot in early]
            if not written.isdisjoint(buffers):
                early = []
            elif any(buffer.role is not Role.INPUT for buffer in buffers):
                found[place - 1] = [replace(x, release_late=True) for x in found[place - 1]]
            if isinstance(config, TiledMatmul | TiledAttention | TiledSliding):
                # Weights may arrive at run time, and no launch writes an input.
                slots = e.tensors(step.nest.value)
                early = early + [s for s in slots if _operand(step, s).role is Role.INPUT]
            found[place][number] = Overlap(frozenset(early))
    return found


@choosing()
def _factors(group: Group) -> set[e.Source]:
    """What a product reads all along its sums."""
    return {
        group.operands[node.tensor.number]
        for total in long_sums(group.algorithm.nest)
        for node in e.walk(total.body)
        if isinstance(node, e.Element) and isinstance(node.tensor, Slot) and total.axis in node.free
    }


def _largest(steps: Sequence[_Step]) -> int:
    return max(range(len(steps)), key=lambda n: steps[n].nest.traffic)


def _configured(steps: Sequence[_Step], configs: Sequence[Schedule]) -> list[_Step]:
    return [replace(step, config=config) for step, config in zip(steps, configs, strict=False)]


def _traffic(steps: Sequence[_Step]) -> int:
    """An operand that nests side by side share counts once."""
    total, seen = 0, dict[Buffer, int]()
    for step in steps:
        reads = {_operand(step, slot): size for slot, size in step.nest.reads.items()}
        total += step.nest.traffic - sum(min(n, seen.get(b, 0)) for b, n in reads.items())
        seen |= reads
    return total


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
        self.tuned: Container[Nest] = ()
        self.begin: Callable[[Kernel], None] | None = None
        self._kernels: dict[tuple[Piece, ...], tuple[Kernel, list[list[e.Source]]]] = {}
        self._scalars: dict[tuple[Index, DType], Scalar] = {}
        self._packings: dict[Nest, tuple[Algorithm, list[e.Source]]] = {}  # and the slots it reads
        self._variants: dict[tuple[Piece, ...], list[Sequence[Schedule]]] = {}
        self._packed: dict[tuple[Nest, tuple[Buffer, ...]], Buffer] = {}
        # By the identity of a config, which is slow to print, and is kept so that none reuses it.
        self._texts: dict[int, tuple[str, Schedule]] = {}

    def plan(
        self, inputs: tuple[Buffer, ...], outputs: tuple[Buffer, ...], launches: Sequence[Launch]
    ) -> Plan:
        """A run also says how large each buffer is, so that memory can follow."""
        for buffer in (
            *inputs,
            *outputs,
            *(b for launch in launches for each in launch.variants for b in each.arguments),
        ):
            if is_dynamic(buffer.size):
                self._scalar(Index.of(buffer.bytes), DType.I64)
        setup, scalars = tuple(self.setup), tuple(self._scalars.values())
        return Plan(inputs, outputs, setup, tuple(launches), scalars)

    def _scalar(self, extent: Index | None, dtype: DType) -> Scalar:
        assert extent is not None
        return self._scalars.setdefault((extent, dtype), Scalar(str(extent), dtype, extent))

    def step(self, group: Group) -> _Step:
        return self._step(group, group.algorithm, group.operands)

    def _step(self, group: Group, algorithm: Algorithm, operands: tuple[e.Source, ...]) -> _Step:
        if (nest := algorithm.nest) not in self.options:
            slots = (each for each in e.tensors(nest.value) if isinstance(each, Slot))
            kept = frozenset(slot for slot in slots if operands[slot.number] in self._shared)

            def trace(config: Schedule) -> Kernel:
                pieces = self._kernel([_Step(group, nest, operands, config)], [Overlap()])
                return self._kernels[pieces][0]

            configs = candidates(algorithm, self.chip, kept)
            if group.buffer.role is not Role.PACKED:  # which is filled only once
                configs = reconsidered(algorithm, configs, self.chip, kept, trace)
            self.options[nest] = configs
        return _Step(group, nest, operands, self.options[nest][0])

    @choosing()
    def side_by_side(self, groups: Sequence[Group]) -> list[list[_Step]]:
        """Nests that need no order share a launch: Q, K and V do, and then so do their norms."""
        rounds: list[list[_Step]] = []
        for step in map(self.step, groups):
            for place in reversed(range(max(len(rounds) - _WINDOW, 0), len(rounds))):
                steps, before = rounds[place], rounds[place - 1] if place else []
                if any(conflict(each.group, step.group) for each in steps):
                    rounds.append([step])
                    break
                joined = [*steps, step]
                if alike := self._with_one_block_size(joined) or self._small(joined, before):
                    steps[:] = alike
                    break
            else:
                rounds.append([step])
        return rounds

    def _with_one_block_size(self, steps: Sequence[_Step]) -> list[_Step]:
        """The steps with configs that can share a launch, if they have any and would gain."""
        if len(steps) > _MOST_BESIDE or not isinstance(steps[-1].config, Matvec | TiledMatmul):
            return []
        # Matmuls that each fill the chip twice over gain nothing, and compete for the cache.
        ends = (s.config for s in (steps[0], steps[-1]))
        blocks = [each.tiles if isinstance(each, TiledMatmul) else 0 for each in ends]
        fewest = min(map(likely, blocks)) // (_SHRINKAGE if is_dynamic(*blocks) else 1)
        if isinstance(steps[-1].config, TiledMatmul) and fewest >= 2 * self.chip.processors:
            return []
        if _factors(steps[0].group).isdisjoint(_factors(steps[-1].group)):
            return []
        options = [self.options[step.nest] for step in steps]
        largest = _largest(steps)
        return _configured(steps, together(options, largest, steps[largest].nest in self.tuned))

    def _small(self, steps: Sequence[_Step], before: Sequence[_Step]) -> list[_Step]:
        """Likewise for what follows nests that were side by side, if its time is all waiting."""
        written = {buffer for step in before for buffer in step.group.contents}
        follows = all(not written.isdisjoint(step.group.operands) for step in steps)
        if len(steps) > _MOST_BESIDE or len(before) < 2 or not follows:
            return []
        return _configured(steps, in_one_wave([(s.nest, s.config) for s in steps], self.chip))

    def varied(self, steps: Sequence[_Step], overlaps: Sequence[Overlap]) -> Launch:
        """A launch with its variants, whose own buffers take no memory unless they are chosen."""
        if (key := tuple(map(self._piece, steps, overlaps))) not in self._variants:
            self._variants[key] = self._variants_of(steps, overlaps)
        if len(every := self._variants[key]) == 1:
            return self.launch(steps, overlaps)
        choice = variants.cheapest([cast(Tiled, each[_largest(steps)]) for each in every])
        gaps = (choice.number - n for n in range(len(every)))
        first, *others = (
            self.launch(_configured(steps, configs), overlaps, 1 - smaller(gap * gap, 1))
            for configs, gap in zip(every, gaps, strict=True)
        )
        return replace(first, others=tuple(others), choice=self._scalar(choice, DType.I32))

    def _variants_of(
        self, steps: Sequence[_Step], overlaps: Sequence[Overlap]
    ) -> list[Sequence[Schedule]]:
        every: list[Sequence[Schedule]] = [[step.config for step in steps]]
        for config, sizes in variants.rivals(steps[_largest(steps)].config):
            configs: Sequence[Schedule] = [config]
            if len(steps) > 1:
                with supposing(sizes):
                    configs = beside(config, [variants.ranked(step.config) for step in steps])
            with suppress(KernelError):  # it does not fit the chip after all
                if configs:
                    self._kernel(_configured(steps, configs), overlaps)
                    every.append(configs)
        return every

    def _kernel(self, steps: Sequence[_Step], overlaps: Sequence[Overlap]) -> tuple[Piece, ...]:
        pieces = tuple(map(self._piece, steps, overlaps))
        if pieces not in self._kernels:
            with originating_in(next(reversed(steps[0].group.origins), "")):
                self._kernels[pieces] = build(pieces, self.chip)
            if self.begin:
                self.begin(self._kernels[pieces][0])
        return pieces

    def launch(self, steps: Sequence[_Step], overlaps: Sequence[Overlap], used: int = 1) -> Launch:
        """`used` is 1 in the runs that take it, and 0 in the others."""
        kernel, tensors = self._kernels[pieces := self._kernel(steps, overlaps)]
        pairs = zip(steps, tensors, strict=True)
        arguments = tuple(self._buffer(step, each, used) for step, own in pairs for each in own)
        origins = tuple(dict.fromkeys(name for step in steps for name in step.group.origins))
        config, blocks = "; ".join(p.text for p in pieces), sum(p.blocks for p in pieces)
        scalars = tuple(self._scalar(each.extent, each.dtype) for each in kernel.scalars)
        grid = self._scalar(Index.of(blocks), DType.I32) if is_dynamic(blocks) else None
        return Launch(kernel, arguments, origins, _traffic(steps), config, scalars, grid)

    def routine(self, group: OpaqueGroup, traced: Traced) -> Launch:
        scalars = tuple(self._scalar(each.extent, each.dtype) for each in traced.kernel.scalars)
        grid = self._scalar(traced.blocks, DType.I32) if traced.blocks else None
        return replace(opaque_launch(group, traced), scalars=scalars, blocks=grid)

    def _piece(self, step: _Step, overlap: Overlap) -> Piece:
        if (number := id(step.config)) not in self._texts:
            self._texts[number] = repr(step.config), step.config
        return Piece(step.nest, step.config, self._texts[number][0], overlap)

    def _buffer(self, step: _Step, tensor: e.Source, used: int) -> Buffer:
        match tensor:
            case Own(Role.OUTPUT):
                return list(step.group.contents)[tensor.store]
            case Own(role, name, dtype, size):
                count = size if role is Role.FAULT else size * used
                return Buffer(f"{step.group.buffer}.{name}", role, dtype, (count,))
            case Buffer():
                return tensor
            case Packed(nest):
                return self._pack(step, nest)
        return _operand(step, tensor)

    def _pack(self, step: _Step, recipe: Nest) -> Buffer:
        if recipe not in self._packings:
            self._packings[recipe] = Algorithm(recipe.abstracted()), e.tensors(*recipe.roots)
        algorithm, slots = self._packings[recipe]
        operands = tuple(_operand(step, slot) for slot in slots)
        if (key := (algorithm.nest, operands)) not in self._packed:
            name = f"packed{len(self._packed)}"
            self._packed[key] = Buffer(name, Role.PACKED, recipe.value.dtype, (recipe.size,))
            reason = "a kernel reads it in this layout"
            group = Group(recipe, self._packed[key], step.group.origins, reason)
            self.setup.append(self.launch([self._step(group, algorithm, operands)], [Overlap()]))
        return self._packed[key]


def opaque_launch(group: OpaqueGroup, traced: Traced) -> Launch:
    buffers, kernel = (*group.operands, *group.results), traced.kernel
    places = group.routine.places
    for tensor, place in enumerate(places):
        if traced.writes(tensor) and place < len(group.operands):
            raise KernelError(
                f"node {group.origins[0]!r}: {kernel.name} writes to "
                f"`{kernel.parameters[tensor].name}`, which is an input of the operator"
            )
    arguments = [buffers[places[source]] for source in traced.sources]
    traffic = sum(likely(buffer.bytes) for buffer in set(arguments))
    if len(arguments) < len(kernel.parameters):
        arguments.append(Buffer(f"{group.results[0]}.fault", Role.FAULT, DType.U32, (1,)))
    return Launch(kernel, tuple(arguments), group.origins, traffic, collective=traced.collective)

"""Finds the first launch that goes wrong. The plans and their code are those of the whole run."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import measure
from fusewright.core.index import Index
from fusewright.errors import InputError, KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph.nodes import Input, Node, at_sizes
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.simulator import SimulatorDevice
from fusewright.session.plans import SizedPlan
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.judging import Outcome, has_coarse_sums, judge
from fusewright.tools.analysis.kernels import StoreFacts, stores_of
from fusewright.tools.tolerance import Comparison, compare


@dataclass(frozen=True)
class CheckedLaunch:
    number: int  # as in `KernelFacts`
    trip: int  # how often the run had launched it before
    launch: Launch
    outcome: Outcome
    comparison: Comparison
    store: StoreFacts | None  # the one that this is about, if the launch has several


class _Stop(Exception):
    pass


class Localiser:
    """Each launch is compared with the reference of its own nodes, on the values that it read.

    So the error of earlier launches is not held against it.
    """

    def __init__(self, compilation: Compilation, tolerance: float | None) -> None:
        self._compilation, self._tolerance = compilation, tolerance
        self._stepper, self._launched = Stepper(compilation.device), 0
        self._seen: dict[Launch, tuple[int, int]] = {}  # a number and a trip
        self.worst: dict[Launch, CheckedLaunch] = {}
        self.first: dict[Outcome, CheckedLaunch] = {}
        self.is_wrong_together = False  # a whole plan does not give what its launches do alone

    def run(self, *, past_wrong: bool) -> None:
        self._past_wrong = past_wrong
        with suppress(_Stop):
            self._compilation.sized.run(self._compilation.tensors, self._check)

    def _check(self, sized: SizedPlan, feeds: Feeds) -> dict[str, AnyArray]:
        stepped = self._step_through(sized.whole.compiled, feeds, sized.live)
        try:
            outputs = sized.run_alone(feeds)
            sized.loaded.wait()
        except (KernelError, InputError):
            self.is_wrong_together = True
            raise _Stop from None
        for buffer in (each for each in sized.plan.outputs if each in stepped):
            alone = stepped[buffer]
            if compare(np.asarray(outputs[buffer.name]), alone, None).problem:
                self.is_wrong_together = True
        return outputs

    def _step_through(
        self, compiled: CompiledPlan, feeds: Feeds, live: LiveSizes
    ) -> dict[Buffer, Array]:
        plan, groups = compiled.plan, self._compilation.derivation(compiled).fused.groups
        values = {
            b: np.asarray(feeds[b.name]).astype(b.dtype.numpy, copy=False) for b in plan.inputs
        }
        fed = {buffer.name: value for buffer, value in values.items()}
        held = (node for group in groups for node in group.contents.values() if node)
        exact = at_sizes(held, live.sizes)
        known: dict[Node, Array] = {n: fed[n.name] for n in exact.values() if isinstance(n, Input)}
        launches = plan.chosen(live.scalars)
        last_use = {buffer: launch for launch in launches for buffer in launch.arguments}
        holders: dict[Buffer, list[Node]] = {}
        has_tf32 = self._compilation.recipe.allows_tf32
        for launch, group in zip(launches, groups, strict=True):
            stores = stores_of(launch, group)
            try:
                results = self._stepper.launch(
                    compiled, launch, [s.buffer for s in stores], values, live
                )
            except (KernelError, InputError) as error:  # a fault, or an index out of range
                self._note(launch, Outcome.WRONG, Comparison(str(error)))
                raise _Stop from None
            is_coarse = has_tf32 or has_coarse_sums(launch)
            tensors = {s: _tensor(s, results[s.buffer], exact) for s in stores}
            verdicts: dict[StoreFacts | None, tuple[Outcome, Comparison]] = {
                s: judge(exact[node], tensors[s], known, self._tolerance, is_coarse)
                for s in stores
                if (node := s.node)
            } or {None: (Outcome.UNCHECKED, Comparison(None))}
            worst = max(verdicts, key=lambda each: _badness(*verdicts[each]))
            self._note(launch, *verdicts[worst], worst if len(stores) > 1 else None)
            values |= results
            for (buffer, node, *_), tensor in tensors.items():
                if node and exact[node] not in known:
                    known[exact[node]] = tensor
                    holders.setdefault(buffer, []).append(exact[node])
            for buffer in launch.arguments:
                if buffer.role is Role.TEMPORARY and last_use[buffer] is launch:
                    values.pop(buffer, None)
                    for node in holders.pop(buffer, ()):
                        del known[node]
        return values

    def _note(
        self,
        launch: Launch,
        outcome: Outcome,
        comparison: Comparison,
        store: StoreFacts | None = None,
    ) -> None:
        number, trip = self._seen.get(launch, (self._launched, 0))
        self._seen[launch], self._launched = (number, trip + 1), self._launched + 1
        step = CheckedLaunch(number, trip, launch, outcome, comparison, store)
        self.first.setdefault(outcome, step)
        before = self.worst.setdefault(launch, step)
        if _badness(outcome, comparison) > _badness(before.outcome, before.comparison):
            self.worst[launch] = step
        if outcome is Outcome.WRONG and not self._past_wrong:
            raise _Stop


def _tensor(store: StoreFacts, data: Array, exact: Mapping[Node, Node]) -> Array:
    """What a buffer holds, with its axes in the model's order."""
    return (
        store.order.restored(data, exact[store.node].shape) if store.order and store.node else data
    )


def _badness(outcome: Outcome, comparison: Comparison) -> tuple[Outcome, float]:
    return outcome, comparison.error or 0.0


_POISON = 0xFF  # NaN in most float types, so that an element that is never written stands out
_MOST_LOADED = 64  # for the launches that a loop repeats


class Stepper:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._loaded = functools.lru_cache(_MOST_LOADED)(self._load)

    def launch(
        self,
        compiled: CompiledPlan,
        launch: Launch,
        results: Collection[Buffer],
        values: Mapping[Buffer, Array],
        live: LiveSizes,
    ) -> dict[Buffer, Array]:
        """`values` has what the inputs and the earlier launches hold. They are not changed."""
        read = tuple(b for b in dict.fromkeys(launch.arguments) if b in values and b not in results)
        loaded = self._loaded(compiled, launch, read, tuple(results))
        given: list[AnyArray] = [values[buffer].reshape(-1) for buffer in read]
        shapes = {b: [measure(Index.of(n), live.sizes) for n in b.shape] for b in results}
        for buffer in results:
            before = values[buffer] if buffer in values else _poisoned(buffer.dtype, shapes[buffer])
            given.append(self._device.copy_of(before.reshape(-1)))
        loaded.run(
            {str(place): tensor for place, tensor in enumerate(given)}, LiveSizes(live.scalars)
        )
        loaded.wait()
        filled = zip(results, given[len(read) :], strict=True)
        return {buffer: np.asarray(tensor).reshape(shapes[buffer]) for buffer, tensor in filled}

    def _load(
        self,
        compiled: CompiledPlan,
        launch: Launch,
        read: tuple[Buffer, ...],
        results: tuple[Buffer, ...],
    ) -> LoadedPlan:
        """Results become state, since a kernel may update only part of one."""
        fed = {
            old: Buffer(
                str(place), Role.INPUT if old in read else Role.STATE, old.dtype, (old.size,)
            )
            for place, old in enumerate((*read, *results))
        }
        arguments = tuple(fed.get(each, each) for each in launch.arguments)
        alone = replace(launch, arguments=arguments, others=(), choice=None)
        packed = {buffer for buffer in launch.arguments if buffer.role is Role.PACKED}
        setup = tuple(each for each in compiled.plan.setup if not packed.isdisjoint(each.arguments))
        excerpt = CompiledPlan(
            Plan(tuple(fed.values()), (), setup, (alone,), compiled.plan.scalars), compiled.chip
        )
        if not isinstance(self._device, SimulatorDevice):  # which needs none
            excerpt.code = {each.kernel: compiled.code[each.kernel] for each in (*setup, alone)}
        return self._device.load(excerpt)


def _poisoned(dtype: DType, shape: list[int]) -> Array:
    byte = 1 if dtype is DType.BOOL else _POISON
    return np.full(math.prod(shape) * dtype.bytes, byte, np.uint8).view(dtype.numpy)

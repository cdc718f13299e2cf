"""Finds the fastest config for each loop nest by timing them on the device. Internal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from rich.console import Console
from rich.progress import Progress

from fusewright.core.system import cache, host_memory
from fusewright.errors import InputError, KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.nest import Nest, Slot
from fusewright.plan.launches import Plan
from fusewright.plan.planner import repeated
from fusewright.schedule.heuristics import Schedule
from fusewright.target.chip import Chip
from fusewright.target.compile import generate

_MOST_TRIED = 16
_MOST_LAUNCHES, _COLD_BYTES = 16, 96 << 20  # enough distinct weights that none stays in a cache
_REPEATS, _NOISE = 10, 0.01


class Timed(Protocol):
    def time_run(self, feeds: Mapping[str, Any], repeats: int, /) -> float: ...


class Bench(Protocol):
    """What tuning needs of a device."""

    @property
    def name(self) -> str: ...

    def load_plan(self, plan: Plan, chip: Chip) -> Timed: ...


def tune(
    candidates: Mapping[Nest, Sequence[Schedule]], chip: Chip, device: Bench
) -> dict[Nest, Schedule]:
    """The best config for each nest that has a choice. Winners are remembered on disk."""
    winners: dict[Nest, Schedule] = {}
    unknown: dict[Nest, Sequence[Schedule]] = {}
    for nest, every in candidates.items():
        if len(options := every[:_MOST_TRIED]) > 1:
            remembered = (cache.read(_path(nest, chip, device)) or b"").decode(errors="replace")
            if known := next((each for each in options if repr(each) == remembered), None):
                winners[nest] = known
            else:
                unknown[nest] = options
    with Progress(console=Console(stderr=True), transient=True, disable=not unknown) as progress:
        bar = progress.add_task("Tuning", total=sum(map(len, unknown.values())))
        for nest, options in unknown.items():
            times = []
            for seconds in timings(nest, options, chip, device):
                times.append(seconds)
                progress.advance(bar)
            if min(times) == math.inf:
                continue
            good_enough = min(times) * (1 + _NOISE)
            winners[nest] = next(c for c, t in zip(options, times, strict=True) if t <= good_enough)
            cache.write(_path(nest, chip, device), repr(winners[nest]).encode())
    return winners


def timings(nest: Nest, options: Sequence[Schedule], chip: Chip, device: Bench) -> Iterator[float]:
    """Each config's seconds for one launch, in a row of launches as a model has them."""
    operands = _operands(nest)
    plans: list[Plan | None] = []
    for config in options:
        try:
            plans.append(repeated(nest, config, chip, operands))
        except KernelError:  # it does not fit the chip after all
            plans.append(None)
    generate([plan.launches[0].kernel for plan in plans if plan], chip)  # all at once, in parallel
    loaded = None
    for plan in plans:
        if plan is None:
            yield math.inf
            continue
        loaded = device.load_plan(plan, chip)  # the last one still holds the weights
        try:
            yield loaded.time_run({}, _REPEATS) / len(operands)
        except InputError:  # made-up indices were out of range
            yield math.inf


def _operands(nest: Nest) -> list[Mapping[Slot, Buffer]]:
    """Made-up operands for each launch, with weights of its own."""
    slots = [tensor for tensor in e.tensors(*nest.roots) if isinstance(tensor, Slot)]
    indices = set(e.tensors(*(lookup.value for lookup in e.lookups(*nest.roots))))
    random = np.random.default_rng(0)

    def made_up(slot: Slot) -> Buffer:
        host_memory.require(slot.size * slot.dtype.bytes)
        count = min(slot.size, 1 << 20)
        if slot.dtype.is_float:
            sample = random.standard_normal(count, np.float32)
        else:
            sample = random.integers(0, 1 if slot in indices else 256, count).astype(np.float32)
        with np.errstate(all="ignore"):
            data = np.resize(sample.astype(slot.dtype.numpy), slot.size)
        return Buffer(str(slot), Role.CONSTANT, slot.dtype, data.shape, data)

    shared = {slot: made_up(slot) for slot in slots if not slot.is_constant}
    weights = sum(slot.size * slot.dtype.bytes for slot in slots if slot.is_constant)
    launches = max(2, min(_MOST_LAUNCHES, -(-_COLD_BYTES // max(weights, nest.traffic // 8, 1))))
    return [shared | {s: made_up(s) for s in slots if s.is_constant} for _ in range(launches)]


def _path(nest: Nest, chip: Chip, device: Bench) -> Path:
    """A winner is known by its text, so one that no longer exists is simply searched for again."""
    return cache.path("tuning", f"{device.name} {chip.name} {chip.processors} {nest.digest} {nest}")

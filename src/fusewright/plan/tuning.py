"""Finds the fastest config for each loop nest by timing them on the device. Internal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from fusewright.core.extents import likely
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

# Loads a plan, and gives what measures its seconds from a number of repeats.
Timer = Callable[[Plan], Callable[[int], float]]


def fastest(
    subject: str, names: Sequence[str], times: Iterable[float], noise: float = 0.0
) -> int | None:
    """The place of the first option that is within `noise` of the fastest, unless none can run.

    `times` is read only if no winner is remembered on disk. A winner is known by its name, so one
    that no longer exists is simply searched for again.
    """
    entry = cache.path("tuning", subject)
    if (remembered := (cache.read(entry) or b"").decode(errors="replace")) in names:
        return names.index(remembered)
    if (least := min(seconds := list(times))) == math.inf:
        return None
    place = next(n for n, each in enumerate(seconds) if each <= least * (1 + noise))
    cache.write(entry, names[place].encode())
    return place


def tune(
    candidates: Mapping[Nest, Sequence[Schedule]], chip: Chip, device: str, timer: Timer
) -> dict[Nest, Schedule]:
    """The best config for each nest that has a choice, on the device of this name."""
    from rich.console import Console  # which is slow to import
    from rich.progress import track

    choices = {nest: every[:_MOST_TRIED] for nest, every in candidates.items() if len(every) > 1}
    console, winners = Console(stderr=True), {}
    show = partial(track, console=console, transient=True, disable=not console.is_terminal)
    atoms = [atom.name for atom in chip.atoms]  # TF32's may be among them
    for number, (nest, options) in enumerate(choices.items(), 1):
        title = f"Tuning kernel {number} of {len(choices)}"
        shown = show(_timings(nest, options, chip, timer), title, len(options))
        subject = f"{device} {chip.name} {chip.processors} {atoms} {nest.digest} {nest}"
        if (place := fastest(subject, [*map(repr, options)], shown, _NOISE)) is not None:
            winners[nest] = options[place]
    return winners


def _timings(nest: Nest, options: Sequence[Schedule], chip: Chip, timer: Timer) -> Iterator[float]:
    """Each config's seconds for one launch, in a row of launches as a model has them."""
    operands = _operands(nest)
    plans: list[Plan | None] = []
    for config in options:
        try:
            plans.append(repeated(nest, config, chip, operands))
        except KernelError:  # it does not fit the chip after all
            plans.append(None)
    generate([plan.launches[0].kernel for plan in plans if plan], chip)  # all at once, in parallel
    for plan in plans:
        if plan is None:
            yield math.inf
            continue
        measure = timer(plan)  # the last one still holds the weights
        try:
            yield measure(_REPEATS) / len(operands)
        except InputError:  # made-up indices were out of range
            yield math.inf


def _operands(nest: Nest) -> list[Mapping[Slot, Buffer]]:
    """Made-up operands for each launch, with weights of its own."""
    slots = [tensor for tensor in e.tensors(*nest.roots) if isinstance(tensor, Slot)]
    indices = set(e.tensors(*(lookup.value for lookup in e.lookups(*nest.roots))))
    random = np.random.default_rng(0)

    def made_up(slot: Slot) -> Buffer:
        host_memory.require((size := likely(slot.size)) * slot.dtype.bytes)
        count = min(size, 1 << 20)
        if slot.dtype.is_float:
            sample = random.standard_normal(count, np.float32)
        else:
            sample = random.integers(0, 1 if slot in indices else 256, count).astype(np.float32)
        with np.errstate(all="ignore"):
            data = np.resize(sample.astype(slot.dtype.numpy), size)
        return Buffer(str(slot), Role.CONSTANT, slot.dtype, data.shape, data)

    shared = {slot: made_up(slot) for slot in slots if not slot.is_constant}
    weights = sum(slot.size * slot.dtype.bytes for slot in slots if slot.is_constant)
    launches = max(2, min(_MOST_LAUNCHES, -(-_COLD_BYTES // max(weights, nest.traffic // 8, 1))))
    return [shared | {s: made_up(s) for s in slots if s.is_constant} for _ in range(launches)]

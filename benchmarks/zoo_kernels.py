"""Each kernel's measured time beside its estimate."""

import functools
import itertools
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import checkout  # noqa: F401
import torch
from torch.profiler import ProfilerActivity, profile

from fusewright import passes
from fusewright.session import stored_plans
from fusewright.tools.analysis.cliffs import outlook


@contextmanager
def estimating(rows):
    """Adds a row for each launch of what is compiled meanwhile, which no cache may supply."""
    plan, known = passes.plan, {}

    def observe(chip, made, derivation):
        for launch, group in zip(made.launches, derivation.fused.groups, strict=True):
            if launch.kernel not in known:
                known[launch.kernel] = outlook(launch, group, chip).figures
            row = {"name": launch.kernel.name, "config": launch.config}
            rows.append(row | {"estimate": known[launch.kernel]})

    def observed(graph, chip, tuner, _, *rest):
        return plan(graph, chip, tuner, functools.partial(observe, chip), *rest)

    with (
        mock.patch.object(passes, "plan", observed),
        mock.patch.object(stored_plans, "recalled", lambda graph, chip, make: make()),
    ):
        yield


def timed(rows, call):
    """A kernel's time runs from the end of the one before it, since launches overlap."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(2):  # the first is slowed by the profiler's own start
            call()
            torch.cuda.synchronize()
    events = [each for each in profiler.events() if each.device_type.name == "CUDA"]
    events = sorted(events, key=lambda event: event.time_range.end)[len(events) // 2 :]
    named = defaultdict(list)
    for row in rows:
        named[row["name"]].append(row)
    turns, found, end = {name: itertools.cycle(each) for name, each in named.items()}, [], 0
    for event in events:
        row = next(turns[event.name]) if event.name in turns else {"name": event.name}
        took, end = event.time_range.end - max(end, event.time_range.start), event.time_range.end
        found.append(row | {"seconds": took / 1e6})
    return found


def slowest(kernels, count=8):
    """A line for each of the names that take longest in all."""
    named = defaultdict(list)
    for each in kernels:
        named[each["name"]].append(each)
    totals = {name: sum(each["seconds"] for each in same) for name, same in named.items()}
    for name in sorted(totals, key=totals.get, reverse=True)[:count]:
        same = named[name]
        line = f"{len(same):7} x {totals[name] / len(same) * 1e6:8.1f} us  {name[:70]}"
        if guess := same[0].get("estimate"):
            line += f"; estimated {guess['seconds'] * 1e6:.1f}, by {guess['limit']}"
            line += ", a cliff" * guess["is_cliff"]
        yield line

"""Random chains of views, arithmetic and reductions against the reference."""

import pytest

from fusewright import passes
from fusewright.schedule.generic import choice
from tests.models.random_graphs import RandomGraph
from tests.support.graph_runner import SM_80, SMALL_GPU, WIDE_WARPS
from tests.support.sweeps import sweep

BATCHES, BATCH = range(4), 20


def problems(target, first, steps=None):
    found = {seed: RandomGraph(seed, steps).problem(target) for seed in range(first, first + BATCH)}
    return {seed: problem for seed, problem in found.items() if problem}


@pytest.mark.parametrize("batch", sweep(BATCHES, quick=[0, 1]))
def test_on_each_target(target, batch):
    assert not problems(target, batch * BATCH)


@pytest.mark.parametrize("batch", sweep(BATCHES[:3], quick=[0]))
@pytest.mark.parametrize(
    ("chip", "first"),
    [(SM_80, 1000), (WIDE_WARPS, 2000), (SMALL_GPU, 3000)],
    ids=["sm_80", "64-lanes", "2-processors"],
)
def test_on_other_chips(chip, first, batch):
    assert not problems(chip, first + batch * BATCH)


@pytest.mark.each_once
@pytest.mark.parametrize("target", [{"target": "cpu"}, SMALL_GPU], ids=["cpu", "simulator"])
@pytest.mark.parametrize("launch_cost", [0, 1 << 30])
def test_whatever_the_costs_are(target, launch_cost, monkeypatch):
    monkeypatch.setattr(passes, "launch_cost", lambda chip: launch_cost)
    monkeypatch.setattr(choice, "_SPLIT_WORK", 8)
    assert not problems(target, 4000, steps=12)

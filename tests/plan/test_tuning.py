import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.fusion.algorithm import Algorithm
from fusewright.graph import builder as b
from fusewright.plan import tuning
from fusewright.schedule.heuristics import candidates
from tests.models import workloads
from tests.support import oracle
from tests.support.graph_runner import SM_90, Sketch, groups


class Stopwatch:
    """A device on which the kernel that uses the least shared memory is the fastest."""

    def __init__(self):
        self.timed = []

    def __call__(self, plan):
        self.timed.append(plan.launches[0].kernel)
        return lambda repeats: float(self.timed[-1].shared_bytes)


def tune(nest, device):
    return tuning.tune({nest: candidates(Algorithm(nest), SM_90)}, SM_90, "a stand-in", device)


@pytest.fixture
def nest(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_MOST_TRIED", 4)
    s = Sketch(DType.F16)
    (group,) = groups(s.graph(b.matmul(s.input(128, 256), s.weights(256, 128))))
    return group.algorithm.nest


def test_the_fastest_config_wins_and_is_remembered(nest):
    first, second = Stopwatch(), Stopwatch()
    winner = tune(nest, first)[nest]
    sizes = [kernel.shared_bytes for kernel in first.timed]
    assert len(set(sizes)) > 1
    assert repr(winner) == repr(candidates(Algorithm(nest), SM_90)[sizes.index(min(sizes))])
    assert repr(tune(nest, second)[nest]) == repr(winner)
    assert not second.timed


def test_a_damaged_memory_is_searched_again(nest, tmp_path):
    tune(nest, Stopwatch())
    (entry,) = (tmp_path / "tuning").iterdir()
    entry.write_bytes(b"\xff\x00")
    tune(nest, device := Stopwatch())
    assert device.timed


def test_a_cache_that_cannot_be_written_costs_only_the_memory(nest, tmp_path):
    (tmp_path / "tuning").write_text("a file is in the way")
    assert nest in tune(nest, Stopwatch())


def test_the_simulator_cannot_tune():
    with pytest.raises(fw.FusewrightError, match="simulate"):
        fw.compile(workloads.matvec(8, 32)[0], "sm_90", tune=True, simulate=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tuned_program_is_right(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_MOST_TRIED", 3)
    layer = workloads.moe(experts=8, hidden=256, inner=256, dtype=np.float16)
    for model, feeds in (workloads.gemm_reshape_gelu(70, 128), layer):
        got = fw.compile(model, device, tune=True).run(feeds)
        assert oracle.mismatch(got, oracle.expected(model, feeds)) is None

"""Random graphs give the right results as their sizes grow, shrink and come to nothing."""

import pytest

from tests.models.varying_graphs import STEPS, VaryingGraph
from tests.support.sweeps import sweep

_NAMES = list(STEPS)
# Between them, these have every step.
_COVERING = [_NAMES[start :: len(_NAMES) // 3] for start in range(len(_NAMES) // 3)]
_LEAST_SHARED = 4  # of a graph's 12 sizes, those that meet a plan which is there already


@pytest.mark.parametrize("steps", _COVERING, ids="-".join)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_step(steps, device):
    assert VaryingGraph(0, 24, steps).check(target=device) >= _LEAST_SHARED


@pytest.mark.parametrize("seed", sweep([0, 1, 208, 268], quick=[208, 268]))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_random_graph(seed, device):
    assert VaryingGraph(seed).check(target=device) >= _LEAST_SHARED


@pytest.mark.parametrize(
    ("chip", "seed"),
    sweep(
        [("sm_90", 100), ("sm_90", 101), ("sm_80", 102), ("gfx942", 103), ("gfx1100", 104)],
        quick=[("sm_90", 100), ("gfx942", 103)],
    ),
)
def test_a_random_graph_in_the_simulator(chip, seed):
    assert VaryingGraph(seed, 12).check(target=chip, simulate=True) >= _LEAST_SHARED

"""A GPU launch with run-time extents has variants, and a run takes the one that suits it."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.extents import Assumptions, assuming, measure
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion.buffer import Role
from fusewright.language import CopyAtom
from fusewright.plan.variants import Cost
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import find_target
from fusewright.schedule.heuristics import candidates
from tests.models.building import model_of
from tests.runtime.test_cuda_stand_in import Machine

WEIGHTS = (np.random.default_rng(0).standard_normal((2048, 128)) / 32).astype(np.float16)
PRODUCT = OnnxModel(
    model_of("(float16[n, 2048] x) => (float16[n, 128] y)", "y = MatMul (x, w)", w=WEIGHTS)
)
ATTENTION = OnnxModel(
    model_of(
        "(float16[2, n, 64] x) => (float16[2, n, 64] y)",
        "t = Transpose <perm = [0, 2, 1]> (x)  u = MatMul (x, t)v = Softmax (u)  y = MatMul (v, x)",
    )
)


def compiled_for(model, chip, likely):
    with assuming(assumptions := Assumptions({"n": likely})):
        n = assumptions.dimension("n", 1, 1 << 14)
        shape = tuple(n if each == "n" else each for each in model.inputs[0].shape)
        return CompiledPlan(passes.plan(model.graph({"x": shape}), chip), chip)


def chosen(compiled, size):
    (launch,) = compiled.plan.chosen(compiled.at({"n": size}).scalars)
    return launch


def test_each_size_gets_a_config_that_is_nearly_as_good_as_a_pinned_plans():
    chip = find_target("sm_90").chip
    compiled = compiled_for(PRODUCT, chip, 4096)
    assert 2 < len(compiled.plan.variants) <= 8
    for size in (1024, 2048, 4096):
        (group,) = passes.fused(PRODUCT.graph({"x": (size, 2048)}), chip).groups
        clocks = {repr(each): Cost.of(each).clocks for each in candidates(group.algorithm, chip)}
        assert clocks[chosen(compiled, size).config] <= 1.05 * min(clocks.values())


CONVOLUTION = OnnxModel(
    model_of(
        "(float[n, 256, 14, 14] x) => (float[n, 256, 14, 14] y)",
        "y = Conv <pads = [1, 1, 1, 1]> (x, w)",
        w=np.ones((256, 256, 3, 3), np.float32),
    )
)


@pytest.mark.parametrize("batch", [3, 8, 21, 32])
def test_no_thread_gathers_a_float32_convolution_s_pixels(batch):
    """On Hopper, that takes the instructions that multiply-adds could have."""
    chip = find_target("sm_90").chip
    *_, group = passes.fused(CONVOLUTION.graph({"x": (batch, 256, 14, 14)}), chip).groups
    stagings = candidates(group.algorithm, chip)[0].stagings.values()
    assert all(each.is_direct and each.atom is CopyAtom.TILE for each in stagings)


def test_blocks_that_could_share_an_sm_are_expected_to():
    chip = find_target("sm_90").chip
    *_, group = passes.fused(CONVOLUTION.graph({"x": (32, 256, 14, 14)}), chip).groups
    config = next(x for x in candidates(group.algorithm, chip) if x.resident_blocks == 2)
    clocks = [Cost.of(config).estimate.clocks(n * chip.processors, 72) for n in (1, 2, 3, 4)]
    assert clocks[0] == clocks[1] < clocks[2] == clocks[3]


def test_a_variant_that_is_not_chosen_takes_no_memory():
    weights = np.tile(WEIGHTS, (4, 1))
    deep = model_of("(float16[n, 8192] x) => (float16[n, 128] y)", "y = MatMul (x, w)", w=weights)
    compiled = compiled_for(OnnxModel(deep), find_target("sm_90").chip, 1024)
    own = [(x, b) for x in compiled.plan.variants for b in x.arguments if b.role is Role.TEMPORARY]
    assert own  # some split K
    for size in (200, 1024, 16384):
        for launch, buffer in own:
            is_chosen = launch is chosen(compiled, size)
            assert (measure(buffer.bytes.index, {"n": size}) > 0) == is_chosen


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_without_a_loop_runs_only_on_one_tile_of_keys(chip):
    target = find_target(chip, simulate=chip != "cuda")
    compiled = compiled_for(ATTENTION, target.chip, 40)
    loaded, singles = target.open().load(compiled), set()
    for size in (40, 1, 64, 65, 150):
        x = np.random.default_rng(size).standard_normal((2, size, 64)).astype(np.float16) / 2
        weights = np.exp(x.astype(float) @ x.astype(float).transpose(0, 2, 1))
        got = loaded.run({"x": x}, compiled.at({"n": size}))["y"]
        np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True) @ x, atol=5e-3)
        singles.add("is_single=True" in chosen(compiled, size).config)
    assert singles == {True, False}


def test_graphs_follow_the_variant_the_grid_and_the_arena():
    machine = Machine()
    compiled = compiled_for(PRODUCT, machine.chip, 256)
    loaded, seen = machine.load(compiled.plan), set()
    for size in (50, 49, 48, 47, 46, 45, 130, 50, 400, 50):
        x = np.random.default_rng(size).standard_normal((size, 2048)).astype(np.float16)
        got = loaded.run({"x": x}, compiled.at({"n": size}))["y"]
        np.testing.assert_allclose(got, x.astype(np.float32) @ WEIGHTS, atol=1e-2)
        seen.add(chosen(compiled, size))
    assert len(seen) > 1 and machine.api.calls["cuGraphExecKernelNodeSetParams"]


def test_device_memory_follows_the_sizes_that_were_met():
    machine, peaks = Machine(), []
    compiled = compiled_for(ATTENTION, machine.chip, 64)  # its bound is 16,384
    loaded = machine.load(compiled.plan)
    for size in (64, 8, 256):
        x = np.zeros((2, size, 64), np.float16)
        loaded.run({"x": x}, compiled.at({"n": size}))
        peaks.append(machine.api.peak)
    assert peaks[0] == peaks[1] < peaks[2] < 10 * x.nbytes


def test_siblings_share_a_launch_unless_a_quarter_of_the_likely_work_fills_the_chip():
    sizes = "(float16[n, 2048] x) => (float16[n, 128] y, float16[n, 64] z)"
    model = OnnxModel(
        model_of(sizes, "y = MatMul (x, w)  z = MatMul (x, v)", w=WEIGHTS, v=WEIGHTS[:, :64])
    )
    chip = replace(find_target("sm_90").chip, processors=8)
    assert len(passes.plan(model.graph({"x": (4096, 2048)}), chip).launches) == 2
    assert [len(compiled_for(model, chip, n).plan.launches) for n in (4096, 16384)] == [1, 2]

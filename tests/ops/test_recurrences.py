"""The kernels of recurrent layers, against the same steps in NumPy."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.ops.routines.causal_convolution import convolved
from fusewright.ops.routines.delta_rule import DeltaHeads, delta_rule
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.tools.check.routines import convolution_step, delta_step, stepped
from fusewright.tools.tolerance import mismatch
from tests.support import amd_code, ptxas
from tests.support.graph_runner import Sketch
from tests.support.sweeps import AMD_CHIPS

SLOTS, SPOILT = 7, 3  # the slot that holds NaN
REAL, ODD = DeltaHeads(16, 32, 128, 128), DeltaHeads(2, 6, 6, 5)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
PLACES = ["cpu", "sm_90", "gfx942", "gfx1100", GPU]


def runs_for(rows):
    if rows == 1:  # in place, padding, a fresh start, and two from one snapshot
        return [(1, 1, 1), (-1, -1, 0), (-1, SPOILT, 1), (0, 2, 1), (0, 4, 1)]
    # One text leaves a snapshot and goes on, and the next starts from that snapshot.
    first = [(-1, SPOILT, rows), (SPOILT, 1, rows), (1, 1, 1)]
    return [*first, (SPOILT, 4, 2), (0, 0, rows - 1), (-1, -1, 0)]


def check(place, s, build, step, tokens, state, dtype):
    """`tokens` are [blocks, rows, ...], and get NaN in their padding."""
    runs = np.int32(runs_for(tokens[0].shape[1]))
    is_real = np.arange(tokens[0].shape[1]) < runs[:, 2:]
    for each in tokens:
        each[~is_real] = np.nan
    states = s.normal(SLOTS, *state).astype(dtype.numpy)
    states[SPOILT] = np.nan
    results, want = stepped(step, tokens, states, runs)

    given = b.state("states", dtype, states.shape)
    out, updated = build(*map(s.fed, tokens), given, s.fed(runs))
    compiler = Compiler(find_target(place, simulate=place not in ("cpu", "cuda")))
    loaded = compiler.device.load(
        compiler.compile(b.finish([*s.inputs, given], {"y": out}, [updated]))
    )
    held = compiler.device.copy_of(states)
    got = np.asarray(loaded.run(s.feeds | {"states": held})["y"])
    wanted = {"y": results.astype(got.dtype), "states": want.astype(dtype.numpy)}
    assert mismatch({"y": got[is_real], "states": np.asarray(held)}, wanted) is None


def check_convolution(place, dtype, rows, channels, count):
    s = Sketch(dtype)
    x, taps = s.normal(len(runs_for(rows)), rows, channels), s.normal(count, channels)

    def build(x, states, runs):
        return convolved(x, b.constant(taps), states, runs)

    def step(state, x):
        return convolution_step(state, x, taps.astype(float))

    check(place, s, build, step, [x], (count - 1, channels), dtype)


def check_rule(place, dtype, rows, heads):
    s, blocks = Sketch(dtype), len(runs_for(rows))
    gates = s.rng.random((2, blocks, rows, heads.value_heads), np.float32) ** 0.2
    tokens = [s.normal(blocks, rows, heads.channels), *gates]
    build, step = (lambda *given, f=f: f(*given, heads) for f in (delta_rule, delta_step))
    check(place, s, build, step, tokens, heads.state, DType.F32)


@pytest.mark.parametrize(
    ("dtype", "rows", "channels", "count"),
    [(DType.BF16, 1, 48, 4), (DType.BF16, 16, 520, 4), (DType.F32, 4, 7, 6), (DType.F32, 4, 6, 2)],
)
@pytest.mark.parametrize("place", PLACES)
def test_a_convolution_goes_on_from_its_last_inputs(place, dtype, rows, channels, count):
    check_convolution(place, dtype, rows, channels, count)


@pytest.mark.parametrize(
    ("dtype", "rows", "heads"),
    [
        (DType.BF16, 1, DeltaHeads(1, 2, 128, 40)),
        (DType.BF16, 8, DeltaHeads(1, 1, 64, 8)),
        (DType.F32, 4, ODD),
    ],
)
@pytest.mark.parametrize("place", PLACES)
def test_the_delta_rule_goes_on_from_its_state(place, dtype, rows, heads):
    check_rule(place, dtype, rows, heads)


@pytest.mark.parametrize("place", ["cpu", "sm_90"])
def test_a_block_of_several_stages(place):
    check_rule(place, DType.F32, 32, DeltaHeads(1, 1, 256, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 64])
def test_a_real_layer_on_a_gpu(rows):
    check_convolution("cuda", DType.BF16, rows, REAL.channels, 4)
    check_rule("cuda", DType.BF16, rows, REAL)


@pytest.mark.each_once
@pytest.mark.parametrize(("blocks", "rows"), [(64, 1), (32, 64)])
@pytest.mark.parametrize("chip", ["sm_75", "sm_90", *AMD_CHIPS])
def test_a_real_layer_spills_nothing(chip, blocks, rows):
    s = Sketch(DType.BF16)
    runs, gates = s.unfed(blocks, 3, dtype=DType.I32), s.unfed(blocks, rows, 32, dtype=DType.F32)
    inputs = b.state("inputs", DType.BF16, (SLOTS, 3, REAL.channels))
    states = b.state("states", DType.F32, (SLOTS, *REAL.state))
    x, taps = s.unfed(blocks, rows, REAL.channels), s.unfed(4, REAL.channels)
    mixed, moved = convolved(x, taps, inputs, runs)
    out, updated = delta_rule(mixed, gates, gates, states, runs, REAL)
    graph = b.finish([*s.inputs, inputs, states], {"y": out}, [moved, updated])
    compiled = Compiler(find_target(chip)).compile(graph)
    assert len(compiled.plan.launches) == 2, "a state is copied"
    for code in compiled.code.values():
        is_amd = chip in ARCHITECTURES
        used = amd_code.resources(code.binary) if is_amd else ptxas.assemble(code.assembly, chip)
        assert not used.spills

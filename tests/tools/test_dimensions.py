"""Ranges on the command line, and what `inspect` says about dimensions."""

import numpy as np
import onnx
import pytest

from tests.models.building import model_of, parsed


@pytest.fixture(autouse=True)
def model(fusewright):
    signature = "(float[n, m] a, float[n, m] b) => (float[n, m] y)"
    onnx.save(model_of(signature, "y = Add (a, b)"), "sum.onnx")


def test_compile_keeps_every_plan_for_a_chip_that_is_absent(fusewright):
    status, printed, _ = fusewright("compile sum.onnx --target sm_90 --shape a=1..4x3 -o m.fw")
    assert status == 0 and "2 plans for its ranges" in printed


def test_a_saved_program_runs_its_own_code_within_its_ranges(fusewright, plans):
    assert fusewright("compile sum.onnx --target cpu --shape a=2..9x? -o m.fw")[0] == 0
    plans.clear()
    assert "y: float32[9, 1]" in fusewright("run m.fw")[1]
    assert "y: float32[4, 5]" in fusewright("run m.fw --shape b=4x5")[1]
    assert "y: float32[2, 3]" in fusewright("run m.fw -i b=x.npy")[1]
    assert not plans
    status, _, error = fusewright("run m.fw --shape a=10x5")
    assert status == 1 and "size 10" in error and "range 2..9" in error


def test_a_saved_program_is_checked_and_timed_as_it_was_saved(fusewright):
    assert fusewright("compile sum.onnx --target cpu --shape a=2..9x1..9 -o m.fw")[0] == 0
    assert fusewright("verify m.fw --shape a=4x5")[0] == 0
    status, printed, _ = fusewright("bench m.fw --repeats 2 --shape a=4x5")
    assert status == 0 and "pointwise_N" in printed


def test_a_range_gives_a_random_input_its_largest_size_and_bounds_a_file(fusewright):
    assert "y: float32[6, 4]" in fusewright("run sum.onnx --target cpu --shape a=1..6x4")[1]
    np.save("long.npy", np.ones((7, 4), np.float32))
    status, _, error = fusewright("run sum.onnx --target cpu --shape a=1..6x4 -i a=long.npy")
    assert status == 1 and "range 1..6" in error


@pytest.mark.parametrize(
    ("shape", "message"), [("1..x3", "1..48 for a range"), ("5..2x3", "ends before it starts")]
)
def test_a_bad_range_is_one_plain_line(shape, message, fusewright):
    status, _, error = fusewright(f"compile sum.onnx --shape a={shape} -o m.fw")
    assert status == 1 and message in error


def test_inspect_lists_the_nodes_that_fix_or_limit_a_dimension(fusewright):
    text = """(float[batch, n, 1] x, float[m] z) => (float[?, ?, 2] y, float[?] w, float[?] k) {
        [fourier] y = DFT (x)
        length = Shape (z)  [positions] rows = Slice (table, $[0], length)  w = Add (z, rows)
        keep = Greater (w, $0.0)  [pick] kept = Compress (w, keep)  k = Neg (kept) }"""
    onnx.save(parsed(text, opset=17, table=np.ones(40, np.float32)), "limited.onnx")
    status, printed, _ = fusewright("inspect limited.onnx --target cpu --shape x=2x8x1")
    lines = [" ".join(line.split()) for line in printed.partition("Dimensions")[2].splitlines()]
    assert status == 0
    assert "batch a run-time value" in lines
    assert "n fixed: node 'fourier' needs it as a number" in lines
    assert "limited: node 'positions' is compiled for m < 41" in lines
    assert any(line.startswith("count of pick") and "run-time" in line for line in lines)

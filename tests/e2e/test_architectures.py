"""A seeded sample of `python -m tests.e2e.architecture_sweep`."""

import itertools
import subprocess
import sys

import pytest

from tests.e2e import architecture_sweep as sweep


def test_the_sweep_has_every_case_once():
    targets = ["cpu", *sweep.CHIPS]
    assert sorted(sweep.cases()) == sorted(itertools.product(sweep.MODELS, sweep.TYPES, targets))


@pytest.mark.slow
def test_a_sample_compiles_and_agrees_with_onnx_runtime(tmp_path):
    sample = "--models densenet mobilenet llama --targets cpu sm_89 gfx942 --sample 7 --seed 9"
    command = [
        sys.executable,
        "-m",
        sweep.__name__,
        *sample.split(),
        "--folder",
        tmp_path,
        "--jobs",
        "1",
    ]
    done = subprocess.run([*command, "--verbose"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = [line.split()[1:4] for line in done.stdout.splitlines() if line.startswith("passed")]
    assert [len(set(column)) for column in zip(*passed, strict=True)] == [3, 3, 3]

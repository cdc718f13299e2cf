"""The benchmarks' own machinery, at small sizes on the CPU."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.models import workloads

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def script(name, *arguments):
    command = [sys.executable, FOLDER / name, *arguments]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_every_gpu_suite_rehearses():
    assert script("gpu.py", "--rehearse").count("compiled and loaded") == 13


def test_the_examples_race_the_compiler_in_a_rehearsal():
    assert script("examples.py", "--rehearse").count("of the compiler's speed") == 3


def test_generation_rehearses():
    printed = script("generate.py", "gpt-oss-20b", "--rehearse", "--profile")
    for words in ("RANDOM", "a layer", "sampling", "prompt:", "TB/s", "distinct", "made no more"):
        assert words in printed


def test_the_sanitizer_s_programs_are_checked():
    cases = "gathers", "matvec_tails", "producers_cp_async"
    printed = script("sanitize.py", "--target", "sm_90", "--simulate", *cases)
    assert printed.count("matches the reference") == 3


def test_a_wrong_result_or_an_error_fails_the_run_but_not_what_follows(module, capsys):
    report, compare = module("report").Report(), module("cpu").compare
    model, feeds = workloads.matvec(8, 32, dtype=np.float32)
    with report.attempt("unknown precision"):
        compare(report, model, model, feeds, 1, precision="f8")
    compare(report, model, workloads.matvec(8, 32, dtype=np.float32, seed=1)[0], feeds, 1)
    compare(report, model, model, feeds, 1)
    assert (report.close(), len(report.failures)) == (1, 2)
    printed = capsys.readouterr().out
    assert (printed.count("x ONNX Runtime"), printed.count("WRONG")) == (2, 1)


def test_weights_differ_within_a_model_and_are_the_same_in_the_next(module):
    weights = module("weights")
    folder = weights.WeightFolder()
    first, second = (weights.WindowBuilder(np.float16, folder) for _ in range(2))
    ours, theirs = ([b.normal(64, 64).tobytes() for _ in range(24)] for b in (first, second))
    assert len(set(ours)) == 24
    assert ours == theirs

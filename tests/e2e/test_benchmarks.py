"""The benchmarks' own machinery, at small sizes on the CPU."""

import importlib
import json
import subprocess
import sys
import time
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


@pytest.mark.slow
def test_every_gpu_suite_rehearses():
    assert script("gpu.py", "--rehearse").count("compiled and loaded") == 14


@pytest.mark.slow
def test_the_examples_race_the_compiler_in_a_rehearsal():
    assert script("examples.py", "--rehearse").count("of the compiler's speed") == 3


@pytest.mark.slow
def test_generation_rehearses():
    printed = script("generate.py", "gpt-oss-20b", "--rehearse", "--profile")
    for words in ("RANDOM", "a layer", "sampling", "prompt:", "TB/s", "distinct", "made no more"):
        assert words in printed


@pytest.mark.slow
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


def test_a_quantised_result_is_wrong_if_it_loses_more_than_the_peer_s(module):
    exact, near, far, nan = ({"y": np.full(4, each)} for each in (0, 1, 2, np.nan))
    judged = [module("cpu").greater_loss(exact, ours, near) for ours in (exact, near, far, nan)]
    assert [bool(each) for each in judged] == [False, False, True, True]


def test_weights_differ_within_a_model_and_are_the_same_in_the_next(module):
    weights = module("weights")
    folder = weights.WeightFolder()
    first, second = (weights.WindowBuilder(np.float16, folder) for _ in range(2))
    ours, theirs = ([b.normal(64, 64).tobytes() for _ in range(24)] for b in (first, second))
    assert len(set(ours)) == 24
    assert ours == theirs


@pytest.mark.slow
def test_the_zoo_rehearses_every_way_and_keeps_its_figures(tmp_path):
    kept = tmp_path / "figures.json"
    printed = script("zoo.py", "rehearsal", "--workers", "1", "--json", kept)
    assert printed.count("by the geometric mean of 1 of 1") == 3
    assert set(json.loads(kept.read_text())["small"]) == {
        "eager",
        "Inductor",
        "torch.compile",
        "ONNX",
    }


def test_the_zoo_s_ratios_are_to_the_faster_peer_and_count_what_is_missing(module):
    seconds = {
        "a": {"eager": 4.0, "Inductor": 2.0, "ONNX": 1.0},
        "b": {"eager": 1.0, "Inductor": 3.0, "ONNX": 8.0},
        "c": {"eager": 1.0},
    }
    *_, last = module("zoo").summary("models", seconds)
    assert last.startswith("ONNX: 2.00 times")
    assert last.endswith("2 of 3; at worst 8.00, on b")


@pytest.mark.slow
def test_a_job_of_the_zoo_that_fails_dies_or_is_late_loses_no_other(module):
    sources = (
        "'first'",
        "1 / 0",
        "__import__('os')._exit(1)",
        "'last'",
        "__import__('signal').pause()",
    )
    pool = module("zoo_pool").Pool(eval, [(each,) for each in sources], 2)
    report, answers = module("report").Report(), set()
    for worker in pool.ready(time.monotonic() + 8):
        with report.attempt("job"):
            worker.answer()
            with pool.alone(worker):
                answers.add(worker.ask("upper"))
    assert (answers, len(report.failures)) == ({"FIRST", "LAST"}, 2)
    assert pool.unfinished == [sources[-1:]]

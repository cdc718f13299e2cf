"""`fusewright.onnx_backend`, and the command that runs ONNX's node cases."""

import os
import time
import unittest
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import onnx.backend.base
import pytest
from onnx import helper, parser
from onnx.backend.test import BackendTest

from fusewright import FusewrightError, onnx_backend
from fusewright.errors import UnsupportedError
from tests.support import forked
from tests.support.node_cases import CRASHED, PASSED, REFUSED, WRONG, all_cases, compiled, judge

MODEL = parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21]>
g (float[2] a, float[2] w, float[2] b) => (float[2] scaled, float[2] less) <float[2] w = {2, 3}> {
    less = Sub(a, b)
    scaled = Mul(less, w)
}""")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.fixture(params=["CPU", pytest.param("CUDA", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_inputs_and_outputs_go_by_place_or_by_name(device):
    assert issubclass(onnx_backend.Backend, onnx.backend.base.Backend)
    assert onnx_backend.supports_device(device)
    prepared = onnx_backend.prepare(MODEL, device)
    by_name = onnx_backend.run_model(MODEL, {"b": B, "a": A}, device)
    for outputs in (prepared.run([A, B]), by_name):
        assert [each.tolist() for each in outputs] == [[8, 15], [4, 5]]
        assert outputs["less"] is outputs[1]


def test_a_node_runs_alone_with_the_meaning_of_its_opset(device):
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(clip, [A, np.float32(6)], device)[0].tolist() == [5, 6]
    softmax, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(softmax, x, device)[0].max() == 0.5
    assert onnx_backend.run_node(softmax, [x], device, opset_version=11)[0].max() == 0.25


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: onnx_backend.prepare(MODEL, "TPU"), '"CPU" or "CUDA"'),
        (lambda: onnx_backend.prepare("model.onnx"), "ModelProto"),
        (lambda: onnx_backend.prepare(MODEL, tuned=True), "'tuned' is not an option"),
        (lambda: onnx_backend.run_model(MODEL, [A]), "the list has 1"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(FusewrightError, match=words):
        call()


def test_it_says_what_it_cannot_do():
    assert not onnx_backend.supports_device("TPU")
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(_named("test_string_concat").model)


def test_onnxs_runner_takes_the_module():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(map(tests, ["test_add_bcast_cpu", "test_top_k_cpu"])).run(result)
    assert (result.testsRun, result.failures, result.errors, result.skipped) == (2, [], [], [])


def _named(name):
    return next(case for case in all_cases() if case.name == name)


def test_a_small_error_is_a_wrong_answer():
    case = _named("test_exp")
    inputs, (right,) = case.data_sets[0]
    assert judge(case, compiled(target="cpu"))[0] == PASSED
    for expected in (right * np.float32(1.002), right.astype(np.float64), right[None]):
        changed = replace(case, data_sets=[(inputs, [expected])])
        assert judge(changed, compiled(target="cpu"))[0] == WRONG


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_crash_loses_one_case_and_a_deadline_the_rest():
    def compile(model):
        match model.graph.node[0].op_type:
            case "Abs":
                os._exit(3)
            case "Neg":
                raise UnsupportedError("no")
        return lambda feeds: {"y": np.exp(feeds["x"])}

    cases = [_named(f"test_{name}") for name in ("abs", "exp", "neg", "sqrt")]
    tasks = [partial(judge, case, compile) for case in cases]
    verdicts = [each[0] for each in forked.run_all(tasks, jobs=2)]
    assert verdicts == [CRASHED, PASSED, REFUSED, WRONG]
    late = forked.run_all(tasks, jobs=2, deadline=time.monotonic())
    assert {each[0] for each in late} == {forked.UNREACHED}

"""ONNX's own test cases, for every operator that has a handler."""

import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx_runner import run

from fusewright.errors import UnsupportedError
from fusewright.frontend.onnx_model import OnnxModel
from fusewright.frontend.operators import OPERATORS
from fusewright.graph.reference import evaluate


def _array(value):
    return np.asarray(
        onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    )


def _check(case, folded):
    inputs, outputs = case.data_sets[0]
    graph = case.model.graph
    if any(not each.type.HasField("tensor_type") for each in graph.input):
        raise UnsupportedError("only tensors are supported")
    feeds = {each.name: _array(x) for each, x in zip(graph.input, inputs, strict=True)}
    got = evaluate(OnnxModel(case.model).graph({}, feeds), {}) if folded else run(case.model, feeds)
    for output, right in zip(graph.output, map(_array, outputs), strict=True):
        value = got[output.name]
        assert (value.dtype, value.shape) == (right.dtype, right.shape)
        if "float" in right.dtype.name:
            rtol = max(case.rtol, 2**-6) if right.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(value.astype(float), right.astype(float), rtol, case.atol)
        else:
            np.testing.assert_array_equal(value, right)


def _cannot_be_met(name):
    """These expect more than their own graph gives, so no faithful evaluation matches them."""
    if name == "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True":
        return True  # it counts taps beyond the padding, unlike ONNX Runtime and the other cases
    loses_the_log = name.startswith("test_logsoftmax_small_log_probability_float64_axis")
    # Until opset 29 the expansion takes log(1 + 4e-18), which is 0 in float64.
    return loses_the_log and name.endswith(("expanded", "expanded_ver18"))


def test_no_case_gives_a_wrong_answer():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    wrong, refused, exercised = [], [], set()
    for case in cases:
        operators = {(node.domain, node.op_type) for node in case.model.graph.node}
        if not operators <= set(OPERATORS) or _cannot_be_met(case.name):
            continue
        try:
            # These divide to a tie in float32 that is no tie in float64.
            _check(case, folded=case.name.removesuffix("_expanded") == "test_dynamicquantizelinear")
        except UnsupportedError as error:
            refused.append(str(error))
            continue
        except AssertionError:
            wrong.append(case.name)
        exercised |= operators
    assert wrong == []
    excuses = r"element type|only tensors|training|\(MaxPool\): output 1"
    assert [why for why in refused if not re.search(excuses, why)] == []
    untested = {name for domain, name in set(OPERATORS) - exercised if not domain}
    assert untested <= {"SimplifiedLayerNormalization", "GlobalLpPool"}

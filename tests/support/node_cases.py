"""ONNX's own node cases, and the verdict on one of them."""

import functools
import re
import traceback
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as case_package
from onnx.backend.test.case.utils import import_recursive
from onnx.backend.test.runner import Runner

import fusewright as fw
from fusewright.errors import UnsupportedError
from tests.support.forked import CRASHED

PASSED, REFUSED, LISTED, WRONG = "passed", "refused", "listed", "wrong"

# Why an expected value cannot be met, by the case's whole name. These cases still run, and must
# give the expected types and shapes.
CANNOT_BE_MET = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "conflict with the spec: it counts taps beyond the padding, unlike the other cases"
    ),
    r"test_logsoftmax_small_log_probability_float(32|64)_axis.*_expanded(_ver18)?": (
        "conflict with the spec: its own graph takes log(1 + x) where 1 + x rounds to 1 in its type"
    ),
    r"test_cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?": (
        "conflict with the spec: from ml_dtypes 0.7 it expects 0 for a float that is out of range, "
        "whose high bits ONNX drops"
    ),
    r"test_dft_inverse(_opset19)?": (
        "conflict with the spec: where the answer is 0, it expects NumPy's rounding error of 1.9e-7"
    ),
    r"test_bernoulli(_double|_seed)?(_expanded)?": "randomness: it expects NumPy's own draws",
}


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_recursive(case_package)
    return sorted(case_package._NodeTestCases, key=lambda case: case.name)


def why_not_met(name):
    return next((why for names, why in CANNOT_BE_MET.items() if re.fullmatch(names, name)), None)


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return np.asarray(onnx.numpy_helper.to_array(value) if is_proto else value)


def feeds_of(case, inputs):
    weights = {each.name for each in case.model.graph.initializer}
    names = [each.name for each in case.model.graph.input if each.name not in weights]
    return dict(zip(names, map(as_array, inputs), strict=True))


def compare(case, outputs, expected):
    """By ONNX's own comparison, at the case's tolerances; and integers must be equal."""
    names = [each.name for each in case.model.graph.output]
    pairs = [(outputs[name], as_array(x)) for name, x in zip(names, expected, strict=True)]
    for name, (got, right) in zip(names, pairs, strict=True):
        if (got.dtype, got.shape) != (right.dtype, right.shape):
            return WRONG, f"{name} is {got.dtype}{got.shape}, not {right.dtype}{right.shape}"
    for name, (got, right) in zip(names, pairs, strict=True):
        try:
            Runner.assert_similar_outputs([right], [got], case.rtol, case.atol)
            if "float" not in right.dtype.name:
                np.testing.assert_array_equal(got, right)
        except AssertionError as error:
            why = why_not_met(case.name)
            return (LISTED, why) if why else (WRONG, f"{name}: {' '.join(str(error).split())}")
    return PASSED, ""


def judge(case, compile):
    """The verdict and its reason. `compile` makes a function from feeds to outputs of a model."""
    try:
        run = compile(case.model)
        for inputs, expected in case.data_sets:
            verdict, why = compare(case, run(feeds_of(case, inputs)), expected)
            if verdict != PASSED:
                return verdict, why
    except UnsupportedError as error:  # any other error blames a valid model, or the device
        return REFUSED, " ".join(str(error).split())
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return CRASHED, f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
    return PASSED, ""


def compiled(**target):
    """For `judge`: generated code on a target."""
    return lambda model: fw.compile(model, **target).run

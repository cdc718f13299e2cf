"""A model that tests for an overflow sees it, though kernels hold 16-bit values in float32."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import fusewright as fw
from fusewright.fusion.attention import find_attention
from tests.models.building import model_of
from tests.support.graph_runner import groups
from tests.support.onnx_runner import import_graph, run

SMALL, HUGE = np.float16(0.01), np.float32(1e6)
LIMITS = np.float16([np.inf, -np.inf])
TESTS = {
    "direct": "y = IsInf(p)",
    "widened": "f = Cast<to=1>(p)  y = IsInf(f)",
    "scaled down": "m = Mul(p, small)  y = IsInf(m)",
    "through views": "t = Transpose(p)  r = Relu(t)  m = Mul(r, small)  y = IsInf(m)",
    "as NaN": "d = Sub(p, p)  y = IsNaN(d)",
    "unequal to itself": "d = Div(p, p)  y = Equal(d, d)",
    "past a limit": "f = Cast<to=1>(p)  y = Greater(f, huge)",
    "against a list": "m = Mul(p, small)  u = Unsqueeze(m, $[2])  e = Equal(u, limits)"
    "  i = Cast<to=6>(e)  r = ReduceMax<keepdims=0>(i, $[2])  y = Cast<to=9>(r)",
    "through a softmax": "s = Softmax(p)  y = IsNaN(s)",
    "in a square": "s = Mul(x, x)  t = Mul(s, s)  r = Sqrt(t)  y = IsInf(r)",
}


def overflowing(rows):
    x, w = np.full((rows, 64), 40, np.float16), np.full((64, rows), 40, np.float16)
    x[1::2] = 1
    return {"x": x, "w": w}


def model_with(test, rows):
    signature = f"(float16[{rows}, 64] x, float16[64, {rows}] w) => (bool[?, ?] y)"
    return model_of(signature, f"p = MatMul(x, w)  {test}", small=SMALL, huge=HUGE, limits=LIMITS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("test", TESTS)
def test_the_test_sees_what_float16_would_hold(test, rows, target):
    model, feeds = model_with(TESTS[test], rows), overflowing(rows)
    (want,) = ReferenceEvaluator(model).run(None, feeds)
    assert want.any() and not want.all()
    np.testing.assert_array_equal(fw.compile(model, **target).run(feeds)["y"], want)
    np.testing.assert_array_equal(run(model, feeds)["y"], want)


def test_an_overflow_that_nothing_tests_for_may_stay_finite(target):
    model = model_of(
        "(float16[2, 64] x, float16[64, 2] w) => (float16[2, 2] y)",
        "p = MatMul(x, w)  m = Mul(p, small)  y = Pow(m, half)",
        small=SMALL,
        half=np.float16(0.5),
    )
    assert fw.compile(model, **target).run(overflowing(2))["y"][0, 0] == 32


@pytest.mark.parametrize("last", ["y = Identity(o)", "n = IsNaN(o)  y = Where(n, zero, o)"])
def test_attention_stays_one_kernel(last):
    model = model_of(
        "(float16[70, 32] q, float16[32, 70] k, float16[70, 32] v) => (float16[70, 32] y)",
        f"""d = MatMul(q, k)  s = Mul(d, small)  p = Softmax(s)  h = IsNaN(p)
        g = Where(h, zero, p)  o = MatMul(g, v)  {last}""",
        small=SMALL,
        zero=np.float16(0),
    )
    (group,) = groups(import_graph(model, {}))
    assert find_attention(group.nest)

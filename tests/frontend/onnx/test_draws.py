"""The random operators have the right distributions, and draw the same on every run."""

import math

import numpy as np
import pytest
from onnx import TensorProto, parser

import fusewright as fw
from tests.support.onnx_runner import one_node, run

COUNT = 40_000


def drawn(case, **options):
    model, feeds = case
    return fw.compile(model, **{"target": "cpu", **options}).run(feeds)["y0"]


def follows(values, cdf):
    """Kolmogorov and Smirnov's test, which a right sample fails once in a thousand."""
    below = cdf(np.sort(values.astype(float).ravel()))
    return np.abs(below - (np.arange(below.size) + 0.5) / below.size).max() < 1.95 / below.size**0.5


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_distributions(dtype):
    like = np.zeros((COUNT // 100, 100), dtype)
    uniform = drawn(one_node("RandomUniformLike", like, low=-1.0, high=3.0))
    normal = drawn(one_node("RandomNormalLike", like, mean=1.0, scale=2.0))
    assert [(x.dtype, x.shape) for x in (uniform, normal)] == [(like.dtype, like.shape)] * 2
    assert follows(uniform, lambda x: (x + 1) / 4) and -1 <= uniform.min() <= uniform.max() < 3
    assert follows(normal, lambda x: normal_cdf((x - 1) / 2))
    for x in (uniform, normal):
        assert abs(np.corrcoef(x.ravel()[1:], x.ravel()[:-1])[0, 1]) < 4 / COUNT**0.5


def test_every_target_draws_the_same(target):
    uniform, normal = (one_node(op, shape=[3, 500]) for op in ("RandomUniform", "RandomNormal"))
    np.testing.assert_array_equal(drawn(uniform, **target), run(*uniform)["y0"], strict=True)
    np.testing.assert_allclose(drawn(normal, **target), run(*normal)["y0"], atol=1e-5)


def test_nodes_are_independent_unless_they_share_a_seed():
    program = fw.compile(parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[4000] x) => (a, b, c, d, e) {
            a = RandomNormalLike(x)
            b = RandomNormalLike(x)
            c = RandomNormalLike<seed = 1.0>(x)
            d = RandomNormalLike<seed = 2.0>(x)
            e = RandomNormalLike<seed = 2.0>(x)
        }"""), "cpu")  # fmt: skip
    first, second = (program.run({"x": np.zeros(4000, "f4")}) for _ in range(2))
    assert np.abs(np.corrcoef([first[name] for name in "abcd"]) - np.eye(4)).max() < 0.06
    assert first["d"].tobytes() == first["e"].tobytes()
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


def test_bernoulli_comes_up_as_often_as_it_is_told():
    chances = np.float32([0, 0.1, 0.5, 1])
    got = drawn(one_node("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=TensorProto.BOOL))
    assert got.dtype == bool and not got[:, 0].any() and got[:, 3].all()
    np.testing.assert_allclose(got.mean(0), chances, atol=0.01)


def test_multinomial_follows_the_softmax(target):
    chances, count = np.float32([[0.1, 0, 0.6, 0.3], [0.7, 0.2, 0.05, 0.05]]), 4000
    with np.errstate(divide="ignore"):
        got = drawn(one_node("Multinomial", np.log(chances) + 5, sample_size=count), **target)
    assert (got.dtype, got.shape) == (np.int32, (2, count)) and 1 not in got[0]
    np.testing.assert_allclose([np.bincount(row) / count for row in got], chances, atol=0.03)


def test_sixteen_bit_precision_keeps_the_distribution():
    case = one_node("RandomNormalLike", np.zeros(COUNT, "f4"))
    assert follows(drawn(case, precision="f16"), normal_cdf)


def test_each_call_of_a_function_draws_anew_and_a_loop_is_refused():
    header = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]>'
    noise = '<domain: "own", opset_import: ["" : 21]> Noise (x) => (y) { y = RandomNormalLike(x) }'
    twice = "g (float[9] x) => (a, b) { a = own.Noise(x)  b = own.Noise(x) }"
    got = run(parser.parse_model(header + twice + noise), {"x": np.zeros(9, "f4")})
    assert not np.isin(got["a"], got["b"]).any()
    looped = """g (float[9] x) => (y) {
        y = Scan <num_scan_inputs = 1, body = step (a) => (b) { b = own.Noise(a) }> (x)
    }"""
    with pytest.raises(fw.FusewrightError, match="RandomNormalLike in a Scan"):
        fw.compile(parser.parse_model(header + looped + noise), "cpu")

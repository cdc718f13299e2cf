"""Exporters give one name to dimensions that differ. Such a model runs, as in ONNX Runtime."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import InputError, ModelError
from tests.models.building import parsed
from tests.support import oracle

SCORES = """(float[sequence, 8] q, float[sequence, 8] k, float[sequence, sequence] mask)
    => (float[sequence, sequence] y)
    { t = Transpose(k)  s = MatMul(q, t)  m = Add(s, mask)  y = Softmax(m) }"""
POOL = '(float["?", 3, "?", "?"] x) => (float["?", 3, 1, 1] y) { y = GlobalAveragePool(x) }'


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def scores(queries, keys):
    return {"q": normal(queries, 8), "k": normal(keys, 8), "mask": normal(queries, keys)}


def assert_right(program, text, calls):
    expected = oracle.loaded(parsed(text))
    for feeds in calls:
        assert oracle.mismatch(program.run(feeds), expected(feeds)) is None


@pytest.mark.parametrize(
    ("sizes", "compiles"),
    [
        ([(4, 4), (6, 6), (9, 9), (5, 7), (7, 5), (8, 8), (3, 20), (4, 4)], 3),
        ([(5, 7), (7, 5), (8, 8), (3, 20), (4, 4), (5, 7)], 2),
    ],
    ids=["equal first", "unequal first"],
)
def test_a_name_across_inputs(sizes, compiles, plans, tmp_path):
    program, calls = fw.compile(parsed(SCORES), "cpu"), [scores(*each) for each in sizes]
    assert_right(program, SCORES, calls)
    program.save(tmp_path / "m.fw")
    assert_right(fw.load(tmp_path / "m.fw"), SCORES, [scores(11, 2), *calls])
    assert len(plans) == compiles


def test_a_name_within_an_input_parts_axis_by_axis(plans):
    sizes = [(2, 2, 2), (3, 3, 3), (2, 8, 8), (3, 5, 5), (2, 8, 12), (4, 4, 4), (9, 2, 9)]
    calls = [{"x": normal(n, 3, h, w)} for n, h, w in sizes]
    assert_right(fw.compile(parsed(POOL), "cpu"), POOL, calls)
    assert len(plans) == 4


@pytest.mark.parametrize("pinned", [["q", "k", "mask"], ["q"], ["mask"], ["q", "k"]])
def test_pinned_shapes(pinned, tmp_path):
    feeds = scores(5, 7)
    program = fw.compile(parsed(SCORES), "cpu", shapes={n: feeds[n].shape for n in pinned})
    program.save(tmp_path / "m.fw")
    for each in (program, fw.load(tmp_path / "m.fw")):
        assert_right(each, SCORES, [feeds])
        with pytest.raises(InputError, match="must have shape"):
            each.run(scores(6, 6))


def test_a_pinned_size_that_does_not_carry_over_asks_for_another_pin():
    text = "(float[n, 4] a, float[n, 3] b) => (float[n, 3] y) { y = MatMul(a, b) }"
    with pytest.raises(ModelError, match=r"took \{'n': 2\} .* pin them too"):
        fw.compile(parsed(text), "cpu", shapes={"a": (2, 4)})
    text = text.replace("[n,", '["?",')
    program = fw.compile(parsed(text), "cpu", shapes={"a": (2, 4)})
    assert_right(program, text, [{"a": normal(2, 4), "b": normal(4, 3)}])


def test_a_true_mismatch_is_refused_and_costs_no_compile(plans):
    program = fw.compile(parsed(SCORES), "cpu")
    assert_right(program, SCORES, [scores(4, 4), scores(6, 6)])
    with pytest.raises(InputError, match="'sequence' is 5 in input 'q', but 7 in input 'mask'"):
        program.run(scores(5, 5) | {"mask": normal(5, 7)})
    assert_right(program, SCORES, [scores(9, 9)])
    assert len(plans) == 2
    assert_right(program, SCORES, [scores(5, 7)])
    with pytest.raises(InputError, match="the model cannot take that"):
        program.run(scores(5, 7) | {"mask": normal(5, 6)})

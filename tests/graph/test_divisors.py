"""A model's integer division by zero raises, and padding never does."""

import numpy as np
import pytest

import fusewright as fw
from tests.models.building import model_of
from tests.support import oracle
from tests.support.onnx_runner import one_node, run

OPERATORS = [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})]


def refuse(program, feeds, name):
    with pytest.raises(fw.FusewrightError, match=f"divided by zero.*{name}"):
        program.run(feeds)


def agree(program, model, feeds):
    assert oracle.mismatch(program.run(feeds), oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
@pytest.mark.parametrize(("op", "attributes"), OPERATORS)
def test_it_raises_and_the_program_goes_on(op, attributes, dtype, target):
    a, good = np.arange(111, dtype=dtype).reshape(3, 37), np.arange(1, 38, dtype=dtype)
    model, feeds = one_node(op, a, good, fed=2, **attributes)
    program = fw.compile(model, **target)
    refuse(program, feeds | {"x1": good[::-1] - 1}, "the node")
    agree(program, model, feeds)


def test_the_reference_raises_too():
    with pytest.raises(fw.FusewrightError, match="divided by zero"):
        run(*one_node("Div", np.arange(3), np.arange(3), fed=2))


@pytest.mark.parametrize("fed", [0, 1])
@pytest.mark.parametrize("size", [3, 3000])
def test_a_constant_divisor_may_not_be_zero(size, fed):
    model, feeds = one_node("Div", np.arange(size), np.arange(size), fed=fed)
    with pytest.raises(fw.FusewrightError, match="divided by zero"):
        fw.compile(model, "cpu").run(feeds)


def test_a_constant_divisor_costs_no_kernel():
    model, _ = one_node("Div", np.ones((4, 3000), np.int64), np.arange(1, 3001))
    assert len(fw.compile(model, "cpu").kernels) == 1


def test_room_past_a_live_size_is_no_divisor(target):
    model = model_of(
        "(int64[n, m] a, int64[n, m] b) => (int64[n, m] y)", "d = Sub(b, a)  y = Div(a, d)"
    )
    program = fw.compile(model, **target)
    for shape in [(2, 3), (5, 40), (3, 7), (1, 9)]:
        a = np.arange(np.prod(shape)).reshape(shape)
        agree(program, model, {"a": a, "b": a + 3})
        b = a + 3
        b[-1, -1] -= 3
        refuse(program, {"a": a, "b": b}, "Div")
    agree(program, model, {"a": a[:, :4], "b": a[:, :4] + 1})


def test_the_padding_of_tiles_is_no_divisor(target):
    model = model_of(
        "(int32[33, 50] a, int32[33, 50] b, int32[50, 19] w) => (int32[33, 19] y)",
        "q = Div(a, b)  d = MatMul(q, w)  y = Div(d, d)",
    )
    rng = np.random.default_rng(0)
    a, b, w = (rng.integers(1, 9, each, np.int32) for each in [(33, 50), (33, 50), (50, 19)])
    program = fw.compile(model, **target)
    agree(program, model, {"a": a * 9, "b": b, "w": w})
    w[:, 18] = 0
    refuse(program, {"a": a * 9, "b": b, "w": w}, "Div y")


def test_a_divisor_from_shapes():
    model = model_of(
        "(int64[n] x) => (int64[n] y)", "n = Shape(x)  d = Sub(n, $3)  q = Div(n, d)  y = Add(x, q)"
    )
    program = fw.compile(model, "cpu")
    for size in (5, 4, 2):
        agree(program, model, {"x": np.arange(size)})
    refuse(program, {"x": np.arange(3)}, "Div")
    agree(program, model, {"x": np.arange(9)})


def test_a_branch_that_is_not_taken_divides_nothing():
    model = model_of(
        "(int64[4] a, int64 b) => (int64[4] y)",
        """zero = Equal(b, $0)
        y = If(zero) <then_branch = t () => (int64[4] same) { same = Identity(a) },
                      else_branch = e () => (int64[4] q) { q = Div(a, b) }>""",
    )
    program = fw.compile(model, "cpu")
    for divisor in (0, 2):
        agree(program, model, {"a": np.arange(4), "b": np.array(divisor)})

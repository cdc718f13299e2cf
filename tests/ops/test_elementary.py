"""Elementary functions; and powers whose results are whole numbers, with ONNX's mixed types."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph import builder as b
from fusewright.graph.reference import fold
from fusewright.ops import elementary
from tests.models.building import parsed

NAMES = {"i4": "int32", "i8": "int64", "u1": "uint8", "u8": "uint64", "f4": "float", "f8": "double"}


def power(x, y, base, exponent, target):
    x, y = np.array(x, base)[:, None], np.array(y, exponent)
    model = parsed(f"""
        ({NAMES[base]}[{len(x)},1] x, {NAMES[exponent]}[{len(y)}] y) => ({NAMES[base]}[a,b] z)
        {{ z = Pow(x, y) }}""")
    return fw.compile(model, **target).run({"x": x, "y": y})["z"]


@pytest.mark.parametrize(("base", "exponent"), [("i8", "i8"), ("i8", "u1"), ("i4", "u8")])
def test_integers_multiply_and_wrap(base, exponent, target):
    x, y = [0, 1, -1, 3, -6, 31], [0, 1, 12, 39, 200, np.iinfo(exponent).max]
    want = np.array([[pow(a, n, 2**64) for n in y] for a in x], np.uint64).astype(base)
    assert np.array_equal(power(x, y, base, exponent, target), want)


@pytest.mark.parametrize(("base", "exponent"), [("i8", "f4"), ("f8", "f8"), ("f8", "i4")])
def test_float_powers_that_are_whole_are_exact(base, exponent, target):
    x, y = range(-12, 13), range(15)
    assert power(x, y, base, exponent, target).tolist() == [[a**n for n in y] for a in x]


def test_an_integer_s_root_does_not_fall_short(target):
    roots = np.arange(200)
    assert np.array_equal(power(roots**2, [0.5], "i4", "f4", target)[:, 0], roots)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name",
    ["log1p", "expm1", "tan", "atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"],
)
def test_elementary_functions_are_within_a_few_roundings(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 400), np.linspace(0, 3, 301), [89, np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype(np.float64)).astype(dtype)
    got = fold(getattr(b if name == "log1p" else elementary, name)(b.constant(x)).node)
    np.testing.assert_allclose(got, want, rtol=8 * np.finfo(dtype).eps)

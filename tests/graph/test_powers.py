"""Powers whose results are whole numbers, with ONNX's mixed types."""

import numpy as np
import onnx.parser
import pytest

import fusewright as fw

NAMES = {"i4": "int32", "i8": "int64", "u1": "uint8", "u8": "uint64", "f4": "float", "f8": "double"}


def power(x, y, base, exponent, target):
    x, y = np.array(x, base)[:, None], np.array(y, exponent)
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g ({NAMES[base]}[{len(x)},1] x, {NAMES[exponent]}[{len(y)}] y) => ({NAMES[base]}[a,b] z)
        {{ z = Pow(x, y) }}""")
    return fw.compile(model, **target).run({"x": x, "y": y})["z"]


@pytest.mark.parametrize(("base", "exponent"), [("i8", "i8"), ("i8", "u1"), ("i4", "u8")])
def test_integers_multiply_and_wrap(base, exponent, target):
    x, y = [0, 1, -1, 3, -6, 31], [0, 1, 12, 39, 200, np.iinfo(exponent).max]
    want = np.array([[pow(a, b, 2**64) for b in y] for a in x], np.uint64).astype(base)
    assert np.array_equal(power(x, y, base, exponent, target), want)


@pytest.mark.parametrize(("base", "exponent"), [("i8", "f4"), ("f8", "f8"), ("f8", "i4")])
def test_float_powers_that_are_whole_are_exact(base, exponent, target):
    x, y = range(-12, 13), range(15)
    assert power(x, y, base, exponent, target).tolist() == [[a**b for b in y] for a in x]


def test_an_integer_s_root_does_not_fall_short(target):
    roots = np.arange(200)
    assert np.array_equal(power(roots**2, [0.5], "i4", "f4", target)[:, 0], roots)

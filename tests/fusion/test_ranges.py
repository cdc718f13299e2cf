import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.ranges import integer_range, is_exact

AT = Axis.of("k", 8).index


def loaded(dtype=DType.U8):
    return e.load(Buffer("x", Role.INPUT, dtype, (8,)), AT)


def with_number(op, value, number):
    return e.apply(op, value, e.const(number, value.dtype))


def test_bit_fields_are_found_however_they_are_spelled():
    byte = loaded()
    assert integer_range(with_number(Op.SHR, byte, 4)) == (0, 15)
    assert integer_range(with_number(Op.AND, loaded(DType.U32), 3)) == (0, 3)
    high = with_number(Op.MUL, with_number(Op.DIV, byte, 16), 16)
    assert integer_range(e.apply(Op.SUB, byte, high)) == (0, 15)


def test_wrapping_is_not_overlooked():
    nibble = with_number(Op.AND, loaded(), 15)
    assert integer_range(with_number(Op.SUB, nibble, 8)) == (0, 255)
    assert integer_range(with_number(Op.SUB, e.cast(nibble, DType.F16), 8)) == (-8, 7)


def test_operands_are_narrowed_where_there_are_too_many_cases():
    low, high = with_number(Op.AND, loaded(), 15), with_number(Op.SHR, loaded(), 4)
    code = e.apply(Op.SELECT, e.negative(AT % 2 - 1), low, high)
    centred = e.apply(Op.SUB, e.cast(code, DType.F16), e.cast(loaded(), DType.F16))
    assert integer_range(centred) == (-255, 15)


@pytest.mark.parametrize("number", [0.5, np.inf, np.nan])
def test_other_numbers_have_no_range(number):
    assert integer_range(with_number(Op.MUL, e.cast(loaded(), DType.F32), number)) is None


def test_exactness_depends_on_the_mantissa():
    doubled = with_number(Op.ADD, e.cast(loaded(), DType.I32), 255)
    assert is_exact(doubled, DType.F16)
    assert not is_exact(doubled, DType.BF16)
    assert not is_exact(loaded(DType.I32), DType.F32)

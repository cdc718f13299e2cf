import itertools

import numpy as np
import pytest

from fusewright.core.algebra import right_inverse
from fusewright.core.layout import Layout
from fusewright.errors import KernelError

NESTED = Layout(((2, 3), 4), ((12, 1), 3))


def test_the_first_mode_varies_fastest():
    expected = [12 * a + b + 3 * c for c, b, a in itertools.product(range(4), range(3), range(2))]
    assert [NESTED(index) for index in range(NESTED.size)] == expected
    assert NESTED(np.arange(NESTED.size)).tolist() == expected


def test_a_number_stands_for_a_nested_coordinate():
    assert NESTED((1, 2), 3) == NESTED(5, 3) == NESTED(23) == 12 + 2 + 9


def test_sizes_modes_and_text():
    assert (NESTED.size, NESTED.cosize) == (24, 24)
    assert (Layout((4, 2), (0, 5)).size, Layout((4, 2), (0, 5)).cosize) == (8, 6)
    assert NESTED.modes == (Layout((2, 3), (12, 1)), Layout(4, 3))
    assert str(NESTED) == "((2,3),4):((12,1),3)"


@pytest.mark.parametrize(
    ("layout", "reach"),
    [(NESTED, 24), (Layout((2, 4), (8, 1)), 4), (Layout((3, 5), (0, 1)), 5), (Layout(4, 2), 1)],
)
def test_right_inverse(layout, reach):
    inverse = right_inverse(layout)
    assert [layout(inverse(offset)) for offset in range(inverse.size)] == list(range(reach))


def test_shape_and_stride_must_be_nested_alike():
    with pytest.raises(KernelError, match="nested differently"):
        Layout((2, (3, 4)), (1, 2))

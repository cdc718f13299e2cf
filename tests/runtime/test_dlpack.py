"""Borrowing and lending arrays."""

import weakref

import numpy as np
import pytest

from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.errors import InputError
from fusewright.runtime import dlpack

HOST = dlpack.DeviceId(dlpack.CPU, 0)


class Lender:
    def __init__(self, array):
        self.view = dlpack.ExportedMemory(array.ctypes.data, array.dtype, array.shape, None, array)

    def __dlpack_device__(self):
        return HOST

    def __dlpack__(self, stream=None, **options):
        return dlpack.lend(self.view, HOST)


@pytest.mark.parametrize("dtype", ARITHMETIC_TYPES)
def test_every_type_survives_lending_and_borrowing(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    np.testing.assert_array_equal(dlpack.borrow(Lender(array)).as_host_array(), array, strict=True)
    if dtype.numpy.type.__module__ == "numpy":  # its own reader lacks the others
        np.testing.assert_array_equal(np.from_dlpack(Lender(array)), array, strict=True)


def test_a_coded_type_is_refused():
    with pytest.raises(BufferError, match="DLPack has no type int4"):
        Lender(np.zeros(2, DType.I4.numpy)).__dlpack__()


@pytest.mark.parametrize(
    ("pick", "is_contiguous"),
    [
        (np.s_[1:], True),
        (np.s_[1:2, 1:3], True),
        (np.s_[1, 2, ...], True),
        (np.s_[:0, ::2], True),
        (np.s_[:, 1:], False),
        (np.s_[::-1], False),
    ],
)
def test_a_read_only_view_is_borrowed_with_its_strides(pick, is_contiguous):
    array = np.arange(12.0).reshape(3, 4)[pick]
    array.flags.writeable = False
    view = dlpack.borrow(array)
    assert view.is_contiguous == is_contiguous
    np.testing.assert_array_equal(view.as_host_array(), array, strict=True)


@pytest.mark.parametrize("consume", [np.from_dlpack, dlpack.borrow, Lender.__dlpack__])
def test_lent_memory_lives_as_long_as_its_consumer(consume):
    array = np.ones(4)
    alive, consumer = weakref.ref(array), consume(Lender(array))
    del array
    assert alive() is not None
    del consumer
    assert alive() is None


def test_an_unknown_type_is_refused():
    with pytest.raises(InputError, match="DLPack code 5, 64 bits"):
        dlpack.borrow(np.ones(2, np.complex64))

"""Bit fields in bytes."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.graph.reference import fold
from fusewright.ops.quantized import unpack


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_unpack(bits, signed):
    fields = [byte >> shift & 2**bits - 1 for byte in range(256) for shift in range(0, 8, bits)]
    want = [field - 2**bits if signed and field >> bits - 1 else field for field in fields]
    got = unpack(b.constant(np.arange(256), DType.U8), bits, signed=signed)
    assert fold(got.node).tolist() == want

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from tests.target import operations
from tests.target.machines import GPU, machine_named, random_bits

PART = 1 << 12
WIDTHS = {"host": 16, "sse2": 2, "gpu": 1}  # with and without fused multiply-add


def sweep(dtype, part=PART):
    """Bases over every range that some function treats apart, and exponents that suit them."""
    random, reach = np.random.default_rng(0), float(np.log(np.finfo(dtype.numpy).max))
    nearly_right_angles = np.round(2 ** random.uniform(0, 30, part)) * (np.pi / 2)
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [
                *(random.uniform(-size, size, part) for size in (1.2, 7, 1.2 * reach, 3e6)),
                random.uniform(0.6, 1.5, part),
                nearly_right_angles,
                np.exp(random.uniform(-1.2 * reach, reach, part)),
                random_bits(dtype, part),
            ],
            dtype=dtype.numpy,
        )
        y = random.uniform(-1.1 * reach, 1.1 * reach, x.size) / np.log(np.abs(x))
        return x, np.where(x < 0, np.round(y), y).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
@pytest.mark.parametrize("name", ["host", "sse2", GPU])
def test_functions_keep_their_stated_bounds(name, dtype):
    machine, (x, y) = machine_named(name), sweep(dtype)
    cases = [(op, dtype) for op in (*operations.FUNCTIONS, Op.REM)]
    kernel = operations.elementwise_kernel(machine.chip, dtype, WIDTHS[name], cases, x.size)
    for (op, _), got in zip(cases, machine.run(kernel, x, y, y)[3:], strict=True):
        operations.check(machine, op, [x, y, y], got)


@pytest.mark.parametrize("name", ["host", GPU])
def test_exp_overflows_at_the_very_float_where_it_should(name):
    machine = machine_named(name)
    x = (np.float32(128 * np.log(2)).view(np.int32) + np.arange(-16, 16, dtype=np.int32)).view("f4")
    kernel = operations.elementwise_kernel(machine.chip, DType.F32, 1, [(Op.EXP, DType.F32)], 32)
    got = machine.run(kernel, x, x, x)[-1]
    assert np.isinf(got).tolist() == [False] * 16 + [True] * 16
    operations.check(machine, Op.EXP, [x] * 3, got)


def test_the_double_nearest_to_a_right_angle_is_reduced_rightly():
    machine, x = machine_named("host"), np.array([6381956970095103 * 2.0**797])
    kernel = operations.elementwise_kernel(machine.chip, DType.F64, 1, [(Op.COS, DType.F64)], 1)
    operations.check(machine, Op.COS, [x] * 3, machine.run(kernel, x, x, x)[-1])

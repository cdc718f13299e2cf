import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fusewright import lang as fl
from fusewright.errors import KernelError

PLACES = [
    ("cpu", False),
    ("sm_90", True),
    ("gfx942", True),
    pytest.param("cuda", False, marks=pytest.mark.gpu),
]


@fl.kernel
def reduced(x: fl.Tensor, out: fl.Tensor, OP: fl.Const[fl.Op], OPTIONS: fl.Const[tuple]):
    out[fl.thread(), :] = fl.block_reduce(OP, x[fl.thread(), :].load(), **dict(OPTIONS))


@pytest.mark.parametrize(("name", "simulate"), PLACES)
@pytest.mark.parametrize(
    ("op", "dtype", "options", "teams", "axes"),
    [
        (fl.Op.ADD, np.float32, {}, (1, 384), (1, 2)),
        (fl.Op.MAX, np.float16, {"threads": 128}, (3, 128), (1, 2)),
        (fl.Op.MIN, np.int8, {"threads": 16, "elementwise": True}, (24, 16), 1),
        (fl.Op.ADD, np.int64, {"threads": 6, "interleaved": True}, (6, 64), (0, 2)),
    ],
)
def test_every_thread_gets_its_team_s_result(op, dtype, options, teams, axes, name, simulate):
    x = (np.random.default_rng(0).integers(-400, 400, (384, 2)) / 4).astype(dtype)
    out = np.zeros_like(x)
    reduced.on(name, simulate=simulate)[1, 384](x, out, op, tuple(options.items()))
    combine = {fl.Op.ADD: np.sum, fl.Op.MAX: np.max, fl.Op.MIN: np.min}[op]
    want = combine(x.reshape(*teams, 2), axes, keepdims=True)
    assert_array_equal(out.reshape(*teams, 2), np.broadcast_to(want, (*teams, 2)))


def test_a_reduction_in_a_loop_has_its_barriers():
    @fl.kernel
    def totals(out: fl.Tensor):
        for step in range(3):
            out[step, fl.thread()] = fl.block_reduce(fl.Op.ADD, fl.thread() * step)

    out = np.zeros((3, 96), np.int32)
    totals.on("sm_90", simulate=True)[1, 96](out)
    assert (out.T == [0, 4560, 9120]).all()


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [(fl.Op.SUB, (), "ADD, MUL, MAX or MIN"), (fl.Op.ADD, (("threads", 48),), "teams of 48")],
)
def test_mistakes_name_their_line(op, options, message):
    x = np.zeros((96, 2), np.float32)
    with pytest.raises(KernelError, match=rf"test_reductions.py:\d+: .*{message}"):
        reduced.on("sm_90", simulate=True)[1, 96](x, x, op, options)


@pytest.mark.parametrize(("name", "simulate"), PLACES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sigmoid_is_right_far_out_too(dtype, name, simulate):
    @fl.kernel
    def squash(x: fl.Tensor, out: fl.Tensor):
        out[fl.thread()] = fl.sigmoid(x[fl.thread()])

    x = np.array([-np.inf, -1e4, np.nan, 1e4, np.inf, *np.linspace(-14, 14, 59)], dtype)
    out, limits = np.zeros_like(x), np.finfo(dtype)
    squash.on(name, simulate=simulate)[1, 64](x, out)
    with np.errstate(over="ignore"):
        want = (1 / (1 + np.exp(-x.astype(np.float64)))).astype(dtype)
    assert_allclose(out, want, rtol=8 * limits.eps, atol=limits.smallest_subnormal)

"""Arguments, grids, specialisation and tuning."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.errors import DeviceError, InputError, KernelError
from fusewright.runtime.cuda import driver
from fusewright.session.kernels.runners import Runner

SIMULATOR = {"target": "sm_90", "simulate": True}
OFFSET, SETTINGS = 0, SimpleNamespace(factor=1)


@fl.kernel
def add(x: fl.Tensor, y: fl.Tensor, out: fl.Tensor, n: fl.Int32, BLOCK: fl.Const[int] = 64):
    i = fl.block() * BLOCK + fl.thread()
    if i < n:
        out[i] = x[i] + y[i]


def ramp(size=100):
    return np.arange(size, dtype=np.float32)


def test_arrays_may_be_strided_broadcast_and_aliased(target):
    data = ramp(200)
    ones = np.broadcast_to(np.float32(1), 100)
    add.on(**target)[2, 64](data[1::2], ones, out=data[::2], n=99)
    assert data[:198].tolist() == [n + 2 * (n % 2 == 0) for n in range(198)]
    assert data[198] == 198


def test_torch_and_dlpack_arrays_on_the_host(target):
    torch = pytest.importorskip("torch")

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, out = torch.arange(100.0, requires_grad=True), torch.zeros(100)
    frozen = ramp()
    frozen.flags.writeable = False
    add.on(**target)[2, 64](x, Foreign(frozen), out, 100)
    assert torch.equal(out, 2 * x)
    with pytest.raises(InputError, match="read-only"):
        add.on(**target)[2, 64](x, x, Foreign(frozen), 100)


def test_scalars_have_their_types(target):
    @fl.kernel
    def keep(
        out: fl.Tensor, a: fl.Int32, b: fl.Float64, c: fl.UInt32, d: fl.Int64, *, e: fl.Bool
    ) -> None:
        if fl.thread() == 0:
            for n, value in enumerate((a, b, c, d, e)):
                out[n] = value.to(fl.float64)

    out = np.zeros(5)
    for numbers in ((-5, 0.1, 2**32 - 1, -(2**40), True), (np.int8(1), 2, 3, 4, False)):
        keep.on(**target)[1, 32](out, *numbers[:4], e=numbers[4])
        assert out.tolist() == list(numbers)


def test_a_grid_has_three_axes_and_any_size_from_one_trace(target):
    traces = []

    @fl.kernel
    def mark(out: fl.Tensor):
        traces.append(1)
        if fl.thread() == 0:
            out[fl.block(0), fl.block(1), fl.block(2)] = fl.blocks(0) * 10 + fl.blocks(2)

    for grid in (2, 3, 4), (3, 1, 2), (0, 1, 1):
        out, want = np.zeros((2, 4, 4, 4), np.int32)
        mark.on(**target)[grid, 32](out)
        want[tuple(map(slice, grid))] = grid[0] * 10 + grid[2]
        assert np.array_equal(out, want)
    assert len(traces) == 1


def test_a_dynamic_tensors_rows_are_left_to_run_time(target):
    traces = []

    @fl.kernel
    def scale(x: fl.DynamicTensor):
        traces.append(1)
        row = x[fl.thread(), :]
        row.store(row.load() * x.shape[0].to(x.dtype))

    for rows in (1, 5, 20):
        x = np.ones((32, 4), np.float32)
        scale.on(**target)[1, 32](x[:rows])
        assert x[:, 3].tolist() == [rows] * rows + [1] * (32 - rows)
    assert len(traces) == (3 if target.get("simulate") else 1)


def shifted(value):
    return value * SETTINGS.factor + OFFSET


def test_a_rebound_global_closure_or_helper_is_traced_again(monkeypatch):
    traces, base = [], 1

    @fl.kernel
    def fill(out: fl.Tensor, extra: fl.Const = 0):
        traces.append(1)
        out[fl.thread()] = shifted(base) + (extra is True)

    def result(*extra):
        out = np.zeros(32, np.int32)
        fill.on(**SIMULATOR)[1, 32](out, *extra)
        return out[0]

    assert (result(), result(), len(traces)) == (1, 1, 1)
    assert (result(1), result(True)) == (1, 2)
    base = 2
    assert result() == 2
    monkeypatch.setitem(globals(), "OFFSET", 10)
    assert result() == 12
    monkeypatch.setattr(SETTINGS, "factor", 3)
    assert result() == 16
    monkeypatch.setitem(globals(), "shifted", lambda value: -value)
    assert result() == -2


@pytest.mark.parametrize(("chip", "word"), [("sm_90", ".entry add"), ("gfx942", "s_endpgm")])
def test_it_compiles_without_the_chip(chip, word):
    x = fl.Placeholder((100,), fl.float16)
    code = add.on(chip)[2, 64].compile(x, x, x, 100)
    assert code.name == "add" and word in code.assembly and code.binary


def test_a_stray_access_on_the_cpu_is_an_error_at_its_line():
    line = add.__wrapped__.__code__.co_firstlineno + 4
    data = np.zeros(200, np.float32)
    with pytest.raises(KernelError, match=f"{__file__}:{line}: an access to out is out of bounds"):
        add.on("cpu")[2, 64](ramp(128), ramp(128), data[:100], 128)
    assert not data[100:].any()


def test_without_a_gpu_it_says_what_to_do(monkeypatch):
    def missing():
        raise DeviceError("no NVIDIA GPU can be used")

    monkeypatch.setattr(driver, "first_gpu", missing)
    with pytest.raises(DeviceError, match=r'no NVIDIA GPU.*`\.on\("cpu"\)`'):
        add[2, 64](ramp(7), ramp(7), ramp(7), 7)


X, FROZEN = ramp(), np.broadcast_to(ramp(), 100)
BAD_CALLS = [
    (lambda k: k(X, X, X, 1), r"launched as `add\[blocks, threads\]"),
    (lambda k: k[2], "a launch is"),
    (lambda k: k[1.5, 64], "a launch is"),
    (lambda k: k[(-1, -1), 64], "a launch is"),
    (lambda k: k[(1, 1, 1, 1), 64], "a launch is"),
    (lambda k: k[(2**16, 2**16), 64], "a launch is"),
    (lambda k: k[2, 64](X, X, X), "add.* missing 1 required .* 'n'"),
    (lambda k: k[2, 64](X, [1.0], X, 1), "`y` of add: it is a list"),
    (lambda k: k[2, 64](X, X[::-1], X, 1), "`y` of add: its strides"),
    (lambda k: k[2, 64](X, X.astype(complex), X, 1), "`y` of add: .*complex128"),
    (lambda k: k[2, 64](X, X, FROZEN, 1), "`out` of add: .*read-only"),
    (lambda k: k[2, 64](X, X, X, 1.5), "`n` of add: 1.5 is not i32"),
    (lambda k: k[2, 64](X, X, X, 2**31), "`n` of add: 2147483648 is not i32"),
    (lambda k: k[2, 64](X, X, X, 1, [64]), "`BLOCK` of add: a constant is hashable"),
    (lambda k: k[2, 64](X, X, fl.Placeholder((9,), fl.float32), 1), "has no elements"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS)
def test_a_bad_launch_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call(add.on(**SIMULATOR))


def test_every_parameter_says_what_it_is():
    with pytest.raises(KernelError, match="the parameter `n`"):

        @fl.kernel
        def untyped(x: "fl.Tensor", size: "fl.Const[NotImported]", n: int):  # noqa: F821
            pass


def test_a_tile_source_is_made_from_a_tensor(target):
    @fl.kernel
    def corner(x: fl.Tensor, out: fl.Tensor, row: fl.Int32):
        source, arrived = fl.TileSource(x, (8, 32)), fl.Signals("arrived", 1)
        tile, t = fl.shared("tile", x.dtype, 256, swizzled=True), fl.thread()
        if t == 0:
            arrived.init(0)
            arrived.copy(0, [source.transfer((row, 32), tile)])
        arrived.wait(0)
        for r in fl.unrolled(8):
            out[r, t] = tile.load(r * 32 + (t ^ r * 4))

    x, out = ramp(12 * 64).reshape(12, 64), np.ones((8, 32), np.float32)
    if target["target"] == "cpu":
        with pytest.raises(KernelError, match="has no bulk copies"):
            corner.on(**target)[1, 32](x, out, 6)
        return
    corner.on(**target)[1, 32](x, out, 6)
    assert np.array_equal(out[:6], x[6:, 32:]) and not out[6:].any()


def tuned():
    @fl.autotune([{"BLOCK": size} for size in (4096, 32, 64, 128)])
    @fl.kernel
    def increment(x: fl.Tensor, by: fl.Float32, BLOCK: fl.Const[int]):
        x[fl.block() * BLOCK + fl.thread()] += by

    return increment


GEOMETRY = (lambda config: 128 // config["BLOCK"], lambda config: config["BLOCK"])


def test_tuning_leaves_one_launchs_effect(target):
    x, increment = ramp(128), tuned().on(**target)
    increment[GEOMETRY](x, 1)
    increment[GEOMETRY](x, by=2)
    assert np.array_equal(x, ramp(128) + 3) and increment.best["BLOCK"] <= 128


def test_the_fastest_config_wins_and_is_remembered(monkeypatch, tmp_path):
    timed = []

    def time(runner, *_):
        timed.append(runner.traced.kernel.threads)
        return abs(timed[-1] - 64)

    monkeypatch.setattr(Runner, "time", time)
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    for increment in (tuned().on("cpu"), tuned().on("cpu")):
        increment[GEOMETRY](ramp(128), 1)
        assert increment.best == {"BLOCK": 64} and timed == [32, 64, 128]
    increment[GEOMETRY](ramp(128).repeat(2)[::2], 1)
    assert len(timed) == 6


def test_tuning_refuses_what_is_not_a_constant():
    with pytest.raises(KernelError, match="sets the same ones of its constants"):
        fl.autotune([{"n": 1}])(add)
    with pytest.raises(InputError, match="are tuned"):
        tuned()[1, 32](ramp(), 1, BLOCK=32)


def test_no_array_library_is_imported(child_environment):
    script = """
import subprocess
import sys
from fusewright import lang as fl
@fl.kernel
def nothing(x: fl.Tensor): pass
nothing.on("sm_90", simulate=True)[1, 32](__import__("numpy").zeros(1))
print(sorted({"torch", "cupy", "onnx"} & sys.modules.keys()))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=child_environment)
    assert printed.strip() == b"[]"

"""The HIP runtime, through its real bindings, against a stand-in library. No GPU takes part."""

import ctypes
import gc
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import DeviceError, InputError
from fusewright.runtime import dlpack, targets
from fusewright.runtime.cuda import driver as cuda
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.runtime.gpu.driver import NoDeviceError
from fusewright.runtime.gpu.graphs import MOST_UNPATCHED
from fusewright.runtime.gpu.memory import upload
from fusewright.runtime.hip import library as hip_library
from fusewright.runtime.hip.driver import HipGpu, first_gpu
from fusewright.runtime.targets import find_target
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip
from fusewright.tools.check.catalog import cases_of
from fusewright.tools.check.machine import examined
from tests.runtime import models, plans, stand_in_hip
from tests.runtime.plans import SIZE, ramp

hip = pytest.importorskip("rocm.bindings.hip")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """An installation of ROCm that has only the stand-in."""
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("rocm")
    (folder / "lib").mkdir()
    stand_in_hip.build(compiler, folder / "lib/libamdhip64.so")
    return folder


def no_nvidia_gpu():
    raise NoDeviceError("no NVIDIA GPU can be used")


@pytest.fixture
def library(root, monkeypatch):
    made, prepare = stand_in_hip.StandInHip(), HipGpu.prepare

    def announce(gpu, function, kernel, **options):
        made.kernels[int(function)] = kernel
        return prepare(gpu, function, kernel, **options)

    monkeypatch.setenv("ROCM_PATH", str(root))
    monkeypatch.setattr(HipGpu, "prepare", announce)
    monkeypatch.setattr(cuda, "first_gpu", no_nvidia_gpu)
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(root / "lib/libamdhip64.so"), "handler")
    handler = stand_in_hip.HANDLER(made.handle)
    slot.value = ctypes.cast(handler, ctypes.c_void_p).value
    try:
        hip.hipInit(0)
        if not made.calls:
            pytest.skip("this process has already loaded a real HIP library")
        first_gpu.cache_clear()
        yield made
        gc.collect()  # or a later test is asked to free what this one made
        if made.failures:
            raise made.failures[0]
    finally:
        slot.value = None
        first_gpu.cache_clear()
        targets._other_gpu.cache_clear()


class Foreign:
    """Another library's array on the stand-in GPU."""

    def __init__(self, array, ordinal=0):
        self.block, self.array, self.streams = upload(first_gpu(), array), array, []
        self.place = dlpack.DeviceId(dlpack.ROCM, ordinal)

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        view = dlpack.ExportedMemory(
            self.block.address, self.array.dtype, self.array.shape, None, self
        )
        return dlpack.lend(view, self.place)


def runner(make_plan):
    target = find_target("hip")
    device = target.open()
    loaded = plans.load(target, make_plan(target.chip), device)
    return lambda **feeds: loaded.run({n: device.accept(x) for n, x in feeds.items()})["y"]


@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"gfx1250"}))
def test_a_model_runs_on_each_chip(library, name):
    library.architecture, library.processors = name, named_chip(name).processors
    assert find_target("auto").chip == named_chip(name)
    program, ids = fw.compile(models.embedding(), target="auto"), np.array([[2, 0, 1]])
    np.testing.assert_array_equal(program.run({"ids": ids})["y"], models.TABLE[ids])
    assert library.calls["hipGraphLaunch"] == 1
    with pytest.raises(InputError, match="an index is out of range in embed"):
        program.run({"ids": ids + 1})


@pytest.mark.parametrize(("processors", "chiplets"), [(228, 6), (38, 1)])
def test_the_chip_has_the_real_sizes(library, processors, chiplets):
    library.processors = processors
    wanted = replace(named_chip("gfx942"), processors=processors, chiplets=chiplets)
    assert find_target("hip").chip == wanted


def test_a_chip_that_is_not_in_the_table_is_refused(library):
    library.architecture = "gfx906:sramecc+:xnack-"
    with pytest.raises(
        DeviceError, match=r"Stand-in is gfx906, .* supported are gfx90a, gfx942, gfx950"
    ):
        fw.compile(models.difference(), target="hip")
    with pytest.warns(UserWarning, match="the CPU is used in place of this GPU: .* is gfx906"):
        assert find_target("auto").chip.lanes == 1


def test_a_chip_that_is_like_a_listed_one_is_told_the_cure(library):
    library.architecture = "gfx1032"
    with pytest.raises(DeviceError, match=r"is gfx1032, .*HSA_OVERRIDE_GFX_VERSION=10\.3\.0"):
        find_target("hip")


def test_gfx1250_is_compiled_for_and_never_run(library, tmp_path):
    library.architecture, words = "gfx1250", "gfx1250, whose code can be compiled but not run"
    feeds = dict.fromkeys(("left", "right"), np.ones((2, 3), np.float32))
    program = fw.compile(models.difference(), "gfx1250")
    program.save(tmp_path / "saved.fw")
    with pytest.warns(UserWarning, match=words):
        loaded = fw.load(tmp_path / "saved.fw")
    assert loaded.kernels == program.kernels
    assert "gfx1250" in scaling().on("gfx1250")[2, 64].compile(ramp(), 2.0, 0, 0.0).assembly
    for attempt in (
        lambda: program.run(feeds),
        lambda: loaded.run(feeds),
        lambda: fw.compile(models.difference(), "hip"),
        lambda: fw.compile(models.difference(), "gfx1250", tune=True).run(feeds),
        lambda: scaling()[2, 64](ramp(), 2.0, 0, 0.0),
        lambda: scaling().on("gfx1250")[2, 64](Foreign(ramp()), 2.0, 0, 0.0),
        lambda: plans.load(
            find_target("gfx1250"),
            plans.adding(named_chip("gfx1250")),
            GpuDevice(first_gpu(), is_lent=True),
        ),
    ):
        with pytest.raises(DeviceError, match=words):
            attempt()
    with pytest.warns(UserWarning, match=words):
        assert not fw.compile(models.difference()).run(feeds)["y"].any()
    assert not library.calls["hipModuleLoadData"]


def test_code_for_another_chip_is_refused(library):
    x = np.ones((2, 3), np.float32)
    with pytest.raises(DeviceError, match="compiled for gfx950, but the Stand-in is gfx942"):
        fw.compile(models.difference(), target="gfx950").run({"left": x, "right": x})


def test_running_out_of_memory_is_reported(library):
    library.capacity = 1000
    with pytest.raises(DeviceError, match="cannot allocate 1,024 more bytes: hipErrorOutOfMemory"):
        runner(lambda chip: plans.gathering(chip, np.tile(ramp(), 2)))


def test_device_runs_do_not_wait(library):
    run, first, second = runner(plans.doubling), Foreign(ramp(0)), Foreign(ramp(1))
    run(x=first)
    done = library.done
    kept = run(x=second)
    assert library.done == done
    assert (kept.__dlpack_device__(), first.streams) == ((dlpack.ROCM, 0), [0])
    np.testing.assert_array_equal(run(x=kept), 256 * ramp(1))
    with pytest.raises(InputError, match="on ROCm device 1, but the program runs on the Stand-in"):
        run(x=Foreign(ramp(), ordinal=1))


def test_each_set_of_addresses_has_a_graph_and_few_are_kept(library):
    """A patched graph would grow, so the stand-in cannot patch."""
    run = runner(lambda chip: plans.doubling(chip, 1))
    inputs = [Foreign(ramp(i)) for i in range(MOST_UNPATCHED + 4)]
    for i in [*range(5)] * 3:
        np.testing.assert_array_equal(run(x=inputs[i]), 2 * ramp(i))
    assert library.calls["hipGraphInstantiateWithFlags"] == 5
    results = [run(x=x) for x in inputs]
    assert len(library.graphs) == 2 * MOST_UNPATCHED  # and an executable for each
    np.testing.assert_array_equal(results, [2 * ramp(i) for i in range(len(inputs))])


def test_another_stream_is_ordered_after_a_run_and_before_the_next(library):
    run, x = runner(plans.doubling), Foreign(ramp())
    dlpack.borrow(run(x=x), stream=0)
    dlpack.borrow(run(x=x), stream=77)
    assert (library.stream_waits, library.calls["hipDeviceSynchronize"]) == ([77], 0)
    run(x=x)
    assert library.calls["hipDeviceSynchronize"] == 1


def test_weights_are_repacked_and_everything_is_freed(library):
    weights = [ramp(i) for i in range(3)]
    run = runner(lambda chip: plans.adding_reversed(chip, weights))
    np.testing.assert_array_equal(run(x=0 * weights[0]), sum(weights)[::-1])
    del run
    gc.collect()
    assert not (library.memory or library.pinned or library.modules or library.graphs)


def test_timings_span_the_launches_and_nothing_else(library, monkeypatch):
    assert first_gpu().cache_bytes == 256 << 20
    monkeypatch.setattr(HipGpu, "cache_bytes", 1024)
    target = find_target("hip")
    loaded = plans.load(target, plans.doubling(target.chip, 2))
    assert loaded.time_run({"x": ramp()}, 1) == 2e-3
    assert loaded.time_launches({"x": ramp()}, 1) == [1e-3, 1e-3]


def scaling():
    """Scalars of both sizes, so that their offsets differ from our own table's."""

    @lang.kernel
    def scaled(x: lang.Tensor, factor: lang.Float32, step: lang.Int32, shift: lang.Float64):
        at = lang.block() * 64 + lang.thread()
        x[at] = x[at] * factor + (at * step).to(DType.F32) + shift.to(DType.F32)

    return scaled


def test_a_users_kernel_gets_its_scalars(library):
    x = ramp()
    scaling()[SIZE // 64, 64](x, 2.0, 3, 0.5)
    np.testing.assert_array_equal(x, 2 * ramp() + 3 * np.arange(SIZE) + 0.5)


def test_a_users_kernel_runs_where_its_arrays_lie(library):
    x = Foreign(ramp(), ordinal=1)
    scaling()[SIZE // 64, 64](x, 2.0, 0, 0.0)
    assert (library.launches, library.device, library.done) == ([(1, 0)], 0, 0)
    library.finish()
    np.testing.assert_array_equal(library.bytes_at(x.block.address, 512).view("f4"), 2 * ramp())
    with pytest.raises(DeviceError, match='for "cuda" cannot be launched on ROCm device 1'):
        scaling().on("cuda")[2, 64](x, 2.0, 0, 0.0)
    with pytest.raises(DeviceError, match='for "hip:0" cannot be launched on ROCm device 1'):
        scaling().on("hip:0")[2, 64](x, 2.0, 0, 0.0)


def test_a_gpu_s_number_chooses_it(library):
    x = np.ones((2, 3), np.float32)
    y = fw.compile(models.difference(), "hip:1").run({"left": 3 * x, "right": x})["y"]
    scaling().on("hip:1")[2, 64](ramp(), 2.0, 0, 0.0)
    assert (y == 2).all() and {device for device, _ in library.launches} == {1}
    assert library.device == 0
    with pytest.raises(DeviceError, match="no AMD GPU number 2: this process sees 2"):
        fw.compile(models.difference(), "hip:2")


def hip_error(folder, before=""):
    """In a process of its own, since the bindings keep the first library that they load."""
    script = f"{before}\nfrom fusewright.runtime.targets import find_target\nfind_target('hip')"
    environment = os.environ | {"ROCM_PATH": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["LD_LIBRARY_PATH"] = str(folder / "lib")  # it may need a newer C++ library
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    return done.stderr.strip().rpartition("\n")[2]


NO_DEVICE = "DeviceError: no AMD GPU can be used: the HIP runtime says hipErrorNoDevice; check"


def test_a_library_without_a_device_is_reported(root):
    assert NO_DEVICE in hip_error(root)


def test_the_library_that_pytorch_has_loaded_is_the_one_used(root, tmp_path):
    """Its copy is told apart by the error that it gives."""
    own = tmp_path / "torch/lib/libamdhip64.so"
    own.parent.mkdir(parents=True)
    command = ["cc", "-shared", "-x", "c", "-", "-o", own]
    subprocess.run(command, input="int hipInit(int flags) { return 35; }", text=True, check=True)
    assert "hipErrorInsufficientDriver" in hip_error(root, f"import ctypes; ctypes.CDLL('{own}')")


def test_arrays_are_refused_once_a_second_library_is_loaded(library, monkeypatch):
    run, found = runner(plans.doubling), hip_library.loaded()
    monkeypatch.setattr(hip_library, "loaded", lambda: ["/torch/lib/libamdhip64.so", *found])
    np.testing.assert_array_equal(run(x=ramp()), 16 * ramp())
    for attempt in (run, lambda x: scaling()[2, 64](x, 2.0, 0, 0.0)):
        with pytest.raises(DeviceError, match=r"a second HIP runtime, /torch/.* import PyTorch"):
            attempt(x=Foreign(ramp()))


def test_the_real_library_without_a_device_is_reported():
    folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    if not (folder / "lib/libamdhip64.so").exists() or Path("/dev/kfd").exists():
        pytest.skip("needs ROCm's HIP library, which ROCM_PATH names, and no AMD GPU")
    assert NO_DEVICE in hip_error(folder)


def test_a_missing_library_or_extra_is_reported(monkeypatch):
    class Unloadable:
        def hipInit(self, flags):
            raise RuntimeError("failed to dlopen")

    with pytest.raises(DeviceError, match=r"ROCM_PATH locates, does not load \(failed to dlopen"):
        HipGpu(Unloadable())
    monkeypatch.setitem(sys.modules, "rocm.bindings", None)
    first_gpu.cache_clear()
    with pytest.raises(DeviceError, match="the `hip` extra"):
        find_target("hip")
    assert find_target("hip", simulate=True).chip.name == "gfx942"


def test_the_check_describes_the_card_and_runs_cases_that_were_compiled_elsewhere(library):
    target, facts = examined("auto", simulate=False)
    assert (facts["driver"], facts["chip"]["name"]) == ("HIP 70253211", "gfx942")
    for name in ("atom/16x16x16-f16-f16", "routine/causal-convolution"):
        trial = pickle.loads(pickle.dumps(cases_of(target)[name].prepare()))
        assert trial.run(target)["relative_error"] < 1e-6

"""A file that meets another build, another CPU or another GPU."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import DeviceError, InputError
from fusewright.runtime import targets
from fusewright.runtime.cuda import driver as cuda
from fusewright.runtime.gpu.driver import NoDeviceError
from fusewright.runtime.hip import driver as hip
from fusewright.session.program import executable_of
from fusewright.session.saved import compiled, container, programs
from fusewright.session.saved.blocks import Blocks
from fusewright.target.chips import host_cpu
from fusewright.target.cpu.chips import CPUS, is_arm, shortfall
from tests.models import workloads
from tests.saved.saved_models import FEEDS, Y, layer

pytestmark = pytest.mark.filterwarnings("error:.*model.fw")


def relabel(path, **changes):
    """Makes the file claim that its code is for another CPU."""
    manifest, arrays = container.read(path)
    part, blocks = compiled.decode(arrays[manifest["compiled"]["block"]], arrays), Blocks(None)
    for each in arrays:
        blocks.add(each)
    data = compiled.encode(replace(part, chip=replace(part.chip, **changes)), blocks)
    manifest["compiled"]["block"] = blocks.add(data)
    container.write(path, manifest, blocks.arrays)


def test_another_build_s_compiled_part_is_not_even_read(saved, monkeypatch):
    monkeypatch.setattr(programs, "this_build", lambda: "a later one")
    monkeypatch.delattr(compiled, "decode")
    with pytest.warns(UserWarning, match="another build of Fusewright, so it is compiled again"):
        assert (fw.load(saved).run(FEEDS)["y"] == Y).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"features": host_cpu().features + ",+avx9000"}, r"this one lacks \(avx9000\)"),
        ({"triple": "riscv64-unknown-linux-gnu"}, "saved for riscv64.*, and this is"),
    ],
)
def test_code_that_this_cpu_cannot_run_is_compiled_again(changes, words, saved, monkeypatch):
    relabel(saved, **changes)
    monkeypatch.delattr(compiled.Compiled, "restore")
    with pytest.warns(UserWarning, match=words):
        assert (fw.load(saved).run(FEEDS)["y"] == Y).all()


def test_code_that_this_cpu_can_run_is_kept_and_uses_its_cores(saved, not_compiling, monkeypatch):
    relabel(saved, processors=1000, features="")
    with not_compiling():
        assert executable_of(fw.load(saved)).latest.compiled.chip == host_cpu()
    relabel(saved, vector_bytes=8)
    with not_compiling(), pytest.warns(UserWarning, match=r'64-bit vectors.*the target "cpu"'):
        assert (fw.load(saved).run(FEEDS)["y"] == Y).all()
    monkeypatch.delattr(compiled.Compiled, "restore")
    assert (fw.load(saved, "cpu").run(FEEDS)["y"] == Y).all()


@pytest.mark.skipif(bool(shortfall(host_cpu(), CPUS["x86-64-v3"])), reason="needs AVX2")
def test_a_named_cpu_s_code_runs_on_all_the_cores_that_it_meets(path, not_compiling):
    program = fw.compile(layer(), "x86-64-v3")
    assert "zmm" not in "".join(kernel.assembly for kernel in program.kernels)
    program.save(path)
    with not_compiling():
        fw.load(path).save(path)
        loaded = fw.load(path)
        for each in (program, loaded):
            assert (each.run(FEEDS)["y"] == Y).all() and "x86-64-v3" in repr(each)
            assert executable_of(each).loaded._threads == host_cpu().processors
    assert loaded.kernels == program.kernels


def test_a_named_cpu_stays_the_target_in_another_build(path, monkeypatch):
    name = next(name for name, chip in CPUS.items() if not shortfall(host_cpu(), chip))
    fw.compile(layer(), name).save(path)
    monkeypatch.setattr(programs, "this_build", lambda: "a later one")
    with pytest.warns(UserWarning, match="another build"):
        assert name in repr(fw.load(path))


def test_another_architecture_compiles_and_saves_but_does_not_run(path, not_compiling):
    name, machine = ("x86-64-v3", 62) if is_arm(host_cpu().triple) else ("aarch64", 183)
    program = fw.compile(layer(), name)
    program.save(path)
    manifest, arrays = container.read(path)
    threads = compiled.decode(arrays[manifest["compiled"]["block"]], arrays).thread_pool
    objects = [threads, *(kernel.binary for kernel in program.kernels)]
    assert {int.from_bytes(each[18:20], "little") for each in objects} == {machine}  # in ELF
    with not_compiling():
        for each in (program, fw.load(path, name)):
            assert each.kernels == program.kernels
            with pytest.raises(DeviceError, match=r'compiled for \w+ Linux, and this.*"cpu"'):
                each.run(FEEDS)
    with pytest.warns(UserWarning, match="so it is compiled again"):
        assert (fw.load(path).run(FEEDS)["y"] == Y).all()


def test_a_cpu_that_lacks_a_named_one_s_features_refuses_to_run(monkeypatch):
    monkeypatch.setattr(targets, "host_cpu", lambda: CPUS["x86-64-v3"])
    with pytest.raises(DeviceError, match=r"x86-64-v4.*this one lacks \(avx512bw"):
        fw.compile(layer(), "x86-64-v4").run(FEEDS)


@pytest.fixture
def no_gpu(monkeypatch):
    def missing():
        raise NoDeviceError("there is no GPU")

    monkeypatch.setattr(cuda, "first_gpu", missing)
    monkeypatch.setattr(hip, "first_gpu", missing)


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
def test_an_absent_chip_is_explained_and_its_kernels_are_kept(chip, path, no_gpu, not_compiling):
    program = fw.compile(layer(), chip)
    program.save(path)
    words = f'saved for {chip}, and cannot run here: there is no GPU.*the target "cpu"'
    with not_compiling():
        with pytest.warns(UserWarning, match=words):
            loaded = fw.load(path)
        with pytest.raises(DeviceError, match=words):
            loaded.run(FEEDS)
        loaded.save(path)
        assert fw.load(path, chip).kernels == loaded.kernels == program.kernels
    assert (fw.load(path, "cpu").run(FEEDS)["y"] == Y).all()
    with pytest.raises(InputError, match="no chip named 'sm_9'"):
        fw.load(path, "sm_9")


@pytest.fixture
def stand_in(monkeypatch):
    module = pytest.importorskip("tests.runtime.stand_in_driver")

    def plug_in(**attributes):
        gpu = cuda.CudaGpu(module.StandInDriver(**attributes))
        monkeypatch.setattr(cuda, "first_gpu", lambda: gpu)
        return gpu.api

    return plug_in


@pytest.mark.parametrize("major", [8, 10])
def test_a_gpu_that_cannot_run_the_code_is_explained(major, path, stand_in):
    fw.compile(workloads.gemm_reshape_gelu(256, 128)[0], "sm_90").save(path)
    stand_in(COMPUTE_CAPABILITY_MAJOR=major)
    with pytest.warns(UserWarning, match=f'saved for sm_90.* is sm_{major}0.*the target "cuda"'):
        fw.load(path)


def test_the_driver_is_asked_for_the_same_launches(path, stand_in, not_compiling):
    api = stand_in()
    model, feeds = workloads.moe(experts=4, top=2, hidden=128, inner=128)
    program = fw.compile(model, "cuda")
    program.save(path)
    code = executable_of(program).latest.compiled.code
    api.kernels |= {each.binary: kernel for kernel, each in code.items()}
    with not_compiling():
        loaded = fw.load(path)

    def launches(program):
        plan = executable_of(program).loaded
        functions = (call.function for call in plan._calls)
        return plan._prefer_shared, [
            (f.overlaps, f.launch_bytes, f.kernel.blocks) for f in functions
        ]

    assert launches(loaded) == launches(program) and launches(loaded)[0]
    want = fw.compile(model, "sm_90", simulate=True).run(feeds)["y"]
    np.testing.assert_allclose(loaded.run(feeds)["y"], want, rtol=2e-3, atol=2e-3)

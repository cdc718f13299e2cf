"""Many runs, and runs and compiles that are interrupted."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.session.program import executable_of
from tests.models import large_graphs
from tests.runtime import models, plans

RUNS = 10_000
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def assert_no_growth(run):
    """A leak would be at least one object, or 200 bytes outside Python, in every run."""
    for number in range(200):
        run(number)
    gc.collect()
    objects, resident = sys.getallocatedblocks(), resident_bytes()
    for number in range(RUNS):
        run(number)
    gc.collect()
    assert sys.getallocatedblocks() - objects < RUNS // 20
    assert resident_bytes() - resident < RUNS * 200


def assert_still_free(before, after):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # or other tests have their share of the device
        assert after >= before - (2 << 20)  # a driver counts in pages of this size


@linux
@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_runs_of_changing_shapes_and_refused_ones_grow_no_memory(name):
    program = fw.compile(models.embedding(), name)
    device, free = executable_of(program).compiler.device, []

    def run(number):
        ids = np.full((1 + number % 3, 1 + number % 7), number % 3)
        if number % 50 == 49:
            with pytest.raises(fw.FusewrightError):
                program.run({"ids": ids + 3})
        assert program.run({"ids": ids})["y"][0, 0, 0] == 4 * (number % 3)
        if number in (199, RUNS - 1):
            free.append(device.free_bytes())

    assert_no_growth(run)
    assert_still_free(free[0], free[-1])


@pytest.mark.gpu
def test_runs_on_device_arrays_grow_no_memory():
    program = fw.compile(models.difference("[256, 256]"), "cuda")
    device, free = executable_of(program).compiler.device, []
    one = device.copy_of(np.ones((256, 256), np.float32))
    latest = [one]

    def run(number):
        latest[0] = program.run({"left": latest[0], "right": one})["y"]
        if number % 100 == 99:
            np.asarray(latest[0])
            free[1:] = [device.free_bytes()]

    assert_no_growth(run)
    assert_still_free(*free)
    assert (np.asarray(latest[0]) == 1 - 200 - RUNS).all()


@linux
def test_runs_hold_nothing_more_of_the_driver():
    api = pytest.importorskip("tests.runtime.stand_in_driver").StandInDriver()
    device = GpuDevice(gpu := CudaGpu(api))
    loaded = device.load(CompiledPlan(plans.doubling(gpu.chip), gpu.chip))  # its kernels do not run
    feeds, held = [{"x": plans.ramp()}, {"x": device.copy_of(plans.ramp())}], set()

    def run(number):
        np.asarray(loaded.run(feeds[number % 2])["y"])
        api.queue, api.done = [], 0
        if number > 1:
            held.add((api.allocated, len(api.pinned), len(api.events), len(api.graphs)))

    assert_no_growth(run)
    assert len(held) == 1


def parent_of(process):
    """None once it has ended."""
    with contextlib.suppress(OSError, ValueError):
        state, parent = (process / "stat").read_text().rpartition(") ")[2].split()[:2]
        return None if state == "Z" else int(parent)


def children_of(process_id):
    return [each for each in Path("/proc").glob("[0-9]*") if parent_of(each) == process_id]


@linux
def test_ctrl_c_ends_the_command_and_its_workers(tmp_path, child_environment):
    onnx.save(large_graphs.distinct_layers(150), tmp_path / "model.onnx")
    with subprocess.Popen(
        [sys.executable, "-m", "fusewright", "run", "model.onnx", "--target", "cpu"],
        cwd=tmp_path,
        env=child_environment | {"FUSEWRIGHT_CACHE": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        while not (workers := children_of(command.pid)):
            assert command.poll() is None
            time.sleep(0.05)
        command.send_signal(signal.SIGINT)
        assert b"Traceback" not in command.communicate(timeout=60)[1]
    assert command.returncode == 130
    assert not (tmp_path / "outputs.npz").exists()
    deadline = time.monotonic() + 10  # one that was only starting has to find its input closed
    while any(map(parent_of, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_ctrl_c_ends_a_long_run(child_environment):
    """The first run has minutes of launches, and the last has one launch that takes hours."""
    script = """
        import os, signal, threading
        import numpy as np
        from dataclasses import replace
        from tests.models.building import parsed
        import fusewright as fw
        from fusewright.session.program import executable_of
        from fusewright.runtime.device import CompiledPlan

        signal.signal(signal.SIGINT, signal.default_int_handler)
        text = "(float[n] x) => (float[1] y) { t = Tile(x, r)  s = Sin(t)  y = ReduceSum(s) }"
        feeds = {"x": np.arange(7, dtype=np.float32)}

        def compiled(repeats):
            model = parsed(text, r=np.array([repeats]))
            return fw.compile(model, "cpu", shapes={"x": (7,)})

        def interrupt(run):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                run(feeds)
            except KeyboardInterrupt:
                print("interrupted")

        short, endless = compiled(1 << 20), compiled(1 << 40)
        right, executable = short.run(feeds), executable_of(short)
        chip = executable.compiler.target.chip
        many = replace(executable.plan, launches=executable.plan.launches * 20_000)
        interrupt(executable.compiler.device.load(CompiledPlan(many, chip)).run)
        print(short.run(feeds) == right)
        interrupt(endless.run)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ran = subprocess.run(command, env=child_environment, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.split() == ["interrupted", "True", "interrupted"]

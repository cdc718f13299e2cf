"""The CPU's thread pool and memory."""

import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest

from fusewright.runtime.targets import Target
from fusewright.target.chips import host_cpu
from tests.runtime import plans
from tests.runtime.plans import SIZE, ramp


def cpu(threads):
    return Target(replace(host_cpu(), processors=threads))


@pytest.mark.parametrize(("threads", "blocks"), [(1, 100), (2, 1), (2, 2), (3, 4099), (16, 37)])
def test_every_block_runs_before_the_next_launch(threads, blocks):
    target = cpu(threads)
    loaded = plans.load(target, plans.doubling(target.chip, 40, blocks))
    for i in range(100):
        x = ramp(i, blocks)
        assert np.array_equal(loaded.run({"x": x})["y"], x * 2.0**40)


def test_a_dense_constant_is_read_where_it_lies():
    table, target = ramp(), cpu(1)
    loaded = plans.load(target, plans.gathering(target.chip, table))
    table[0] = 9
    assert loaded.run({"indices": np.zeros(SIZE, np.int32)})["y"][0] == 9


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' states from /proc")
def test_workers_sleep_when_idle_and_survive_fork_and_exit(child_environment):
    script = """
        import os, pathlib, threading, time
        from dataclasses import replace
        from tests.runtime import plans
        from fusewright.runtime.targets import Target
        from fusewright.target.chips import host_cpu

        target = Target(replace(host_cpu(), processors=4))
        loaded = plans.load(target, plans.doubling(target.chip))

        def is_right():
            return bool((loaded.run({"x": plans.ramp()})["y"] == 16 * plans.ramp()).all())

        def start_workers():
            before = set(os.listdir("/proc/self/task"))
            assert is_right() and is_right()
            while len(started := set(os.listdir("/proc/self/task")) - before) > 3:
                time.sleep(0.01)  # the thread that a first run moves to is still ending
            return started

        def state(thread):
            return pathlib.Path(f"/proc/self/task/{thread}/stat").read_text().split(")")[-1][1]

        def run_for_ever():
            while is_right():
                pass

        workers = start_workers()
        while any(state(worker) != "S" for worker in workers):
            time.sleep(0.01)
        print(len(workers), is_right(), flush=True)
        threading.Thread(target=run_for_ever, daemon=True).start()
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(len(start_workers()))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)]
    ran = subprocess.run(
        command, env=child_environment, capture_output=True, text=True, timeout=120
    )
    assert (ran.returncode, ran.stderr, ran.stdout.split()) == (0, "", ["3", "True", "3", "3", "3"])

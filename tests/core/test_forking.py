"""A child is forked while another thread is at work, and both go on."""

import ast
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import fusewright
from fusewright.core.system import forking

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

_START = """
import itertools, os, signal, sys, tempfile, threading, time, traceback
import numpy as np
import fusewright as fw

def fork(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "a child hung"

def compiled(rows, **options):
    from onnx import parser
    text = f'<ir_version:9,opset_import:["":17]> g(float[{rows},8] x)=>(float y){{y=Add(x,x)}}'
    return fw.compile(parser.parse_model(text), **{"target": "cpu", **options})

def check(program, rows):
    x = np.arange(rows * 8, dtype=np.float32).reshape(rows, 8)
    assert np.array_equal(program.run({"x": x})["y"], 2 * x)
"""


@pytest.fixture
def script(child_environment, tmp_path):
    def run(text):
        path = tmp_path / "script.py"
        path.write_text(_START + textwrap.dedent(text))
        environment = child_environment | {"FUSEWRIGHT_CACHE": str(tmp_path)}
        command = [sys.executable, "-W", "ignore", path]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert not (ran.returncode or ran.stderr), ran.stderr

    return run


def test_a_child_works_wherever_another_thread_was(script):
    """The thread stops in each place for long enough that the fork comes there."""
    script("""
        from fusewright import lang as fl
        from llvmlite.binding import ffi

        @fl.kernel
        def fill(out: fl.Tensor, value: fl.Const[int]):
            out[fl.thread()] = value

        def launch(value, *target, **options):
            out = np.zeros(32, np.int32)
            fill.on(*target, **options)[1, 32](out, value)
            assert out[0] == value

        def everything(n):
            check(compiled(n), n)
            check(varying, n)
            check(simulated, 1)
            launch(n, "cpu")
            launch(1, "sm_90", simulate=True)
            with tempfile.TemporaryDirectory() as folder:
                varying.save(f"{folder}/saved.fw")
                check(fw.load(f"{folder}/saved.fw"), n)

        def stop_in(place, n):
            def watch(frame, event, _):
                if event == "call" and frame.f_code.co_qualname == place:
                    sys.setprofile(None)
                    reached.set()
                    time.sleep(0.1)

            sys.setprofile(watch)
            everything(n)
            finished.append(n)

        def in_llvm():
            pass

        ffi.register_lock_callback(in_llvm, lambda: None)
        varying, simulated = compiled("n"), compiled(1, target="sm_90", simulate=True)
        places = "Popen._close_pipe_fds _Worker.receive in_llvm History.draft Faults.check"
        finished = []
        for n, place in enumerate([*places.split(), "simulate", "CompiledPlan.code"], 2):
            reached = threading.Event()
            if place.startswith("History"):
                varying = compiled("n")
                check(varying, 1)
            thread = threading.Thread(target=stop_in, args=(place, n))
            thread.start()
            assert reached.wait(60), place
            fork(lambda: everything(n + 16))
            thread.join()
            assert n in finished
    """)


def test_a_fork_waits_for_the_imports_of_a_first_compile(script):
    script("""
        import onnx.parser

        thread = threading.Thread(target=lambda: check(compiled(1), 1))
        thread.start()
        while "fusewright.session.program" not in sys.modules:
            time.sleep(0.001)
        fork(lambda: check(compiled(2), 2))
        thread.join()
    """)


def test_a_fork_does_not_wait_for_the_applications_own_import(tmp_path, monkeypatch):
    (tmp_path / "serving_for_ever.py").write_text("import sys\nsys.serve()")
    started, stop = threading.Event(), threading.Event()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "serve", lambda: (started.set(), stop.wait()), raising=False)
    threading.Thread(target=__import__, args=("serving_for_ever",)).start()
    try:
        assert started.wait(60)
        assert not forking._another_thread_imports()
    finally:
        stop.set()


def test_the_thread_that_forks_keeps_its_own_locks():
    lock = forking.lock()
    with lock:
        if not (child := os.fork()):
            try:
                lock.release()
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_every_lock_comes_from_one_place():
    root = Path(fusewright.__file__).parent
    makers = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        if ast.unparse(node.func).rpartition(".")[2] in ("Lock", "RLock", "register_at_fork")
    }
    assert makers == {
        "core/system/forking.py",
        "runtime/gpu/driver.py",
    }  # a child is refused the GPU

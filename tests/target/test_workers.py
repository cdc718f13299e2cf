import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fusewright as fw
from fusewright import lang
from fusewright.errors import FusewrightError
from fusewright.language.tracer import tracing
from fusewright.plan import planner
from fusewright.target import code_cache
from fusewright.target import compile as compiling
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.target.workers import Job, Pool
from tests.models.large_graphs import GRAPHS

_UNSELECTABLE = """
    %x = load float, ptr %p
    %y = call float @llvm.sin(float %x)
    store float %y, ptr %p
    ret void
"""


def job(name, body="ret void"):
    text = f"define ptx_kernel void @{name}(ptr %p) {{\n{body}\n}}"
    return Job(text, "nvptx64-nvidia-cuda", "sm_90", "+ptx80", (), wants_object=False)


def compiles(pool, *names):
    outputs = pool.run({job(name): name for name in names})
    return all(f".entry {name}(" in outputs[job(name)].assembly for name in names)


@pytest.fixture
def pool():
    pool = Pool(size=2, remembered_bytes=2000)
    yield pool
    pool.close()


def test_code_comes_back_in_order_with_loadable_ptx():
    chip, kernels = named_chip("sm_90"), []
    for name in ("first", "second"):
        with tracing(name, chip, blocks=1, threads=32) as trace:
            lang.barrier()
        kernels.append(trace.kernel)
    codes = generate([*kernels, kernels[0]], chip)
    assert [code.name for code in codes] == ["first", "second", "first"]
    assert all(code.binary == code.assembly.encode() + b"\0" for code in codes)
    assert generate([], chip) == []


def test_workers_start_when_needed_and_are_kept(pool):
    assert pool.process_ids == []
    assert compiles(pool, "a")
    (first,) = pool.process_ids
    assert compiles(pool, "b", "c", "d")
    assert len(pool.process_ids) == 2
    assert first in pool.process_ids


def test_only_recent_outputs_are_remembered(pool):
    assert all(compiles(pool, f"k{index}") for index in range(20))
    pool.close()
    assert compiles(pool, "k19")
    assert pool.process_ids == []
    assert compiles(pool, "k0")
    assert pool.process_ids != []


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (_UNSELECTABLE, "ended"),
        ("nonsense", "expected instruction"),
    ],
    ids=["abort", "syntax"],
)
def test_a_failure_names_the_kernel_and_harms_no_later_job(pool, body, reason):
    with pytest.raises(FusewrightError, match=f"(?s)compile kernel broken: .*{reason}"):
        pool.run({job("broken", body): "kernel broken", job("fine"): "kernel fine"})
    assert compiles(pool, "a", "b")


def test_a_worker_that_died_while_idle_is_replaced(pool):
    assert compiles(pool, "a")
    (worker,) = pool.process_ids
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    assert compiles(pool, "b")


def test_an_offered_job_begins_at_once(pool):
    pool.offer(job("a"))
    assert len(pool.process_ids) == 1
    for name in "abc":
        pool.offer(job(name))
    assert compiles(pool, "a", "b", "c")


def test_an_offered_job_that_fails_harms_only_a_run_that_asks_for_it(pool):
    pool.offer(broken := job("broken", _UNSELECTABLE))
    assert compiles(pool, "a", "b")
    pool.offer(broken)
    with pytest.raises(FusewrightError, match="compile kernel broken"):
        pool.run({broken: "kernel broken"})


def test_a_kernel_is_offered_before_the_next_is_traced_and_lowered_once(monkeypatch):
    events = []
    for owner, name in ((planner, "build"), (compiling, "lower"), (code_cache, "offer")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, f=real: events.append(f.__name__) or f(*x))
    fw.compile(GRAPHS["distinct_layers"](60), "sm_90")
    assert events[:6] == ["build", "lower", "offer"] * 2
    assert events.count("lower") == events.count("build")


def test_threads_get_their_own_code(pool):
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda n: compiles(pool, f"a{n}", f"b{n}"), range(12)))


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().split(") ")[-1][0] != "Z"
    except OSError:
        return False


_SLOW = """
    body = "%v = load volatile <64 x i64>, ptr %p\\n"
    body += "".join(f"%q{n} = mul <64 x i64> %v, splat (i64 {n})\\n"
                    f"store volatile <64 x i64> %q{n}, ptr %p\\n" for n in range(9000))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.{SIGNAL})).start()
    try:
        cpu_object(f"define void @slow(ptr %p) {{\\n{body}ret void\\n}}")
    except KeyboardInterrupt:
        print(len(POOL.process_ids) == 0)
"""
_FORK = """
    if (child := os.fork()) == 0:
        inherited = POOL.process_ids
        sys.exit(0 if b"b_child" in cpu_object(module("b_child")) and not inherited else 1)
    print(os.waitpid(child, 0)[1] == 0 and b"b_parent" in cpu_object(module("b_parent")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("ending", "says"),
    [
        ("", []),
        (_FORK, ["True"]),
        (_SLOW.replace("{SIGNAL}", "SIGINT"), ["True"]),
        (_SLOW.replace("{SIGNAL}", "SIGKILL"), []),
    ],
    ids=["exit", "fork", "interrupt", "kill"],
)
def test_a_script_runs_once_and_leaves_no_worker(ending, says, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))  # or no worker would be needed
    script = tmp_path / "unguarded.py"
    start = f"""
        import os, signal, sys, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.path.insert(0, {str(Path(lang.__file__).parents[2])!r})
        from fusewright.target.compile import cpu_object
        from fusewright.target.workers import POOL
        module = "define void @{{}}() {{{{ ret void }}}}".format
        cpu_object(module("a"))
        print(*POOL.process_ids, flush=True)
    """
    script.write_text(textwrap.dedent(start) + textwrap.dedent(ending))
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", script],
        capture_output=True,
        text=True,
        timeout=60,
    )
    worker, *rest = done.stdout.split()
    assert (rest, done.stderr) == (says, "")
    deadline = time.monotonic() + 3
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(worker)

"""Generated code is kept on disk."""

import os
import subprocess
import sys

import pytest

from fusewright import lang as fl
from fusewright.core.system import cache
from fusewright.target import code_cache


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The jobs that reach LLVM."""
    jobs, run = [], code_cache.POOL.run
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(code_cache.POOL, "run", lambda batch: jobs.extend(batch) or run(batch))
    return jobs


def code(captured=1, target="sm_90"):
    def helper():
        return captured

    @fl.kernel
    def fill(out: fl.Tensor):
        out[fl.thread()] = helper()

    return fill.on(target)[1, 32].compile(fl.Placeholder((32,), fl.int32))


@pytest.mark.parametrize("target", ["sm_90", "cpu"])
def test_the_same_kernel_is_compiled_once(target, compiled):
    assert code(1, target) == code(1, target) and len(compiled) == 1


def test_the_key_covers_captured_values_the_chip_and_llvm(compiled, monkeypatch):
    assert len({code().assembly, code(2).assembly, code(2, "sm_80").assembly}) == 3
    monkeypatch.setattr(code_cache, "_compiler", lambda: "a later one")
    code()
    assert len(compiled) == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], bytes.upper])
def test_a_damaged_entry_is_replaced(damage, compiled, tmp_path):
    first = code()
    (entry,) = (tmp_path / "code").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert code() == code() == first and len(compiled) == 2


def test_a_folder_that_cannot_be_written_costs_only_time(compiled, tmp_path):
    (tmp_path / "code").write_text("a file is in the way")
    assert code() == code() and len(compiled) == 2


def test_the_least_recently_used_entries_make_room(compiled, tmp_path, monkeypatch):
    code(1), code(2)
    for entry in (tmp_path / "code").iterdir():
        os.utime(entry, (0, 0))
    monkeypatch.setitem(cache.MOST_BYTES, "code", max(entry.stat().st_size, 4096) * 5 // 2)
    cache._allowances.clear()
    for captured in (1, 3, 1):
        code(captured)
    assert len(compiled) == 3 and len(list((tmp_path / "code").iterdir())) == 2


def test_an_entry_under_another_s_name_is_not_used(compiled, tmp_path):
    first, second = code(1), code(2)
    a, b = (tmp_path / "code").iterdir()
    a.write_bytes(b.read_bytes())
    assert (code(1), code(2)) == (first, second) and len(compiled) == 3


@pytest.mark.parametrize("kind", cache.MOST_BYTES)
def test_a_folder_stays_within_its_limit_and_keeps_a_user_s_files(kind, compiled, monkeypatch):
    monkeypatch.setitem(cache.MOST_BYTES, kind, 1 << 20)
    cache.folder(kind).mkdir()
    (notes := cache.folder(kind) / "notes.txt").touch()
    for key in range(200):
        cache.write(cache.path(kind, str(key)), bytes(8192))
        assert sum(each.stat().st_size for each in cache.folder(kind).iterdir()) <= 1 << 20
    assert notes.exists() and cache.read(cache.path(kind, "199"))


@pytest.mark.parametrize("home", ["~", "/proc"], ids=["none", "read-only"])
def test_a_home_that_cannot_be_used_costs_only_time(home, compiled, tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path.replace("~", home))
    monkeypatch.chdir(tmp_path)
    assert code() == code() and len(compiled) == 2 and not list(tmp_path.iterdir())


WRITER = """
import sys
from fusewright.core.system import cache
entry = cache.path("code", "shared")
cache.write(entry, sys.argv[1].encode() * 500_000)
print(flush=True)
while True:
    cache.write(entry, sys.argv[1].encode() * 500_000)
"""


def test_writers_that_race_and_are_killed_leave_whole_entries(compiled, child_environment):
    environment = {**child_environment, "FUSEWRIGHT_CACHE": os.environ["FUSEWRIGHT_CACHE"]}
    commands = [[sys.executable, "-c", WRITER, letter] for letter in "ab"]
    writers = [subprocess.Popen(c, env=environment, stdout=subprocess.PIPE) for c in commands]
    entry, whole = cache.path("code", "shared"), (b"a" * 500_000, b"b" * 500_000)
    try:
        assert all(each.stdout.readline() for each in writers)
        assert all(cache.read(entry) in whole for _ in range(300))
    finally:
        for each in writers:
            each.kill()
            each.communicate()
    assert cache.read(entry) in whole
    (entry.parent / f"{0:016}.partial").write_bytes(b"a")
    code()
    assert entry.exists() and not list(entry.parent.glob("*.partial"))


COMPILER = """
import fusewright as fw
from tests.models import workloads
from fusewright.target.workers import POOL
jobs, run = [], POOL.run
POOL.run = lambda batch: jobs.extend(batch) or run(batch)
for target in ("cpu", "sm_90"):
    fw.compile(workloads.gemm_reshape_gelu(4, 16)[0], target)
print(len(jobs))
"""


def test_a_second_process_gives_llvm_nothing_to_do(tmp_path, child_environment):
    def jobs(seed):
        changed = {"FUSEWRIGHT_CACHE": str(tmp_path), "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", COMPILER]
        return int(subprocess.check_output(command, env=child_environment | changed))

    assert jobs("1") > 0 and jobs("2") == 0

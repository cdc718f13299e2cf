"""Generated code is kept on disk."""

import os

import pytest

from fusewright import lang as fl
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
    monkeypatch.setattr(code_cache, "MOST_BYTES", entry.stat().st_size * 5 // 2)
    for captured in (1, 3, 1):
        code(captured)
    assert len(compiled) == 3 and len(list((tmp_path / "code").iterdir())) == 2

"""A writer that is killed leaves nothing for good, and one that lives is left alone."""

import os
import subprocess
import sys

import pytest

from fusewright.core.system import writing

KILLED = """
import os, pathlib, sys
from fusewright.core.system import writing
path, moment = pathlib.Path(sys.argv[1]), sys.argv[2]
def die(*_): os.kill(os.getpid(), 9)
if moment == "writing a named file":
    del os.O_TMPFILE
setattr(os, "replace" if moment == "renaming" else "fsync", die)
with writing.replacing(path) as file:
    file.write(b"new")
"""


def write(path, data):
    with writing.replacing(path) as file:
        file.write(data)


@pytest.mark.parametrize("moment", ["writing", "writing a named file", "renaming"])
def test_a_killed_writer_leaves_nothing_for_good(moment, tmp_path, child_environment):
    write(path := tmp_path / "file", b"old")
    (users := tmp_path / f"{0:016}.partial").touch()
    ran = subprocess.run([sys.executable, "-c", KILLED, path, moment], env=child_environment)
    assert ran.returncode == -9 and path.read_bytes() == b"old"
    if moment == "writing" and (unnamed := writing._unnamed(tmp_path)):
        unnamed.close()
        assert set(tmp_path.iterdir()) == {path, users}
    else:
        assert len(list(tmp_path.iterdir())) == 3
    write(other := tmp_path / "other", b"")
    assert set(tmp_path.iterdir()) == {path, users, other}


def test_a_live_writer_s_file_is_not_swept(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    with writing.replacing(path := tmp_path / "file") as file:
        file.write(b"slow")
        write(path, b"quick")
        assert len(list(tmp_path.iterdir())) == 2
    assert path.read_bytes() == b"slow" and list(tmp_path.iterdir()) == [path]

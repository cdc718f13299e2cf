import shlex
import sys

import numpy as np
import onnx
import pytest

from fusewright.tools.analysis import roofline
from fusewright.tools.cli import main
from tests.runtime import models
from tests.tools import samples


@pytest.fixture
def fusewright(tmp_path, monkeypatch, capfd):
    """Runs a command line beside a few models and arrays. Gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    for name, value in {"STREAMED_BYTES": 1 << 20, "LEAST_SECONDS": 0, "ROUNDS": 1}.items():
        monkeypatch.setattr(roofline, name, value)
    for build in (models.difference, models.embedding, models.reshaping, *samples.MODELS):
        onnx.save(build(), f"{build.__name__}.onnx")
    np.save("x.npy", np.arange(6, dtype=np.float32).reshape(2, 3))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["fusewright", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capfd.readouterr()
        return ended.value.code, printed.out, printed.err

    return run


@pytest.fixture
def where(target):
    """The `target` fixture as options."""
    return f"--target {target['target']}{' --simulate' * target.get('simulate', False)}"

from contextlib import contextmanager

import pytest

import fusewright as fw
from fusewright import passes
from fusewright.target import code_cache
from tests.saved.saved_models import layer


@pytest.fixture(scope="session")
def program():
    return fw.compile(layer(), "cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fw"


@pytest.fixture
def saved(program, path):
    program.save(path)
    return path


@pytest.fixture
def not_compiling(monkeypatch):
    @contextmanager
    def forbidden():
        with monkeypatch.context() as patch:
            for owner, name in ((passes, "plan"), (code_cache, "run")):
                patch.setattr(owner, name, lambda *_: pytest.fail("it was compiled again"))
            yield

    return forbidden

import functools
import shutil

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a tiny checkpoint's folder and transformers' model of it, by its maker's name."""
    from tests.llm import tiny_checkpoints

    @functools.cache
    def made(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, getattr(tiny_checkpoints, name)(folder)

    return made


@pytest.fixture
def copied(checkpoint, tmp_path):
    """The folder of a Llama that a test may change."""
    return shutil.copytree(checkpoint("llama")[0], tmp_path / "copy")

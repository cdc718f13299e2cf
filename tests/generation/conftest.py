import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a tiny checkpoint's folder and transformers' model of it, by its maker's name."""
    from generation import tiny_checkpoints

    @functools.cache
    def made(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, getattr(tiny_checkpoints, name)(folder)

    return made

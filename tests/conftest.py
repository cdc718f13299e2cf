import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from fusewright import passes
from fusewright.errors import DeviceError
from fusewright.runtime.cuda.driver import first_gpu
from fusewright.session import stored_plans
from tests.support import sweeps

settings.register_profile("repeatable", derandomize=True, deadline=None)
settings.load_profile("repeatable")


def pytest_configure():
    # Each worker has one core, where the idle threads of PyTorch and BLAS would spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # importing and compiling make many objects, and few cycles


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    sweeps.mark_repeats(items)


def pytest_collection_finish():
    gc.freeze()  # or every collection would search all of PyTorch


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the tests out of the user's cache, and the user's cache out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def recalled():
    """Tests patch and count planning, so no plan is read back. Gives what would do so."""
    with pytest.MonkeyPatch.context() as patch:
        real = stored_plans.recalled
        patch.setattr(stored_plans, "recalled", lambda graph, chip, make: make())
        yield real


@pytest.fixture(scope="module")
def reused_plans(recalled):
    """For a module that compiles the same models often, and does not look into planning."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_plans, "recalled", recalled)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            first_gpu()
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(params=sweeps.targets())
def target(request):
    """Keyword arguments for `fw.compile`."""
    return dict(request.param)


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is compiled."""
    made, plan = [], passes.plan
    monkeypatch.setattr(passes, "plan", lambda *given: made.append(plan(*given)) or made[-1])
    return made


@pytest.fixture
def child_environment():
    """Lets a subprocess import the package and the tests' helpers, installed or not."""
    tests = Path(__file__).parent
    paths = [str(tests.parent / "src"), str(tests.parent), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

from dataclasses import replace

import pytest

from fusewright.language import tracer
from fusewright.target.chips import named_chip


@pytest.fixture(params=[32, 64], ids="{}-lanes".format)
def chip(request):
    return replace(named_chip("sm_90"), lanes=request.param)


@pytest.fixture
def no_derived_barriers(monkeypatch):
    """Traced kernels have only the barriers that they spell out."""
    monkeypatch.setattr(tracer, "insert_barriers", lambda kernel: kernel)

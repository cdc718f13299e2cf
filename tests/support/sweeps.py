"""One check over many cases, of which `make test` runs a few, and `make test-slow` the others."""

import pytest

from fusewright.target.amd.chips import ARCHITECTURES


def sweep(cases, quick):
    """The cases as parameters, marked slow but for the `quick` ones."""
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


AMD_CHIPS = sweep(ARCHITECTURES, quick=["gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])

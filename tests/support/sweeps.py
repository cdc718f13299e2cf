"""One check over many cases, of which `make test` runs a few, and `make test-slow` the others."""

import re
from collections import Counter, defaultdict

import pytest

from fusewright.target.amd.chips import ARCHITECTURES


def sweep(cases, quick):
    """The cases as parameters, marked slow but for the `quick` ones. A tuple has several values."""
    assert all(case in cases for case in quick)
    return [
        case if case in quick else pytest.param(*_values(case), marks=pytest.mark.slow)
        for case in cases
    ]


def _values(case):
    return case if isinstance(case, tuple) else (case,)


def targets(simulator_marks=()):
    return [
        pytest.param({"target": "cpu"}, id="cpu"),
        pytest.param({"target": "sm_90", "simulate": True}, id="simulator", marks=simulator_marks),
        pytest.param({"target": "cuda"}, id="gpu", marks=pytest.mark.gpu),
    ]


simulator_is_slow = pytest.mark.parametrize("target", targets(pytest.mark.slow), indirect=True)
AMD_CHIPS = sweep(ARCHITECTURES, quick=["gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])


def mark_repeats(items):
    """Of each `each_once` test, marks all cases slow but a few that have every choice."""
    tests = defaultdict(dict)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "each_once" in marks and not marks & {"slow", "gpu"}:
            tests[item.parent, item.originalname][item] = _choices(item)
    for cases in tests.values():
        taken = Counter()
        while any(not taken[each] for choices in cases.values() for each in choices):
            rarest = min(cases, key=lambda item: sorted(taken[each] for each in cases[item]))
            taken.update(cases.pop(rarest))
        for item in cases:
            item.add_marker(pytest.mark.slow)


def _choices(item):
    """What it has from each `parametrize`, and from each fixture that has parameters."""
    values = dict(item.callspec.params)
    groups = (mark.args[0] for mark in item.iter_markers("parametrize"))
    groups = [(*re.findall(r"\w+", str(each)),) for each in groups]
    together = [(group, *(id(values.pop(name)) for name in group)) for group in groups]
    return together + [(name, id(value)) for name, value in values.items()]

"""One check over many cases, of which `make test` runs a few, and `make test-slow` the others."""

from collections import Counter, defaultdict

import pytest

from fusewright.target.amd.chips import ARCHITECTURES


def sweep(cases, quick):
    """The cases as parameters, marked slow but for the `quick` ones."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(*_values(case), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]


def _values(case):
    return case if isinstance(case, tuple) else (case,)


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
    groups = [(each,) if isinstance(each, str) else tuple(each) for each in groups]
    together = [(group, *(id(values.pop(name)) for name in group)) for group in groups]
    return together + [(name, id(value)) for name, value in values.items()]

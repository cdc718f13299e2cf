"""All the cases of a target."""

from __future__ import annotations

from fusewright.runtime.targets import Target
from fusewright.tools.check.atoms import atom_cases
from fusewright.tools.check.case import Case
from fusewright.tools.check.copies import copy_cases
from fusewright.tools.check.programs import program_cases
from fusewright.tools.check.routines import routine_cases
from fusewright.tools.check.schedules import schedule_cases
from fusewright.tools.check.speeds import speed_cases
from fusewright.tools.check.values import value_cases


def cases_of(target: Target) -> dict[str, Case]:
    """By name. The simplest come first, so that the first failure is the nearest to its cause."""
    kinds = value_cases, copy_cases, atom_cases, schedule_cases, routine_cases
    cases = [*(case for kind in kinds for case in kind(target.chip)), *program_cases()]
    cases += () if target.simulate else speed_cases(target.chip)
    named = {case.name: case for case in cases}
    assert len(named) == len(cases), "two cases have one name"
    return named

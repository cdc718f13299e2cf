"""Atoms whose lanes share out `k` in another way than their instruction's do.

Where `a` and `b` have one layout, any order of `k` gives the same product. So a lane can take a
whole vector along `k` for two instructions, or the very elements that its own results are.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, fields, replace

from fusewright.core.layout import Layout
from fusewright.kernel.atom import MmaAtom, run_in

_VECTOR_BYTES = 16


@dataclass(frozen=True)
class RegroupedAtom(MmaAtom):
    """Its fragments are those of `instruction`, once or several times over."""

    instruction: MmaAtom = field(kw_only=True)


def in_vectors(atom: MmaAtom) -> MmaAtom:
    """A lane's operands are the widest loads."""
    return _regrouped(atom, _VECTOR_BYTES // atom.operand.bytes)


def fed_by_results(atom: MmaAtom) -> MmaAtom:
    """It `feeds_itself`, if any order of `k` does."""
    found = _regrouped(atom, run_in(atom.warp.c, atom.m))
    return found if found.warp.feeds_itself else atom


@functools.cache
def _regrouped(atom: MmaAtom, run: int) -> MmaAtom:
    """The groups of lanes take turns along `k`, each with so many neighbours."""
    (lanes, values), rows = (mode.size for mode in atom.a.modes), atom.m
    is_free = atom.a == atom.b and lanes * values == rows * atom.k and not atom.is_fma
    if not is_free or run == run_in(atom.a, rows):
        return atom
    groups, turns = lanes // rows, max(values // run, 1)
    layout = Layout(((rows, groups), (run, turns)), ((1, rows * run), (rows, rows * run * groups)))
    own = {each.name: getattr(atom, each.name) for each in fields(atom)}
    return replace(
        RegroupedAtom(**own, instruction=atom), k=groups * run * turns, a=layout, b=layout
    )

"""Replacing nodes and atoms throughout an expression."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

from fusewright.core.index import Atom, Index, weighted_sum
from fusewright.fusion.expr import Expr, Lookup, lookup, rebuilt


def rewrite(
    root: Expr,
    rule: Callable[[Expr], Expr] = lambda expr: expr,
    atoms: Mapping[Lookup, Index] | None = None,
    replaced: Mapping[Expr, Expr] | None = None,
) -> Expr:
    """Applies `rule` to every node, children first, and replaces the given lookups and nodes."""

    def atom_of(atom: Atom) -> Index:
        if atom.is_extent:
            return atom.index
        if not isinstance(atom, Lookup):
            return atom.over(*map(index_of, atom.parts)) if atom.parts else atom.index
        return atoms[atom] if atoms and atom in atoms else lookup(expr_of(atom.value), atom.extent)

    @cache
    def index_of(index: Index) -> Index:
        if not any(isinstance(atom, Lookup) for atom in index.atoms()):
            return index
        return weighted_sum([(atom_of(a), factor) for a, factor in index.terms]) + index.constant

    @cache
    def expr_of(expr: Expr) -> Expr:
        if replaced and expr in replaced:
            return replaced[expr]
        return rule(rebuilt(expr, lambda p: index_of(p) if isinstance(p, Index) else expr_of(p)))

    return expr_of(root)

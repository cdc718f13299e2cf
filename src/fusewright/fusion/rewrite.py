"""Replacing nodes and atoms throughout an expression."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

from fusewright.core.index import Atom, Index, Quotient, Remainder, weighted_sum
from fusewright.fusion.expr import Expr, Lookup, lookup, rebuilt


def rewrite(
    root: Expr,
    rule: Callable[[Expr], Expr] = lambda expr: expr,
    atoms: Mapping[Lookup, Index] | None = None,
    replaced: Mapping[Expr, Expr] | None = None,
) -> Expr:
    """Applies `rule` to every node, children first, and replaces the given lookups and nodes."""

    def atom_of(atom: Atom) -> Index:
        match atom:
            case Lookup(value, extent):
                return atoms[atom] if atoms and atom in atoms else lookup(expr_of(value), extent)
            case Quotient(dividend, divisor):
                return index_of(dividend) // divisor
            case Remainder(dividend, divisor):
                return index_of(dividend) % divisor
        return atom.index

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

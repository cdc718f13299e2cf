"""What a piece of source does with names, and the names that the rewrite adds."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

FLOW = "_fl_flow"  # the module that rewritten code calls
RESULT = "_fl_result"
LEFT = "_fl_left"  # begins each flag that is true once the rest of a body is to be skipped

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_SCOPES = _DEFINITIONS | ast.Lambda


class Uses(NamedTuple):
    assigned: tuple[str, ...]
    stored: tuple[str, ...]  # paths such as `state.total`, or `sums[` for `sums[i] = ...`
    mentioned: tuple[str, ...]
    carried: tuple[str, ...]  # may be read before they are assigned
    shared: tuple[str, ...]  # assigned, and declared global


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that belongs to the roots' own function."""
    for node in roots:
        yield node
        if isinstance(node, ast.comprehension):
            yield from own_nodes([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def assigned(roots: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, _DEFINITIONS | ast.MatchAs | ast.MatchStar) and node.name:
            found.add(node.name)
    return found


def uses(body: Sequence[ast.AST], function: ast.FunctionDef) -> Uses:
    outer = (n for n in ast.walk(function) if isinstance(n, ast.Nonlocal))
    inner_writes = {name for node in outer for name in node.names} & assigned(function.body)
    declared = (n for n in own_nodes(function.body) if isinstance(n, ast.Global))
    shared = {name for node in declared for name in node.names} & assigned(body)
    targets = (n for n in own_nodes(body) if isinstance(n, ast.Attribute | ast.Subscript))
    found = (
        (assigned(body) | inner_writes) - shared,
        {_path(target) for target in targets if isinstance(target.ctx, ast.Store)},
        _read(body),
        _read_first(body, set()) | inner_writes,
        shared,
    )
    return Uses(*(tuple(sorted(each)) for each in found))


def _path(target: ast.expr) -> str:
    return "".join(ast.unparse(target).partition("[")[:2])


def _read(roots: Iterable[ast.AST]) -> set[str]:
    nodes = [node for root in roots for node in ast.walk(root)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in updated}


def _read_first(body: Iterable[ast.AST], written: set[str]) -> set[str]:
    """Adds to `written` what every path assigns."""
    found: set[str] = set()
    for node in body:
        match node:
            case ast.If(test=test, body=then, orelse=otherwise):
                found |= _read([test]) - written
                first, second = set(written), set(written)
                found |= _read_first(then, first) | _read_first(otherwise, second)
                written |= first & second
            case ast.For():
                found |= _read([node.iter, *node.orelse]) - written
                found |= _read_first(node.body, written | assigned([node.target]))
            case ast.While():
                found |= _read_first([node.test, *node.body], set(written))
                found |= _read(node.orelse) - written
            case ast.With():
                found |= _read_first([*node.items, *node.body], written)
            case _:
                found |= _read([node]) - written
                if not isinstance(node, ast.Try | ast.Match):
                    written |= assigned([node])
    return found

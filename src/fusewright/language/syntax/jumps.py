"""Turns `break`, `continue` and `return` into flags, which branches carry like any other name."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.language.syntax.names import FLOW, LEFT, RESULT, own_nodes


def statements(text: str, at: ast.AST) -> list[ast.stmt]:
    """New code, placed at the start of a piece of the user's."""
    module = ast.parse(text)
    for node in ast.walk(module):
        vars(node).update(lineno=vars(at)["lineno"], end_lineno=vars(at)["lineno"])
        vars(node).update(col_offset=vars(at)["col_offset"], end_col_offset=vars(at)["col_offset"])
    return module.body


class _Flags(NamedTuple):
    left: str  # the rest of this trip, or of the function, is skipped
    ended: str  # there is no further trip


class Jumps:
    """`ended` gives, for each loop that can be left early, the flag that says that it was."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.ended: dict[ast.stmt, str] = {}
        self._loops = 0
        inner = (each for each in function.body if not isinstance(each, ast.Return))
        if not any(isinstance(node, ast.Return) for node in own_nodes(inner)):
            function.body = self._body(function.body, [])
            return
        last = function.body[-1]
        body = self._body([*function.body, *statements("return None", last)], [_Flags(LEFT, LEFT)])
        start = statements(f"{LEFT}, {RESULT} = False, {FLOW}.UNSET", function)
        function.body = [*start, *body, *statements(f"return {RESULT}", last)]

    def _body(self, body: Sequence[ast.stmt], around: list[_Flags]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for place, statement in enumerate(body):
            may_leave = bool(around) and _leaves(statement)
            result += self._statement(statement, around)
            if isinstance(statement, ast.Return | ast.Break | ast.Continue):
                break
            if may_leave and (rest := self._body(body[place + 1 :], around)):
                return [*result, unless(around[-1].left, rest)]
        return result

    def _statement(self, node: ast.stmt, around: list[_Flags]) -> list[ast.stmt]:
        match node:
            case ast.Continue():
                return _raise_flags([around[-1].left], node)
            case ast.Break():
                return _raise_flags(around[-1], node)
            case ast.Return(value=value) if around:
                (keep,) = statements(f"{RESULT} = None", node)
                assert isinstance(keep, ast.Assign)
                keep.value = value or keep.value
                return [keep, *_raise_flags([flag for each in around for flag in each], node)]
            case ast.For() | ast.While():
                return self._loop(node, around)
            case ast.Try() if node.orelse and around and any(map(_leaves, node.body)):
                node.orelse = [unless(around[-1].left, node.orelse)]
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for holder, field in _bodies(node):
                setattr(holder, field, self._body(getattr(holder, field), around))
        return [node]

    def _loop(self, loop: ast.For | ast.While, around: list[_Flags]) -> list[ast.stmt]:
        self._loops += 1
        flags = _Flags(f"{LEFT}{self._loops}", f"_fl_ended{self._loops}")
        can_end = any(_leaves(each, ast.Break) for each in loop.body)
        start = statements(f"{flags.left} = False", loop) if any(map(_leaves, loop.body)) else []
        loop.body = [*start, *self._body(loop.body, [*around, flags])]
        after, loop.orelse = self._body(loop.orelse, around), []
        if not can_end:
            return [loop, *after]
        self.ended[loop] = flags.ended
        after = [unless(flags.ended, after)] if after else []
        return [*statements(f"{flags.ended} = False", loop), loop, *after]


def _bodies(node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    for field, children in ast.iter_fields(node):
        if field in ("handlers", "cases"):
            yield from ((child, "body") for child in children)
        elif isinstance(children, list) and children and isinstance(children[0], ast.stmt):
            yield node, field


def _leaves(node: ast.stmt, *kinds: type[ast.stmt]) -> bool:
    """Whether it may return, or jump in one of these ways out of the loop around it."""
    kinds = kinds or (ast.Break, ast.Continue)
    if isinstance(node, (ast.Return, *kinds)):
        return True
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    if isinstance(node, ast.For | ast.While):
        returns = any(_leaves(each, ast.Return) for each in node.body)
        return returns or any(_leaves(each, *kinds) for each in node.orelse)
    bodies = (getattr(holder, field) for holder, field in _bodies(node))
    return any(_leaves(each, *kinds) for body in bodies for each in body)


def _raise_flags(flags: Sequence[str], at: ast.stmt) -> list[ast.stmt]:
    return statements(" = ".join([*dict.fromkeys(flags), "True"]), at)


def unless(flag: str, body: list[ast.stmt]) -> ast.If:
    (guard,) = statements(f"if not {flag}: pass", body[0])
    assert isinstance(guard, ast.If)
    guard.body = body
    return guard

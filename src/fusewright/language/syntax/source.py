"""Rebuilds a function from its rewritten source, with the same globals, closure and lines."""

from __future__ import annotations
import __future__

import ast
import inspect
from types import CellType, CodeType, FunctionType

from fusewright.language.syntax import flow
from fusewright.language.syntax.names import FLOW
from fusewright.language.syntax.rewrite import rewrite

_STAND_IN = "_fl_function"  # under its own name, it would hide the global that it may call


def rewritten(function: FunctionType) -> FunctionType | None:
    """None if the source cannot be had."""
    code, definition = function.__code__, _definition(function.__code__)
    if definition is None:
        return None
    definition.name, definition.decorator_list = _STAND_IN, []
    # Only a function inside another is compiled to read a closure.
    module = ast.parse(f"def outer({', '.join([FLOW, *code.co_freevars])}): pass")
    assert isinstance(module.body[0], ast.FunctionDef)
    module.body[0].body = [rewrite(definition)]
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    inner = _code_named(_STAND_IN, _code_named("outer", compiled))
    inner = inner.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(CellType(flow) if name == FLOW else cells[name] for name in inner.co_freevars)
    result = FunctionType(inner, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _definition(code: CodeType) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(code)
        # An enclosing statement keeps the columns and the strings that dedenting would change.
        is_indented = lines[0][0].isspace()
        module = ast.parse("if True:\n" * is_indented + "".join(lines))
    except (OSError, SyntaxError, IndexError):
        return None
    ast.increment_lineno(module, first - 1 - is_indented)
    found = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    definition = next(found, None)
    return definition if definition and definition.name == code.co_name else None


def _code_named(name: str, outer: CodeType) -> CodeType:
    return next(c for c in outer.co_consts if isinstance(c, CodeType) and c.co_name == name)

"""Rewrites control flow as calls of `flow`, which decide while tracing whether it stays Python's.

Bodies stay where they are, in the function's own frame. At each edge of a traced body, the names
that it assigns are bound again to what `flow` says they hold.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from fusewright.language.syntax import names
from fusewright.language.syntax.jumps import Jumps, statements, unless
from fusewright.language.syntax.names import FLOW

_Part = ast.expr | list[ast.stmt]
_Control = ast.If | ast.For | ast.While

_IF = """
with {flow}.Branch(_, {uses}) as {it}:
    if {it}.enters_then():
        _
    if {it}.enters_else():
        rebind
        _
rebind
"""
_FOR = """
with {flow}.ForLoop(_, {uses}, {ended!r}) as {it}:
    for _fl_item in {it}:
        rebind
        _
rebind
"""
_WHILE = """
with {flow}.WhileLoop({uses}, {ended!r}) as {it}:
    while {it}.goes_on(_):
        rebind
        _
rebind
"""
_REBIND = """
    {name} = {it}.names.get({name!r})
    if {name!r} not in {it}.names:
        del {name}
"""
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq"}
_COMPARISONS |= {ast.NotEq: "ne"}


def rewrite(function: ast.FunctionDef) -> ast.FunctionDef:
    rewriter = _Rewriter(function)
    function.body = rewriter.body(function.body)
    return ast.fix_missing_locations(function)


class _Filler(ast.NodeTransformer):
    """Fills a template's holes in order, and does not look into what it puts there."""

    def __init__(self, parts: Sequence[_Part], rebind: Callable[[], list[ast.stmt]]) -> None:
        self._parts, self._rebind = iter(parts), rebind

    def visit_Name(self, node: ast.Name) -> _Part:
        return next(self._parts) if node.id == "_" else node

    def visit_Expr(self, node: ast.Expr) -> _Part:
        return next(self._parts) if ast.unparse(node) == "_" else self._rebind()


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef) -> None:
        self._ended = Jumps(function).ended
        self._count = 0
        # Found beforehand, since the rewrite adds assignments of its own.
        self._uses = {
            node: names.uses(self._controlled(node), function)
            for node in names.own_nodes(function.body)
            if isinstance(node, _Control)
        }

    def body(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(list(body), [])
        self.generic_visit(module)
        return module.body or [ast.Pass()]

    def _controlled(self, node: _Control) -> list[ast.AST]:
        if isinstance(node, ast.If):
            return [*node.body, *node.orelse]
        return [node.target, *node.body] if isinstance(node, ast.For) else [*node.body, node.test]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return rewrite(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [rewrite(e) if isinstance(e, ast.FunctionDef) else e for e in node.body]
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        parts = self.visit(_tested(node.test)), self.body(node.body), self.body(node.orelse)
        return self._expand(_IF, node, *parts)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        items = self.visit(node.iter)
        take = ast.Assign([node.target], ast.Name("_fl_item", ast.Load()))
        body = [ast.copy_location(take, node.target), *node.body]
        if isinstance(items, ast.Call) and ast.unparse(items.func) == "range":
            items.func = _call("traced", items.func)
        if ended := self._ended.get(node):
            # An unrolled trip after a run-time `break` must not even assign the target.
            guard = unless(ended, body)
            self._uses[guard], body = self._uses[node], [guard]
        return self._expand(_FOR, node, items, self.body(body))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        test = node.test
        if ended := self._ended.get(node):
            going = ast.UnaryOp(ast.Not(), ast.Name(ended, ast.Load()))
            test = ast.copy_location(ast.BoolOp(ast.And(), [going, test]), test)
        return self._expand(_WHILE, node, self.visit(_tested(test)), self.body(node.body))

    def _expand(self, template: str, node: _Control, *parts: _Part) -> list[ast.stmt]:
        self._count += 1
        it, uses = f"_fl_control{self._count}", self._uses[node]
        text = template.format(flow=FLOW, it=it, uses=tuple(uses), ended=self._ended.get(node))
        rebind = f"if {it}.is_traced:\n    pass"
        rebind += "".join(_REBIND.format(it=it, name=name) for name in uses.assigned)
        module = ast.Module(statements(text, node), [])
        _Filler(parts, lambda: statements(rebind, node)).visit(module)
        return module.body

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = "both" if isinstance(node.op, ast.And) else "either"
        return _deferring(name, node, [node.values[0]], node.values[1:])

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        node.test = _tested(node.test)
        self.generic_visit(node)
        return _deferring("choose", node, [node.test], [node.body, node.orelse])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            node.operand = _tested(node.operand)
        self.generic_visit(node)
        return _call("negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            found = _call("contains", node.left, *node.comparators)
            return found if isinstance(node.ops[0], ast.In) else _call("negate", found)
        if len(node.ops) == 1 or not all(type(op) in _COMPARISONS for op in node.ops):
            return node
        spelled = ast.Constant(" ".join(_COMPARISONS[type(op)] for op in node.ops))
        return _deferring("chain", node, [spelled, node.left], node.comparators)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            node.func = _call("traced", node.func)
        return node


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(FLOW, ast.Load()), name, ast.Load())
    return ast.Call(function, list(arguments), [])


def _tested(test: ast.expr) -> ast.expr:
    """In a condition, the operands of `and` and `or` may have any types."""
    if isinstance(test, ast.BoolOp):
        test.values = [ast.copy_location(_call("truth", _tested(e)), e) for e in test.values]
    return test


def _deferring(name: str, node: ast.expr, now: list[ast.expr], later: list[ast.expr]) -> ast.expr:
    """What would mean something else inside a lambda is left to Python."""
    bound = ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await
    if any(isinstance(each, bound) for each in names.own_nodes(later)):
        return node
    nothing = ast.arguments([], [], None, [], [], None, [])
    return ast.copy_location(_call(name, *now, *(ast.Lambda(nothing, e) for e in later)), node)

"""Rewrites a program, so that each of its steps goes through a `StepRecorder`."""

import ast
import copy

from .arithmetic import OPERATORS

RECORDER_NAME = "_kvgraft_trace"
"""The name by which a rewritten program reaches its recorder."""


def _has_effects(node: ast.expr) -> bool:
    """Tell whether a rewritten program must not work an expression out twice."""
    return any(isinstance(each, ast.Call | ast.NamedExpr | ast.Yield) for each in ast.walk(node))


class ProgramRewriter(ast.NodeTransformer):
    """Sends each operation, call and condition of a program through the trace."""

    def __init__(self) -> None:
        self.steps = ["the answer"]
        """What each step is called, by its number."""

    def _step(self, node: ast.expr | ast.stmt) -> ast.Constant:
        self.steps.append(f"`{ast.unparse(node):.60}`")
        return ast.Constant(len(self.steps) - 1)

    def _call(self, method: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(
            ast.Attribute(ast.Name(RECORDER_NAME, ast.Load()), method, ast.Load()), [*arguments], []
        )

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self._call("literal", node) if isinstance(node.value, float) else node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        """Leave a pattern as it is, since it must stay a literal."""
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        step = self._step(node)
        self.generic_visit(node)
        if name := OPERATORS.get(type(node.op)):
            return self._call("operate", step, ast.Constant(name), node.left, node.right)
        return self._call("note", step, node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        name = OPERATORS.get(type(node.op))
        if not name or any(isinstance(each, ast.Slice) for each in ast.walk(node.target)):
            return self.generic_visit(node)
        step = self._step(node)
        # The rewritten statement names its target twice, so any part that has effects is worked out before.
        statements: list[ast.stmt] = []
        for field in ("value", "slice"):
            part = getattr(node.target, field, None)
            if part and _has_effects(part):
                kept = f"{RECORDER_NAME}_{field}"
                statements.append(
                    ast.Assign([ast.Name(kept, ast.Store())], self.visit(part), lineno=node.lineno)
                )
                setattr(node.target, field, ast.Name(kept, ast.Load()))
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        new = self._call("operate", step, ast.Constant(f"i{name}"), old, self.visit(node.value))
        return [*statements, ast.Assign([node.target], new, lineno=node.lineno)]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        step = self._step(node)
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("min" | "max"), [ast.List(options) | ast.Tuple(options)], []) if (
                sum(1 for option in options if not isinstance(option, ast.Starred)) > 1
            ):
                node.args = options
            case ast.Call(ast.Attribute(attr="get"), [key, default], []) if not any(
                isinstance(argument, ast.Starred) for argument in node.args
            ):
                return self._call("look_up", step, node.func, key, default)
        # The program still makes the call, since `super()` needs its frame.
        node.func = self._call("callee", step, node.func)
        return self._call("note", step, node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        step = self._step(node)
        self.generic_visit(node)
        if not node.format_spec:
            return node
        value = node.value
        if node.conversion != -1:
            value = ast.JoinedStr([ast.FormattedValue(value, node.conversion, None)])
        return ast.FormattedValue(self._call("format", step, value, node.format_spec), -1, None)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not (isinstance(node.slice, ast.Slice) and isinstance(node.ctx, ast.Load)):
            return self.generic_visit(node)
        step = self._step(node)
        self.generic_visit(node)
        bounds = [node.slice.lower, node.slice.upper, node.slice.step]
        return self._call("cut", step, node.value, *(bound or ast.Constant(None) for bound in bounds))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 and not any(map(_has_effects, node.comparators[:-1])):
            operands = [node.left, *node.comparators]
            links: list[ast.expr] = [
                ast.Compare(copy.deepcopy(left), [comparison], [right])
                for left, comparison, right in zip(operands, node.ops, node.comparators, strict=False)
            ]
            return self.visit_BoolOp(ast.BoolOp(ast.And(), links))
        step = self._step(node)
        self.generic_visit(node)
        return self._call("note", step, node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        steps = [self._step(value) for value in node.values[:-1]]
        self.generic_visit(node)
        for place, step in enumerate(steps):
            node.values[place] = self._call("operand", step, node.values[place])
        return node

    def _entered(self, node: ast.ExceptHandler | ast.match_case) -> ast.AST:
        self.steps.append(f"`{ast.unparse(node).strip().splitlines()[0]:.60}`")
        step = ast.Constant(len(self.steps) - 1)
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._call("enter", step)))
        return node

    visit_ExceptHandler = _entered
    visit_match_case = _entered

    def _tested(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        step = self._step(node.test)
        self.generic_visit(node)
        node.test = self._call("test", step, node.test)
        return node

    visit_If = _tested
    visit_IfExp = _tested
    visit_While = _tested

"""Whether an objective keeps a best score or a count from trial to trial, of which each process would have its own.

Trials that ran side by side would each take themselves for the best so far, and the worse one's model could be saved
last. That would show only once it has happened, so it is read from the source.
"""

import ast
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lightning_tune_dp._ranks.process.ownership import is_users

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def variable_of(objective: Any) -> str | None:
    """The first one, as it is written in the source."""
    found = (name for function, is_bound in _functions_behind(objective) for name in _carried_by(function, is_bound))
    return next(found, None)


def _functions_behind(objective: Any) -> Iterator[tuple[FunctionType, bool]]:
    """The user's that it may call, each with whether its `self` outlasts a trial."""
    waiting, seen = [objective, objective.__call__], set()
    for each in waiting:
        if type(each) is partial:
            waiting += [each.func, *each.args, *each.keywords.values()]
        function: Any = each.__func__ if (is_bound := type(each) is MethodType) else each
        if id(each) in seen or not (issubclass(type(function), FunctionType | type) and is_users(function)):
            continue
        seen.add(id(each))
        if isinstance(function, type):
            waiting += [*vars(function).values(), *function.__bases__]
            continue
        yield function, is_bound
        names = {name for code in _codes_in(function.__code__) for name in code.co_names}
        outer = [*_closure_of(function), *(function.__globals__.get(name) for name in sorted(names))]
        modules = [each for each in outer if type(each) is ModuleType and is_users(each)]
        waiting += [*outer, *(vars(module).get(name) for module in modules for name in sorted(names))]


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _codes_in(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes_in(each))]


def _carried_by(function: FunctionType, is_bound: bool) -> Iterable[str]:
    """What lies outside the call, and is compared or added to before it is first assigned."""
    code = function.__code__
    try:
        source = inspect.getsource(code)
        nodes = list(ast.walk(ast.parse("if True:\n" * source[0].isspace() + source)))
    except (OSError, SyntaxError):  # it was typed at a prompt, or is a lambda in a longer line
        return []
    own = {name for each in _codes_in(code) for name in (*each.co_varnames, *each.co_cellvars)}
    outer = {*function.__globals__, *code.co_freevars} - own | {*code.co_varnames[:is_bound]}
    assigned: dict[str, int] = {}
    for statement in nodes:
        for target in filter(lambda each: _root_of(each) in outer, _targets_of(statement)):
            text, line = ast.unparse(target), statement.end_lineno  # type: ignore[attr-defined]
            assigned[text] = min(line, assigned.get(text, line))
    parts = (part for node in nodes for each in _weighed_in(node) for part in ast.walk(each))
    weighed = (part for part in parts if isinstance(part, ast.expr))
    return [text for each in weighed if each.lineno <= assigned.get(text := ast.unparse(each), 0)]


def _targets_of(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return [each for target in node.targets for each in getattr(target, "elts", [target])]
    return [node.target] if isinstance(node, ast.AugAssign) else []


def _weighed_in(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERS):
        return [node.left, *node.comparators]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("min", "max"):
        return node.args
    return [node.target] if isinstance(node, ast.AugAssign) else []


def _root_of(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None

"""Whether an objective keeps a best score, a count or a list from trial to trial. Each process would have its own.

Trials that ran side by side would each take themselves for the best so far, and the worse one's model could be saved
last. That would show only once it has happened, so it is read from the source.
"""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from lightning_tune_dp._ranks.process import sources
from lightning_tune_dp._ranks.process.ownership import is_users

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def variable_of(objective: Any) -> str | None:
    """The first one, as it is written in the source. The objective itself may reset what its hooks then keep."""
    readings = [_read(function, is_bound) for function, is_bound in _functions_behind(objective)]
    reset = readings[0].assigned - {*readings[0].carried} if readings else set()
    carried = [name for each in readings for name in each.carried if name not in reset]
    lists = {name for each in readings for name in each.appended_to} - {
        name for each in readings for name in each.assigned
    }
    return next(iter(carried or sorted(name for each in readings for name in lists & each.read_whole)), None)


class _Reading(NamedTuple):
    """Of the variables that lie outside a call."""

    assigned: set[str]
    carried: list[str]
    """Those that it compares or adds to before it first assigns to them."""
    appended_to: set[str]
    read_whole: set[str]
    """As in `min(scores)` or `DataFrame(results)`, and so with the entries of earlier trials."""


def _functions_behind(objective: Any) -> Iterator[tuple[FunctionType, bool]]:
    """The user's that it may call, each with whether its `self` outlasts a trial."""
    waiting, seen = [objective, objective.__call__], set()
    for each in waiting:
        if type(each) is partial:
            waiting += [each.func, *each.args, *each.keywords.values()]
        is_bound = type(each) is MethodType
        function: Any = each.__func__ if is_bound or type(each) is staticmethod else each
        if type(function) is FunctionType:
            function = inspect.unwrap(function)
        if (
            not (issubclass(type(function), FunctionType | type) and is_users(function))
            or (id(function), is_bound) in seen
        ):
            continue
        seen.add((id(function), is_bound))
        if isinstance(function, type):
            waiting += [*vars(function).values(), *function.__bases__]
            continue
        yield function, is_bound
        names = sorted({name for code in _codes_in(function.__code__) for name in code.co_names})
        outer = [*_closure_of(function), *map(function.__globals__.get, names), *([each.__self__] if is_bound else [])]
        waiting += [*outer, *(member for holder in outer for member in _members_of(holder, names))]


def _members_of(holder: Any, names: list[str]) -> list[Any]:
    """Of a module or an object of the user's. No property is evaluated."""
    if type(holder) is ModuleType:
        return list(map(vars(holder).get, names)) if is_users(holder) else []
    members = (inspect.getattr_static(holder, name, None) for name in (*names, "__call__") if is_users(type(holder)))
    return [MethodType(each, holder) for each in members if type(each) is FunctionType]


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _codes_in(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes_in(each))]


def _read(function: FunctionType, is_bound: bool) -> _Reading:
    code = function.__code__
    if (source := sources.of_function(function)) is None:
        return _Reading(set(), [], set(), set())
    nodes = list(ast.walk(source))
    own = {name for each in _codes_in(code) for name in (*each.co_varnames, *each.co_cellvars)}
    declared = (name for node in nodes if isinstance(node, ast.Global) for name in node.names)
    outer = {*function.__globals__, *declared, *code.co_freevars} - own | {*code.co_varnames[:is_bound]}
    assigned: dict[str, int] = {}
    for statement in nodes:
        for target in filter(lambda each: _root_of(each) in outer, _targets_of(statement)):
            text, line = ast.unparse(target), statement.end_lineno  # type: ignore[attr-defined]
            assigned[text] = min(line, assigned.get(text, line))
    parts = (part for node in nodes for each in _weighed_in(node) for part in ast.walk(each))
    weighed = (part for part in parts if isinstance(part, ast.expr))
    carried = [text for each in weighed if each.lineno <= assigned.get(text := ast.unparse(each), 0)]
    appended, cleared = _receivers_of(nodes, "append", "extend"), _receivers_of(nodes, "clear").values()
    in_part = {*appended, *(node.value for node in nodes if isinstance(node, ast.Subscript))}
    uses = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and node not in in_part)
    read = {
        text
        for text in map(ast.unparse, uses)
        if text in outer or text.partition(".")[0] in code.co_varnames[:is_bound]
    }
    lists = {text for node, text in appended.items() if _root_of(node) in outer}
    return _Reading({*assigned, *cleared}, carried, lists, read)


def _receivers_of(nodes: list[ast.AST], *methods: str) -> dict[ast.expr, str]:
    """Of calls whose result is not used, unlike that of `np.append`."""
    calls = (getattr(node.value, "func", None) for node in nodes if isinstance(node, ast.Expr))
    uses = (each for each in calls if isinstance(each, ast.Attribute) and each.attr in methods)
    return {each.value: ast.unparse(each.value) for each in uses}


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

"""What the user's code does with a value that it takes into Python, as far as its source tells.

A check such as `assert not x.isnan().any()` can stop a step or print, but cannot change what it computes.
"""

import ast
import enum
import inspect
import linecache
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeGuard

from lightning_tune_dp._ranks.process.ownership import is_installed

_CLAMPS = ("max", "min", "abs", "np.maximum", "np.minimum", "np.clip")
_SIZES = ("numel", "nelement", "size", "shape")
RUNS_THE_STEP = "_run_one"
"""Or a layer's call, in a rehearsal. A `try` around the whole fit does not count."""


class Use(enum.Enum):
    """Where several are on one line, the first counts."""

    CLAMPED = enum.auto()
    """As in `max(1, count)`."""
    LOGGED = enum.auto()
    """And nothing else."""
    TESTED = enum.auto()
    KEPT = enum.auto()
    """And nothing else, as in `self.seen.update(ids.tolist())`."""
    PASSED = enum.auto()
    """To one function and nowhere else, as in `pack(x, lengths.tolist())`."""
    MEASURED = enum.auto()
    """Of rows whose number is clamped or tested, as in `if len(positives) >= 2`."""


class _Lines(NamedTuple):
    of_guards: set[int]
    in_a_try: set[int]
    of_uses: dict[Use, set[int]]
    of_measured_values: set[int]


def can_change_the_result(caller: FrameType | None) -> bool:
    """Of a value that is being read, for that frame of the user's or else by a library.

    Even a check can, if the user catches its error and goes on in another way.
    """
    if caller is not None and caller.f_lineno not in _lines_in(caller.f_code).of_guards:
        return True
    frames = takewhile(
        lambda each: each[0].f_code.co_name != RUNS_THE_STEP, traceback.walk_stack(inspect.currentframe())
    )
    own = ((frame.f_code, line) for frame, line in frames if not is_installed(frame.f_code.co_filename))
    return any(line in _lines_in(code).in_a_try for code, line in own)


def use_in(caller: FrameType | None, *, is_a_flag: bool) -> Use | None:
    """Of the value that is being read, within that frame's function."""
    uses = _lines_in(caller.f_code).of_uses if caller else {}
    use = next((use for use, lines in uses.items() if caller and caller.f_lineno in lines), None)
    return Use.TESTED if is_a_flag and use is not Use.CLAMPED else use


def is_measured(caller: FrameType | None) -> bool:
    return caller is not None and caller.f_lineno in _lines_in(caller.f_code).of_measured_values


@lru_cache(maxsize=256)
def _lines_in(code: CodeType) -> _Lines:
    """Of its file. There are none where the source is not at hand."""
    return _parsed("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=64)
def _parsed(source: str) -> _Lines:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        nodes = []
    tests = [node.test for node in nodes if isinstance(node, ast.Assert) or _only_complains(node)]  # type: ignore[attr-defined]
    tries = [node for node in nodes if isinstance(node, ast.Try) and not all(map(_raises, node.handlers))]
    functions = [list(ast.walk(node)) for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return _Lines(
        _lines_of(test for test in tests if not _contains(test, ast.NamedExpr)),
        _lines_of(each for node in tries for each in node.body),
        {
            Use.CLAMPED: _lines_of(value for each in functions for value in _leading_to(_clamps_in(each), each)),
            Use.LOGGED: _lines_of(filter(_only_logs, nodes)),
            Use.TESTED: _lines_of(value for each in functions for value in _leading_to(_tests_in(each), each)),
            Use.KEPT: _lines_that_only_keep(functions),
            Use.PASSED: _lines_of(value for each in functions for value in _lists_with_one_taker(each)),
        },
        _lines_of(value for each in functions for value in _leading_to(_measured_in(each), each)),
    )


def _tests_in(nodes: list[ast.AST]) -> list[ast.expr]:
    return [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp) and not _only_complains(node)]


def _clamps_in(nodes: list[ast.AST]) -> list[ast.expr]:
    """`count or 1` is one too."""
    calls: list[ast.expr] = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in _CLAMPS]
    choices = (node for node in nodes if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or))
    return calls + [node for node in choices if isinstance(node.values[-1], ast.Constant)]


def _measured_in(nodes: list[ast.AST]) -> list[ast.expr]:
    deciding = [node for each in _leading_to(_tests_in(nodes) + _clamps_in(nodes), nodes) for node in ast.walk(each)]
    sizes = [node.value for node in deciding if isinstance(node, ast.Attribute) and node.attr in _SIZES]
    lengths = (node for node in deciding if isinstance(node, ast.Call) and ast.unparse(node.func) == "len")
    return sizes + [each for node in lengths for each in node.args]


def _leading_to(found: list[Any], nodes: list[ast.AST]) -> list[Any]:
    """Those, and the values that are assigned to the names in them."""
    assigned = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.NamedExpr):
            for name in _names_in(node, ast.Store):
                assigned[name].append(node.value)
    for value in found:
        found += [each for name in _names_in(value, ast.Load) for each in assigned.pop(name, ())]
    return found


def _lists_with_one_taker(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    takers = {value: ast.unparse(call.func) for call in calls for value in _arguments_of(call)}
    names = {node.value: node.targets for node in nodes if isinstance(node, ast.Assign)}
    for call in (each for each in calls if getattr(each.func, "attr", "") == "tolist"):
        uses: list[ast.expr] = [call]
        match names.get(call):
            case [ast.Name(name)]:
                same = (node for node in nodes if isinstance(node, ast.Name) and node.id == name)
                uses = [node for node in same if node.lineno > (call.end_lineno or 0)]
        if len(found := {takers.get(each) for each in uses}) == 1 and None not in found:
            yield call


def _arguments_of(call: ast.Call) -> list[ast.expr]:
    return call.args + [each.value for each in call.keywords]


def _lines_that_only_keep(functions: list[list[Any]]) -> set[int]:
    """Each function is a list of its nodes, and begins with its own."""
    named = [each for each in functions if isinstance(each[0], ast.FunctionDef)]
    setters = {each[0].name for each in named if _sets_a_shared_name(each)}
    harmless = {each[0].name for each in named} - setters | {"log", "log_dict", "print"}
    found: set[int] = set()
    for nodes in named:  # an inner function comes later, and has the last word on its lines
        may_assign = not _contains(nodes[0], ast.Global, ast.Nonlocal)
        used = _leading_to([each for each in nodes[0].body if not _only_keeps(each, harmless, may_assign)], nodes)
        found = (found | _lines_of(nodes[:1])) - _lines_of(used)
    return found


def _only_keeps(node: ast.stmt, harmless: set[str], may_assign: bool = False) -> bool:
    """Or it names a value for other statements. A step that reads what it has kept is seen to do so as it runs."""
    match node:
        case ast.Assign(targets=[ast.Name()]):
            return may_assign
        case ast.For() | ast.If() if not _only_complains(node) or node.orelse:
            return all(_only_keeps(each, harmless) for each in node.body + node.orelse)
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(ast.Name("self"), name))):
            return name in harmless
        case ast.AugAssign(holder) | ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend" | "add" | "update"))):
            return ast.unparse(holder).startswith("self.")
    return isinstance(node, ast.If | ast.Assert)


def _sets_a_shared_name(nodes: list[ast.AST]) -> bool:
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    targets = [each for node in nodes if isinstance(node, ast.Assign) for each in node.targets]
    return any(_contains(each, ast.Attribute) or shared & _names_in(each, ast.Store) for each in targets)


def _only_logs(node: ast.AST) -> TypeGuard[ast.Expr]:
    if not (isinstance(node, ast.Expr) and ast.unparse(node).startswith(("self.log(", "self.log_dict("))):
        return False
    return not _contains(node, ast.NamedExpr, ast.Compare)


def _names_in(node: ast.AST, use: type) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _lines_of(nodes: Iterable[ast.expr | ast.stmt]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, (node.end_lineno or 0) + 1)}


def _contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _raises(node: ast.If | ast.ExceptHandler) -> bool:
    leaves = any(_contains(each, ast.Return, ast.Break, ast.Continue) for each in node.body)
    return isinstance(node.body[-1], ast.Raise) and not leaves


def _only_complains(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    prints = (ast.unparse(each).startswith("print(") for each in node.body)
    return _raises(node) or (all(prints) and not node.orelse)

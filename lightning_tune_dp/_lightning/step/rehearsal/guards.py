"""What the user's code does with a value that it takes into Python, as far as its source tells.

A check such as `assert not x.isnan().any()` can stop a step or print, but cannot change what it computes.
"""

import ast
import enum
import inspect
import re
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeGuard

from lightning_tune_dp._ranks.process import sources
from lightning_tune_dp._ranks.process.ownership import is_installed

_CLAMPS = ("max", "min", "abs", "np.maximum", "np.minimum", "np.clip")
_GROUPINGS = ("set", "frozenset", "Counter", "sorted", "unique", "fromkeys", "groupby")
_A_NUMBER = re.compile(r"\.item\(\)|\b(float|int)\((?!\))")
_SIZES = ("numel", "nelement", "size", "shape")
RUNS_THE_STEP = "_run_one"
"""Or a layer's call, in a rehearsal. A `try` around the whole fit does not count."""


class Use(enum.Enum):
    """Where several are on one line, the first counts."""

    GROUPED = enum.auto()
    """Or sorted, as in `len(set(ids.tolist()))`."""
    CLAMPED = enum.auto()
    """As in `max(1, count)`."""
    LOGGED = enum.auto()
    """And nothing else."""
    TESTED = enum.auto()
    MEASURED = enum.auto()
    """Of rows whose number is clamped or tested, as in `if len(positives) >= 2`."""


class _Lines(NamedTuple):
    of_guards: set[int]
    in_a_try: set[int]
    of_uses: dict[Use, set[int]]
    of_measured_values: set[int]
    of_lists_with_one_taker: set[int]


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


def has_one_taker(caller: FrameType) -> bool:
    """Whether the list that is being made goes to one function and nowhere else, as in `pack(x, lengths.tolist())`."""
    return caller.f_lineno in _lines_in(caller.f_code).of_lists_with_one_taker


@lru_cache(maxsize=256)
def _lines_in(code: CodeType) -> _Lines:
    """Of its file. There are none where the source is not at hand."""
    return _lines_among(sources.nodes_in(code.co_filename))


@lru_cache(maxsize=64)
def _lines_among(nodes: tuple[ast.AST, ...]) -> _Lines:
    tests = [node.test for node in nodes if isinstance(node, ast.Assert) or _only_complains(node)]  # type: ignore[attr-defined]
    tries = [node for node in nodes if isinstance(node, ast.Try) and not all(map(_raises, node.handlers))]
    functions = [list(ast.walk(node)) for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
    complaints = {node for test in tests for node in ast.walk(test)}
    return _Lines(
        lines_of(test for test in tests if not _contains(test, ast.NamedExpr)),
        lines_of(each for node in tries for each in node.body),
        {
            Use.GROUPED: lines_of(value for each in functions for value in _lists_that_are_grouped(each)),
            Use.CLAMPED: lines_of(value for each in functions for value in _leading_to(_clamps_in(each), each)),
            Use.LOGGED: lines_of(filter(only_logs, nodes)),
            Use.TESTED: lines_of(value for each in functions for value in _tested_in(each, complaints)),
        },
        lines_of(value for each in functions for value in _leading_to(_measured_in(each), each)),
        lines_of(value for each in functions for value in _lists_with_one_taker(each)),
    )


def _tests_in(nodes: list[ast.AST]) -> list[ast.expr]:
    return [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp) and not _only_complains(node)]


def _tested_in(nodes: list[ast.AST], complaints: set[ast.AST]) -> list[ast.expr]:
    """With the numbers that are compared outside an `if`, as in `self.spikes += loss.item() > 5`."""
    comparisons = (node for node in nodes if isinstance(node, ast.Compare) and node not in complaints)
    operands = [each for node in comparisons for each in (node.left, *node.comparators)]
    numbers = [each for each in operands if _A_NUMBER.search(ast.unparse(each))]
    names = [each for each in operands if isinstance(each, ast.Name)]
    return [each for each in _leading_to(_tests_in(nodes) + numbers + names, nodes) if each not in names]


def _clamps_in(nodes: list[ast.AST]) -> list[ast.expr]:
    """`count or 1` is one too."""
    calls: list[ast.expr] = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in _CLAMPS]
    choices = (node for node in nodes if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or))
    return calls + [node for node in choices if isinstance(node.values[-1], ast.Constant)]


def _measured_in(nodes: list[ast.AST]) -> list[ast.expr]:
    deciding = [node for each in _leading_to(_tests_in(nodes) + _clamps_in(nodes), nodes) for node in ast.walk(each)]
    sizes = [node.value for node in deciding if isinstance(node, ast.Attribute) and node.attr in _SIZES]
    lengths = (node for node in deciding if isinstance(node, ast.Call) and ast.unparse(node.func) == "len")
    mapped = (node for node in deciding if isinstance(node, ast.Call) and ast.unparse(node).startswith("map(len,"))
    return sizes + [each for node in (*lengths, *mapped) for each in node.args]


def _leading_to(found: list[Any], nodes: list[ast.AST]) -> list[Any]:
    """Those, and the values that are assigned to the names in them."""
    assigned = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.NamedExpr):
            for name in names_in(node, ast.Store):
                assigned[name].append(node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            for name in names_in(node.target, ast.Store):
                assigned[name].append(node.iter)
    for value in found:
        found += [each for name in names_in(value, ast.Load) for each in assigned.pop(name, ())]
    return found


def _lists_that_are_grouped(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    calls = (node for node in nodes if isinstance(node, ast.Call))
    groupings: list[ast.AST] = [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in _GROUPINGS]
    groupings += [node for node in nodes if isinstance(node, ast.SetComp)]
    for node in (node for each in _leading_to(groupings, nodes) for node in ast.walk(each)):
        if isinstance(node, ast.Attribute) and node.attr in ("tolist", "numpy", "item"):
            yield node


def _lists_with_one_taker(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    takers = {each: ast.unparse(call.func) for call in calls for value in arguments_of(call) for each in _ways(value)}
    names = {each: node.targets for node in nodes if isinstance(node, ast.Assign) for each in _ways(node.value)}
    for call in (each for each in calls if getattr(each.func, "attr", "") == "tolist"):
        uses: list[ast.expr] = [call]
        match names.get(call):
            case [ast.Name(name)]:
                same = (node for node in nodes if isinstance(node, ast.Name) and node.id == name)
                uses = [node for node in same if node.lineno > (call.end_lineno or 0)]
        if len(found := {takers.get(each) for each in uses}) == 1 and None not in found:
            yield call


def _ways(value: ast.expr) -> list[ast.expr]:
    return _ways(value.body) + _ways(value.orelse) if isinstance(value, ast.IfExp) else [value]


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return call.args + [each.value for each in call.keywords]


def only_logs(node: ast.AST) -> TypeGuard[ast.Expr]:
    if not (isinstance(node, ast.Expr) and ast.unparse(node).startswith(("self.log(", "self.log_dict("))):
        return False
    return not _contains(node, ast.NamedExpr, ast.Compare)


def names_in(node: ast.AST, use: type) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def lines_of(nodes: Iterable[ast.expr | ast.stmt]) -> set[int]:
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

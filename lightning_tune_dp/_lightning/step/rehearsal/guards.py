"""Checks such as `assert not x.isnan().any()`, which can stop a step or print, but cannot change what it computes."""

import ast
import inspect
import linecache
import traceback
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_tune_dp._ranks.process.ownership import is_installed

_CHOICES = ("max", "min", "np.maximum", "np.minimum", "np.clip")
_RUNS_THE_STEP = "_run_one"
"""Or a layer's call, in a rehearsal. A `try` around the whole fit does not count."""


class _Lines(NamedTuple):
    of_guards: set[int]
    in_a_try: set[int]
    of_decisions: set[int]


def can_change_the_result(caller: FrameType | None) -> bool:
    """Of a value that is being read, for that frame of the user's or else by a library.

    Even a check can, if the user catches its error and goes on in another way.
    """
    if caller is not None and caller.f_lineno not in _lines_in(caller.f_code).of_guards:
        return True
    frames = takewhile(
        lambda each: each[0].f_code.co_name != _RUNS_THE_STEP, traceback.walk_stack(inspect.currentframe())
    )
    own = ((frame.f_code, line) for frame, line in frames if not is_installed(frame.f_code.co_filename))
    return any(line in _lines_in(code).in_a_try for code, line in own)


def may_decide(caller: FrameType | None) -> bool:
    """Whether that frame's function goes on to branch on the number that it is reading."""
    return caller is not None and caller.f_lineno in _lines_in(caller.f_code).of_decisions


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
    return _Lines(
        _lines_of(test for test in tests if not _contains(test, ast.NamedExpr)),
        _lines_of(each for node in tries for each in node.body),
        _lines_of(each for node in nodes if isinstance(node, ast.FunctionDef) for each in _deciding(node)),
    )


def _deciding(function: ast.FunctionDef) -> list[ast.expr]:
    """Its tests and choices, as in `max(1, count)`, and the values that are assigned to the names in those."""
    nodes = list(ast.walk(function))
    found = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp) and not _only_complains(node)]
    found += [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in _CHOICES]
    found += [node.values[0] for node in nodes if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or)]
    assigned = [node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.NamedExpr)]
    for value in found:
        names = _names_in(value, ast.Load)
        found += [each.value for each in assigned if each.value not in found and names & _names_in(each, ast.Store)]
    return found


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

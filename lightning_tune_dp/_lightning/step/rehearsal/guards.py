"""Checks such as `assert not x.isnan().any()`, which can stop a step or print, but cannot change what it computes."""

import ast
import linecache
from functools import lru_cache


def is_a_guard(filename: str, line: int) -> bool:
    """False where the source is not at hand."""
    return line in _lines_of_guards("".join(linecache.getlines(filename)))


@lru_cache(maxsize=64)
def _lines_of_guards(source: str) -> set[int]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return set()
    tests = [node.test for node in nodes if isinstance(node, ast.Assert) or _only_complains(node)]  # type: ignore[attr-defined]
    tests = [test for test in tests if not any(isinstance(each, ast.NamedExpr) for each in ast.walk(test))]
    return {line for test in tests for line in range(test.lineno, (test.end_lineno or 0) + 1)}


def _only_complains(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    prints = (ast.unparse(each).startswith("print(") for each in node.body)
    return isinstance(node.body[-1], ast.Raise) or (all(prints) and not node.orelse)

"""The syntax trees of running code. There are none for what was typed at a prompt, or in another process's notebook."""

import ast
import inspect
import linecache
from functools import lru_cache
from types import FunctionType


def of_function(function: FunctionType) -> ast.Module | None:
    try:
        source = inspect.getsource(function.__code__)
        return ast.parse("if True:\n" * source[0].isspace() + source)
    except (OSError, SyntaxError):  # a lambda in a longer line, too
        return None


def nodes_in(file: str) -> tuple[ast.AST, ...]:
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[ast.AST, ...]:
    try:
        return tuple(ast.walk(ast.parse(source))) if source else ()
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return ()

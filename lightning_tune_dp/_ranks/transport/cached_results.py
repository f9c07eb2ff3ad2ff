"""A cached function without arguments, such as `get_config()`, is a variable: programs change what it gives."""

import functools
import inspect
from types import FunctionType
from typing import Any

from lightning_tune_dp._upstream import set_for_a_while

_CACHED = type(functools.cache(print))


def is_cached(function: Any) -> bool:
    return type(function) is _CACHED


def has_its_one_result(function: Any) -> bool:
    """Then calling it runs none of its code."""
    if not (is_cached(function) and type(inner := function.__wrapped__) is FunctionType) or inner.__closure__:
        return False
    return not inspect.signature(inner, follow_wrapped=False).parameters and function.cache_info().currsize == 1


def prime(function: Any, result: Any) -> None:
    """The only way into its cache is a call, so for that one it has other code."""
    inner, returning = function.__wrapped__, lambda result: result
    function.cache_clear()
    with set_for_a_while(inner, "__code__", returning.__code__), set_for_a_while(inner, "__defaults__", (result,)):
        function()

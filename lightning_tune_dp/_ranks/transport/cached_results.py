"""A cached function without arguments, such as `get_config()`, is a variable: programs change what it gives."""

import functools
import inspect
from argparse import Namespace
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._upstream import set_for_a_while

_CACHED = type(functools.cache(print))


def is_cached(function: Any) -> bool:
    return type(function) is _CACHED


def has_its_one_result(function: Any) -> bool:
    """Of a kind that holds settings. Any other function is left to run in each process, for what else it may do."""
    if not (is_cached(function) and type(inner := function.__wrapped__) is FunctionType) or inner.__closure__:
        return False
    if inspect.signature(inner, follow_wrapped=False).parameters or function.cache_info().currsize != 1:
        return False
    return issubclass(kind := type(function()), Mapping | Namespace | SimpleNamespace) or is_users(kind)


def prime(function: Any, result: Any) -> None:
    """The only way into its cache is a call, so for that one it has other code."""
    inner, returning = function.__wrapped__, lambda result: result
    function.cache_clear()
    with set_for_a_while(inner, "__code__", returning.__code__), set_for_a_while(inner, "__defaults__", (result,)):
        function()

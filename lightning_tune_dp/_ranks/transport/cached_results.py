"""A cached function that is called as in `get_config()` is a variable: programs change what it gives."""

import functools
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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
    if function.cache_info().currsize != 1:
        return False
    with suppress(LookupError), _with_other_code(inner, _miss):  # its one result may be for some arguments
        return issubclass(kind := type(function()), Mapping | Namespace | SimpleNamespace) or is_users(kind)
    return False


def _miss() -> None:
    raise LookupError


def prime(function: Any, result: Any) -> None:
    """The only way into its cache is a call, so for that one it has other code."""
    function.cache_clear()
    with _with_other_code(function.__wrapped__, lambda result=result: result):
        function()


@contextmanager
def _with_other_code(function: FunctionType, other: Any) -> Iterator[None]:
    with (
        set_for_a_while(function, "__code__", other.__code__),
        set_for_a_while(function, "__defaults__", other.__defaults__),
    ):
        yield

"""A lambda or an inner function travels by value, and would read a copy of its module's variables that no hook sets."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

from lightning_tune_dp._ranks.process.ownership import is_installed
from lightning_tune_dp._ranks.transport.own_modules import SCRIPT


def in_its_module(function: FunctionType, reduction: Any) -> Any:
    """`reduction` is cloudpickle's. Its copies serve only where the module cannot be imported, as on another node."""
    module = sys.modules.get(name := function.__globals__.get("__name__", ""))
    is_its_own = module is not sys.modules[SCRIPT] and getattr(module, "__dict__", None) is function.__globals__
    if not is_its_own or is_installed(function.__globals__.get("__file__") or "<frozen"):
        return reduction
    make, arguments, *state, set_state = reduction
    return _made, (name, make, *arguments), *state, partial(_set_state, set_state)


def _made(module: str, make: Callable[..., Any], code: Any, variables: dict[str, Any], *arguments: Any) -> Any:
    try:
        return make(code, vars(import_module(module)), *arguments)
    except ImportError:
        return make(code, variables, *arguments)


def _set_state(set_state: Callable[..., None], function: FunctionType, state: Any) -> None:
    is_shared = "__spec__" in function.__globals__
    set_state(function, (state[0], state[1] | {"__globals__": {}}) if is_shared else state)

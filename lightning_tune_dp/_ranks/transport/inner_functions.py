"""A lambda or an inner function travels by value, and would read a copy of its module's variables that no hook sets."""

import builtins
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from lightning_tune_dp._ranks.process.ownership import is_installed
from lightning_tune_dp._ranks.transport.own_modules import SCRIPT


def module_to_share(function: FunctionType, used: Iterable[str]) -> ModuleType | None:
    """`used` are its global names. Without a variable among them, the receiver is spared the import."""
    variables = function.__globals__
    module = sys.modules.get(variables.get("__name__", ""))
    is_its_own = module is not sys.modules[SCRIPT] and getattr(module, "__dict__", None) is variables
    if not is_its_own or is_installed(variables.get("__file__") or "<frozen"):
        return None
    names = (name for name in used if name in variables or not hasattr(builtins, name))
    return module if any(not _is_a_library(variables.get(name)) for name in names) else None


def _is_a_library(value: Any) -> bool:
    return isinstance(value, ModuleType) and is_installed(vars(value).get("__file__") or "<frozen")


def in_its_module(module: ModuleType, reduction: Any) -> Any:
    """`reduction` is cloudpickle's. Its copies serve only where the module cannot be imported, as on another node."""
    return _sharing(_made, module.__name__, reduction)


def with_the_known(variables: dict[str, Any], reduction: Any) -> Any:
    """The pickle names those `variables`, which may be a script's. The receiver may fail to find them."""
    return _sharing(_made_with, variables, reduction)


def _sharing(made: Callable[..., Any], home: object, reduction: Any) -> Any:
    make, arguments, *state, set_state = reduction
    return made, (home, make, *arguments), *state, partial(_set_state, set_state)


def _made_with(known: Any, make: Callable[..., Any], code: Any, variables: dict[str, Any], *rest: Any) -> Any:
    return make(code, known if type(known) is dict else variables, *rest)


def _made(name: str, make: Callable[..., Any], code: Any, variables: dict[str, Any], *rest: Any) -> Any:
    with suppress(ImportError):
        variables = vars(import_module(name))
    return make(code, variables, *rest)


def _set_state(set_state: Callable[..., None], function: FunctionType, state: Any) -> None:
    """Even a module may lack a name: it may have been edited since, or the sender has loaded another by its path."""
    lacking = {name: value for name, value in state[1]["__globals__"].items() if name not in function.__globals__}
    set_state(function, (state[0], state[1] | {"__globals__": lacking}))

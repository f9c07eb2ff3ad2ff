"""What a Hydra script has done before its `main`, and a job in another process needs as well."""

import ast
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.transport import own_modules
from lightning_tune_dp._scripts.running.own_code import parsed

_TRAVEL_ANYWAY = ("sys", "os", "torch.backends")
_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "random": (random.getstate, random.setstate),
    "numpy.random": (np.random.get_state, np.random.set_state),
}
"""`randomness` can save these too, but it imports torch, which a job may do without."""


class Program:
    def __init__(self) -> None:
        variables = vars(sys.modules[own_modules.SCRIPT])
        self.file = str(Path(variables.get("__file__") or "script").absolute())
        named = own_modules.modules_of(variables.values()) - {own_modules.SCRIPT}
        self.imports = [*sorted(named), *own_modules.of_the_program(())]
        """Also those that it imports only for what that does, such as to register a model."""
        source = parsed(self.file)
        self._changes = list(_changes_to_libraries(source, variables))
        self._code = [each for each in variables.values() if own_modules.is_the_scripts(each) and _can_be_sent(each)]
        """What is sent can be found by its name, as in `_target_: __main__.Net`."""
        self._seeded = _random_state_if_seeded()
        self._seeded_by_themselves = {name: _GENERATORS[name][0]() for name in _seeded_at_the_top(source, variables)}

    def repeat(self) -> None:
        if self._seeded is not None:
            import torch

            seed, state = self._seeded
            torch.manual_seed(seed)  # for the cards
            state.restore(torch.device("cpu"))
        for name, own_state in self._seeded_by_themselves.items():
            _GENERATORS[name][1](own_state)
        for owner, name, value in self._changes:
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)


def _changes_to_libraries(source: ast.Module, variables: dict[str, Any]) -> Iterator[tuple[Any, str, Any]]:
    """The present value of each attribute that the script may have set, as in `nn.Linear.forward = ...`."""
    for node in ast.walk(source):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = _value_of(node.value, variables)
            if _is_of_a_library(owner) and node.attr in vars(owner):
                yield owner, node.attr, vars(owner)[node.attr]


def _seeded_at_the_top(source: ast.Module, variables: dict[str, Any]) -> list[str]:
    """Their states do not show it. Jobs that the script has not seeded must each draw other numbers."""
    statements = (each for each in source.body if not isinstance(each, ast.FunctionDef | ast.ClassDef))
    calls = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call))
    called = [_value_of(node.func, variables) for node in calls]
    return [name for name in _GENERATORS if any(each is sys.modules[name].seed for each in called)]


def _value_of(node: ast.expr, variables: dict[str, Any]) -> Any:
    """Of a dotted name. Otherwise None."""
    first, *rest = ast.unparse(node).split(".")
    return reduce(lambda each, name: getattr(each, name, None), rest, variables.get(first))


def _can_be_sent(code: Any) -> bool:
    with suppress(Exception):
        return bool(cloudpickle.dumps(code))
    return False


def _random_state_if_seeded() -> tuple[int, Any] | None:
    """Each job then starts as a single run would. The seed that torch takes by itself has 63 bits or more."""
    if (torch := sys.modules.get("torch")) is None or (seed := torch.initial_seed()) >= 2**32:
        return None
    from lightning_tune_dp._ranks.process.randomness import RandomState

    return seed, RandomState.capture()


def _is_of_a_library(owner: Any) -> bool:
    if not isinstance(owner, ModuleType | type) or is_users(owner):
        return False
    home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return not any(f"{home}.".startswith(f"{each}.") for each in _TRAVEL_ANYWAY)

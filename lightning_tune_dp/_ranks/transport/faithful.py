"""What cloudpickle leaves out, or copies where it should not, so that code would act otherwise in another process.

STORED FORMAT: the pickle of a fit's changes may name `_singleton` and `_cached`.
"""

import dis
import functools
import os
import random
import sys
from collections.abc import Container
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

_CACHED_FUNCTION = type(functools.cache(print))
_LOOKED_UP = (ModuleType, type, FunctionType, int, float, str)


class Faithful:
    """Goes before a pickler of cloudpickle's among a class's bases."""

    known: Container[int] = ()
    """The ids of cells that the receiver has already, and that `persistent_id` names."""

    @cached_property
    def _empty_cells(self) -> dict[int, tuple[CellType, CellType]]:
        return {}

    @cached_property
    def _names_of_singletons(self) -> dict[int, str]:
        return {id(each): name for name, each in _singletons().items()}

    def reducer_override(self, obj: Any) -> Any:
        if name := self._names_of_singletons.get(id(obj)):
            return _singleton, (name,)
        if type(obj) is _CACHED_FUNCTION and not is_importable(obj):  # its cache starts empty
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        reduction = super().reducer_override(obj)  # type: ignore[misc]
        if type(obj) is not FunctionType or reduction is NotImplemented:
            return reduction
        make, (*arguments, cells), state, *rest = reduction  # it is made with empty cells, which its state then fills
        if _looks_up_globals(obj.__code__):
            state[1]["__globals__"] |= _code_and_constants_in(obj.__globals__)
        return make, (*arguments, cells and tuple(map(self._cell_for, obj.__closure__ or ()))), state, *rest

    def _cell_for(self, cell: CellType) -> CellType:
        """cloudpickle gives each function cells of its own, so that a `nonlocal` variable would arrive as several."""
        return cell if id(cell) in self.known else self._empty_cells.setdefault(id(cell), (cell, CellType()))[1]


def _singletons() -> dict[str, Any]:
    """`from random import shuffle` gives a method of one of these. No seed would reach a copy."""
    found = {"python": random.random.__self__, "numpy": np.random.random.__self__, "environ": os.environ}  # type: ignore[attr-defined]
    return found | {"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else found


def _singleton(name: str) -> Any:
    if name == "torch":
        __import__(name)
    return _singletons()[name]


def is_importable(function: Any) -> bool:
    found: Any = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _cached(function: FunctionType, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


@lru_cache(maxsize=4096)
def _looks_up_globals(code: CodeType) -> bool:
    """By a name that it computes, as in `globals()[name]`, `eval(text)` or `getattr(sys.modules[__name__], name)`."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    is_own = bool(loaded & {"globals", "eval", "exec"}) or ("__name__" in loaded and "modules" in code.co_names)
    return is_own or any(_looks_up_globals(each) for each in code.co_consts if isinstance(each, CodeType))


def _code_and_constants_in(variables: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for name, value in list(variables.items()):
        if issubclass(type(value), _LOOKED_UP) and not name.startswith("__"):
            with suppress(Exception):  # it must not fail the whole pickle
                cloudpickle.dumps(value, buffer_callback=lambda buffer: False)
                found[name] = value
    return found

"""What cloudpickle leaves out, or copies where it should not, so that code would act otherwise in another process.

STORED FORMAT: the pickle of a fit's changes may name the functions here and in `inner_functions`, and
`cached_results.prime`.
"""

import copyreg
import dis
import inspect
import io
import os
import pkgutil
import random
import sys
from collections.abc import Container
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, singledispatch
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from lightning_tune_dp._ranks.transport import cached_results, inner_functions, scripted, weak_references

_DISPATCHES = singledispatch(print).__code__  # type: ignore[attr-defined]
_CONTEXT = type(contextmanager(iter)(()))
_MOST_BYTES_TO_ADD = 2**22
_LOOKED_UP = (ModuleType, type, FunctionType, int, float, str)


class Faithful:
    """Goes before a pickler of cloudpickle's among a class's bases."""

    known: Container[int] = ()
    """The ids of cells and modules' variables that the receiver has already, and that `persistent_id` names."""
    adds_more = True
    shares_modules = False
    """Whether the receiver's modules get the sender's variables, so that inner functions need no copies of them."""

    @cached_property
    def _added(self) -> set[int]:
        return set()

    @cached_property
    def _empty_cells(self) -> dict[int, tuple[CellType, CellType]]:
        return {}

    @cached_property
    def _names_of_singletons(self) -> dict[int, str]:
        return {id(each): name for name, each in _singletons().items()}

    def reducer_override(self, obj: Any) -> Any:
        if name := self._names_of_singletons.get(id(obj)):
            return _singleton, (name,)
        reduction = _reduce_a_decorated_function(obj, adds_more=self.adds_more) or _reduce_a_decorator(obj)
        reduction = reduction or _reduce_a_native_class(obj) or _reduce_without_its_new(obj)
        if reduction := reduction or weak_references.reduce(obj) or scripted.reduce(obj):
            return reduction
        reduction = super().reducer_override(obj)  # type: ignore[misc]
        if type(obj) is not FunctionType or reduction is NotImplemented:
            return reduction
        make, (*arguments, cells), state, *rest = reduction  # it is made with empty cells, which its state then fills
        if self.adds_more and _looks_up_globals(obj.__code__) and id(obj.__globals__) not in self._added:
            self._added.add(id(obj.__globals__))  # the functions of a module share its variables again on arrival
            state[1]["__globals__"] |= _code_and_constants_in(obj.__globals__)
        reduction = make, (*arguments, cells and tuple(map(self._cell_for, obj.__closure__ or ()))), state, *rest
        if id(obj.__globals__) in self.known:
            return inner_functions.with_the_known(obj.__globals__, reduction)
        module = self.shares_modules and inner_functions.module_to_share(obj, globals_in(obj.__code__))
        return inner_functions.in_its_module(module, reduction) if module and self._by_name(module) else reduction

    def _by_name(self, module: ModuleType) -> bool:
        """After `register_pickle_by_value` its classes are copies, and its functions must go with those."""
        return bool(self.dispatch_table[ModuleType](module)[1] == (module.__name__,))  # type: ignore[attr-defined]

    def _cell_for(self, cell: CellType) -> CellType:
        """cloudpickle gives each function cells of its own, so that a `nonlocal` variable would arrive as several."""
        return cell if id(cell) in self.known else self._empty_cells.setdefault(id(cell), (cell, CellType()))[1]


def _singletons() -> dict[str, Any]:
    """`from random import shuffle` gives a method of one of these. No seed would reach a copy."""
    found = {"python": random.random.__self__, "numpy": np.random.random.__self__, "environ": os.environ}  # type: ignore[attr-defined]
    return found | {"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else found


def is_a_generator(obj: Any) -> bool:
    """Of random numbers, and one that the user has made."""
    kinds = random.Random, np.random.RandomState, np.random.Generator
    return issubclass(type(obj), kinds) and not any(obj is each for each in _singletons().values())


def _singleton(name: str) -> Any:
    if name == "torch":
        __import__(name)
    return _singletons()[name]


def names_a_card(obj: Any) -> bool:
    """Such a device stands for the sender's own card, and so must become the receiver's."""
    torch = sys.modules.get("torch")
    return torch is not None and type(obj) is torch.device and obj.type == "cuda" and obj.index is not None


def is_importable(function: Any) -> bool:
    return _under_the_name_of(function) is function


def _under_the_name_of(function: Any) -> Any:
    found: Any = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found


def _reduce_a_decorator(obj: Any) -> Any:
    """As in `@sdpa_kernel(...)`: a context that has not been entered, and is made anew for each call."""
    if type(obj) is not _CONTEXT or not hasattr(obj, "func"):
        return None
    named = _under_the_name_of(obj.func)  # a copy of a library's function would have copies of its variables
    return _called, (
        named if getattr(named, "__wrapped__", None) is obj.func else contextmanager(obj.func),
        obj.args,
        obj.kwds,
    )


def _reduce_a_native_class(obj: Any) -> Any:
    """Its module may have it under another name than its own, as with `SDPBackend`. It cannot go by value."""
    if type(obj).__name__ != "pybind11_type" or is_importable(obj) or obj.__module__ not in sys.modules:
        return None
    names = [name for name, each in vars(sys.modules[obj.__module__]).items() if each is obj]
    return (pkgutil.resolve_name, (f"{obj.__module__}:{names[0]}",)) if names else None


def _reduce_without_its_new(obj: Any) -> Any:
    """pickle calls `__new__` without the arguments that it may need, as that of ema-pytorch's `EMA` does."""
    kind: Any = type(obj)
    if type(new := kind.__new__) is not FunctionType or issubclass(kind, type) or kind in copyreg.dispatch_table:
        return None
    if new.__code__.co_argcount - len(new.__defaults__ or ()) < 2 or hasattr(kind, "__getnewargs__"):
        return None
    parts = obj.__reduce_ex__(5)
    if parts[0] is not copyreg.__newobj__ or len(parts[1]) > 1:  # type: ignore[attr-defined]
        return None
    return next(each.__new__ for each in kind.__mro__ if inspect.isbuiltin(each.__new__)), *parts[1:]


def _called(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _reduce_a_decorated_function(obj: Any, *, adds_more: bool) -> Any:
    """Those of `functools` hold locks and weak references, or go by a name that the script's code does not have."""
    if type(obj) is cached_property:
        return cached_property, (obj.func,), {"attrname": obj.attrname}
    if cached_results.is_cached(obj) and not is_importable(obj):
        made = _cached, (obj.__wrapped__, obj.cache_parameters())
        has_a_result = adds_more and cached_results.has_its_one_result(obj) and _can_be_added(obj())
        return (*made, obj(), None, None, cached_results.prime) if has_a_result else made
    if type(obj) is FunctionType and obj.__code__ is _DISPATCHES and not is_importable(obj):
        return singledispatch, (obj.registry[object],), dict(obj.registry), None, None, _register  # type: ignore[attr-defined]
    return None


def _register(function: Any, registry: dict[type, Any]) -> None:
    for kind, each in registry.items():
        function.register(kind, each)


def _cached(function: FunctionType, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


@lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> frozenset[str]:
    """The names of the variables of its module that it uses, and of the built-ins."""
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME")))
    return frozenset(own).union(*(globals_in(each) for each in code.co_consts if isinstance(each, CodeType)))


@lru_cache(maxsize=4096)
def _looks_up_globals(code: CodeType) -> bool:
    """By a name that it computes, as in `globals()[name]`, `eval(text)` or `getattr(sys.modules[__name__], name)`."""
    loaded = globals_in(code)
    is_own = bool(loaded & {"globals", "eval", "exec"}) or ("__name__" in loaded and "modules" in code.co_names)
    is_own |= "instantiate" in code.co_names  # Hydra's, with a `_target_` in the script
    return is_own or any(_looks_up_globals(each) for each in code.co_consts if isinstance(each, CodeType))


def _code_and_constants_in(variables: dict[str, Any]) -> dict[str, Any]:
    found = {name: value for name, value in variables.items() if issubclass(type(value), _LOOKED_UP)}
    return {name: value for name, value in found.items() if not name.startswith("__") and _can_be_added(value)}


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES_TO_ADD:
            raise OverflowError
        return super().write(data)


def _can_be_added(value: Any) -> bool:
    """What a pickle may well do without must not make it fail, or bring a dataset along."""
    with suppress(Exception):
        _TestPickler(_LimitedFile(), protocol=5).dump(value)
        return True
    return False


class _TestPickler(Faithful, cloudpickle.Pickler):  # type: ignore[misc]
    adds_more = False
